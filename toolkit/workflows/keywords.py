"""A command's options as keywords. Each default is written once, in its record or its function."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from formats.errors import Refused

P = ParamSpec("P")
T = TypeVar("T")

# A flag with the value after it, if that is a number, is quoted or is a placeholder.
_FLAG = re.compile(
    r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)(?: (-?\d(?:[\w./]*\w)?|'[^']*'|[A-Z]+\b))?"
)
_OTHER_PROGRAMS_FLAGS = ("gpus", "nv", "tmpfs")


def fields_of(record: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(record).parameters


def among(record: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are fields of a record."""
    return {name: options[name] for name in fields_of(record) if name in options}


def with_options(record: T, options: Mapping[str, Any]) -> T:
    """A dataclass or Struct with those of its fields replaced that are among `options`."""
    given = {name: v for name, v in among(type(record), options).items() if v is not None}
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return dataclasses.replace(record, **given)
    return type(record)(**{name: getattr(record, name) for name in fields_of(type(record))} | given)


def takes_options(
    *records: type, but: tuple[str, ...] = ()
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a function's `**options` be these records' fields, and show them in its signature."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        known = {n: p for n, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        for record in records:
            for name, field in fields_of(record).items():
                if name not in but:
                    known.setdefault(name, field.replace(kind=field.KEYWORD_ONLY))

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in kwargs.keys() - known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise TypeError(f"{function.__name__}() has no option {name!r}.{hint}")
            for name, value in kwargs.items():
                # Any text is true, so keep_ids="no" would send real ids.
                if isinstance(value, str) and _is_flag(known[name]):
                    raise TypeError(f"{function.__name__}() takes True or False as {name!r}.")
            return function(*args, **kwargs)

        checked.__signature__ = signature.replace(parameters=list(known.values()))  # type: ignore[attr-defined]
        return checked

    return decorate


def _is_flag(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (bool, bool | None)


def for_python(function: Callable[P, T]) -> Callable[P, T]:
    """The same function, whose refusals name keywords in place of the command line's flags."""

    @functools.wraps(function)
    def reworded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Refused as error:
            error.args = (_FLAG.sub(_as_keyword, str(error)),)
            raise

    return reworded


def _as_keyword(found: re.Match[str]) -> str:
    flag, value = found.groups()
    if flag is None or flag in _OTHER_PROGRAMS_FLAGS:
        return found[0]
    name = flag.replace("-", "_")
    return f"`{name}={value}`" if value else f"`{name}`"
