"""Reads a partition spec, and finds what it says of each of a model's parameters."""

import ast
import dataclasses
import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _C

Spec = str | os.PathLike[str] | Mapping[str, Any]
Axes = tuple[tuple[str, ...], ...]  # for each axis of a tensor, the mesh axes that split it

_LARGEST_FILE = 4 << 20
_LONGEST_VALUE = 200
_DEEPEST_NESTING = 16
_WHOLE = (None, "None", "null")
_EXAMPLE = """such as "(None, None, None, 'mp')" or [null, null, null, "mp"]"""

_short = reprlib.Repr()
_short.maxstring = 120


@dataclasses.dataclass(frozen=True)
class Placement:
    key: str  # as it was written
    axes: Axes  # in PyTorch's order: outputs, then inputs

    def error(self, problem: str) -> ValueError:
        return _error(self.key, problem)


def _error(key: object, problem: str) -> ValueError:
    return ValueError(f"the partition spec's entry {_short.repr(key)} {problem}")


class _Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object with its repeated keys."""


def _read(path: str | os.PathLike[str]) -> _Pairs:
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    name = f"the partition spec {os.fsdecode(path)!r}"
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{name} is larger than the limit of {_LARGEST_FILE >> 20} MiB")
    try:
        pairs = json.loads(data, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(pairs, _Pairs):
        raise ValueError(f"{name} must be a JSON object from parameters' names to their axes")
    return pairs


def _flatten(pairs: Iterable[tuple[Any, Any]], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Flax keeps its specs as trees, or flat with tuples for keys."""
    for key, value in pairs:
        pieces = (*path, *(key if isinstance(key, tuple) else (key,)))
        if not all(isinstance(piece, str) and piece.strip().isprintable() for piece in pieces):
            raise _error(key, "is not a parameter's name")
        if isinstance(value, Mapping | _Pairs) and len(pieces) < _DEEPEST_NESTING:
            yield from _flatten(value.items() if isinstance(value, Mapping) else value, pieces)
        else:
            yield ".".join(piece.strip() for piece in pieces), value


def _plain(node: ast.expr) -> object:
    """Takes None, names and sequences from a syntax tree. Anything else stays a tree."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return name
        case (
            ast.Tuple(items)
            | ast.List(items)
            | ast.Call(ast.Name("P" | "PartitionSpec"), items, [])
        ):
            return [_plain(item) for item in items]
    return node


def _parse(key: str, written: object) -> Axes:
    malformed = _error(key, f"is {_short.repr(written)}, not a list of mesh axes {_EXAMPLE}")
    value = written
    if isinstance(written, str):
        if len(written) > _LONGEST_VALUE:
            raise malformed
        try:
            value = _plain(ast.parse(" ".join(written.split()), mode="eval").body)
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise malformed from None
    if value is None or isinstance(value, str):
        value = [value]  # "('mp')" lacks its comma
    if not isinstance(value, list | tuple) or isinstance(value, _Pairs):
        raise malformed
    axes = []
    for item in value:
        names = () if item in _WHOLE else (item,) if isinstance(item, str) else item
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise malformed
        axes.append(tuple(names))
    return tuple(axes)


def _from_flax_order(axes: Axes) -> Axes:
    return (axes[-1], axes[-2], *axes[:-2]) if len(axes) >= 2 else axes


def entries_of(spec: Spec, dimensions: Mapping[str, int]) -> dict[str, Placement]:
    """By the model's own names. `dimensions` has the number of axes of each of its parameters."""
    if not isinstance(spec, str | os.PathLike | Mapping):
        raise TypeError(f"spec must be a path or a dict, not {type(spec).__name__}")
    written = list(_flatten(spec.items() if isinstance(spec, Mapping) else _read(spec), ()))
    if not written:
        raise ValueError("the partition spec has no entries")
    matches = _C.match_names(list(dimensions), [key for key, _ in written])

    found = []
    for (key, value), match in zip(written, matches, strict=True):
        if match is None:
            raise _error(key, "names no parameter of the model")
        name, is_flax_kernel, projection_rank = match
        axes, count = _parse(key, value), projection_rank or dimensions[name]
        if len(axes) > count:
            raise _error(key, f"has {len(axes)} axes, and the parameter has {count}")
        found.append((key, name, is_flax_kernel, axes + ((),) * (count - len(axes))))

    # A Flax spec may have been given PyTorch's names. Nobody splits the sides of a kernel, so
    # its convolutions show which order is meant.
    kernels = [axes for _, _, is_flax, axes in found if not is_flax and len(axes) > 3 and any(axes)]
    in_flax_order = 2 * sum(not any(axes[:-2]) for axes in kernels) > len(kernels)

    entries: dict[str, Placement] = {}
    for key, name, is_flax_kernel, axes in found:
        if is_flax_kernel or in_flax_order:
            axes = _from_flax_order(axes)
        if any(axes[2:]):
            order = "sides, in, out" if is_flax_kernel or in_flax_order else "out, in, sides"
            raise _error(key, f"splits a side of the kernel, whose axes are read as {order}")
        earlier = entries.setdefault(name, Placement(key, axes[:2]))
        if earlier.axes != axes[:2]:
            raise _error(key, f"contradicts an earlier one, {_short.repr(earlier.key)}")
    return entries
