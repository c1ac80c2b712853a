"""Measures polytrace beside eager PyTorch, and prints each median beside its target."""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import bench_cli
import bench_torchscript
import models
import polytrace
from bench_workloads import ENGINES, WORKLOADS, Workload
from timing import format_seconds, interleaved_medians

TOLERANCE = 1e-4
Workloads = dict[str, Workload]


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
        return f"  {self.label:<44} {self.ratio:6.2f}x  {target:<15} {self.detail}"


def speed(workloads: Workloads) -> Iterator[str | Figure]:
    """Steady calls, in times eager's speed"""
    for workload in workloads.values():
        yield workload.title
        inputs = workload.inputs(*workload.size)
        calls = {
            name: functools.partial(engine(workload, workload.build()), *inputs)
            for name, engine in ENGINES.items()
        }
        expected = calls["eager"]()
        errors = {}
        for name in calls.keys() - {"eager"}:
            calls[name]()
            errors[name] = float((calls[name]() - expected).abs().max() / expected.abs().max())
            if not errors[name] <= TOLERANCE:
                raise SystemExit(f"{name} differs from eager by {errors[name]:.0e}")
        times = interleaved_medians(calls, workload.rounds)
        for name, error in sorted(errors.items()):
            yield Figure(
                name,
                times["eager"] / times[name],
                f"{against(times[name], times['eager'])}, error {error:.0e}",
                at_least=workload.targets.get("speed") if name == "polytrace" else None,
            )


def against(taken: float, reference: float) -> str:
    return f"{format_seconds(taken)} against {format_seconds(reference)}"


def fresh_process(cache_dir: str, *arguments: str) -> dict[str, float]:
    script = Path(__file__).with_name("bench_process.py")
    environment = os.environ | {"POLYTRACE_CACHE_DIR": cache_dir}
    output = subprocess.check_output([sys.executable, script, *arguments], env=environment)
    return dict(json.loads(output))


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def startup(workloads: Workloads) -> Iterator[str | Figure]:
    """Fresh processes: first calls in steady eager calls of the same process, and peak memory"""
    for name, workload in workloads.items():
        yield workload.title
        runs = []
        for _ in range(workload.processes):
            with tempfile.TemporaryDirectory() as cache_dir:
                eager = fresh_process(cache_dir, name, "eager", "second", "new_sizes")
                cold = fresh_process(cache_dir, name, "polytrace", "second", "new_sizes")
                restart = fresh_process(cache_dir, name, "polytrace")
            if restart["recordings"] or not restart["disk_hits"]:
                raise SystemExit("The call after a restart was not served from the disk cache")
            runs.append((eager, cold, restart))
        eager, cold, restart = (medians(list(column)) for column in zip(*runs, strict=True))
        new_sizes = []
        for size in (f"{height}x{width}" for height, width in workload.new_sizes):
            how = "recorded" if cold[f"{size}_recordings"] else "confirmed"
            new_sizes.append((f"eager's own first call at {size}", eager, size, ""))
            new_sizes.append((f"the first call at {size}, {how}", cold, size, "later"))
        for label, figures, call, target in [
            ("eager's own first call", eager, "first", ""),
            ("wrapping and the first call", cold, "first", "first"),
            ("the second call", cold, "second", "later"),
            *new_sizes,
            ("wrapping and the first call after a restart", restart, "first", "restart"),
        ]:
            taken = format_seconds(figures[f"{call}_seconds"])
            yield Figure(label, figures[call], taken, at_most=workload.targets.get(target))
        yield Figure(
            "peak resident memory over two calls",
            cold["peak_bytes"] / eager["peak_bytes"],
            f"{cold['peak_bytes'] / 2**20:.0f} MiB against {eager['peak_bytes'] / 2**20:.0f} MiB",
            at_most=workload.targets.get("memory"),
        )


def state(_: Workloads) -> Iterator[str | Figure]:
    """Checking the small UNet's state, in Python loops over its modules()"""
    model = polytrace.wrap(models.unet(), strict=True)
    model(*models.unet_inputs(16, 16))
    check = model.forward.engine.state_holds
    if not check():
        raise SystemExit("The state of an unchanged model does not hold")

    def loop() -> None:
        for _module in model.modules():
            pass

    times = interleaved_medians({"check": check, "loop": loop}, rounds=1000)
    detail = against(times["check"], times["loop"])
    yield Figure("the state check", times["check"] / times["loop"], detail, at_most=0.25)


def cli(_: Workloads) -> Iterator[str | Figure]:
    """`polytrace ls` over 10,000 entries, in times its time over 1,000"""
    times = bench_cli.measure()
    many, few = times["ls_10000"], times["ls_1000"]
    yield Figure("ls", many / few, against(many, few), at_most=10)


def torchscript(workloads: Workloads) -> Iterator[str | Figure]:
    """An export's steady calls"""
    for workload in workloads.values():
        yield workload.title
        times = bench_torchscript.measure(workload)
        yield Figure(
            "polytrace::load, in the wrapped model's speed",
            times["wrapped"] / times["loaded"],
            against(times["loaded"], times["wrapped"]),
            at_least=0.9,
        )
        yield Figure(
            "stock libtorch, in a plain trace's time",
            times["stock"] / times["trace"],
            against(times["stock"], times["trace"]),
            at_most=1.05,
        )


SECTIONS: dict[str, Callable[[Workloads], Iterator[str | Figure]]] = {
    section.__name__: section for section in (speed, startup, state, cli, torchscript)
}


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("polytrace", "torch", "diffusers")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}, float32\n"
        f"Python {platform.python_version()}, {versions}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="only this one")
    parser.add_argument("--quick", action="store_true", help="one round of each: a rough figure")
    arguments = parser.parse_args()
    for unknown in set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section {unknown!r}: choose from {', '.join(SECTIONS)}")
    workloads = {name: WORKLOADS[name] for name in arguments.workload or WORKLOADS}
    if arguments.quick:
        workloads = {n: dataclasses.replace(w, rounds=1, processes=1) for n, w in workloads.items()}

    os.environ["POLYTRACE_CACHE_DIR"] = "off"
    print(describe_machine())
    for name in arguments.sections or SECTIONS:
        print(f"\n== {name}. {SECTIONS[name].__doc__}", flush=True)
        for line in SECTIONS[name](workloads):
            print(line, flush=True)


if __name__ == "__main__":
    main()
