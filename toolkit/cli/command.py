"""A Python function as a command. It is imported only to run, or to show its defaults."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click
from click.core import ParameterSource

from formats.errors import Refused
from toolkit.cli.examples import EXAMPLES
from toolkit.cli.options import Option, Options


class Command(click.Command):
    """Calls `function` in `toolkit.workflows` with the options that were given, as keywords.

    `finish` takes its result and the options named in `own`, and returns the exit status.
    `hidden` options are accepted only so that the function can say why they do not apply.
    """

    def __init__(
        self,
        name: str,
        function: str,
        summary: str,
        arguments: Mapping[str, str],
        sections: Mapping[str, Options],
        *,
        finish: Callable[..., int | None] = lambda result: 0,
        fixed: Mapping[str, object] | None = None,
        own: Collection[str] = (),
        hidden: Collection[str] = (),
    ) -> None:
        self.function, self._arguments, self._sections = function, arguments, sections
        self._finish, self._fixed, self._own, self._hidden = finish, fixed or {}, own, hidden
        self._options = {key: one for part in sections.values() for key, one in part.items()}
        parameters = [
            *map(_argument, arguments),
            *map(_option, self._options, self._options.values()),
        ]
        super().__init__(name, params=parameters, help=summary, short_help=summary)

    def invoke(self, ctx: click.Context) -> None:
        given = {
            name: _value(name, self._options[name], value)
            for name, value in ctx.params.items()
            if name in self._options and ctx.get_parameter_source(name) != ParameterSource.DEFAULT
        }
        own = {name: given.pop(name) for name in self._own if name in given}
        arguments = [found for text in self._arguments if (found := ctx.params[_name(text)]) != ()]
        result = self._load()(*arguments, **self._fixed, **given)
        ctx.exit(self._finish(result, **own) or 0)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write_text(f"{ctx.command_path} {EXAMPLES[str(self.name)]}")
        if self._arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(list(self._arguments.items()))
        defaults = {n: p.default for n, p in inspect.signature(self._load()).parameters.items()}
        for title, options in self._sections.items():
            shown = [name for name in options if name not in self._hidden]
            rows = [_describe(name, options[name], defaults.get(name)) for name in shown]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=26)

    def _load(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(f"toolkit.workflows.{self.function}")
        return function


class _OnceOption(click.Option):
    """It collects its values only to notice a second one. A variable's spaces do not split it."""

    def value_from_envvar(self, ctx: click.Context) -> Any:
        value = self.resolve_envvar_value(ctx)
        return value and [value]


def _name(argument: str) -> str:
    return argument.strip("[].").lower()


def _argument(text: str) -> click.Argument:
    """As usage lines write them: `RUN`, `SLIDES...` or `[ENCODERS]...`."""
    many, optional = text.endswith("..."), text.startswith("[")
    return click.Argument([_name(text)], nargs=-1 if many else 1, required=not optional)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str, option: Option) -> click.Option:
    if option.kind is bool:
        negation = f"/--no-{name}" if option.negatable else ""
        return click.Option([_flag(name) + negation, name], is_flag=True)
    return (_OnceOption if option.once else click.Option)(
        [_flag(name), *filter(None, [option.alias]), name],
        type=str if option.comma_separated else option.kind,
        required=option.required,
        multiple=option.repeatable or option.once,
    )


def _value(name: str, option: Option, given: Any) -> object:
    if option.comma_separated:
        try:
            return [option.kind(part) for part in ",".join(given).split(",")]
        except ValueError:
            raise Refused(
                f"{_flag(name)} {' '.join(given)} is not a whole number, or a list such as 4,8."
            ) from None
    if option.once and len(set(given)) > 1:
        raise Refused(f"{_flag(name)} is given twice, as {given[0]} and {given[1]}. Give one.")
    return given[0] if option.once else given


def _describe(name: str, option: Option, default: object) -> tuple[str, str]:
    usage, notes = ", ".join(filter(None, [option.alias, _flag(name)])), []
    if option.negatable:
        usage += f", --no-{name}"
    if isinstance(option.kind, click.Choice):
        usage += " " + "|".join(option.kind.choices)
    elif option.metavar:
        usage += f" {option.metavar}"
    if option.required:
        notes.append("required")
    elif option.default or type(default) in (str, int, float):
        notes.append(f"default: {option.default or default}")
    if option.repeatable:
        notes.append("repeatable")
    return usage, f"{option.help} [{'; '.join(notes)}]" if notes else option.help
