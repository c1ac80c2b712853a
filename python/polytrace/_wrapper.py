"""What stands in for a model's method once it is wrapped."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch

from . import _C


@dataclasses.dataclass(frozen=True)
class Options:
    confirm: bool = True
    strict: bool = False
    verify: bool = False
    exact: bool = False
    cache_dir: bytes | None = None  # None is the default folder, and empty is no folder
    fast_cuda: bool = False
    precision: str = "full"

    def __post_init__(self) -> None:
        if self.precision not in ("full", "fp8", "int8"):
            raise ValueError(f'precision must be "full", "fp8" or "int8", not {self.precision!r}')
        if self.exact and self.precision != "full":
            raise ValueError("exact=True keeps every bit of eager's result, which 8 bits cannot")


class ClassMethod:
    """Calls what the model's class has under a name now, so that a patched class counts."""

    __slots__ = ("model", "name")

    def __init__(self, model: object, name: str) -> None:
        self.model, self.name = model, name

    def _unbound(self) -> Any:
        cls = type(self.model)
        for ancestor in cls.__mro__:
            if self.name in ancestor.__dict__:
                return ancestor.__dict__[self.name]
        raise AttributeError(f"{cls.__name__} has no method {self.name}")

    def bound(self) -> Callable[..., Any]:
        found = self._unbound()
        return found.__get__(self.model, type(self.model)) if hasattr(found, "__get__") else found  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = self._unbound()
        if inspect.isfunction(found):  # PyTorch 2.11's compiler cannot trace the binding of one
            return found(self.model, *args, **kwargs)
        return self.bound()(*args, **kwargs)


class Wrapper:
    """A callable that replays `target` where it can. Its copies and pickles are the plain one."""

    __slots__ = ("__weakref__", "engine", "module", "name", "options", "target")

    def __init__(
        self,
        target: Callable[..., Any],
        name: str,
        options: Options,
        module: torch.nn.Module | None = None,
    ) -> None:
        self.target, self.name, self.module = target, name, module
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Starts afresh with these options."""
        plain = self.__wrapped__
        self.options = options
        self.engine: _C.Engine | None = _C.Engine(
            self.target, self.name, _source_of(plain), _parameters_of(plain), **vars(options)
        )
        if self.module is not None:
            is_method = getattr(plain, "__self__", None) is self.module
            self.engine.add_regions(self.module, self.name.endswith(".forward") and not is_method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.engine is None:
            return self.target(*args, **kwargs)
        return self.engine.call(args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.target.bound() if isinstance(self.target, ClassMethod) else self.target

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<polytrace wrapper of {self.name}>"


def _source_of(function: Callable[..., Any]) -> str:
    return _C.first_line_of(getattr(inspect.unwrap(function), "__code__", None))


def _parameters_of(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
