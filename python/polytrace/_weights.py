"""Fills a model from a checkpoint in any of the common layouts."""

import os
from typing import TypeVar

import torch

from . import _C
from ._sharded_layers import cuts_in

_Module = TypeVar("_Module", bound=torch.nn.Module)


def load_weights(model: _Module, path: str | os.PathLike[str]) -> _Module:
    """Fills an autoencoder from a safetensors file, in place, and returns it.

    The file may use diffusers' names, the original ones of Stable Diffusion and FLUX, or Flax's.
    Parameters keep their types and devices, and a sharded model takes only its share. A file that
    is damaged or does not fit raises `ValueError`, and leaves the model untouched.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, such as pipeline.vae, not {type(model).__name__}"
        )
    cuts = cuts_in(model)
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
        targets.append((name, tensor, [(c.axis, c.rank, c.ranks) for c in cuts.get(name, ())]))
    _C.load_weights(targets, os.fsencode(os.path.expanduser(path)))
    return model
