"""Fills a model from a checkpoint in any of the common layouts."""

import os
from typing import TypeVar

import torch

from . import _C
from ._sharded_layers import sharded_layers_in

_Module = TypeVar("_Module", bound=torch.nn.Module)


def load_weights(model: _Module, path: str | os.PathLike[str]) -> _Module:
    """Fills an autoencoder from a safetensors checkpoint, in place, and returns it.

    `path` is a file, a sharded checkpoint's index or one of its shards, or a model's folder. It may
    use diffusers' names, the original ones of Stable Diffusion and FLUX, or Flax's. Parameters keep
    their types and devices, and a sharded model takes only its share. A checkpoint that is damaged,
    does not fit, or holds a value that the model's type cannot raises `ValueError`, and leaves the
    model untouched.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, such as pipeline.vae, not {type(model).__name__}"
        )
    places = {
        id(parameter): (layer, name)
        for layer in sharded_layers_in(model)
        for name, parameter in layer.named_parameters(recurse=False)
    }
    cuts = {key: layer.cuts.get(name, ()) for key, (layer, name) in places.items()}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    targets = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if id(tensor) not in own:
            raise ValueError(
                f"{name!r} in the model's state_dict is not one of its parameters or buffers, as "
                "when a hook makes copies, so loading it would change nothing"
            )
        own_cuts = [(cut.axis, cut.rank, cut.ranks) for cut in cuts.get(id(tensor), ())]
        targets.append((name, tensor, own_cuts, id(tensor) in places))
    digests = _C.load_weights(targets, os.fsencode(os.path.expanduser(path)))
    for (_, tensor, _, _), digest in zip(targets, digests, strict=True):
        if digest:
            layer, name = places[id(tensor)]
            layer.digests[name] = digest
    return model
