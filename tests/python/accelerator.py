"""Runs a test on a GPU, and on the CPU with the kernels' own code and stand-ins for graphs."""

import ctypes
import functools
import gc
import os
import re
from pathlib import Path

import pytest
import torch

import polytrace

on_gpu = pytest.param(
    "gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
)
gpu_only = pytest.mark.parametrize("device", [on_gpu], indirect=True)
emulated_only = pytest.mark.parametrize("device", ["emulated"], indirect=True)
every_backend = pytest.mark.parametrize("device", ["cpu", "emulated", on_gpu], indirect=True)
everywhere = pytest.mark.parametrize("device", ["emulated", on_gpu], indirect=True)


class Controls(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("memory_bytes", "captures_fail", "caller_captures", "graphs", "pools")
    ]


@functools.cache
def emulator():
    build = os.environ.get("POLYTRACE_BUILD_DIR")
    if not build:
        pytest.skip("needs the build of ./run test")
    return ctypes.CDLL(str(Path(build, "tests/cpp/cuda/libcuda_emulator.so")))


def controls():
    return Controls.in_dll(emulator(), "controls")


@pytest.fixture
def backend(request):
    """The name of the one that serves `device` under `fast_cuda`."""
    return "cpu" if request.node.callspec.params["device"] == "cpu" else "cuda"


@pytest.fixture
def device(request):
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    if request.param == "gpu":
        torch.backends.cudnn.allow_tf32 = False
        yield torch.device("cuda")
        torch.backends.cudnn.allow_tf32 = True
        torch.cuda.synchronize()
        return
    knobs = controls()
    knobs.memory_bytes, knobs.captures_fail, knobs.caller_captures = 1 << 40, 0, 0
    emulator().emulate(True)
    yield torch.device("cpu")
    emulator().emulate(False)


def live_graphs_and_pools():
    gc.collect()
    return controls().graphs, controls().pools


def graphs(model):
    """How many CUDA graphs are held, were captured and were launched."""
    found = re.search(r"(\d+) held, (\d+) captured, (\d+) launched", polytrace.explain(model))
    return tuple(map(int, found.groups())) if found else (0, 0, 0)
