"""The keywords `identity` and `signers`, for every function that reads packs or packed models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from formats import keys
from toolkit.paths import Paths, StrPath, as_paths, optional_path

T = TypeVar("T")


def opens_packs(function: Callable[..., T]) -> Callable[..., T]:
    """Give a function both keywords. They hold for all that it calls. Put it outermost."""

    def with_keys(
        *args: Any, identity: Paths | None = None, signers: StrPath | None = None, **options: Any
    ) -> T:
        with keys.using(as_paths(identity or ()), optional_path(signers)):
            return function(*args, **options)

    own = inspect.signature(with_keys).parameters
    functools.update_wrapper(with_keys, function)
    signature = inspect.signature(function)
    parameters = [*signature.parameters.values(), own["identity"], own["signers"]]
    parameters.sort(key=lambda parameter: parameter.kind)
    with_keys.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return with_keys
