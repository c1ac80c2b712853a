"""The first calls and the peak memory of one fresh process, printed as JSON for bench.py."""

import argparse
import functools
import itertools
import json
import random
import re
import statistics
import time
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


def first_calls(workload: Workload, engine: str, go_on: bool) -> dict[str, float]:
    """Each call's time, in seconds and in steady eager calls of this process at the same size."""
    run = EntryPoint(workload)
    usual = workload.inputs(*workload.size)
    new = {f"{h}x{w}": workload.inputs(h, w) for h, w in workload.new_sizes if go_on}

    start = time.perf_counter()
    prepare(run, engine)(*usual)
    times = {"first": time.perf_counter() - start}
    stats = polytrace.stats(run.model)
    figures: dict[str, float] = {"recordings": stats.recordings, "disk_hits": stats.disk_hits}
    if go_on:
        times["second"] = seconds(lambda: run(*usual))
        figures["peak_bytes"] = peak_bytes()
    for size, inputs in new.items():
        before = polytrace.stats(run.model).recordings
        times[size] = seconds(functools.partial(run, *inputs))
        figures[f"{size}_recordings"] = polytrace.stats(run.model).recordings - before

    # The first call at a size ran eager's own kernels, so they are warm.
    polytrace.unwrap(run.model)

    def steady(inputs: Inputs) -> float:
        return statistics.median(seconds(lambda: run(*inputs)) for _ in range(workload.eager_calls))

    unit = steady(usual)
    for call, taken in times.items():
        figures[f"{call}_seconds"] = taken
        figures[call] = taken / (steady(new[call]) if call in new else unit)
    return figures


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
    "first_call": functools.partial(first_calls, go_on=False),
    "first_calls": functools.partial(first_calls, go_on=True),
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
