"""TorchScript files that are right at every size they accept, and a check for plain traces."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree

from . import _C
from ._parts import Installation, is_autoencoder, is_function
from ._wrapper import Options, Wrapper

Size = tuple[int, int]
Inputs = Callable[[int, int], Any]
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_Tensors = list[torch.Tensor]


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """What a plain trace does at other sizes than its own. Print it for the whole story."""

    crashes: list[Size]
    wrong: list[Size]
    """The trace runs, and gives another result than the model."""
    safe_size: Size | None
    """A plain trace taken at this size serves them all."""
    text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.text

    def assert_ok(self) -> None:
        """Raises `AssertionError`, with the whole report, if any size fails."""
        if self.crashes or self.wrong:
            raise AssertionError(self.text)


def warm(model: object, inputs: Inputs, sizes: Iterable[Size]) -> dict[Size, str]:
    """Records what a wrapped model needs at `sizes`, and returns why each that fell back did.

    `inputs(height, width)` returns the arguments: a tuple, a dict of keywords or one tensor. For an
    autoencoder they are those of `decode`, and `encode` is warmed on the decoded images.
    """
    calls, checked = _calls_of(inputs), _sizes_in(sizes)
    engines = _engines_of(model)
    if not engines and not _C.is_disabled():
        raise ValueError("the model is not wrapped: call polytrace.wrap first")
    return _warm(engines, calls, checked, for_export=False) if engines else {}


def export(
    model: object,
    path: str | os.PathLike[str],
    inputs: Inputs | None = None,
    sizes: Iterable[Size] | None = None,
) -> None:
    """Writes a TorchScript file with every specialization of the model's present state.

    Given `inputs` and `sizes` it warms first, and fails if a size falls back. Arguments other than
    tensors are fixed in the file: they are those of `inputs`, or else of the latest call.
    """
    if (inputs is None) != (sizes is None):
        raise ValueError("inputs and sizes go together: give both or neither")
    if isinstance(model, torch.nn.Module) and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError("the model's own forward hooks would be missing from the file")
    if isinstance(model, torch.nn.Module) and type(model).__call__ is not torch.nn.Module.__call__:
        raise ValueError("the model's own __call__ would be missing from the file")
    if not _engines_of(model):
        if inputs is None:
            raise ValueError("the model is not wrapped, so export needs inputs and sizes")
        if not isinstance(model, torch.nn.Module):
            return export(_private_wrapper(model), path, inputs, sizes)
        installation = Installation(model, Options(cache_dir=b""))
        try:
            return export(model, path, inputs, sizes)
        finally:
            installation.remove()
    engines = _engines_of(model)
    if inputs is not None and sizes is not None:
        _warm(engines, _calls_of(inputs), _sizes_in(sizes), for_export=True)
    _C.export(list(engines.items()), os.fsencode(path))


def check(model: object, inputs: Inputs, sizes: Iterable[Size]) -> CheckReport:
    """Says what a plain `torch.jit.trace`, taken at the first size, would do at the others.

    The model may be wrapped or not, and runs only in forked processes. One that is already
    TorchScript is run as it is, which finds crashes alone.
    """
    calls, checked = _calls_of(inputs), _sizes_in(sizes)
    is_script = isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction)
    decodes = not is_script and is_autoencoder(model)
    wrapper = _private_wrapper(model.decode if decodes else model)  # type: ignore[attr-defined]

    def example(height: int, width: int) -> tuple[_Tensors, Callable[[_Tensors], _Tensors]]:
        leaves, nesting = _pytree.tree_flatten(calls(height, width))

        def run(tensors: _Tensors) -> _Tensors:
            given = iter(tensors)
            filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            args, kwargs = _pytree.tree_unflatten(filled, nesting)
            return list(_tensors_in(wrapper.target(*args, **kwargs), set()))

        return [leaf for leaf in leaves if torch.is_tensor(leaf)], run

    engine = None if is_script else wrapper.engine
    crashes, wrong, safe_size, text = _C.check(example, engine, calls, checked)
    return CheckReport(crashes, wrong, safe_size, text.decode(errors="replace"))


def _engines_of(model: object) -> dict[str, _C.Engine]:
    """The model's own, by the names of their methods."""
    if isinstance(model, Wrapper):
        wrappers = [model]
    elif isinstance(model, torch.nn.Module):
        installation = Installation.of(model)
        wrappers = installation.wrappers if installation else []
    elif is_function(model):
        wrappers = []
    else:
        raise TypeError(
            f"expected a torch.nn.Module or a function, not {type(model).__name__}; "
            "give the parts of a pipeline one by one"
        )
    names = [wrapper.name.rpartition(".")[2] for wrapper in wrappers]
    return {
        name if name in ("encode", "decode") else "forward": wrapper.engine
        for name, wrapper in zip(names, wrappers, strict=True)
        if wrapper.engine is not None
    }


def _private_wrapper(model: Any) -> Wrapper:
    if not callable(model):
        raise TypeError(f"expected a torch.nn.Module or a function, not {type(model).__name__}")
    name = getattr(model, "__qualname__", type(model).__name__)
    return Wrapper(model, name, Options(cache_dir=b""))


def _warm(
    engines: dict[str, _C.Engine],
    calls: Callable[[int, int], _Call],
    sizes: list[Size],
    for_export: bool,
) -> dict[Size, str]:
    if len(engines) == 1:
        return _C.warm(next(iter(engines.values())), calls, sizes, for_export)

    def images(height: int, width: int) -> _Call:
        return (next(_tensors_in(engines["decode"].call(*calls(height, width)), set())),), {}

    holes = _C.warm(engines["decode"], calls, sizes, for_export)
    return _C.warm(engines["encode"], images, sizes, for_export) | holes


def _calls_of(inputs: Inputs) -> Callable[[int, int], _Call]:
    if not callable(inputs):
        raise TypeError(
            f"inputs must be a function of height and width, not {type(inputs).__name__}"
        )

    def call_at(height: int, width: int) -> _Call:
        made = inputs(height, width)
        if isinstance(made, Mapping):
            return (), dict(made)
        return tuple(made) if isinstance(made, tuple | list) else (made,), {}

    return call_at


def _sizes_in(sizes: Iterable[Size]) -> list[Size]:
    checked = []
    for size in sizes:
        try:
            height, width = map(operator.index, size)
        except (TypeError, ValueError):
            raise TypeError(f"each size must be (height, width), not {size!r}") from None
        if not (0 < height < 2**31 and 0 < width < 2**31):
            raise ValueError(f"the size {size!r} is out of range")
        checked.append((height, width))
    if not checked:
        raise ValueError("sizes is empty")
    return list(dict.fromkeys(checked))


def _tensors_in(result: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif id(result) not in seen and not callable(result):
        seen.add(id(result))
        items = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
        if not items and dataclasses.is_dataclass(result):  # one with slots
            items = {f.name: getattr(result, f.name) for f in dataclasses.fields(result)}
        for item in result if isinstance(result, tuple | list) else items.values():
            yield from _tensors_in(item, seen)
