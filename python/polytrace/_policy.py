"""What polytrace knows of Python, NumPy and PyTorch: which calls are pure, and what holds state.

The extension asks once for each built-in function, type and code object. Whatever is not listed
here is taken to have side effects.
"""

import _thread
import collections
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


class Purity(enum.IntEnum):
    """What calling a built-in function means for a replay."""

    PURE = 0  # it touches only its arguments, or dispatches operations that are taped
    IMPURE = 1
    READS_VALUES = 2
    SETTING = 3  # it is pure given a global setting, which is then guarded
    ADDRESS = 4  # `id`, which is pure only in a library: a model's cache may be keyed by it


class Holder(enum.IntEnum):
    """How an instance of a type written in C is guarded."""

    LEAF = 0  # not at all: it is immutable, or calling its methods counts as impure
    FROZEN = 1  # through the objects it refers to, which are always the same
    REFERENTS = 2  # through the objects it refers to now
    MEMO = 3
    THREAD_LOCAL = 4
    BYTES = 5
    SCALAR = 6  # immutable, and compared by its bytes
    UNGUARDABLE = 7
    SCRIPT = 8


class Code(enum.IntEnum):
    """What entering a Python function means."""

    MODEL = 0  # its globals and closure are guarded, and the built-ins that it calls are judged
    TRUSTED = 1
    IMPORT = 2  # nothing is watched until it returns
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

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "polytrace"}
_TRUSTED_MODULES = _words(
    """abc _py_abc collections collections.abc _collections_abc copy copyreg dataclasses
    enum functools importlib importlib._bootstrap importlib._bootstrap_external importlib.util
    _frozen_importlib inspect logging re re._compiler re._parser typing warnings _py_warnings
    torch._ops torch._dynamo.eval_frame torch._dynamo.mutation_guard"""
)

_SPECIAL_CODE = {
    "_find_and_load": Code.IMPORT,
    "_log": Code.OUTPUT,
    "_showwarnmsg": Code.OUTPUT,
    "compile_wrapper": Code.COMPILED,
    "_compute_keyset": Code.COMPILED,
}

_PURE_MODULES = _words(
    """math cmath _operator _abc _bisect _functools _heapq _json _sre _struct _weakref
    itertools unicodedata torch._C._nn torch._C._fft torch._C._linalg torch._C._special"""
)
_PURE_CLASSES = _words(
    """bool bytearray bytes complex dict dict_items dict_keys dict_values float frozenset generator
    int list mappingproxy object property range set slice str tuple type OrderedDict defaultdict
    deque Pattern Match ContextVar lock RLock Size dtype ufunc DisableTorchFunction
    DisableTorchFunctionSubclass _FunctionBase"""
)
_PURE_SYS = _words("intern exc_info exception")
_IMPURE_BUILTINS = _words("__import__ breakpoint compile eval exec globals input open print")
_IMPURE_ARRAY_FUNCTIONS = _words("dump tofile fromfile empty empty_like from_dlpack")
_READS_VALUES = _words(
    """tolist numpy data_ptr const_data_ptr untyped_storage storage _typed_storage apply_ map_ map2_
    _to_dlpack _to_dlpack_versioned"""
)
_IMPURE_TENSOR_METHODS = _words(
    """as_subclass _make_subclass _make_wrapper_subclass backward detach_ is_pinned is_set_to
    record_stream requires_grad_ retain_grad share_memory_ storage_offset _is_view _use_count"""
)
# The setters are those of the modes that a tape records and a replay restores.
_PURE_TORCH_FUNCTIONS = _words(
    """_has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _is_torch_function_enabled _is_torch_function_mode_enabled _is_torch_function_all_disabled
    _len_torch_function_stack _len_torch_dispatch_stack _disabled_torch_function_impl _is_tracing
    _get_tracing_state _log_api_usage_once _are_functorch_transforms_active unwrap_if_dead
    is_functorch_wrapped_tensor _is_functional_tensor _get_dispatch_mode _parse_to _infer_size
    __enter__ __exit__ is_grad_enabled _set_grad_enabled is_inference_mode_enabled
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
    is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype _is_any_autocast_enabled
    _is_autocast_available is_autocast_cache_enabled set_autocast_cache_enabled clear_autocast_cache
    autocast_increment_nesting autocast_decrement_nesting get_default_dtype _set_default_dtype
    _get_cudnn_enabled _set_cudnn_enabled _get_mkldnn_enabled _set_mkldnn_enabled
    _get_deterministic_algorithms _get_flash_sdp_enabled _set_sdp_use_flash
    _get_mem_efficient_sdp_enabled _set_sdp_use_mem_efficient _get_math_sdp_enabled
    _set_sdp_use_math _get_cudnn_sdp_enabled _set_sdp_use_cudnn _get_overrideable_sdp_enabled
    _set_sdp_use_overrideable _get_sdp_priority_order _set_sdp_priority_order
    _cuda_getDeviceCount _cuda_isCurrentStreamCapturing _xpu_getDeviceCount _mps_is_available
    _get_privateuse1_backend_name _cuda_isInBadFork set_eval_frame get_eval_frame_callback
    set_skip_guard_eval_unsafe"""
)
_SETTINGS = _words(
    """get_num_threads _get_default_device _get_float32_matmul_precision _get_cudnn_allow_tf32
    _get_cublas_allow_tf32 _get_cudnn_benchmark _get_cudnn_deterministic _get_cpu_capability
    _get_deterministic_algorithms_warn_only _get_mha_fastpath_enabled _cuda_getDevice
    is_anomaly_enabled _is_fwd_grad_enabled"""
)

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
    collections.deque: Holder.REFERENTS,
    functools._lru_cache_wrapper: Holder.MEMO,
    torch.jit.ScriptFunction: Holder.SCRIPT,
    _thread._local: Holder.THREAD_LOCAL,
}
# Callable, and known to keep no state.
_STATELESS_TYPES = _words(
    """method_descriptor wrapper_descriptor classmethod_descriptor instancemethod ufunc
    _ArrayFunctionDispatcher itemgetter attrgetter methodcaller GenericAlias"""
)


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def is_fixed_class(cls: type) -> bool:
    """Classes of Python itself and of compiled PyTorch; its Python classes do get patched."""
    module = cls.__dict__.get("__module__")
    if not isinstance(module, str):
        return False
    if module.partition(".")[0] == "torch":
        return module.startswith("torch._C")
    # A class that a library builds for the user bears the library's name too.
    return is_library(module) and getattr(sys.modules.get(module), cls.__name__, None) is cls


def kind_of_code(module: str, name: str) -> Code:
    is_own = module.startswith("polytrace.") and module != "polytrace._sharded_layers"
    if module not in _TRUSTED_MODULES and not is_own:
        return Code.MODEL
    return _SPECIAL_CODE.get(name, Code.TRUSTED)


def holder_of(native: type) -> Holder:
    if native in _HOLDERS:
        return _HOLDERS[native]
    ancestors = {f"{cls.__module__}.{cls.__name__}" for cls in native.__mro__}
    if "numpy.generic" in ancestors:
        return Holder.SCALAR
    if ancestors & {"numpy.ndarray", "builtins.bytearray", "array.array", "_ctypes._CData"}:
        return Holder.BYTES
    if native.__name__ in _STATELESS_TYPES or issubclass(native, io.IOBase):
        return Holder.LEAF
    # Calls and iteration reach these without passing the profile hook, and scripted modules and
    # NumPy's random generators keep their state out of sight.
    hidden = {"torch.ScriptObject", "torch._C.ScriptObject", "weakref.ProxyType"}
    runs_code = any("__call__" in vars(cls) or "__next__" in vars(cls) for cls in native.__mro__)
    if runs_code or ancestors & hidden or native.__module__.startswith("numpy.random"):
        return Holder.UNGUARDABLE
    return Holder.LEAF


def _owner_of(function: Callable[..., object]) -> type | None:
    """The class that defines a built-in method, or None for a function."""
    holder = getattr(function, "__self__", None)
    if function.__module__ is not None or holder is None or isinstance(holder, types.ModuleType):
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
    if function is id:
        return Purity.ADDRESS
    if module == "_warnings":
        return Purity.SETTING
    if module.partition(".")[0] == "numpy":
        pure = not module.startswith("numpy.random") and name not in _IMPURE_ARRAY_FUNCTIONS
    elif owner:
        pure = owner.__name__ in _PURE_CLASSES and is_library(module) and name != "locked"
    elif module == "builtins":
        pure = name not in _IMPURE_BUILTINS
    else:
        pure = module in _PURE_MODULES or (module == "sys" and name in _PURE_SYS)
    return Purity.PURE if pure else Purity.IMPURE


def setting_behind(function: Callable[..., object]) -> object:
    """The present value of what a function of the kind SETTING depends on."""
    return tuple(warnings.filters) if function.__module__ == "_warnings" else function()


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
