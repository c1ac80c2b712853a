"""Finds the parts of a model or a pipeline, and puts wrappers into them."""

import copy
import gc
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex, cast

import torch

from . import _C
from ._wrapper import ClassMethod, Options, Wrapper


class Attributes(dict[str, Any]):
    """The `__dict__` of a wrapped module, which lists only what the plain module has.

    A clone made by copying it thus runs its own methods, and not wrappers tied to the original.
    """

    __slots__ = ()

    def before_given_to(self, owner: object) -> None:
        """Called for `owner.__dict__ = self`, however that is spelled."""
        found = self.get("__getstate__")
        if isinstance(found, Installation):
            found.share_with(owner)

    def _plain(self) -> dict[str, Any]:
        return {name: value for name, value in dict.items(self) if not _is_addition(name, value)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._plain())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._plain())

    def __len__(self) -> int:
        return len(self._plain())

    def keys(self) -> Any:
        return self._plain().keys()

    def values(self) -> Any:
        return self._plain().values()

    def items(self) -> Any:
        return self._plain().items()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


_C.report_assignments_of(Attributes)


class Installation:
    """The wrappers of one module.

    It is stored as the module's `__getstate__`, which `copy` and `pickle` look up on the instance.
    A copy is thus a plain model, and a saved one loads without polytrace.
    """

    __slots__ = ("attributes", "model", "wrappers")

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.model = model
        self.wrappers: list[Wrapper] = []
        if not _has_own_dict(model):
            warnings.warn(
                f"{type(model).__name__} is not wrapped, since its `__dict__` is shared with "
                "another object or is no plain dict. Give it a copy first",
                stacklevel=3,
            )
            return
        attributes = self.attributes = vars(model)
        added: dict[str, Any] = {"__getstate__": self}
        for name in ("forward", "encode", "decode") if is_autoencoder(model) else ("forward",):
            # accelerate's hooks stay outside: they move weights, and reinstall this attribute.
            slot = "_old_forward" if name == "forward" and "_hf_hook" in attributes else name
            slot = slot if slot in attributes else name
            target = attributes.get(slot) or _method_of(model, name)
            added[slot] = Wrapper(target, f"{type(model).__name__}.{name}", options, model)
            self.wrappers.append(added[slot])
        for name, override in [
            ("_replicate_for_data_parallel", self._replicate),
            ("_apply", self._apply),
        ]:
            if name not in attributes or _is_override(attributes[name]):
                added[name] = override
        _C.set_class_of(attributes, Attributes)
        attributes.update(added)

    @staticmethod
    def of(model: torch.nn.Module) -> "Installation | None":
        found = vars(model).get("__getstate__")
        return found if isinstance(found, Installation) and found.wrappers else None

    def __call__(self) -> Any:
        state = type(self.model).__getstate__(self.model)
        return self._without_wrappers(state) if isinstance(state, dict) else state

    def __deepcopy__(self, memo: dict[int, Any]) -> "Installation":
        """For a model with a `__deepcopy__` of its own, whose copy gets the plain methods."""
        idle = memo[id(self)] = object.__new__(Installation)
        idle.model, idle.wrappers = copy.deepcopy(self.model, memo), []
        return idle

    def _replicate(self) -> torch.nn.Module:
        """DataParallel copies the attributes, and its replica must not run this model."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        replica.__dict__ = self._without_wrappers(vars(replica))
        return cast(torch.nn.Module, replica)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to` and its kin may replace the parameters, and the old ones must not be kept alive."""
        engines = [wrapper.engine for wrapper in self.wrappers if wrapper.engine]
        if torch.__future__.get_swap_module_params_on_conversion():
            for engine in engines:
                engine.release(all=True)  # swapping refuses a tensor that is held elsewhere
        try:
            return type(self.model)._apply(self.model, *args, **kwargs)
        finally:
            for engine in engines:
                engine.release(all=False)

    def remove(self) -> None:
        if self.attributes.get("__getstate__") is not self:
            return
        plain = self._without_wrappers(self.attributes)
        for name in dict.keys(self.attributes) - plain.keys():
            del self.attributes[name]
        self.attributes.update(plain)
        _C.set_class_of(self.attributes, dict)
        for wrapper in self.wrappers:
            wrapper.engine = None  # for whoever still holds it

    def share_with(self, other: object) -> None:
        """A wrapper cannot tell on which of two objects it was looked up, so both must be plain."""
        if other is self.model or not self.wrappers:
            return
        self.remove()
        warnings.warn(
            f"{type(self.model).__name__} is no longer wrapped, since another object now shares "
            "its `__dict__`. Give that one a copy instead",
            stacklevel=4,
        )

    def _without_wrappers(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        plain = {}
        for name, value in attributes.items():
            if not any(value is wrapper for wrapper in self.wrappers):
                if not _is_override(value):
                    plain[name] = value
            elif not (isinstance(value.target, ClassMethod) and value.target.name == name):
                plain[name] = value.__wrapped__
        return plain


def _has_own_dict(model: torch.nn.Module) -> bool:
    # Searching for its holders is slow, and there is nearly never another.
    holders = gc.get_referrers(vars(model)) if sys.getrefcount(vars(model)) > 2 else []
    return type(vars(model)) is dict and not any(
        holder is not model and getattr(holder, "__dict__", None) is vars(model)
        for holder in holders
    )


def _method_of(model: torch.nn.Module, name: str) -> Any:
    # A TorchScript module's methods are not on its class.
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    return getattr(model, name) if is_scripted else ClassMethod(model, name)


def _is_override(value: object) -> bool:
    return isinstance(
        value.__self__ if isinstance(value, types.MethodType) else value, Installation
    )


def _is_addition(name: str, value: object) -> bool:
    """Whether the plain module finds this attribute on its class."""
    if isinstance(value, Wrapper):
        return isinstance(value.target, ClassMethod) and value.target.name == name
    return _is_override(value)


def parts_of(model: object) -> list[torch.nn.Module]:
    """The module itself, or the modules that a pipeline runs."""
    if isinstance(model, torch.nn.Module):
        return [model]
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"expected a torch.nn.Module, a pipeline or a function, not {type(model).__name__}"
        )
    # A safety checker decides on its values, so it could never be replayed.
    return [
        part
        for name, part in components.items()
        if isinstance(part, torch.nn.Module) and name != "safety_checker"
    ]


def is_autoencoder(model: object) -> bool:
    return all(callable(getattr(type(model), name, None)) for name in ("encode", "decode"))


def is_function(model: object) -> bool:
    is_container = isinstance(model, torch.nn.Module | type) or hasattr(model, "components")
    return callable(model) and not is_container


def installations_in(model: object) -> Iterator[Installation]:
    modules = dict.fromkeys(module for part in parts_of(model) for module in part.modules())
    return filter(None, map(Installation.of, modules))


def wrappers_in(model: object) -> list[Wrapper]:
    if isinstance(model, Wrapper):
        return [model]
    if is_function(model):
        return []
    return [wrapper for found in installations_in(model) for wrapper in found.wrappers]
