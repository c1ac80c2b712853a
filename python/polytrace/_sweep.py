"""Takes a model through the sizes that matter, which polytrace finds by itself."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch.utils import _pytree

from . import _C
from ._inputs import Inputs, Range, Size
from ._parts import Installation, is_autoencoder, is_function
from ._wrapper import Options, Wrapper

_Tensors = list[torch.Tensor]
_Run = Callable[[_Tensors], _Tensors]


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """How a subject compares with the plain model. Print it for the whole story."""

    crashes: list[Size]
    wrong: list[Size]
    """The subject runs, and gives another result than the model."""
    safe_size: Size | None
    """Of `check`: a plain trace taken at this size serves them all."""
    text: str = dataclasses.field(repr=False)
    not_replayed: list[Size] = dataclasses.field(default_factory=list)
    """The wrapped model ran eagerly, so nothing was tested."""
    rejected: list[Size] = dataclasses.field(default_factory=list)
    """The model itself fails."""
    sizes: list[Size] = dataclasses.field(default_factory=list, repr=False)
    """All that were tried."""

    def __str__(self) -> str:
        return self.text

    def assert_ok(self) -> None:
        """Raises `AssertionError`, with the whole report, if a size fails or was not replayed."""
        if self.crashes or self.wrong or self.not_replayed:
            raise AssertionError(self.text)


def warm(
    model: object,
    inputs: Callable[..., Any],
    sizes: Iterable[Size] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
) -> dict[Size, str]:
    """Records what a wrapped model needs, and returns the sizes left without, each with its reason.

    Args:
        inputs: Takes a height, a width or other integers, and returns the arguments: a tuple, a
            dict of keywords or one tensor. For an autoencoder they are those of `decode`, and
            `encode` is warmed on images like the decoded ones.
        sizes: Tuples of those integers. Without them polytrace explores: it runs the smallest size
            that no guards admit, until there is none.
        ranges: For a parameter of `inputs`, `(first, last)`, a range, a set or one integer. The
            default is 8 to 256 for a side, and 1 to four times its own default for any other.
    """
    given = Inputs(inputs, sizes, ranges)
    engines = engines_of(model)
    if not engines and not _C.is_disabled():
        raise ValueError("the model is not wrapped: call polytrace.wrap first")
    return warm_engines(engines, given, for_one_file=False) if engines else {}


def sweep(
    model: object,
    inputs: Callable[..., Any],
    sizes: Iterable[Size] | None = None,
    subject: Callable[..., Any] | None = None,
    *,
    ranges: Mapping[str, Range] | None = None,
) -> CheckReport:
    """Holds a subject against the plain model, at each branch and on both sides of each boundary.

    The default subject is the wrapped model, which has to be replayed at every size. A model that
    is not wrapped is so for the length of the sweep. The other arguments are those of `warm`.
    """
    given = Inputs(inputs, sizes, ranges)
    if subject is None:
        with wrapped_for_now(model) as wrapped:
            entry, engines = entry_of(wrapped), list(engines_of(wrapped).values())
            example = examples_of(given, entry, entry, numbers=True)
            return CheckReport(**_C.sweep(example, given, scout_of(entry), None, engines))
    if not callable(subject):
        raise TypeError(f"subject must be callable, not {type(subject).__name__}")
    entry = entry_of(model)
    tested = getattr(subject, "decode", subject) if is_autoencoder(model) else subject
    # TorchScript's interpreter pins every size, so its branches cannot be found.
    has_code = not (is_script(subject) or takes_only_tensors(subject))
    example = examples_of(given, entry, tested, takes_only_tensors(subject), numbers=has_code)
    subject_scout = scout_of(tested) if has_code else None
    return CheckReport(**_C.sweep(example, given, scout_of(entry), subject_scout, []))


def is_script(model: object) -> bool:
    return isinstance(model, torch._C.ScriptMethod | torch._C.ScriptFunction) or isinstance(
        getattr(model, "_c", None), torch._C.ScriptModule
    )


def takes_only_tensors(subject: Any) -> bool:
    """Whether it is an export, which takes a call's tensors in order and has the rest fixed."""
    if isinstance(subject, torch.nn.Module) and is_script(subject):
        return str(cast(Any, subject)._c._type()).startswith("__torch__.polytrace.")
    return isinstance(getattr(subject, "_file", None), _C.Loaded)


def entry_of(model: Any) -> Callable[..., Any]:
    """What `inputs` gives the arguments of."""
    engines_of(model)  # refuses what is no model
    return cast(Callable[..., Any], model.decode if is_autoencoder(model) else model)


def scout_of(entry: Callable[..., Any]) -> _C.Engine:
    """A strict engine of its own, so that exploring leaves no mark on the user's."""
    return cast(_C.Engine, _private_wrapper(entry, Options(strict=True, cache_dir=b"")).engine)


def _private_wrapper(function: Callable[..., Any], options: Options) -> Wrapper:
    if isinstance(function, Wrapper):
        return Wrapper(function.target, function.name, options)
    return Wrapper(function, getattr(function, "__qualname__", type(function).__name__), options)


@contextlib.contextmanager
def wrapped_for_now(model: Any) -> Iterator[Any]:
    """The model as it is if it is wrapped, and otherwise wrapped without a disk cache."""
    if engines_of(model):
        yield model
    elif isinstance(model, torch.nn.Module):
        installation = Installation(model, Options(cache_dir=b""))
        if not installation.wrappers:
            raise ValueError("the model needs a plain `__dict__` that no other object shares")
        try:
            yield model
        finally:
            installation.remove()
    else:
        yield _private_wrapper(model, Options(cache_dir=b""))


def engines_of(model: object) -> dict[str, _C.Engine]:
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


class _NoImageError(ValueError):
    pass


def warm_engines(
    engines: dict[str, _C.Engine], inputs: Inputs, for_one_file: bool
) -> dict[Size, str]:
    if len(engines) == 1:
        return _C.warm(next(iter(engines.values())), inputs, for_one_file)
    decode = engines["decode"]
    holes = _C.warm(decode, inputs, for_one_file)
    blank_result = _C.blank_result_of(decode)

    def image(*size: int) -> torch.Tensor:
        call = inputs(*size)
        if (blank := blank_result(call)) is not None:
            return cast(torch.Tensor, blank)
        if inputs.sizes is None:
            raise _NoImageError("decode has no specialization for it")
        return next(_tensors_in(decode.call(*call), set()))

    images = copy.copy(inputs)
    images.function, images.parameters = image, []
    with contextlib.suppress(_NoImageError):
        return _C.warm(engines["encode"], images, for_one_file) | holes
    return holes


def examples_of(
    inputs: Inputs,
    model: Callable[..., Any] | None,
    subject: Callable[..., Any] | None,
    subject_takes_only_tensors: bool = False,
    numbers: bool = False,
) -> Callable[..., tuple[_Tensors, _Run | None, _Run | None]]:
    """From a size to the tensors of its call, and the two as functions of such tensors.

    With `numbers` their results include numbers and arrays, which TorchScript does not return.
    """

    def example(*size: int) -> tuple[_Tensors, _Run | None, _Run | None]:
        leaves, nesting = _pytree.tree_flatten(inputs(*size))

        def run_of(function: Callable[..., Any] | None, takes_only_tensors: bool) -> _Run | None:
            if function is None:
                return None

            def run(tensors: _Tensors) -> _Tensors:
                if takes_only_tensors:
                    return list(_tensors_in(function(*dict.fromkeys(tensors)), set()))
                given = iter(tensors)
                filled = [next(given) if torch.is_tensor(leaf) else _fresh(leaf) for leaf in leaves]
                args, kwargs = _pytree.tree_unflatten(filled, nesting)
                return list(_tensors_in(function(*args, **kwargs), set(), numbers))

            return run

        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        return tensors, run_of(model, False), run_of(subject, subject_takes_only_tensors)

    return example


def _fresh(leaf: object) -> object:
    """Each run draws the same numbers."""
    return leaf.clone_state() if isinstance(leaf, torch.Generator) else leaf


def _tensors_in(result: object, seen: set[int], numbers: bool = False) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif numbers and (isinstance(result, int | float | complex) or hasattr(result, "__array__")):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # no tensor can hold it
            yield torch.tensor(result)
    elif id(result) not in seen and not callable(result):
        seen.add(id(result))
        items = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
        if not items and dataclasses.is_dataclass(result):  # one with slots
            items = {f.name: getattr(result, f.name) for f in dataclasses.fields(result)}
        if numbers and type(result) is dict:
            items = dict(sorted(result.items(), key=lambda item: repr(item[0])))
        for item in result if isinstance(result, tuple | list) else items.values():
            yield from _tensors_in(item, seen, numbers)
