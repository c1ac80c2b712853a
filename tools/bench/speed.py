"""The benchmark's sections that time steady calls."""

import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import polytrace
from bench import chart as bench_chart
from bench.figures import Figure, Lines, against, check_error
from bench.peers import PEERS, Subject, subject_of
from bench.workloads import EntryPoint, Runner, Workload, Workloads
from timing import format_seconds, interleaved_medians, seconds

WARM_UP_CALLS = 3  # a model may set itself up in its first, and TorchScript optimizes on its second


def machine_gflops() -> float:
    """The best of a large matrix product and a large direct convolution."""
    matrix = torch.randn(2048, 2048)
    image, weight = (
        torch.randn(sizes).contiguous(memory_format=torch.channels_last)
        for sizes in [(1, 256, 86, 86), (256, 256, 3, 3)]
    )
    works: list[tuple[int, Callable[[], object]]] = [
        (2 * 2048**3, lambda: matrix @ matrix),
        (2 * weight.numel() * 84**2, lambda: torch.conv2d(image, weight)),
    ]
    return max(flop / seconds(work) for flop, work in works * 10) / 1e9


def _wrapped(subject: Subject) -> Runner:
    model = subject.twin()
    polytrace.wrap(model.model, strict=True)
    return model


def _compare(workload: Workload, peers: Sequence[str], ratios: dict[str, float]) -> Lines:
    """Fills `ratios` with each peer's time over polytrace's."""
    with subject_of(EntryPoint(workload), workload.inputs(*workload.size)) as subject:
        expected = subject.model(*subject.inputs)
        gflop = workload.gflop(*workload.size)
        errors = {}

        def ready(name: str, engine: Callable[[Subject], Runner]) -> Callable[[], object]:
            call = functools.partial(engine(subject), *subject.inputs)
            for _ in range(WARM_UP_CALLS):
                errors[name] = check_error(name, call(), expected)
            return call

        ours = {"polytrace": ready("polytrace", _wrapped)}
        yield f"{workload.title}: {gflop:.3g} GFLOP, polytrace's error {errors['polytrace']:.0e}"
        for first in range(0, len(peers), workload.peers_at_once):
            group = peers[first : first + workload.peers_at_once]
            calls = ours | {name: ready(name, PEERS[name]) for name in group}
            times = interleaved_medians(calls, workload.rounds, workload.burst)
            del calls
            torch.compiler.reset()
            gc.collect()
            for name in group:
                ratios[name] = times[name] / times["polytrace"]
                rate = f"{gflop / times[name]:.0f} GFLOP/s"
                detail = f"{against(times['polytrace'], times[name])}, which is {rate}"
                yield Figure(name, ratios[name], detail, at_least=workload.targets.get(name))


def speed(
    workloads: Workloads, peers: Sequence[str] | None = None, chart: Path | None = None
) -> Lines:
    """Steady calls, in times each peer's speed"""
    results: dict[str, dict[str, float]] = {}
    for workload in workloads.values():
        ratios = results[workload.title] = {}
        yield from _compare(workload, peers or list(PEERS), ratios)
        if ratios.keys() == PEERS.keys():
            best = min(ratios, key=ratios.__getitem__)
            target = workload.targets.get("fastest")
            yield Figure("the fastest peer", ratios[best], best, at_least=target)
    if chart:
        bench_chart.draw(results, chart)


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


def bfloat16(workloads: Workloads) -> Lines:
    """Steady calls in bfloat16, in times eager's speed"""
    for workload in workloads.values():
        if not workload.bfloat16_side:
            continue
        inputs = tuple(
            tensor.bfloat16() if tensor.is_floating_point() else tensor
            for tensor in workload.inputs(workload.bfloat16_side, workload.bfloat16_side)
        )
        with subject_of(EntryPoint(workload).bfloat16(), inputs) as subject:
            runners: dict[str, Runner] = {"eager": subject.model, "polytrace": _wrapped(subject)}
        calls = {name: functools.partial(runner, *inputs) for name, runner in runners.items()}
        calls["polytrace"]()
        check_error("polytrace", calls["polytrace"](), calls["eager"]())
        times = interleaved_medians(calls, workload.rounds, workload.burst)
        yield workload.title
        ratio = times["eager"] / times["polytrace"]
        detail = against(times["polytrace"], times["eager"])
        yield Figure(f"at a side of {workload.bfloat16_side}", ratio, detail, at_least=1)
