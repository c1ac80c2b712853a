"""Layers that hold a share of their parameters, and take and give whole activations.

Gathering after each product, rather than before the next, leaves normalization, SiLU and upsampling
next to the convolution that they are folded into, and the model's own code sees its usual shapes.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _C  # noqa: F401  registers the operator

# Looked up here, since the first lookup changes state that a watched call would see.
_all_gather = torch.ops.polytrace.all_gather.default


@dataclasses.dataclass(frozen=True)
class Cut:
    """A parameter's axis is split evenly over a process group."""

    axis: int
    group: str  # its name, so that the layer can be copied and its calls taped
    rank: int
    ranks: int


# A forked child shares its parent's sockets, and has none of the threads that serve them.
groups_of_this_process: set[str] = set()
os.register_at_fork(after_in_child=groups_of_this_process.clear)


def share_of(whole: Tensor, cuts: Sequence[Cut], dim: int) -> Tensor:
    for cut in cuts:
        whole = whole.unflatten(dim, (cut.ranks, -1)).select(dim, cut.rank)
    return whole


class ShardedLayer(nn.Module):
    weight: Any
    bias: Any  # which may be None
    sharded_name: str
    # By parameter, the coarsest first. An adapter builds its own layers from the class of the one
    # that it adapts, and those stay whole.
    cuts: Mapping[str, tuple[Cut, ...]] = {}

    def _gather(self, share: Tensor, cuts: Sequence[Cut], dim: int) -> Tensor:
        for cut in reversed(cuts):
            if torch._C._is_tracing():
                raise RuntimeError("a sharded model cannot be traced: trace it before sharding")
            if cut.group not in groups_of_this_process:
                raise RuntimeError("a sharded model runs only in the process that sharded it")
            share = _all_gather(share, dim, cut.group, cut.rank, cut.ranks, self.sharded_name)
        return share

    def _cuts_along(self, name: str, axis: int) -> tuple[Cut, ...]:
        return tuple(cut for cut in self.cuts.get(name, ()) if cut.axis == axis)

    def _whole(self, name: str) -> Tensor:
        parameter: Tensor = getattr(self, name)
        for axis in (0, 1):
            parameter = self._gather(parameter, self._cuts_along(name, axis), axis)
        return parameter

    def _whole_pair(self) -> tuple[Tensor, Tensor | None]:
        """A norm's weight and bias, in one exchange if they are split alike."""
        cuts = self.cuts.get("weight")
        if (
            self.bias is None
            or cuts is None
            or cuts != self.cuts.get("bias")
            or self.bias.dim() > 1
        ):
            return self._whole("weight"), self._whole("bias")
        weight, bias = self._gather(torch.stack([self.weight, self.bias]), cuts, 1).unbind()
        return weight, bias

    def _multiply(
        self, product: Callable[[Tensor, Tensor, Tensor | None], Tensor], input: Tensor, dim: int
    ) -> Tensor:
        """Computes this rank's share of a product whose channels lie along `dim`."""
        outputs, inputs = self._cuts_along("weight", 0), self._cuts_along("weight", 1)
        bias = self.bias
        if bias is not None and self._cuts_along("bias", 0) != outputs:
            bias = share_of(self._whole("bias"), outputs, 0)
        if any(cut.rank for cut in inputs):
            bias = None  # one of the partial sums has it
        share = product(share_of(input, inputs, dim), self.weight, bias)
        if inputs:
            terms = self._gather(share, inputs, dim).chunk(math.prod(c.ranks for c in inputs), dim)
            share = functools.reduce(torch.add, terms)  # `sum` would lose the memory format
        return self._gather(share, outputs, dim)


class ShardedLinear(ShardedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(functional.linear, input, input.dim() - 1)


class _ShardedConvolution(ShardedLayer, nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        if self.groups > 1:
            return self._conv_forward(input, self._whole("weight"), self._whole("bias"))
        return self._multiply(self._conv_forward, input, input.dim() - len(self.kernel_size) - 1)


class ShardedConv1d(_ShardedConvolution, nn.Conv1d):
    pass


class ShardedConv2d(_ShardedConvolution, nn.Conv2d):
    pass


class ShardedConv3d(_ShardedConvolution, nn.Conv3d):
    pass


# A norm gathers its two vectors. Gathering its result would double the traffic to save one sweep.
class ShardedGroupNorm(ShardedLayer, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._whole_pair()
        return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


class ShardedLayerNorm(ShardedLayer, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._whole_pair()
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


SHARDED_CLASSES: dict[type, type[ShardedLayer]] = {
    nn.Linear: ShardedLinear,
    nn.Conv1d: ShardedConv1d,
    nn.Conv2d: ShardedConv2d,
    nn.Conv3d: ShardedConv3d,
    nn.GroupNorm: ShardedGroupNorm,
    nn.LayerNorm: ShardedLayerNorm,
}


def cuts_in(model: nn.Module) -> dict[str, tuple[Cut, ...]]:
    """By the names in the model's `state_dict`."""
    return {
        f"{path}.{name}" if path else name: cuts
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, ShardedLayer)
        for name, cuts in layer.cuts.items()
    }
