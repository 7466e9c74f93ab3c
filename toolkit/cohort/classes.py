"""Checking that sites mean the same thing by their class names."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from formats.errors import Refused


def check_classes(slides: Sequence[tuple[str, str, str | None]]) -> None:
    """Refuse (site, input, label) rows whose classes differ in case or do not overlap."""
    counts = Counter((label, site) for site, _, label in slides if label)
    by_input: dict[str, set[str]] = defaultdict(set)
    for _, source, label in slides:
        if label:
            by_input[source].add(label)
    classes = sorted({label for label, _ in counts})
    if len({label.casefold() for label in classes}) < len(classes):
        cause = "Some class names differ only in case"
    elif not _connected(list(by_input.values())):
        cause = "Some inputs share no class with the others"
    else:
        return
    sites = sorted({site for _, site in counts})
    rows = [["class", *sites], *([c, *(str(counts[c, s]) for s in sites)] for c in classes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    raise Refused(f"{cause}:\n{table}\nRename classes with --label-map OLD=NEW.")


def _connected(groups: list[set[str]]) -> bool:
    reached = set(groups.pop()) if groups else set()
    while linked := [group for group in groups if group & reached]:
        reached = reached.union(*linked)
        groups = [group for group in groups if group not in linked]
    return not groups
