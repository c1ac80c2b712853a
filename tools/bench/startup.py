"""The benchmark's sections that need fresh processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

from bench.figures import Figure, Lines
from bench.workloads import Workload, Workloads
from timing import format_seconds

Measured = dict[str, float]


def fresh_process(cache_dir: str, *arguments: str) -> Measured:
    command = [sys.executable, "-m", "bench.process", *arguments]
    environment = os.environ | {"POLYTRACE_CACHE_DIR": cache_dir}
    output = subprocess.check_output(command, env=environment)
    return dict(json.loads(output))


def medians(runs: list[Measured]) -> Measured:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def startup(workloads: Workloads) -> Lines:
    """Fresh processes: first calls in steady eager calls or replays at their size, and memory"""
    for name, workload in workloads.items():
        if not workload.new_sizes:
            continue
        yield workload.title
        runs = []
        for _ in range(workload.processes):
            with tempfile.TemporaryDirectory() as cache_dir:
                eager = fresh_process(cache_dir, name, "eager", "first_calls")
                cold = fresh_process(cache_dir, name, "polytrace", "first_calls")
                restart = fresh_process(cache_dir, name, "polytrace", "restart")
            runs.append((eager, cold, restart))
        eager, cold, restart = (medians(list(column)) for column in zip(*runs, strict=True))
        new_sizes = []
        for size in (f"{height}x{width}" for height, width in workload.new_sizes):
            how = "confirmed" if cold[f"{size}_confirmed"] else "recorded"
            unit = ", in replays" if how == "confirmed" else ""
            new_sizes.append((f"eager's own first call at {size}", eager, size, ""))
            new_sizes.append((f"the first call at {size}, {how}{unit}", cold, size, how))
        for label, figures, call, target in [
            ("eager's own first call", eager, "first", ""),
            ("wrapping and the first call", cold, "first", "first"),
            ("the second call", cold, "second", "second"),
            *new_sizes,
            ("a restart and a size never seen, in replays", restart, "first", "restart"),
        ]:
            taken = format_seconds(figures[f"{call}_seconds"])
            yield Figure(label, figures[call], taken, at_most=workload.targets.get(target))
        yield peak("peak resident memory over two calls", cold, eager, workload)


def peak(label: str, wrapped: Measured, eager: Measured, workload: Workload) -> Figure:
    ours, theirs = wrapped["peak_bytes"], eager["peak_bytes"]
    detail = f"{ours / 2**20:.0f} MiB against {theirs / 2**20:.0f} MiB"
    return Figure(label, ours / theirs, detail, at_most=workload.targets.get("memory"))


def memory(workloads: Workloads) -> Lines:
    """Fresh processes: peak resident memory over two calls in times eager's, and over many sizes"""
    for name, workload in workloads.items():
        if workload.memory_side:
            wrapped, eager = (
                fresh_process("off", name, engine, "memory") for engine in ("polytrace", "eager")
            )
            yield workload.title
            yield peak(f"at a side of {workload.memory_side}", wrapped, eager, workload)
        if workload.tours_sizes:
            yield workload.title
            for engine in ("eager", "polytrace"):
                peaks = fresh_process("off", name, engine, "tour")
                late, early = peaks["200"], peaks["100"]
                detail = f"{late / 2**20:.0f} MiB against {early / 2**20:.0f} MiB"
                yield Figure(f"{engine} after 200 sizes, over after 100", late / early, detail)
