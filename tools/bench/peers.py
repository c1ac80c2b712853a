"""The other ways to speed up a model on a CPU, each at its best settings for a type."""

import contextlib
import copy
import functools
import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.jit._freeze import freeze  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace

from bench.workloads import EntryPoint, Inputs, Runner


class Subject:
    """A model and its inputs, which peers may read and must not change."""

    def __init__(self, model: EntryPoint, inputs: Inputs, folder: Path) -> None:
        self.model, self.inputs, self._folder = model, inputs, folder
        self.wide = self  # the same in float32, from which ONNX is exported

    def in_bfloat16(self, inputs: Inputs) -> "Subject":
        narrow = Subject(self.twin().bfloat16(), inputs, self._folder)
        narrow.wide = self
        return narrow

    def twin(self) -> EntryPoint:
        """Another model over the same memory, to be changed but not written to."""
        shared = {id(p): torch.nn.Parameter(p.data) for p in self.model.parameters()}
        return copy.deepcopy(self.model, shared)

    @functools.cached_property
    def onnx_file(self) -> Path:
        path = self._folder / "model.onnx"
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(self.model, self.inputs, path)
        return path


@contextlib.contextmanager
def subject_of(model: EntryPoint, inputs: Inputs) -> Iterator[Subject]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        yield Subject(model, inputs, Path(folder))


def _eager(subject: Subject) -> Runner:
    return subject.model


def _compiled(subject: Subject) -> Runner:
    model: Any = subject.twin()
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in model.parameters():
        weight.data = weight.contiguous(
            memory_format=layouts.get(weight.dim(), torch.contiguous_format)
        )
    compiled = torch.compile(model, dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        compiled(*subject.inputs)
    return compiled


def _torchscript(subject: Subject) -> Runner:
    frozen: Runner = freeze(trace(subject.model, subject.inputs, check_trace=False))
    return frozen


def _arrays(inputs: Inputs) -> list[Any]:
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in inputs]


def _onnx_runtime(subject: Subject) -> Runner:
    """It has no bfloat16 kernels for the CPU, so float32 is its best."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(subject.wide.onnx_file, options)
    names = [given.name for given in session.get_inputs()]

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        feed = dict(zip(names, _arrays(inputs), strict=True))
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _openvino(subject: Subject) -> Runner:
    # Its model converter is not needed, and reports to a telemetry service when imported.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    # Left to itself, it takes bfloat16 where the processor has instructions for that.
    if subject.wide is subject:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    model = openvino.Core().compile_model(subject.wide.onnx_file, "CPU", settings)
    return lambda *inputs: torch.from_numpy(model(_arrays(inputs))[0])


PEERS: dict[str, Callable[[Subject], Runner]] = {
    "eager": _eager,
    "torch.compile": _compiled,
    "TorchScript": _torchscript,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
}
