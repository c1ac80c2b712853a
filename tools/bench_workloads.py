"""What the benchmark runs, who runs it, and the targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

import models
import polytrace

Inputs = tuple[torch.Tensor, ...]
Runner = Callable[..., torch.Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    title: str
    build: Callable[[], Any]
    call: Callable[..., torch.Tensor]  # of the model and the inputs
    inputs: Callable[[int, int], Inputs]
    size: tuple[int, int]
    new_sizes: tuple[tuple[int, int], ...]  # met in this order, after the second call
    rounds: int  # of steady calls, in the benchmark's own process
    processes: int  # for each figure that needs a fresh one
    eager_calls: int  # in each of those, to set the unit
    # Speed is at least this many times eager's, and the rest are at most.
    targets: dict[str, float]


WORKLOADS = {
    "decode": Workload(
        title="SD autoencoder decode, 32x32 latent",
        build=models.sd_vae,
        call=lambda model, latent: model.decode(latent).sample,
        inputs=lambda height, width: (torch.randn(1, 4, height, width),),
        size=(32, 32),
        new_sizes=((31, 33),),
        rounds=5,
        processes=3,
        eager_calls=1,
        targets={"speed": 1.5, "memory": 1.1, "first": 1.3, "later": 1.3, "restart": 1.2},
    ),
    "unet": Workload(
        title="Small UNet, 16x16 latent",
        build=models.unet,
        call=lambda model, *inputs: model(*inputs).sample,
        inputs=models.unet_inputs,
        size=(16, 16),
        new_sizes=((12, 20), (15, 17)),  # the same upsampling path, then the other
        rounds=100,
        processes=5,
        eager_calls=11,
        targets={"speed": 1.5, "first": 5, "later": 2.5},
    ),
}


def _eager(workload: Workload, model: Any) -> Runner:
    return lambda *inputs: workload.call(model, *inputs)


def _polytrace(workload: Workload, model: Any) -> Runner:
    return _eager(workload, polytrace.wrap(model, strict=True))


# Each is given a model of its own, which it may change.
ENGINES: dict[str, Callable[[Workload, Any], Runner]] = {"eager": _eager, "polytrace": _polytrace}
