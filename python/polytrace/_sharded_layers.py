"""Layers that hold a share of their parameters, and take and give whole activations.

Gathering after each product, rather than before the next, leaves normalization, SiLU and upsampling
next to the convolution that they are folded into, and the model's own code sees its usual shapes.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _C  # noqa: F401  registers the operators
from ._split_parameter import SplitParameter

# Looked up here, since the first lookup changes state that a watched call would see.
_all_gather = torch.ops.polytrace.all_gather.default
_compare_ranks = torch.ops.polytrace.compare_ranks.default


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
    _needs_whole_calls = True  # so a model that has one is given no regions
    weight: Any
    bias: Any  # which may be None
    sharded_name: str
    model_groups: tuple[str, ...] = ()  # all that split the model, so that every rank raises
    digests: dict[str, str]  # of the whole parameters, or empty where those were never seen
    # By parameter, the coarsest first. An adapter builds its own layers from the class of the one
    # that it adapts, and those stay whole.
    cuts: Mapping[str, tuple[Cut, ...]] = {}
    whole_shapes: Mapping[str, tuple[int, ...]] = {}

    def keep_share(self, name: str, share: nn.Parameter, cuts: tuple[Cut, ...]) -> None:
        whole_shape = tuple(getattr(self, name).shape)
        self.whole_shapes = {**self.whole_shapes, name: whole_shape}
        self.cuts = {**self.cuts, name: cuts}
        self._parameters[name] = share
        self._prepare_stand_ins()

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in self.cuts or not isinstance(found, Tensor):
            return found
        # One for each type, since a layer may be cast back and forth in every call.
        stand_ins = vars(self).setdefault("_stand_ins", {})
        key = name, found.dtype, found.device
        if key not in stand_ins:
            full_name = f"{self.sharded_name}.{name}"
            stand_ins[key] = SplitParameter.of(
                self._parameters, name, self.whole_shapes[name], full_name
            )
        return stand_ins[key]

    def _prepare_stand_ins(self) -> None:
        """Making one during a call would be a change of state."""
        for name in self.cuts:
            getattr(self, name)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._prepare_stand_ins()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_stand_ins", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare_stand_ins()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for name in self.digests if self.cuts else ():
            if prefix + name in state_dict:
                self.digests[name] = ""

    def _share(self, name: str) -> Any:
        if name not in self.cuts:
            return getattr(self, name)
        share = self._parameters.get(name)
        shape = [] if share is None else list(share.shape)
        for cut in self.cuts[name]:
            shape = [size * cut.ranks if i == cut.axis else size for i, size in enumerate(shape)]
        if tuple(shape) != self.whole_shapes[name]:
            raise RuntimeError(
                f"{self.sharded_name}.{name} is split over the ranks of a sharded model, and has "
                "been replaced by something other than a share"
            )
        return share

    def _compare_ranks(self, device: torch.device, inputs: list[Tensor], dim: int = 0) -> None:
        """Comes before a call's gathers. Raises unless all share these inputs and the weights."""
        if not self.cuts:
            return
        if torch._C._is_tracing():
            raise RuntimeError("a sharded model cannot be traced: trace it before sharding")
        if not all(group in groups_of_this_process for group in self.model_groups):
            raise RuntimeError("a sharded model runs only in the process that sharded it")
        weights = " ".join(self.digests.values())
        _compare_ranks(inputs, dim, None, weights, self.model_groups, device, self.sharded_name)

    def _gather(self, share: Tensor, cuts: Sequence[Cut], dim: int) -> Tensor:
        for cut in reversed(cuts):
            share = _all_gather(share, dim, cut.group, cut.rank, cut.ranks, self.sharded_name)
        return share

    def _cuts_along(self, name: str, axis: int) -> tuple[Cut, ...]:
        return tuple(cut for cut in self.cuts.get(name, ()) if cut.axis == axis)

    def _whole(self, name: str) -> Tensor:
        parameter: Tensor = self._share(name)
        for axis in (0, 1):
            parameter = self._gather(parameter, self._cuts_along(name, axis), axis)
        return parameter

    def _whole_pair(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, in one exchange if they are vectors that are split alike."""
        self._compare_ranks(device, [])
        cuts, weight, bias = self.cuts.get("weight"), self._share("weight"), self._share("bias")
        if cuts is None or cuts != self.cuts.get("bias") or weight.dim() > 1:
            return self._whole("weight"), self._whole("bias")
        weight, bias = self._gather(torch.stack([weight, bias]), cuts, 1).unbind()
        return weight, bias

    def _multiply(
        self, product: Callable[[Tensor, Tensor, Tensor | None], Tensor], input: Tensor, dim: int
    ) -> Tensor:
        """Computes this rank's share of a product whose channels lie along `dim`."""
        outputs, inputs = self._cuts_along("weight", 0), self._cuts_along("weight", 1)
        self._compare_ranks(input.device, [input] if outputs or inputs else [], dim)
        bias = self._share("bias")
        if bias is not None and self._cuts_along("bias", 0) != outputs:
            bias = share_of(self._whole("bias"), outputs, 0)
        if any(cut.rank for cut in inputs):
            bias = None  # one of the partial sums has it
        share = product(share_of(input, inputs, dim), self._share("weight"), bias)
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
            return self._conv_forward(input, *self._whole_pair(input.device))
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
        weight, bias = self._whole_pair(input.device)
        return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


class ShardedLayerNorm(ShardedLayer, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._whole_pair(input.device)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


SHARDED_CLASSES: dict[type, type[ShardedLayer]] = {
    nn.Linear: ShardedLinear,
    nn.Conv1d: ShardedConv1d,
    nn.Conv2d: ShardedConv2d,
    nn.Conv3d: ShardedConv3d,
    nn.GroupNorm: ShardedGroupNorm,
    nn.LayerNorm: ShardedLayerNorm,
}


def sharded_layers_in(model: nn.Module) -> list[ShardedLayer]:
    return [layer for layer in model.modules() if isinstance(layer, ShardedLayer) and layer.cuts]
