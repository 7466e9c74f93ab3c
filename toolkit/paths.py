"""Lets Python callers write paths as text, and a single path where a step takes several."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def _many(given: Any) -> list[Path]:
    return [Path(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]


_CONVERTERS: dict[object, Callable[[Any], object]] = {
    Path: Path,
    Path | None: lambda given: None if given is None else Path(given),
    Sequence[Path]: _many,
}


def takes_paths(function: Callable[P, T]) -> Callable[P, T]:
    """Convert the arguments that are annotated as paths."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def converted(*args: P.args, **kwargs: P.kwargs) -> T:
        call = signature.bind(*args, **kwargs)
        for name, given in call.arguments.items():
            if convert := _CONVERTERS.get(signature.parameters[name].annotation):
                call.arguments[name] = convert(given)
        return function(*call.args, **call.kwargs)

    return converted


def holds_paths(record: type[T]) -> type[T]:
    """The same for a dataclass's fields."""
    record.__init__ = takes_paths(record.__init__)  # type: ignore[method-assign]
    return record


StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]


def as_paths(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def optional_path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given)
