"""A shape-polymorphic JIT for PyTorch: eager's result at every size and after every change."""

import dataclasses
import os
from typing import Any, Literal, TypeVar, cast

import torch.fx.experimental.sym_node  # noqa: F401  gives torch.SymInt its operators

from . import _compatibility  # noqa: F401  must come before the extension is loaded

# isort: split
from . import _C
from ._C import FallbackError, VerificationError
from ._parts import Installation, installations_in, is_function, parts_of, wrappers_in
from ._torchscript import CheckReport, check, export, warm
from ._wrapper import Options, Wrapper

__all__ = [
    "CheckReport",
    "FallbackError",
    "Stats",
    "VerificationError",
    "check",
    "explain",
    "export",
    "stats",
    "unwrap",
    "warm",
    "wrap",
]

_Model = TypeVar("_Model")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """What became of a model's calls. Each counts as exactly one of the first four."""

    replays: int
    """Ran a graph, and none of the model's Python."""
    confirmations: int
    """Ran the model, and found that a known graph fits."""
    recordings: int
    """Ran the model, and learned a new specialization."""
    fallbacks: int
    """Ran the model, and kept nothing."""
    graphs: int
    """Distinct graphs held."""
    disk_hits: int
    """Specializations taken from the disk cache."""


def wrap(
    model: _Model,
    *,
    confirm: bool | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    exact: bool | None = None,
    cache_dir: str | os.PathLike[str] | Literal[False] | None = None,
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
    """
    offered = {"confirm": confirm, "strict": strict, "verify": verify, "exact": exact}
    given: dict[str, Any] = {name: value for name, value in offered.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if cache_dir is not None:
        given["cache_dir"] = _folder_named(cache_dir)
    parts = [] if is_function(model) else parts_of(model)
    if _C.is_disabled():
        return model

    wrappers: list[Wrapper] = [model] if isinstance(model, Wrapper) else []
    if is_function(model) and not wrappers:
        name = getattr(model, "__qualname__", type(model).__name__)
        return cast(_Model, Wrapper(cast(Any, model), name, Options(**given)))
    for part in parts:
        wrappers += (Installation.of(part) or Installation(part, Options(**given))).wrappers
    for wrapper in wrappers:
        options = dataclasses.replace(wrapper.options, **given)
        if options != wrapper.options or wrapper.engine is None:
            wrapper.configure(options)
    return model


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


def _engines_in(model: object) -> list[_C.Engine]:
    return [wrapper.engine for wrapper in wrappers_in(model) if wrapper.engine is not None]


def stats(model: object) -> Stats:
    """The counts of the model's calls, summed over its wrapped parts."""
    engines = _engines_in(model)
    counts = [engine.counts() for engine in engines]
    replays, confirmations, recordings, fallbacks, disk_hits = (
        sum(count[i] for count in counts) for i in range(5)
    )
    return Stats(
        replays=replays,
        confirmations=confirmations,
        recordings=recordings,
        fallbacks=fallbacks,
        graphs=len({graph for engine in engines for graph in engine.graphs()}),
        disk_hits=disk_hits,
    )


def explain(model: object) -> str:
    """Each specialization with its guards and hits, and why calls were recorded or fell back."""
    engines = _engines_in(model)
    if not engines:
        return "POLYTRACE_DISABLE is set\n" if _C.is_disabled() else "The model is not wrapped\n"
    called = [engine for engine in engines if any(engine.counts())]
    return "".join(engine.explain() for engine in called or engines)
