"""TorchScript that is right at every size it accepts, and a check for plain traces."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from . import _C
from ._inputs import Inputs, Range, Size
from ._sweep import (
    CheckReport,
    engines_of,
    entry_of,
    examples_of,
    is_script,
    scout_of,
    warm_engines,
    wrapped_for_now,
)


def export(
    model: object,
    path: str | os.PathLike[str],
    inputs: Callable[..., Any] | None = None,
    sizes: Iterable[Size] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
) -> dict[Size, str]:
    """Writes a TorchScript file with every specialization of the model's present state.

    Given `inputs` it warms first, fails if a size falls back, and returns what `warm` does.
    Arguments other than tensors are fixed in the file: those of `inputs`, or of the latest call.
    """
    if inputs is None and (sizes is not None or ranges is not None):
        raise ValueError("sizes and ranges need inputs")
    file = os.fsencode(path)
    with _warmed(model, None if inputs is None else Inputs(inputs, sizes, ranges)) as warmed:
        methods, holes = warmed
        _C.export(methods, file)
    return holes


def trace(
    model: object,
    inputs: Callable[..., Any],
    sizes: Iterable[Size] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
) -> Any:
    """What `export` would write, as a `ScriptModule` that shares the model's weights."""
    from torch.jit._recursive import wrap_cpp_module

    with _warmed(model, Inputs(inputs, sizes, ranges)) as (methods, _):
        module = wrap_cpp_module(_C.module_of(methods))
    for name, _ in methods:
        vars(module)[name] = _BrieflyRefusing(module._c._get_method(name))
    return module


class _BrieflyRefusing:
    """A script method whose refusal of a size comes without TorchScript's traceback."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._method(*args, **kwargs)
        except torch.jit.Error as error:
            refusal = str(error).rpartition("RuntimeError: ")[2].strip()
        raise torch.jit.Error(refusal)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_method"), name)


@contextlib.contextmanager
def _warmed(
    model: object, inputs: Inputs | None
) -> Iterator[tuple[list[tuple[str, _C.Engine]], dict[Size, str]]]:
    if isinstance(model, torch.nn.Module) and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError("the model's own forward hooks would be missing from the file")
    if isinstance(model, torch.nn.Module) and type(model).__call__ is not torch.nn.Module.__call__:
        raise ValueError("the model's own __call__ would be missing from the file")
    if inputs is None and not engines_of(model):
        raise ValueError("the model is not wrapped, so export needs inputs")
    with wrapped_for_now(model) as wrapped:
        engines = engines_of(wrapped)
        holes = {} if inputs is None else warm_engines(engines, inputs, for_one_file=True)
        yield list(engines.items()), holes


class Loaded:
    """A file that `load` has opened. It has the file's methods, and calling it runs `forward`."""

    def __init__(self, file: _C.Loaded) -> None:
        self._file = file
        self._signatures = {
            method: inspect.Signature(
                [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
            )
            for method, names in file.parameters().items()
        }

    def __call__(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        methods = vars(self).get("_signatures", {})
        if method not in methods:
            raise AttributeError(f"the file has no method {method}; it has {', '.join(methods)}")
        return functools.partial(self._run, method)

    def _run(self, method: str, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        given = self._signatures[method].bind(*args, **kwargs).arguments
        for name, value in given.items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        return self._file.run(method, list(given.values()))


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    exact: bool = False,
    fast_cuda: bool = False,
) -> Loaded:
    """Opens an export or a saved guarded trace, to run it on polytrace's kernels.

    `device` moves its weights, and the other options are those of `wrap`.
    """
    place = None if device is None else str(torch.device(device))
    return Loaded(_C.Loaded(os.fsencode(path), place, exact, fast_cuda))


def check(
    model: Any,
    inputs: Callable[..., Any],
    sizes: Iterable[Size] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
) -> CheckReport:
    """A `sweep` of the plain `torch.jit.trace` taken at the first size, in forked processes.

    TorchScript needs `sizes`. It is run as it is, which finds crashes alone.
    """
    given = Inputs(inputs, sizes, ranges)
    if not is_script(model):
        entry = entry_of(model)
        return CheckReport(**_C.check(examples_of(given, entry, None), given, scout_of(entry)))
    if sizes is None:
        raise ValueError(
            "TorchScript's branches cannot be explored: give sizes, or sweep the original model "
            "with this one as the subject"
        )
    return CheckReport(**_C.check(examples_of(given, None, model), given, None))
