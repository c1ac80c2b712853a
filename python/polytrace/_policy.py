"""What polytrace knows of Python, NumPy and PyTorch: which calls are pure, and what holds state.

The extension asks once for each built-in function, type and code object. Whatever is not listed
here is taken to have side effects.
"""

import _abc  # type: ignore[import-not-found]
import _thread
import collections
import copyreg
import decimal
import enum
import functools
import io
import logging
import sys
import types
import typing
import warnings
from collections.abc import Callable

import torch
import torch.utils._device


class Purity(enum.IntEnum):
    """What calling a built-in function means for a replay."""

    PURE = 0  # it touches only its arguments, or dispatches operations that are taped
    IMPURE = 1
    READS_VALUES = 2
    SETTING = 3  # it is pure given a global setting, which is then guarded
    ADDRESS = 4  # `id`, which is pure in a library, and of an object that is guarded


class Holder(enum.IntEnum):
    """How an instance of a type written in C is guarded."""

    LEAF = 0  # not at all: it is immutable, or only methods reach its state, which count as impure
    FROZEN = 1  # through the objects it refers to, which are always the same
    REFERENTS = 2  # through the objects it refers to now
    MEMO = 3
    THREAD_LOCAL = 4
    BYTES = 5
    SCALAR = 6  # immutable, and compared by its bytes
    UNGUARDABLE = 7
    SCRIPT = 8
    VALUE = 9  # immutable, and its methods are pure
    DESCRIBED = 10  # through `describe`


class Code(enum.IntEnum):
    """What entering a Python function means."""

    MODEL = 0  # its globals and closure are guarded, and the built-ins that it calls are judged
    TRUSTED = 1
    UNWATCHED = 2  # until it returns: it loads code, or tells a fact about the machine
    OUTPUT = 3  # a message is being printed
    COMPILED = 4  # torch.compile or a higher-order operator is taking over


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


OPAQUE_CLASSES: tuple[type, ...] = (
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    torch._ops._OpNamespace,
    torch._ops._Ops,
    typing._Final,
)
LOGGER_CLASSES = (logging.Logger,)
IDENTITY_CLASSES = (
    torch.nn.Module,
    type,
    types.ModuleType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    enum.Enum,
    logging.Logger,
)
PARTIAL_CLASS = functools.partial
NAMESPACE_CLASS = types.SimpleNamespace
INSTANCE_TEST, SUBCLASS_TEST = _abc._abc_instancecheck, _abc._abc_subclasscheck
LIBRARY_TABLES = (copyreg.dispatch_table,)

LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "polytrace"}
_TRUSTED_MODULES = _words(
    """abc _py_abc collections collections.abc _collections_abc copy copyreg dataclasses
    enum functools importlib importlib._bootstrap importlib._bootstrap_external
    _frozen_importlib inspect logging re re._compiler re._parser typing warnings _py_warnings
    torch._ops torch._dynamo.eval_frame torch._dynamo.mutation_guard"""
)

_SPECIAL_CODE = {
    "_find_and_load": Code.UNWATCHED,
    "_log": Code.OUTPUT,
    "_showwarnmsg": Code.OUTPUT,
    "compile_wrapper": Code.COMPILED,
    "_compute_keyset": Code.COMPILED,
}
# The current device is among the modes.
_UNWATCHED_FUNCTIONS = _words(
    """torch._ops.__getattr__ torch.cuda.is_bf16_supported torch.cuda.is_tf32_supported
    torch.cuda.get_device_capability torch.cuda.get_device_name torch.xpu.is_bf16_supported"""
)

_PURE_MODULES = _words(
    """math cmath _operator _abc _bisect _functools _heapq _json _sre _struct _weakref
    itertools unicodedata torch._C._nn torch._C._fft torch._C._linalg torch._C._special"""
)
_PURE_CLASSES = _words(
    """bool bytearray bytes complex dict dict_items dict_keys dict_values float frozenset generator
    int list mappingproxy object property range set slice str tuple type OrderedDict defaultdict
    deque Pattern Match ContextVar lock RLock Size device dtype ufunc DisableTorchFunction
    DisableTorchFunctionSubclass _FunctionBase"""
)
_PURE_SYS = _words("intern exc_info exception")
_IMPURE_BUILTINS = _words("__import__ breakpoint compile eval exec globals input open print")
_IMPURE_ARRAY_FUNCTIONS = _words(
    "dump tofile fromfile empty empty_like from_dlpack _get_extobj_dict"
)
_READS_VALUES = _words(
    """tolist numpy data_ptr const_data_ptr untyped_storage storage _typed_storage apply_ map_ map2_
    _to_dlpack _to_dlpack_versioned"""
)
_IMPURE_TENSOR_METHODS = _words(
    """backward detach_ is_pinned is_set_to
    record_stream requires_grad_ retain_grad share_memory_ storage_offset _is_view _use_count"""
)
# The setters are those of the modes that a tape records and a replay restores.
_PURE_TORCH_FUNCTIONS = _words(
    """_has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _is_torch_function_enabled _is_torch_function_mode_enabled _is_torch_function_all_disabled
    _len_torch_function_stack _len_torch_dispatch_stack _disabled_torch_function_impl _is_tracing
    _get_tracing_state _log_api_usage_once _are_functorch_transforms_active unwrap_if_dead
    is_functorch_wrapped_tensor _is_functional_tensor _get_dispatch_mode _parse_to _infer_size
    __init__ __enter__ __exit__ is_grad_enabled _set_grad_enabled is_inference_mode_enabled
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
    is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype _is_any_autocast_enabled
    _is_autocast_available is_autocast_cache_enabled set_autocast_cache_enabled clear_autocast_cache
    autocast_increment_nesting autocast_decrement_nesting get_default_dtype _set_default_dtype
    _get_cudnn_enabled _set_cudnn_enabled _get_mkldnn_enabled _set_mkldnn_enabled
    _get_deterministic_algorithms _get_flash_sdp_enabled _set_sdp_use_flash
    _get_mem_efficient_sdp_enabled _set_sdp_use_mem_efficient _get_math_sdp_enabled
    _set_sdp_use_math _get_cudnn_sdp_enabled _set_sdp_use_cudnn _get_overrideable_sdp_enabled
    _set_sdp_use_overrideable _get_sdp_priority_order _set_sdp_priority_order
    _cuda_getDeviceCount _xpu_getDeviceCount _mps_is_available
    _get_privateuse1_backend_name _cuda_isInBadFork set_eval_frame get_eval_frame_callback
    set_skip_guard_eval_unsafe _pop_torch_function_stack _push_on_torch_function_stack
    _get_function_stack_at"""
)
_SETTINGS = _words(
    """get_num_threads _get_default_device _get_float32_matmul_precision _get_cudnn_allow_tf32
    _get_cublas_allow_tf32 _get_cudnn_benchmark _get_cudnn_deterministic _get_cpu_capability
    _get_deterministic_algorithms_warn_only _get_mha_fastpath_enabled _cuda_getDevice
    is_anomaly_enabled _is_fwd_grad_enabled _cuda_isCurrentStreamCapturing
    _xpu_isCurrentStreamCapturing"""
)

# Static methods, which name neither their class nor their module.
_SUBCLASS_MAKERS = (torch.Tensor._make_subclass, torch.Tensor._make_wrapper_subclass)
_NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.BuiltinFunctionType,
)
_HOLDERS: dict[type, Holder] = {
    types.MethodType: Holder.FROZEN,
    types.MappingProxyType: Holder.FROZEN,
    types.MethodWrapperType: Holder.FROZEN,
    property: Holder.FROZEN,
    staticmethod: Holder.FROZEN,
    classmethod: Holder.FROZEN,
    slice: Holder.FROZEN,
    functools.partial: Holder.FROZEN,
    type({}.keys()): Holder.FROZEN,
    type({}.values()): Holder.FROZEN,
    type({}.items()): Holder.FROZEN,
    super: Holder.FROZEN,
    collections.deque: Holder.REFERENTS,
    collections.defaultdict: Holder.REFERENTS,
    decimal.Decimal: Holder.DESCRIBED,
    decimal.Context: Holder.DESCRIBED,
    memoryview: Holder.BYTES,
    _thread.LockType: Holder.DESCRIBED,
    _thread.RLock: Holder.DESCRIBED,
    functools._lru_cache_wrapper: Holder.MEMO,
    torch.jit.ScriptFunction: Holder.SCRIPT,
    _thread._local: Holder.THREAD_LOCAL,
}
# Immutable, but they may hold the model's objects.
_FROZEN_TYPES = _words(
    """operator.itemgetter operator.attrgetter operator.methodcaller numpy.ufunc
    builtins.odict_keys builtins.odict_values builtins.odict_items"""
)
# These and their subclasses in C have no state that an attribute or an operator could show to
# have changed.
_STATELESS_TYPES = _words(
    """builtins.int builtins.float builtins.complex builtins.str builtins.bytes builtins.range
    builtins.ellipsis builtins.NotImplementedType builtins.NoneType builtins.code builtins.traceback
    builtins.PyCapsule builtins.method_descriptor builtins.wrapper_descriptor
    builtins.classmethod_descriptor builtins.getset_descriptor builtins.member_descriptor
    builtins.instancemethod types.GenericAlias types.UnionType typing.Generic typing.TypeVar
    typing.TypeVarTuple typing.ParamSpec typing.ParamSpecArgs typing.ParamSpecKwargs
    typing.TypeAliasType builtins.NoDefaultType collections._tuplegetter _collections._tuplegetter
    re.Pattern re.Match _struct.Struct datetime.date datetime.time
    datetime.timedelta datetime.timezone zoneinfo.ZoneInfo numpy.dtype
    numpy._ArrayFunctionDispatcher pybind11_builtins.pybind11_static_property torch.dtype
    torch.device torch.layout torch.memory_format torch.qscheme torch.finfo torch.iinfo"""
)
_VALUE_TYPES = _words("torch._C.DispatchKeySet torch.FunctionSchema torch.Argument")
_SLOTS_THAT_READ_NOTHING = _words(
    "__init__ __del__ __getattribute__ __dict__ __weakref__ __class__"
)
_IMPURE_CLASSES = _words("_io.FileIO mmap.mmap _socket.socket")


def is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES


def is_library_class(cls: type) -> bool:
    """Classes of Python itself and of compiled PyTorch; its Python classes hold settings."""
    module = cls.__dict__.get("__module__")
    if not isinstance(module, str):
        return False
    if module.partition(".")[0] == "torch":
        return module.startswith("torch._C")
    # A class that a library builds for the user bears the library's name too.
    return is_library(module) and getattr(sys.modules.get(module), cls.__name__, None) is cls


def kind_of_code(module: str, name: str) -> Code:
    if f"{module}.{name}" in _UNWATCHED_FUNCTIONS:
        return Code.UNWATCHED
    is_own = module.startswith("polytrace.") and module != "polytrace._sharded_layers"
    if module not in _TRUSTED_MODULES and not is_own:
        return Code.MODEL
    return _SPECIAL_CODE.get(name, Code.TRUSTED)


def _ancestors_of(native: type) -> set[str]:
    return {f"{cls.__module__}.{cls.__name__}" for cls in native.__mro__}


def holder_of(native: type, has_unlisted_ways_in: bool) -> Holder:
    """`has_unlisted_ways_in` tells of a buffer, or of an attribute look-up of its own."""
    if native in _HOLDERS:
        return _HOLDERS[native]
    ancestors = _ancestors_of(native)
    if ancestors & _STATELESS_TYPES and "numpy.generic" not in ancestors:
        return Holder.LEAF
    if ancestors & _FROZEN_TYPES:
        return Holder.FROZEN
    if issubclass(native, BaseException):
        return Holder.REFERENTS
    if issubclass(native, io.IOBase):
        return Holder.DESCRIBED
    if ancestors & _VALUE_TYPES or "__entries" in vars(native):  # an enum of pybind11
        return Holder.VALUE
    # Scripted modules keep their state out of sight, and a ctypes function is more than its bytes.
    hidden = {"torch.ScriptObject", "torch._C.ScriptObject"}
    runs_code = any("__call__" in vars(cls) or "__next__" in vars(cls) for cls in native.__mro__)
    if runs_code or ancestors & hidden:
        return Holder.UNGUARDABLE
    if "numpy.generic" in ancestors:
        return Holder.SCALAR
    if ancestors & {"numpy.ndarray", "builtins.bytearray", "array.array", "_ctypes._CData"}:
        return Holder.BYTES
    if has_unlisted_ways_in or not all(map(_is_used_only_in_sight, native.__mro__[:-1])):
        return Holder.UNGUARDABLE
    return Holder.LEAF


def _is_used_only_in_sight(native: type) -> bool:
    """Whether every use of an instance calls a built-in function, which a watch sees."""
    return all(
        name in _SLOTS_THAT_READ_NOTHING or _is_seen_when_used(member)
        for name, member in vars(native).items()
    )


def _is_seen_when_used(member: object) -> bool:
    if isinstance(member, property):
        return all(map(_is_seen_when_used, (member.fget, member.fset, member.fdel)))
    if isinstance(member, staticmethod | classmethod) or type(member).__name__ == "instancemethod":
        return _is_seen_when_used(typing.cast(typing.Any, member).__func__)
    if isinstance(member, (*_NATIVE_METHODS, types.FunctionType, type)):
        return True
    return not callable(member) and not hasattr(type(member), "__get__")


def describe(held: typing.Any) -> object:
    """All that can be read from an object of the kind DESCRIBED without an impure call."""
    if isinstance(held, decimal.Context):
        return repr(held)
    if isinstance(held, decimal.Decimal):
        return setting_behind(decimal.Decimal)
    if isinstance(held, _thread.LockType | _thread.RLock):
        return repr(held).startswith("<locked")
    outputs = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if held.closed or any(held is output for output in outputs) or not held.readable():
        return held.closed
    raise TypeError("iterating over a stream reads it")


def purity_of_class(native: type) -> Purity:
    """What it means that the model can make an instance of a class written in C."""
    if native is decimal.Decimal:
        return Purity.SETTING
    ancestors, module = _ancestors_of(native), str(native.__module__)
    if ancestors & _IMPURE_CLASSES:
        return Purity.IMPURE
    # An extension's class that names no module claims to be built in.
    is_heap_type = native.__flags__ & (1 << 9)
    if is_library(module) and not (module == "builtins" and is_heap_type):
        return Purity.PURE
    # pybind11's constructors are built-in functions, which a watch sees.
    is_seen = any(name.startswith("pybind11_builtins.") for name in ancestors)
    is_harmless = ancestors & {"builtins.BaseException", "builtins.type", "numpy.generic"}
    return Purity.PURE if is_seen or is_harmless else Purity.IMPURE


def _owner_of(function: Callable[..., object]) -> type | None:
    """The class that defines a built-in method, or None for a function."""
    holder = getattr(function, "__self__", None)
    if function.__module__ is not None or holder is None:
        return None
    classes = (*holder.__mro__, type) if isinstance(holder, type) else type(holder).__mro__
    for cls in classes:
        method = vars(cls).get(function.__name__)
        if isinstance(method, _NATIVE_METHODS):
            # A Python class may hold its base's method under the same name.
            return typing.cast(type, getattr(method, "__objclass__", cls))
    return classes[0]


def name_of_builtin(function: Callable[..., object]) -> str:
    owner = _owner_of(function)
    prefix = owner.__name__ if owner else function.__module__
    prefix = {"builtins": "", "TensorBase": "Tensor"}.get(prefix, prefix)
    return f"{prefix}.{function.__name__}" if prefix else function.__name__


def purity_of(function: Callable[..., object]) -> Purity:
    name, owner = function.__name__, _owner_of(function)
    module = (owner.__module__ if owner else function.__module__) or ""
    if module.partition(".")[0] == "torch":
        return _purity_in_torch(function, module, owner)
    if function in _SUBCLASS_MAKERS:
        return Purity.PURE
    if function is id:
        return Purity.ADDRESS
    if module == "_warnings":
        return Purity.SETTING
    if module.partition(".")[0] == "numpy":
        pure = not module.startswith("numpy.random") and name not in _IMPURE_ARRAY_FUNCTIONS
    elif owner:
        # Operators and built-in functions call the special methods.
        is_special = name.startswith("__") and name != "__setstate__"
        is_in_locals = (owner.__name__, name) == ("FrameLocalsProxy", "keys")  # from Python 3.13
        pure = owner.__name__ in _PURE_CLASSES or is_special or is_in_locals
        pure = pure and is_library(module) and name not in ("locked", "__subclasses__")
    elif module == "builtins":
        pure = name not in _IMPURE_BUILTINS
    else:
        pure = module in _PURE_MODULES or (module == "sys" and name in _PURE_SYS)
    return Purity.PURE if pure else Purity.IMPURE


def setting_behind(function: Callable[..., object]) -> object:
    """The present value of what a function of the kind SETTING depends on."""
    if function is decimal.Decimal:
        context = decimal.getcontext()
        return context.prec, context.rounding, context.Emin, context.Emax, repr(context.traps)
    return tuple(warnings.filters) if function.__module__ == "_warnings" else function()


def default_device() -> str | None:
    """That of the active function modes, or None if one of them is for something else."""
    modes = torch.overrides._get_current_function_mode_stack()
    if any(type(mode) is not torch.utils._device.DeviceContext for mode in modes):
        return None
    return " ".join(str(mode.device) for mode in modes)


def is_pure_script(function: typing.Any) -> bool:
    """TorchScript's interpreter does these without dispatching an operation."""
    graph = function.inlined_graph
    return not any(graph.findAllNodes(f"prim::{kind}") for kind in ("tolist", "Print", "PythonOp"))


def _purity_in_torch(function: Callable[..., object], module: str, owner: type | None) -> Purity:
    name = function.__name__
    if name in _READS_VALUES:
        return Purity.READS_VALUES
    if name in _SETTINGS:
        return Purity.SETTING
    if owner is torch._C.TensorBase:
        pure = name not in _IMPURE_TENSOR_METHODS
    elif owner:
        pure = owner.__name__ in _PURE_CLASSES or name in ("__new__", "get_state")
    elif getattr(torch._C._VariableFunctions, name, None) is function:
        pure = name not in ("from_file", "frombuffer")
    else:
        pure = (
            name in _PURE_TORCH_FUNCTIONS
            or module in _PURE_MODULES
            or module.startswith("torch._ops.")
        )
    return Purity.PURE if pure else Purity.IMPURE
