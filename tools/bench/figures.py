"""One line of the benchmark's output."""

import dataclasses
from collections.abc import Iterator

import torch

from timing import format_seconds

TOLERANCE = 1e-4  # of the output's largest magnitude
NARROW_TOLERANCE = 0.1  # of its length, in 16 or 8 bits


@dataclasses.dataclass(frozen=True)
class Figure:
    label: str
    ratio: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f"<= {self.at_most:g} {'met' if self.ratio <= self.at_most else 'MISSED'}"
        if self.at_least is not None:
            target = f">= {self.at_least:g} {'met' if self.ratio >= self.at_least else 'MISSED'}"
        return f"  {self.label:<47} {self.ratio:6.2f}x  {target:<15} {self.detail}"


Lines = Iterator[str | Figure]


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def check_error(
    name: str, got: torch.Tensor, expected: torch.Tensor, is_wide: bool = True
) -> float:
    """From eager's result in float32."""
    largest = float((got - expected).abs().max() / expected.abs().max())
    error = largest if is_wide else distance(got, expected)
    if not error <= (TOLERANCE if is_wide else NARROW_TOLERANCE):
        raise SystemExit(f"{name} differs from eager by {error:.0e}")
    return error


def against(taken: float, reference: float) -> str:
    return f"{format_seconds(taken)} against {format_seconds(reference)}"
