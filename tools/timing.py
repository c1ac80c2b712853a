"""Timings that can be compared on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[1]


def interleaved_medians(
    works: Mapping[str, Callable[[], object]], rounds: int, burst: int = 1
) -> dict[str, float]:
    """Runs each in turn, round after round, so that a slow moment slows them all."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            times[name] += [seconds(work) for _ in range(burst)]
    return {name: statistics.median(taken) for name, taken in times.items()}


def format_seconds(value: float) -> str:
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} us"
