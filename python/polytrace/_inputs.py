"""A user's `inputs` function, with its axes and the sizes to call it at."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Size = tuple[int, ...]
Range = int | tuple[int, int] | list[int] | range | set[int] | frozenset[int]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
_SIDES = range(8, 257)
_MOST_VALUES = 1 << 16


class Axis(NamedTuple):
    name: str
    values: list[int]
    example: int


class Inputs:
    """Called with one integer for each axis, it gives `(args, kwargs)`."""

    def __init__(
        self,
        function: Callable[..., Any],
        sizes: Iterable[Size] | None = None,
        ranges: Mapping[str, Range] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"inputs must be a function of height and width, not {type(function).__name__}"
            )
        if ranges is not None and not isinstance(ranges, Mapping):
            raise TypeError(f"ranges must be a dict, such as {{'batch': (1, 4)}}, not {ranges!r}")
        if ranges and sizes is not None:
            raise ValueError("ranges are for exploring, so they cannot be given beside sizes")
        self.function = function
        self.sizes = None if sizes is None else _checked_sizes(sizes)
        self.parameters = _parameters_of(function, ranges or {})
        self.axes = [
            _axis_of(parameter, ranges or {}) if sizes is None else Axis(parameter.name, [1], 1)
            for parameter in self.parameters
        ]
        longest = max(map(len, self.sizes or [()]))
        if longest == 2 and self.parameters and self.parameters[0].kind != _KEYWORD_ONLY:
            self.parameters = _by_position(self.parameters[:2]) if len(self.axes) > 1 else []
        elif longest > len(self.axes):
            self.parameters = []  # so all go by position

    def __call__(self, *size: int) -> Call:
        pairs = zip(self.parameters, size, strict=False)
        by_name = {p.name: value for p, value in pairs if p.kind != p.POSITIONAL_ONLY}
        made = self.function(*size[: len(size) - len(by_name)], **by_name)
        if isinstance(made, Mapping):
            return (), dict(made)
        return tuple(made) if isinstance(made, tuple | list) else (made,), {}


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _parameters_of(
    function: Callable[..., Any], ranges: Mapping[str, Range]
) -> list[inspect.Parameter]:
    """Those that are axes. A default such as `seed=0` is no size."""
    sides = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in ("height", "width")]
    try:
        given = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        given = sides
    if given and given[0].kind == inspect.Parameter.VAR_POSITIONAL:
        given = sides + given
    named = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [name for name in ranges if name not in [p.name for p in named]]:
        raise ValueError(
            f"ranges names {unknown[0]!r}, but the parameters of inputs are "
            + (", ".join(p.name for p in named) or "none")
        )
    axes = [
        p
        for p in named
        if p.name in ranges
        or p.default is p.empty
        or (type(p.default) is int and p.default > 0)
        or (p.default is None and p.name in ("height", "width"))
    ]
    # A decorator may pass on only what comes by position.
    leading = [p for p, same in zip(axes, named, strict=False) if p is same]
    return _by_position(leading) + axes[len(leading) :]


def _by_position(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p if p.kind == _KEYWORD_ONLY else p.replace(kind=p.POSITIONAL_ONLY) for p in parameters]


def _axis_of(parameter: inspect.Parameter, ranges: Mapping[str, Range]) -> Axis:
    name = parameter.name
    default = parameter.default if type(parameter.default) is int else None
    values: range | set[int]
    if name in ranges:
        values = _values_in(name, ranges[name])
    elif default is None:
        values = _SIDES
    elif name in ("height", "width"):
        values = {*_SIDES, default}
    else:
        values = range(1, 4 * default + 1)
    if not values:
        raise ValueError(f"the range of {name} is empty")
    if len(values[: _MOST_VALUES + 1] if isinstance(values, range) else values) > _MOST_VALUES:
        raise ValueError(f"the range of {name} has more than {_MOST_VALUES} values: narrow it")
    if not 0 <= min(values) <= max(values) < 2**31:
        raise ValueError(f"the range of {name} must lie between 0 and 2**31 - 1")
    return Axis(name, list(values), default if default and default in values else min(values))


def _values_in(name: str, given: Any) -> range | set[int]:
    if isinstance(given, range):
        return given
    items = list(given) if isinstance(given, tuple | list | set | frozenset) else [given]
    is_pair = isinstance(given, tuple | list)
    if not all(map(_is_integer, items)) or (is_pair and len(items) != 2):
        raise TypeError(
            f"the range of {name} must be (first, last), a range, a set or one integer, "
            f"not {given!r}"
        )
    return range(items[0], items[1] + 1) if is_pair else set(map(operator.index, items))


def _checked_sizes(sizes: Iterable[Size]) -> list[Size]:
    checked = []
    for size in sizes:
        try:
            checked.append(tuple(map(operator.index, size)))
        except TypeError:
            raise TypeError(
                f"each size must be a tuple such as (height, width), not {size!r}"
            ) from None
        if not all(0 < value < 2**31 for value in checked[-1]):
            raise ValueError(f"the size {size!r} is out of range")
    if not checked:
        raise ValueError("sizes is empty")
    return list(dict.fromkeys(checked))
