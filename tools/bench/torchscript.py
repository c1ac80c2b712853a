"""Times an export beside the wrapped model and beside a plain trace."""

import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch.jit._serialization import load  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace

import polytrace
from bench.figures import check_error
from bench.workloads import EntryPoint, Workload
from timing import interleaved_medians

SETTLING_CALLS = 3  # TorchScript profiles its first calls


def measure(workload: Workload) -> dict[str, float]:
    """The median seconds of `wrapped`, `loaded` (by polytrace::load), `stock` and `trace`."""
    model = EntryPoint(workload)
    inputs = workload.inputs(*workload.size)
    expected = model(*inputs)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path = Path(scratch, "model.pt")
        trace(model, inputs, check_trace=False).save(path)
        runners: dict[str, Any] = {"trace": load(path)}
        runners["wrapped"] = polytrace.wrap(model, strict=True)
        polytrace.export(model, path, workload.inputs, [*workload.new_sizes, workload.size])
        runners["stock"] = load(path)
        loaded = polytrace._C.Loaded(os.fsencode(path))
    calls = {name: functools.partial(runner, *inputs) for name, runner in runners.items()}
    calls["loaded"] = functools.partial(loaded.run, "forward", list(inputs))
    for name, call in calls.items():
        for _ in range(SETTLING_CALLS):
            check_error(name, call(), expected)
    if not loaded.counts()["replays"]:
        raise SystemExit("polytrace::load did not replay")
    # Page faults move one of these calls by more than the difference that is looked for.
    return interleaved_medians(calls, 2 * workload.rounds + 1, workload.burst)
