"""What each command prints of its function's result, and the exit status that follows from it."""

import json as json_text
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from toolkit.cli.logs import printable

if TYPE_CHECKING:
    import polars as pl

    from toolkit.batch.summary import Summary
    from toolkit.workflows.doctor import Finding
    from toolkit.workflows.predict import Predictions


def status(result: "Summary | Predictions") -> int:
    return int(not result.ok)


def evaluation(metrics: dict[str, Any]) -> int:
    return int(not metrics["ok"])


def failed_exports(slide_ids: list[str]) -> int:
    return int(bool(slide_ids))


def hashes(weights: dict[str, str]) -> None:
    for name, digest in weights.items():
        click.echo(f"{name}  {digest}")


def encoders(rows: list[dict[str, Any]], *, json: bool = False) -> None:
    if json:
        click.echo(json_text.dumps(rows, indent=2))
        return
    line = "{:16}{:7}{:22}{:7}{:7}{}".format
    click.echo(line(*rows[0]))
    for row in rows:
        click.echo(line(*map(_cell, row.values())))


def removed(slides_by_dataset: dict[str, list[str]]) -> None:
    for dataset, slides in slides_by_dataset.items():
        what = f"removed {', '.join(slides)}" if slides else "has none of these slides"
        click.echo(printable(f"{dataset}: {what}"))


def comparison(table: "pl.DataFrame") -> None:
    from toolkit.workflows.compare import as_text

    click.echo(printable(as_text(table)))


def contents(about: dict[str, Any], *, json: bool = False) -> None:
    click.echo(json_text.dumps(about, indent=2) if json else printable("\n".join(_outline(about))))


def damage(lines: list[str]) -> int:
    path = click.get_current_context().params["path"]
    click.echo(printable("\n".join(lines) or f"{path} is whole."))
    return int(bool(lines))


def findings(found: "list[Finding]") -> int:
    for finding in found:
        click.echo(finding)
    return int(any(finding.level == "fault" for finding in found))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)


def _outline(values: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{name}:"
            yield from _outline(value, indent + "  ")
        elif value not in (None, [], (), {}):
            shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield f"{indent}{name}: {shown}"
