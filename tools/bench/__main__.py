"""Measures polytrace beside its peers, and prints each median beside its target."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch

import models
import polytrace
from bench import cli as bench_cli
from bench import following as bench_following
from bench import setups as bench_setups
from bench import sharding as bench_sharding
from bench import speed as bench_speed
from bench import startup as bench_startup
from bench import torchscript as bench_torchscript
from bench.figures import Figure, Lines, against
from bench.peers import PEERS
from bench.workloads import WORKLOADS, Workloads
from timing import interleaved_medians


def state(_: Workloads) -> Lines:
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


def cli(_: Workloads) -> Lines:
    """`polytrace ls` over 10,000 entries, in times its time over 1,000"""
    times = bench_cli.measure()
    many, few = times["ls_10000"], times["ls_1000"]
    yield Figure("ls", many / few, against(many, few), at_most=10)


def torchscript(workloads: Workloads) -> Lines:
    """An export's steady calls"""
    for workload in workloads.values():
        if not workload.new_sizes:
            continue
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


def sharding(_: Workloads) -> Lines:
    """A wrapped decode on two single-thread ranks, in times its speed on one"""
    times = bench_sharding.measure()
    one, two = times["one_rank"], times["two_ranks"]
    yield Figure("two ranks", one / two, against(two, one), at_least=1.4)


SECTIONS: dict[str, Callable[[Workloads], Lines]] = {
    "speed": bench_speed.speed,
    "scaling": bench_speed.scaling,
    "quantized": bench_speed.quantized,
    "startup": bench_startup.startup,
    "following": bench_following.following,
    "setups": bench_setups.setups,
    "memory": bench_startup.memory,
    "state": state,
    "cli": cli,
    "torchscript": torchscript,
    "sharding": sharding,
}


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("polytrace", "torch", "diffusers", "onnxruntime", "openvino")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}, "
        f"{bench_speed.machine_gflops(torch.float32):.0f} GFLOP/s in float32\n"
        f"Python {platform.python_version()}, {versions}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="only this one")
    parser.add_argument("--quick", action="store_true", help="one round of each: a rough figure")
    parser.add_argument("--peer", action="append", choices=PEERS, help="only this one")
    parser.add_argument("--type", action="append", choices=bench_speed.TYPES, help="only this one")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the speeds into this file")
    arguments = parser.parse_args()
    for unknown in set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section {unknown!r}: choose from {', '.join(SECTIONS)}")
    workloads = {name: WORKLOADS[name] for name in arguments.workload or WORKLOADS}
    if arguments.quick:
        workloads = {n: dataclasses.replace(w, rounds=1, processes=1) for n, w in workloads.items()}

    os.environ["POLYTRACE_CACHE_DIR"] = "off"
    print(describe_machine())
    speed = functools.partial(
        bench_speed.speed, peers=arguments.peer, types=arguments.type, chart=arguments.chart
    )
    for name in arguments.sections or SECTIONS:
        print(f"\n== {name}. {SECTIONS[name].__doc__}", flush=True)
        for line in (speed if name == "speed" else SECTIONS[name])(workloads):
            print(line, flush=True)


if __name__ == "__main__":
    main()
