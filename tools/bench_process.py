"""The first calls and the peak memory of one fresh process, printed as JSON for bench.py."""

import argparse
import functools
import json
import re
import statistics
import time
from pathlib import Path

import torch

import polytrace
from bench_workloads import ENGINES, WORKLOADS, Inputs, Workload
from timing import seconds


def peak_bytes() -> int:
    # getrusage would report the parent's peak if that was higher.
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


@torch.no_grad()
def measure(workload: Workload, engine: str, calls: list[str]) -> dict[str, float]:
    """Each call's time, in seconds and in steady eager calls of this process at the same size."""
    model = workload.build()
    usual = workload.inputs(*workload.size)
    new = {f"{h}x{w}": workload.inputs(h, w) for h, w in workload.new_sizes if "new_sizes" in calls}

    start = time.perf_counter()
    run = ENGINES[engine](workload, model)
    run(*usual)
    times = {"first": time.perf_counter() - start}
    stats = polytrace.stats(model)
    figures: dict[str, float] = {"recordings": stats.recordings, "disk_hits": stats.disk_hits}
    if "second" in calls:
        times["second"] = seconds(lambda: run(*usual))
        figures["peak_bytes"] = peak_bytes()
    for size, inputs in new.items():
        before = polytrace.stats(model).recordings
        times[size] = seconds(functools.partial(run, *inputs))
        figures[f"{size}_recordings"] = polytrace.stats(model).recordings - before

    # The first call at a size ran eager's own kernels, so they are warm.
    plain = ENGINES["eager"](workload, polytrace.unwrap(model))

    def steady(inputs: Inputs) -> float:
        return statistics.median(
            seconds(lambda: plain(*inputs)) for _ in range(workload.eager_calls)
        )

    unit = steady(usual)
    for call, taken in times.items():
        figures[f"{call}_seconds"] = taken
        figures[call] = taken / (steady(new[call]) if call in new else unit)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("calls", nargs="*", help="what follows the first: second, new_sizes")
    arguments = parser.parse_args()
    print(json.dumps(measure(WORKLOADS[arguments.workload], arguments.engine, arguments.calls)))
