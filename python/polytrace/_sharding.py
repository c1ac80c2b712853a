"""Splits a model's parameters over the ranks of torch.distributed."""

import collections
import math
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh

from . import _C
from ._partition_spec import Placement, Spec, entries_of
from ._sharded_layers import (
    SHARDED_CLASSES,
    Cut,
    ShardedLayer,
    groups_of_this_process,
    sharded_layers_in,
    share_of,
)
from ._split_parameter import retire
from ._wrapper import ClassMethod, Wrapper

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Module = TypeVar("_Module", bound=nn.Module)


def shard(model: _Module, spec: Spec, mesh: "DeviceMesh | ProcessGroup | None" = None) -> _Module:
    """Keeps only this rank's share of the parameters, in place, and returns the model.

    Every rank shards the same weights, and then makes the same calls with the same inputs. Each
    gets the whole result, or `RuntimeError` if their weights or inputs differ. A spec that does not
    fit raises `ValueError` before anything changes.

    Args:
        spec: A JSON file or a dict from parameters' names, in any layout, to the mesh axis that
            splits each of their axes: `"decoder.conv_in.kernel": "(None, None, None, 'mp')"`.
        mesh: A `DeviceMesh` with the spec's axis names, or a process group if the spec names only
            one. The default is the group of all ranks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, such as pipeline.vae, not {type(model).__name__}"
        )
    if sharded_layers_in(model):
        raise ValueError("the model is already sharded")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    entries = entries_of(spec, {name: tensor.dim() for name, tensor in parameters.items()})
    groups = _groups_by_axis(mesh, list(entries.values()))
    uses = collections.Counter(map(id, parameters.values()))

    shares = []
    for name, entry in entries.items():
        if not any(entry.axes):
            continue
        path, _, own_name = name.rpartition(".")
        layer, parameter = model.get_submodule(path), parameters[name]
        _check_layer(entry, layer, own_name)
        if isinstance(model.get_submodule(path.rpartition(".")[0]), nn.TransformerEncoderLayer):
            raise entry.error("splits a layer that TransformerEncoderLayer reads without calling")
        if uses[id(parameter)] > 1:
            raise entry.error("splits a parameter that the model has under several names")
        if cuts := _cuts_of(entry, parameter, groups):
            shares.append((path, layer, own_name, cuts, _copy_of_share(parameter, cuts)))

    used = {cut.group for _, _, _, cuts, _ in shares for cut in cuts}
    groups_of_this_process.update(used)
    names = (group.group_name for group in groups.values())
    model_groups = tuple(name for name in names if name in used)
    for path, layer, own_name, cuts, share in shares:
        if not isinstance(layer, ShardedLayer):
            _make_sharded(layer, path or type(layer).__name__, model_groups)
        whole = parameters[f"{path}.{own_name}" if path else own_name]
        cast(ShardedLayer, layer).keep_share(own_name, share, cuts)
        retire(whole, f"{layer.sharded_name}.{own_name}")
    return model


def _make_sharded(layer: nn.Module, name: str, groups: tuple[str, ...]) -> None:
    digests = {
        own_name: "" if parameter.is_meta else _C.digest_of(parameter)
        for own_name, parameter in layer.named_parameters(recurse=False)
    }
    layer.__class__ = SHARDED_CLASSES[type(layer)]
    vars(layer).update(sharded_name=name, model_groups=groups, digests=digests)


def _groups_by_axis(mesh: object, entries: list[Placement]) -> "dict[str, ProcessGroup]":
    if not distributed.is_initialized():
        raise RuntimeError(
            "sharding needs torch.distributed: start with torchrun and call init_process_group"
        )
    if isinstance(mesh, DeviceMesh):
        if mesh.get_coordinate() is None:
            raise ValueError("this rank is not in the mesh")
        if mesh.mesh_dim_names:
            return {name: mesh.get_group(name) for name in mesh.mesh_dim_names}
        if mesh.ndim > 1:
            raise ValueError("a mesh with several axes needs mesh_dim_names")
        mesh = mesh.get_group()
    group = distributed.group.WORLD if mesh is None else mesh
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"mesh must be a DeviceMesh or a process group of this rank, not {mesh!r}")
    # The odd one out is then the entry that gets named.
    names = collections.Counter(name for entry in entries for axis in entry.axes for name in axis)
    return {name: group for name, _ in names.most_common(1)}


def _check_layer(entry: Placement, layer: nn.Module, name: str) -> None:
    if type(layer) not in SHARDED_CLASSES or name not in ("weight", "bias"):
        known = ", ".join(cls.__name__ for cls in SHARDED_CLASSES)
        raise entry.error(
            f"splits {type(layer).__name__}.{name}; only the weights and biases of {known} can be"
        )
    forward = vars(layer).get("forward")
    if forward and not (isinstance(forward, Wrapper) and isinstance(forward.target, ClassMethod)):
        raise entry.error("splits a layer whose forward has been replaced, as offloading does")
    if type(layer.get_parameter(name)) is not nn.Parameter:
        raise entry.error("splits a parameter that is not a plain tensor")


def _cuts_of(
    entry: Placement, parameter: torch.Tensor, groups: "dict[str, ProcessGroup]"
) -> tuple[Cut, ...]:
    names = [name for axis in entry.axes for name in axis]
    for name in names:
        if name not in groups:
            raise entry.error(f"names the axis {name!r}, and the mesh has only {list(groups)}")
        if names.count(name) > 1:
            raise entry.error(f"names the axis {name!r} twice")
    for size, axis in zip(parameter.shape, entry.axes, strict=False):
        ranks = math.prod(groups[name].size() for name in axis)
        if size % ranks:
            raise entry.error(f"splits an axis of {size}, which does not divide by {ranks} ranks")
    return tuple(
        Cut(index, groups[name].group_name, groups[name].rank(), groups[name].size())
        for index, axis in enumerate(entry.axes)
        for name in axis
        if groups[name].size() > 1
    )


def _copy_of_share(parameter: torch.Tensor, cuts: tuple[Cut, ...]) -> nn.Parameter:
    with torch.inference_mode(parameter.is_inference()):
        share = parameter.detach()
        for cut in cuts:
            share = share_of(share, [cut], cut.axis)
        kept = nn.Parameter(share.clone(), parameter.requires_grad)
    vars(kept).update(vars(parameter))
    return kept
