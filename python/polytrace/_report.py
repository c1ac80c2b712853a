"""What became of a wrapped model's calls."""

import dataclasses

from . import _C
from ._parts import wrappers_in
from ._torchscript import Loaded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """What became of a model's calls. Each counts as exactly one of the first five."""

    replays: int
    """Ran a graph, and none of the model's Python."""
    confirmations: int
    """Ran the model, and found that a known graph fits or that the model was setting itself up."""
    recordings: int
    """Ran the model, and learned a new specialization."""
    fallbacks: int
    """Ran the model, and kept nothing."""
    partial: int = 0
    """Ran the model, while some of its submodules were replayed."""
    graphs: int
    """Distinct graphs held."""
    disk_hits: int
    """Specializations taken from the disk cache."""


def _engines_in(model: object) -> list[_C.Engine]:
    return [wrapper.engine for wrapper in wrappers_in(model) if wrapper.engine is not None]


def stats(model: object) -> Stats:
    """The counts of the model's calls, summed over its wrapped parts."""
    if isinstance(model, Loaded):
        return Stats(**model._file.counts())
    engines = _engines_in(model)
    counts = [engine.counts() for engine in engines]
    replays, confirmations, recordings, fallbacks, partial, disk_hits = (
        sum(count[i] for count in counts) for i in range(6)
    )
    return Stats(
        replays=replays,
        confirmations=confirmations,
        recordings=recordings,
        fallbacks=fallbacks,
        partial=partial,
        graphs=len({graph for engine in engines for graph in engine.graphs()}),
        disk_hits=disk_hits,
    )


def explain(model: object, *, full: bool = False, plans: bool = False) -> str:
    """For each wrapped part, the share of its time that was replayed and what cost the rest.

    With `full`, every cause, and each specialization with its guards. With `plans`, also the
    operations that a replay of each specialization's latest call runs.
    """
    if isinstance(model, Loaded):
        return model._file.explain(bool(plans), bool(full))
    engines = _engines_in(model)
    if not engines:
        return "POLYTRACE_DISABLE is set\n" if _C.is_disabled() else "The model is not wrapped\n"
    engines.sort(key=lambda engine: not any(engine.counts()))
    return "".join(engine.explain(bool(plans), bool(full)) for engine in engines)
