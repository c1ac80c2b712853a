"""The first calls and the peak memory of one fresh process, printed as JSON for bench.py."""

import argparse
import functools
import itertools
import json
import random
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

import polytrace
from bench.workloads import WORKLOADS, EntryPoint, Inputs, Workload
from timing import seconds


def peak_bytes() -> int:
    # getrusage would report the parent's peak if that was higher.
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def prepare(model: EntryPoint, engine: str) -> EntryPoint:
    if engine == "polytrace":
        polytrace.wrap(model.model, strict=True)
    return model


def steady(run: EntryPoint, inputs: Inputs, calls: int) -> float:
    return statistics.median(seconds(lambda: run(*inputs)) for _ in range(calls))


def steady_replay(run: EntryPoint, inputs: Inputs, workload: Workload) -> float:
    calls = workload.eager_calls + 1  # The first may have to make the plan.
    before = polytrace.stats(run.model).replays
    taken = steady(run, inputs, calls)
    if polytrace.stats(run.model).replays != before + calls:
        raise SystemExit("A repeated call was not replayed")
    return taken


def first_calls(workload: Workload, engine: str) -> dict[str, float]:
    """Each call's time, in seconds and in steady calls of this process at the same size.

    Those are replays for a new size that polytrace confirms, and else eager calls.
    """
    run = EntryPoint(workload)
    usual = workload.inputs(*workload.size)
    new = {f"{h}x{w}": workload.inputs(h, w) for h, w in workload.new_sizes}

    times = {"first": seconds(lambda: prepare(run, engine)(*usual))}
    times["second"] = seconds(lambda: run(*usual))
    figures: dict[str, float] = {"peak_bytes": peak_bytes()}
    units = {}
    for size, inputs in new.items():
        before = polytrace.stats(run.model)
        times[size] = seconds(functools.partial(run, *inputs))
        confirmed = polytrace.stats(run.model).confirmations > before.confirmations
        figures[f"{size}_confirmed"] = confirmed
        if confirmed:
            units[size] = steady_replay(run, inputs, workload)

    # Whatever is measured in eager calls ran eager's own kernels, so they are warm.
    polytrace.unwrap(run.model)
    units["first"] = units["second"] = steady(run, usual, workload.eager_calls)
    for call, taken in times.items():
        figures[f"{call}_seconds"] = taken
        figures[call] = taken / (units.get(call) or steady(run, new[call], workload.eager_calls))
    return figures


def restart(workload: Workload, engine: str) -> dict[str, float]:
    """Wrapping and a first call at a size that the cache has never seen, in steady replays."""
    run = EntryPoint(workload)
    inputs = workload.inputs(*workload.restart_size)
    taken = seconds(lambda: prepare(run, engine)(*inputs))
    stats = polytrace.stats(run.model)
    if stats.recordings or not stats.disk_hits:
        raise SystemExit("The call after a restart was not served from the disk cache")
    return {"first": taken / steady_replay(run, inputs, workload), "first_seconds": taken}


def memory(workload: Workload, engine: str) -> dict[str, float]:
    run = prepare(EntryPoint(workload), engine)
    for _ in range(2):
        run(*workload.inputs(workload.memory_side, workload.memory_side))
    return {"peak_bytes": peak_bytes()}


def tour(workload: Workload, engine: str) -> dict[str, float]:
    """The peak after each of 200 different sizes, in random order and each called twice."""
    run = prepare(EntryPoint(workload), engine)
    sizes = random.Random(0).sample(list(itertools.product(range(8, 24), repeat=2)), 200)
    peaks: dict[str, float] = {}
    for count, size in enumerate(sizes, start=1):
        for _ in range(2):
            run(*workload.inputs(*size))
        peaks[str(count)] = peak_bytes()
    return peaks


TASKS: dict[str, Callable[[Workload, str], dict[str, float]]] = {
    "first_calls": first_calls,
    "restart": restart,
    "memory": memory,
    "tour": tour,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("engine", choices=["eager", "polytrace"])
    parser.add_argument("task", choices=TASKS)
    arguments = parser.parse_args()
    with torch.no_grad():
        print(json.dumps(TASKS[arguments.task](WORKLOADS[arguments.workload], arguments.engine)))
