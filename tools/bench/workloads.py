"""What the benchmark runs, and the targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import models

Inputs = tuple[torch.Tensor, ...]
Runner = Callable[..., torch.Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    title: str
    build: Callable[[], Any]
    call: Callable[..., torch.Tensor]  # of the model and the inputs
    inputs: Callable[[int, int], Inputs]
    size: tuple[int, int]
    rounds: int = 9  # of steady calls
    burst: int = 1  # calls in each round, where one is over before other engines' threads rest
    peers_at_once: int = 5  # as many as fit in 16 GB
    # First calls and exports are measured where there are new sizes, which are met in this order.
    new_sizes: tuple[tuple[int, int], ...] = ()
    restart_size: tuple[int, int] = (0, 0)  # which only the process after a restart meets
    processes: int = 3  # for each figure that needs a fresh one
    eager_calls: int = 2  # in each of those, to set the unit
    memory_side: int = 0  # of the square input at which peak memory is compared
    large_side: int = 0  # of the one at which the time for each operation is
    bfloat16_inputs: int = 0  # how many of the first inputs are cast, if it runs in bfloat16 too
    small_side: int = 2  # at which eager is tried in bfloat16
    quantized: bool = False  # whether it also runs in int8, and with quantized weights
    tours_sizes: bool = False
    # Speed is at least this many times the named peer's, and the rest are at most.
    targets: dict[str, float]

    def in_bfloat16(self, inputs: Inputs) -> Inputs:
        return tuple(
            x.bfloat16() if x.is_floating_point() and i < self.bfloat16_inputs else x
            for i, x in enumerate(inputs)
        )

    def gflop(self, height: int, width: int) -> float:
        """The arithmetic of one call's products and direct convolutions."""
        with torch.device("meta"):
            model, inputs = EntryPoint(self), self.inputs(height, width)
        with FlopCounterMode(display=False) as counter:
            model.requires_grad_(False)(*inputs)
        return float(counter.get_total_flops()) / 1e9


class EntryPoint(torch.nn.Module):
    """A workload's model as a module from tensors to one tensor."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.call, self.model = workload.call, workload.build()
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


Workloads = dict[str, Workload]

_DECODE = Workload(
    title="SD autoencoder decode, 32x32 latent",
    build=models.sd_vae,
    call=lambda model, latent: model.decode(latent).sample,
    inputs=lambda height, width: (torch.randn(1, 4, height, width),),
    size=(32, 32),
    targets={"eager": 1.5, "torch.compile": 2.0, "fastest": 1.6}
    | {"memory": 1.1, "first": 1.3, "second": 1.3, "confirmed": 1.15, "restart": 1.3},
)

WORKLOADS = {
    "decode": dataclasses.replace(
        _DECODE,
        new_sizes=((31, 33),),
        restart_size=(33, 31),
        memory_side=64,
        large_side=96,
        bfloat16_inputs=1,
        small_side=4,
        targets=_DECODE.targets | {"fastest in bfloat16": 1.8},
    ),
    "decode-odd": dataclasses.replace(
        _DECODE, title="SD autoencoder decode, 29x37 latent", size=(29, 37)
    ),
    "encode": Workload(
        title="SD autoencoder encode, 256x256 image",
        build=models.sd_vae,
        call=lambda model, image: model.encode(image).latent_dist.mean,
        inputs=lambda height, width: (torch.randn(1, 3, height, width),),
        size=(256, 256),
        targets={"torch.compile": 1.7, "fastest": 1.4},
    ),
    "sd-unet": Workload(
        title="SD 1.5 UNet, batch 2, 32x32 latent",
        build=models.sd_unet,
        call=lambda model, *inputs: model(*inputs).sample,
        inputs=lambda height, width: (
            torch.randn(2, 4, height, width),
            torch.randint(1000, ()),
            torch.randn(2, 77, 768),
        ),
        size=(32, 32),
        peers_at_once=2,
        memory_side=32,
        bfloat16_inputs=3,
        small_side=16,
        targets={"torch.compile": 1.3, "fastest": 1.1, "fastest in bfloat16": 1.1}
        | {"memory": 1.1, "setups": 0.85},
    ),
    "flux": Workload(
        title="FLUX blocks, 256 + 128 tokens",
        build=models.flux_blocks,
        call=lambda model, *inputs: model(*inputs).sample,
        inputs=lambda height, width: (
            torch.randn(1, height * width, 64),
            torch.randn(1, 128, 4096),
            torch.randn(1, 768),
            torch.rand(1),
            torch.rand(height * width, 3) * 16,
            torch.zeros(128, 3),
        ),
        size=(16, 16),
        peers_at_once=3,
        memory_side=16,
        bfloat16_inputs=4,
        quantized=True,
        targets={"fastest": 1.4, "fastest in bfloat16": 1.05, "fastest in int8": 1.5}
        | {"quantized": 0.9, "memory": 1.1},
    ),
    "wan": Workload(
        title="Wan blocks, 1,024 tokens",
        build=models.wan_blocks,
        call=lambda model, *inputs: model(*inputs).sample,
        inputs=lambda height, width: (
            torch.randn(1, 16, 4, height, width),
            torch.tensor([500]),
            torch.randn(1, 128, 4096),
        ),
        size=(32, 32),
        bfloat16_inputs=3,
        small_side=4,
        targets={},
    ),
    "wan-decode": Workload(
        title="Wan autoencoder decode, 2x16x16 latent",
        build=models.wan_vae,
        call=lambda model, latent: model.decode(latent).sample,
        inputs=lambda height, width: (torch.randn(1, 16, 2, height, width),),
        size=(16, 16),
        memory_side=16,
        bfloat16_inputs=1,
        targets={"fastest": 2.5, "fastest in bfloat16": 1.5, "memory": 1.1},
    ),
    "unet": Workload(
        title="Small UNet, batch 2, 16x16 latent",
        build=models.unet,
        call=lambda model, *inputs: model(*inputs).sample,
        inputs=models.unet_inputs,
        size=(16, 16),
        rounds=10,
        burst=20,
        new_sizes=((12, 20), (15, 17)),  # the same upsampling path, then the other
        restart_size=(20, 12),
        processes=5,
        eager_calls=11,
        tours_sizes=True,
        targets={"eager": 1.5, "torch.compile": 1.1, "first": 5, "second": 2.5, "recorded": 2.5},
    ),
}
