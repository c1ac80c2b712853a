"""A shape-polymorphic JIT for PyTorch: eager's result at every size and after every change."""

import dataclasses
import os
from typing import Any, Literal, TypeVar, cast

import torch.fx.experimental.sym_node

from . import _compatibility  # noqa: F401  must come before the extension is loaded

# isort: split
from . import _C
from ._C import FallbackError, VerificationError
from ._parts import Installation, installations_in, is_function, parts_of
from ._report import Stats, explain, stats
from ._sharding import shard
from ._sweep import CheckReport, sweep, warm
from ._torchscript import Loaded, check, export, load, trace
from ._weights import load_weights
from ._wrapper import Options, Wrapper

__all__ = [
    "CheckReport",
    "FallbackError",
    "Loaded",
    "Stats",
    "VerificationError",
    "check",
    "explain",
    "export",
    "load",
    "load_weights",
    "shard",
    "stats",
    "sweep",
    "trace",
    "unwrap",
    "warm",
    "wrap",
]

_Model = TypeVar("_Model")


def wrap(
    model: _Model,
    *,
    confirm: bool | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    exact: bool | None = None,
    cache_dir: str | os.PathLike[str] | Literal[False] | None = None,
    fast_cuda: bool | None = None,
    precision: Literal["full", "fp8", "int8"] | None = None,
) -> _Model:
    """Makes a module or a pipeline replay its calls, in place, and returns it.

    A function cannot be changed in place, so for one the result is a new callable. Wrapping again
    changes only the options that are given.

    Args:
        confirm: Watch the model once at each new size (the default). With False, the guards alone
            admit a new size, which is replayed at once.
        strict: Raise `FallbackError` in place of running eagerly.
        verify: Run eagerly after each replay too, and raise `VerificationError` on a difference.
        exact: Use only the rewrites that keep results equal to eager's bit for bit.
        cache_dir: The disk cache's folder, or False for none. The default is
            `POLYTRACE_CACHE_DIR`, or else the XDG cache folder.
        fast_cuda: On CUDA tensors, use polytrace's own kernels and CUDA graphs.
        precision: With "fp8" or "int8", replays round the operands of linear layers to 8 bits. A
            pipeline's text and image encoders are left out.
    """
    offered = {"confirm": confirm, "strict": strict, "verify": verify, "exact": exact}
    offered["fast_cuda"] = fast_cuda
    given: dict[str, Any] = {name: value for name, value in offered.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if cache_dir is not None:
        given["cache_dir"] = _folder_named(cache_dir)
    if precision is not None:
        given["precision"] = precision
    fresh = Options(**given)
    parts = [] if is_function(model) else parts_of(model)
    if _C.is_disabled():
        return model

    if is_function(model) and not isinstance(model, Wrapper):
        name = getattr(model, "__qualname__", type(model).__name__)
        return cast(_Model, Wrapper(cast(Any, model), name, fresh))

    # Nothing is changed until every combination of old and new options has been accepted.
    changes: dict[Wrapper, Options] = {}
    if isinstance(model, Wrapper):
        changes[model] = dataclasses.replace(model.options, **given)
    unwrapped = {}
    for part in parts:
        own = {key: value for key, value in given.items() if _applies(key, part, model)}
        if installed := Installation.of(part):
            changes |= {w: dataclasses.replace(w.options, **own) for w in installed.wrappers}
        else:
            unwrapped[part] = Options(**own)
    for part, options in unwrapped.items():
        Installation(part, options)
    for wrapper, options in changes.items():
        if options != wrapper.options or wrapper.engine is None:
            wrapper.configure(options)
    return model


def _applies(option: str, part: torch.nn.Module, model: Any) -> bool:
    """A pipeline's encoders run once for each image, so 8 bits would cost them only accuracy."""
    if option != "precision" or part is model:
        return True
    prefixes = ("text_encoder", "image_encoder")
    return not any(part is v and k.startswith(prefixes) for k, v in model.components.items())


def _folder_named(cache_dir: object) -> bytes:
    if cache_dir is False or cache_dir == "off":
        return b""
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a path or False, not {cache_dir!r}")
    if cache_dir == "" or "\0" in os.fsdecode(cache_dir):
        raise ValueError(f"cache_dir={cache_dir!r} names no folder; False turns the disk cache off")
    return os.fsencode(os.path.abspath(os.path.expanduser(cache_dir)))


def unwrap(model: _Model) -> _Model:
    """Undoes `wrap`, for the model and all of its parts, and returns the plain model."""
    if isinstance(model, Wrapper):
        model.engine = None
        return cast(_Model, model.target)
    if not is_function(model):
        for installation in list(installations_in(model)):
            installation.remove()
    return model
