"""What code gets in place of a parameter of which this rank holds only a share."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree


def _error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is split over the ranks of a sharded model, so its values can be used only by "
        "calling its layer. Leave it out of the partition spec, or do this before sharding; this "
        "rank's share is in the state_dict"
    )


def _refuse_operation(
    cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> NoReturn:
    leaves = _pytree.tree_leaves((args, kwargs))
    raise _error(next(leaf for leaf in leaves if isinstance(leaf, cls)).full_name)


class SplitParameter(Tensor):
    """Has the whole's shape, type and device, and raises where its values are read or written.

    Gathering them instead would hang a rank that looks alone, and lose whatever it wrote.
    """

    _is_param = True  # makes it an instance of nn.Parameter
    # With this, a call that asks only for its shape, type or device can be replayed.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__ = classmethod(_refuse_operation)  # type: ignore[assignment]

    full_name: str
    # Where its layer keeps the share, which may be replaced.
    parameters: Mapping[str, Any]
    own_name: str

    @staticmethod
    def of(
        parameters: Mapping[str, Any], own_name: str, shape: Sequence[int], full_name: str
    ) -> "SplitParameter":
        share = parameters[own_name]
        whole: SplitParameter = Tensor._make_wrapper_subclass(
            SplitParameter, shape, dtype=share.dtype, device=share.device
        )
        vars(whole).update(parameters=parameters, own_name=own_name, full_name=full_name)
        return whole

    @property
    def _share(self) -> Any:
        return self.parameters[self.own_name]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _error(self.full_name)

    # These do not go through the dispatcher.
    tolist = numpy = data_ptr = untyped_storage = _refuse
    __reduce_ex__ = __deepcopy__ = __dlpack__ = _refuse
    data = property(_refuse, _refuse)

    def requires_grad_(self, mode: bool = True) -> "SplitParameter":
        self._share.requires_grad_(mode)
        return self

    @property
    def requires_grad(self) -> bool:
        return bool(self._share.requires_grad)

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self._share.requires_grad = mode

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.full_name}, a split parameter of {list(self.shape)} {self.dtype}>"


class _RetiredParameter(nn.Parameter):
    __torch_function__ = classmethod(_refuse_operation)


def retire(parameter: nn.Parameter, full_name: str) -> None:
    """Frees a parameter that has been split, and has it raise for whoever still holds it."""
    parameter.grad = None
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.new_empty(0)
    vars(parameter)["full_name"] = full_name
    parameter.__class__ = _RetiredParameter
