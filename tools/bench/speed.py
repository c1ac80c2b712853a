"""The benchmark's sections that time steady calls."""

import dataclasses
import functools
import gc
import itertools
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import polytrace
import quantized_weights
from bench import chart as bench_chart
from bench.figures import Figure, Lines, against, check_error, distance
from bench.peers import PEERS, Subject, subject_of
from bench.workloads import WORKLOADS, EntryPoint, Runner, Workload, Workloads
from timing import format_seconds, interleaved_medians, seconds, timed

WARM_UP_CALLS = 3  # a model may set itself up in its first, and TorchScript optimizes on its second
# Without instructions for bfloat16, one call on PyTorch's own kernels can take ten minutes. Where
# eager is this much slower at a small size, the peers that run those kernels are left at that.
HOPELESS = 4
ON_PYTORCHS_KERNELS = ("eager", "torch.compile", "TorchScript")
TYPES = ("float32", "bfloat16")

Rates = dict[str, float]


@functools.cache
@torch.no_grad()
def machine_gflops(dtype: torch.dtype) -> float:
    """The best of a large matrix product and a large direct convolution, in that type or wider."""

    def best(*works: tuple[int, Callable[[], object]]) -> float:
        return max(flop / seconds(work) for flop, work in works * 30) / 1e9

    def product(
        side: int, prepare: Callable[[Any], Any] = lambda layer: layer
    ) -> tuple[int, Callable[[], object]]:
        matrix = torch.randn(side, side).to(dtype)
        layer = prepare(torch.nn.Linear(side, side, bias=False, dtype=dtype))
        return 2 * side**3, lambda: layer(matrix)

    wider = 0 if dtype == torch.float32 else machine_gflops(torch.float32)
    if best(product(512)) < wider / 2:
        return wider  # It has no instructions for this type, and the rest would take minutes.
    image, weight = (
        torch.randn(sizes).to(dtype, memory_format=torch.channels_last)
        for sizes in [(1, 256, 86, 86), (256, 256, 3, 3)]
    )
    convolution = (2 * weight.numel() * 84**2, lambda: torch.conv2d(image, weight))
    return max(wider, best(product(2048), product(2048, polytrace.wrap), convolution))


def _wrapped(subject: Subject, **options: Any) -> Runner:
    model = subject.twin()
    polytrace.wrap(model.model, strict=True, **options)
    return model


def _small_calls(
    workload: Workload, subject: Subject, ours: dict[str, Runner]
) -> tuple[dict[str, float], str]:
    """The times in bfloat16 at a small size, and how far eager and polytrace are from float32."""
    wide = workload.inputs(workload.small_side, workload.small_side)
    inputs, expected = workload.in_bfloat16(wide), subject.wide.model(*wide)
    eager, taken = timed(lambda: subject.model(*inputs))
    calls = {name: functools.partial(runner, *inputs) for name, runner in ours.items()}
    interleaved_medians(calls, WARM_UP_CALLS)
    errors = {name: distance(ours[name](*inputs), expected) for name in ours}
    errors["eager"] = distance(eager, expected)
    times = interleaved_medians(calls, rounds=3) | {"eager": taken}
    return times, ", ".join(f"{name} {error:.1e}" for name, error in errors.items())


def _compare(
    workload: Workload,
    subject: Subject,
    peers: Sequence[str],
    peak: float,
    ratios: dict[str, Rates],
) -> Lines:
    """Fills `ratios` with each peer's time over polytrace's, for each precision."""
    is_wide = subject.wide is subject
    kind = "float32" if is_wide else "bfloat16"
    expected = subject.wide.model(*subject.wide.inputs)
    gflop = workload.gflop(*workload.size)
    yield f"{workload.title}, {kind}: {gflop:.3g} GFLOP, and a peak of {peak:.0f} GFLOP/s"
    runners = {kind: _wrapped(subject)}
    if workload.quantized and not is_wide:
        runners["int8"] = _wrapped(subject, precision="int8")
    if not is_wide:
        small, distances = _small_calls(workload, subject, runners)
        yield f"  errors at a side of {workload.small_side}: {distances}"
        if (lead := small["eager"] / small[kind]) > HOPELESS:
            detail = f"{against(small[kind], small['eager'])} in one call"
            yield Figure(f"eager, at a side of {workload.small_side}", lead, detail, at_least=1)
            peers = [name for name in peers if name not in ON_PYTORCHS_KERNELS]
    errors = {}

    def ready(name: str, runner: Runner) -> Callable[[], object]:
        call = functools.partial(runner, *subject.inputs)
        for _ in range(WARM_UP_CALLS):
            errors[name] = check_error(name, call(), expected, is_wide)
        return call

    def rate(taken: float) -> str:
        return f"{format_seconds(taken)} ({gflop / taken / peak:.0%} of the peak)"

    ours = {name: ready(name, runner) for name, runner in runners.items()}
    yield "  polytrace's error: " + ", ".join(f"{errors[name]:.1e} in {name}" for name in ours)
    for first in range(0, len(peers), workload.peers_at_once):
        group = peers[first : first + workload.peers_at_once]
        calls = ours | {name: ready(name, PEERS[name](subject)) for name in group}
        times = interleaved_medians(calls, workload.rounds, workload.burst)
        del calls
        torch.compiler.reset()
        gc.collect()
        for peer, name in itertools.product(group, ours):
            ratio = ratios.setdefault(name, {})[peer] = times[peer] / times[name]
            target = workload.targets.get(peer) if is_wide else {"eager": 1}.get(peer)
            label = peer if name == kind else f"{peer}, with polytrace in {name}"
            detail = f"{rate(times[name])} against {rate(times[peer])}"
            yield Figure(label, ratio, detail, at_least=target)


@torch.no_grad()
def _print_comparison(
    name: str, rounds: int, peers: Sequence[str], peaks: Rates
) -> dict[str, Rates]:
    """In each type that `peaks` names."""
    workload = dataclasses.replace(WORKLOADS[name], rounds=rounds)
    ratios: dict[str, Rates] = {}
    with subject_of(EntryPoint(workload), workload.inputs(*workload.size)) as wide:
        for kind, peak in peaks.items():
            if kind == "float32" or workload.bfloat16_inputs:
                subject = (
                    wide
                    if kind == "float32"
                    else wide.in_bfloat16(workload.in_bfloat16(wide.inputs))
                )
                for line in _compare(workload, subject, peers, peak, ratios):
                    print(line, flush=True)
    return ratios


def speed(
    workloads: Workloads,
    peers: Sequence[str] | None = None,
    types: Sequence[str] | None = None,
    chart: Path | None = None,
) -> Lines:
    """Steady calls, in times each peer's speed"""
    results: dict[str, Rates] = {}
    peaks = {kind: machine_gflops(getattr(torch, kind)) for kind in types or TYPES}
    for name, workload in workloads.items():
        # A process for each, since the peers never give their copies of the weights back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ratios = process.submit(
                _print_comparison, name, workload.rounds, peers or list(PEERS), peaks
            ).result()
        for kind, row in ratios.items():
            results[f"{workload.title}, {kind}"] = row
            best = min(row, key=row.__getitem__)
            target = workload.targets.get("fastest" if kind == "float32" else f"fastest in {kind}")
            yield Figure(f"the fastest peer tried, in {kind}", row[best], best, at_least=target)
    if chart:
        bench_chart.draw(results, chart)


def quantized(workloads: Workloads) -> Lines:
    """Steady calls with 8-bit weights in bfloat16, in times the speed of the unquantized replay"""
    for workload in workloads.values():
        if not workload.quantized:
            continue
        inputs = workload.in_bfloat16(workload.inputs(*workload.size))
        calls = {}
        for name, quantize in {"plain": lambda _: None, **quantized_weights.FORMATS}.items():
            model = EntryPoint(workload).bfloat16()
            quantize(model.model)
            polytrace.wrap(model.model, strict=True)
            calls[name] = functools.partial(model, *inputs)
        interleaved_medians(calls, WARM_UP_CALLS)
        times = interleaved_medians(calls, workload.rounds)
        yield workload.title
        for name in quantized_weights.FORMATS:
            detail = against(times[name], times["plain"])
            target = workload.targets["quantized"]
            yield Figure(name, times["plain"] / times[name], detail, at_least=target)


def scaling(workloads: Workloads) -> Lines:
    """The time for each operation at a large size, over that at the usual one"""
    for workload in workloads.values():
        if not workload.large_side:
            continue
        model = polytrace.wrap(EntryPoint(workload), strict=True)
        sizes = {"usual": workload.size, "large": (workload.large_side,) * 2}
        calls = {n: functools.partial(model, *workload.inputs(*size)) for n, size in sizes.items()}
        interleaved_medians(calls, rounds=1)  # these are watched
        times = interleaved_medians(calls, workload.rounds)
        usual, large = (times[name] / workload.gflop(*size) for name, size in sizes.items())
        yield workload.title
        detail = f"{format_seconds(times['large'])}; for one GFLOP {against(large, usual)}"
        yield Figure(f"at a side of {workload.large_side}", large / usual, detail, at_most=1)
