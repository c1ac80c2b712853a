"""The benchmark's section on calls that cannot be replayed whole."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import polytrace
from bench.figures import Figure, Lines, against, check_error
from bench.workloads import EntryPoint, Workload, Workloads
from timing import interleaved_medians

SETTLING_CALLS = 6


def collect_activations(model: Any) -> None:
    seen: list[torch.Size] = []
    model.mid_block.register_forward_hook(lambda *arguments: seen.append(arguments[2].shape))


def offload_groups(model: Any) -> None:
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, "block_level", num_blocks_per_group=1)


# From the CPU to the CPU no weight moves, so only with the hook do the offloading hooks run too.
SETUPS: dict[str, list[Callable[[Any], None]]] = {
    "a hook that collects activations": [collect_activations],
    "group offloading": [offload_groups],
    "both": [offload_groups, collect_activations],
}


def sharing_weights(entry: EntryPoint) -> EntryPoint:
    tensors = itertools.chain(entry.parameters(), entry.buffers())
    return copy.deepcopy(entry, {id(tensor): tensor for tensor in tensors})


def denoising(workload: Workload) -> Lines:
    yield workload.title
    plain, inputs = EntryPoint(workload), workload.inputs(*workload.size)
    expected = plain(*inputs)
    calls = {}
    for name, changes in {"whole": [], **SETUPS}.items():
        entry = sharing_weights(plain)
        for change in changes:
            change(entry.model)
        polytrace.wrap(entry.model)
        for _ in range(SETTLING_CALLS):
            check_error(name, entry(*inputs), expected)
        calls[name] = functools.partial(entry, *inputs)
    times = interleaved_medians(calls, 2 * workload.rounds, workload.burst)
    for name in SETUPS:
        detail = against(times[name], times["whole"])
        target = workload.targets.get("setups")
        yield Figure(name, times["whole"] / times[name], detail, at_least=target)


class Hopeless(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) / input.abs().max().item()


def nothing_to_gain() -> Lines:
    yield "24 linear layers of width 256 that each read a value, on 64 rows"
    plain = torch.nn.Sequential(*(Hopeless(256, 256) for _ in range(24)))
    models = {"eager": plain, "wrapped": polytrace.wrap(copy.deepcopy(plain))}
    rows = torch.randn(64, 256)
    calls = {name: functools.partial(model, rows) for name, model in models.items()}
    times = interleaved_medians(calls, rounds=1000)
    detail = against(times["wrapped"], times["eager"])
    yield Figure("in eager calls", times["wrapped"] / times["eager"], detail, at_most=1.05)


def setups(workloads: Workloads) -> Lines:
    """Steady calls under hooks, in times the speed of a whole replay"""
    for name in ("sd-unet", "unet"):
        if name in workloads:
            yield from denoising(workloads[name])
    yield from nothing_to_gain()
