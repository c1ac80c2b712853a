"""The benchmark's section on calls that were never made before."""

import copy
import functools
import itertools
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import models
import polytrace
from bench.figures import Figure, Lines, against, check_error
from bench.workloads import EntryPoint, Workload, Workloads
from timing import seconds, timed

Arguments = tuple[Any, ...]
Calls = Iterable[Arguments]

DECODES = 20
DECODE_SIDES = range(12, 25)
UNET_SIDES = range(8, 24)
UNET_KNOWN_SIZES = [(16, 16), (17, 17)]  # one for each upsampling path


def shuffled_sizes(sides: range) -> list[tuple[int, int]]:
    sizes = list(itertools.product(sides, sides))
    return random.Random(0).sample(sizes, len(sizes))


def totals(workload: Workload, known: Calls, new: Calls, steady: bool) -> tuple[float, float]:
    """polytrace's seconds and eager's over the `new` calls, interleaved, after the `known` ones.

    With `steady`, eager is timed at its second making of each call.
    """
    plain = EntryPoint(workload)
    wrapped = copy.deepcopy(plain)
    ours = eager = 0.0
    with tempfile.TemporaryDirectory() as cache_dir:
        polytrace.wrap(wrapped.model, strict=True, cache_dir=cache_dir)
        for inputs in known:
            wrapped(*inputs)
        for inputs in new:
            got, taken = timed(functools.partial(wrapped, *inputs))
            ours += taken
            expected, taken = timed(functools.partial(plain, *inputs))
            eager += seconds(functools.partial(plain, *inputs)) if steady else taken
            check_error("polytrace", got, expected)
    return ours, eager


def in_cpp(workload: Workload) -> Figure:
    build = os.environ.get("POLYTRACE_BUILD_DIR", Path(__file__).parents[2] / "build/run")
    config = workload.build().config
    rounds = 3 * workload.rounds  # The target is within the noise of a few.
    arguments = [rounds, *workload.size, config.norm_num_groups, *config.block_out_channels]
    command = [str(Path(build, "examples/bench_key")), *map(str, arguments)]
    times = json.loads(subprocess.check_output(command))
    followed, keyed = times["without_key"], times["with_key"]
    label = "in C++, without `key` over a replay with it"
    return Figure(label, followed / keyed, against(followed, keyed), at_most=1.02)


def decodes(workload: Workload) -> Lines:
    yield f"SD autoencoder decode, {DECODES} sizes, sides {DECODE_SIDES[0]} to {DECODE_SIDES[-1]}"
    calls = itertools.starmap(workload.inputs, shuffled_sizes(DECODE_SIDES)[:DECODES])
    ours, eager = totals(workload, [], calls, steady=False)
    label = "from an empty cache, speed over eager's"
    yield Figure(label, eager / ours, against(ours, eager), at_least=2.7)
    yield workload.title
    yield in_cpp(workload)


def denoising(workload: Workload) -> Lines:
    count = 10 * workload.rounds
    sizes = [size for size in shuffled_sizes(UNET_SIDES) if size not in UNET_KNOWN_SIZES][:count]
    at_sizes = [models.unet_inputs(*size) for size in UNET_KNOWN_SIZES + sizes]
    latent, _, text = models.unet_inputs(*workload.size)
    at_timesteps = [(latent, 999.5 - step, text) for step in range(1 + count)]
    yield "Small UNet, batch 2, in steady eager calls at the same size"
    series: dict[str, Sequence[Arguments]] = {"size": at_sizes, "Python float": at_timesteps}
    for what, calls in series.items():
        ours, eager = totals(workload, calls[:-count], calls[-count:], steady=True)
        detail = against(ours / count, eager / count)
        yield Figure(f"a new {what} in each call", ours / eager, detail, at_most=1)


def following(workloads: Workloads) -> Lines:
    """Calls that were never made before, and C++ calls that follow the model's code"""
    for name, measure in [("decode", decodes), ("unet", denoising)]:
        if name in workloads:
            yield from measure(workloads[name])
