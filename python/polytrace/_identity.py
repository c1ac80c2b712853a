"""Finds the uses of `is` whose answer may follow a size or a layout, since no hook sees them."""

import dataclasses
import dis
import functools
import sys
import types

import torch

_SIZE_READS = frozenset({"shape", "size", "numel", "nelement"})
_TYPE_READS = frozenset({"type", "__class__", "dtype"})


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One `a is b`. Its methods take the frame that ran it, as that frame returns."""

    line: int
    variables: frozenset[str]
    reads_size: bool
    follows_contiguous: bool

    def may_be_of_sizes(self, frame: types.FrameType) -> bool:
        """Equal small integers are one object, and equal symbolic ones are not."""
        return self.reads_size or any(map(_holds_size, self._values_in(frame)))

    def guard_layouts(self, frame: types.FrameType) -> None:
        """`x.contiguous() is x` is a question about the layout, which is asked openly here."""
        if not self.follows_contiguous:
            return
        for value in self._values_in(frame):
            if isinstance(value, torch.Tensor):
                for layout in (
                    torch.contiguous_format,
                    torch.channels_last,
                    torch.channels_last_3d,
                ):
                    value.is_contiguous(memory_format=layout)

    def _values_in(self, frame: types.FrameType) -> list[object]:
        return [frame.f_locals.get(name) for name in self.variables]


@functools.lru_cache(maxsize=1024)
def comparisons_in(code: types.CodeType) -> tuple[Comparison, ...]:
    """Leaves out those with a type, or with a constant other than an integer."""
    instructions = list(dis.get_instructions(code))
    found = []
    for index, comparison in enumerate(instructions):
        if comparison.opname != "IS_OP":
            continue
        last = instructions[index - 1]
        is_constant = last.opcode in dis.hasconst
        parts = [part for part in instructions[:index] if _lies_within(part, comparison)]
        names = {part.argval for part in parts if part.opcode in dis.hasname}
        if (is_constant and type(last.argval) is not int) or names & _TYPE_READS:
            continue
        found.append(
            Comparison(
                line=_extent_of(comparison)[0][0],
                variables=frozenset(name for part in parts for name in _variables_of(part)),
                reads_size=is_constant or not names.isdisjoint(_SIZE_READS),
                follows_contiguous="contiguous" in code.co_names,
            )
        )
    return tuple(found)


def _holds_size(value: object) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return any(issubclass(_real_type(item), torch.SymInt | torch.SymFloat) for item in items)


def _real_type(value: object) -> type:
    """`type` and `isinstance` take a symbolic size for a plain one while the model runs."""
    cls: type = object.__getattribute__(value, "__class__")
    return cls


def _variables_of(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opcode not in dis.haslocal and instruction.opcode not in dis.hasfree:
        return ()
    names = instruction.argval  # Python 3.13 loads two variables at once
    return names if isinstance(names, tuple) else (names,)


def _extent_of(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The lines and columns of its source. Whole lines if Python keeps no columns."""
    line, end_line, column, end_column = instruction.positions or (None,) * 4
    return (line or 0, column or 0), (end_line or 0, end_column or sys.maxsize)


def _lies_within(part: dis.Instruction, whole: dis.Instruction) -> bool:
    (start, end), (first, last) = _extent_of(part), _extent_of(whole)
    return first <= start and end <= last
