"""Naming the argument of a public function that is of the wrong type, going by its annotation."""

import inspect
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from numbers import Integral, Real
from reprlib import repr as short_repr
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from frcnn.utils.errors import SettingError

P = ParamSpec("P")
R = TypeVar("R")

_NAMES = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Mapping: "a mapping",
    Callable: "a function",
}


class CallError(SettingError, TypeError):
    """A call has an argument of the wrong type, an unknown one, or too few."""


def explains_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """If the function fails on an argument that is unlike its annotation, say which, in a `FrcnnError`.

    Nothing is checked until then. So whatever works may be given, and the function's own messages come first.
    """

    @wraps(function)
    def explaining(*args: P.args, **kwargs: P.kwargs) -> R:
        def lazily(results: Iterator[Any]) -> Iterator[Any]:
            with _explained(function, args, kwargs):
                yield from results

        with _explained(function, args, kwargs):
            result = function(*args, **kwargs)
        return cast(R, lazily(result)) if isinstance(result, Generator) else result

    return explaining


def checks_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """The same before the call, for a function that might work for minutes before it fails."""

    @wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> R:
        _check(function, args, kwargs)
        return function(*args, **kwargs)

    return checking


@contextmanager
def _explained(
    function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError, LookupError):
        _check(function, args, kwargs)
        raise


def _check(function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise CallError(f"{function.__qualname__}: {error}") from None
    for name, value in given.items():
        parameter = signature.parameters[name]
        for one in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
            if not _fits(one, parameter.annotation):
                wanted = _described(parameter.annotation)
                raise CallError(f"{function.__qualname__}: {name} must be {wanted}, not {short_repr(one)}")


def _fits(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    parts = get_args(annotation)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Literal:
        return isinstance(value, str) and value in parts
    if kind in (bool, int, float):
        number = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's or PyTorch's
        return isinstance(number, Real if kind is float else Integral) or (kind is bool and value is None)
    if kind in (Any, object, inspect.Parameter.empty) or not isinstance(kind, type):
        return True  # such as a name that is imported only for type checking
    if not isinstance(value, kind):
        return False
    if isinstance(value, dict) and len(parts) == 2:
        return all(_fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items())
    if parts and issubclass(kind, Iterable) and isinstance(value, list | tuple | str | dict):
        return all(_fits(item, parts[0]) for item in value)
    return True


def _described(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    parts = get_args(annotation)
    if kind in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_described, parts)))
    if kind is Literal:
        return " or ".join(map(repr, parts))
    if kind is Mapping and parts[1] not in (Any, object):
        return f"a mapping to ({_described(parts[1])})"
    if kind not in _NAMES and parts:
        return f"a list of ({_described(parts[0])})"
    return _NAMES.get(kind) or f"a {getattr(kind, '__name__', kind)}"
