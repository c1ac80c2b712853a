"""`./run gpu-check` with stand-ins for Python and compute-sanitizer, so that it needs no GPU."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

STAND_IN = """#!/usr/bin/env bash
echo "${0##*/} $*" >>calls
if [[ $* == *--wait* ]]; then read -r || exit 1; fi
[[ $* == *test_cuda_none* ]] && exit 5
[[ -z $FAILING || $* != *$FAILING* ]]
"""
STEPS = [
    "build",
    "test_kernels.py",
    "test_rewrites.py",
    "test_cuda_none.py",
    "test_8_bits.py",
    "memcheck",
    "racecheck",
    "benchmark",
]


def check_gpu(root, failing):
    """The exit status, and the table's verdict on each step."""
    shutil.copy(Path(__file__).parents[2] / "run", root)
    for folder in ("bin", "build/gpu-dependencies", "tests/python"):
        (root / folder).mkdir(parents=True)
    (root / "build/gpu-dependencies/library.deb").touch()
    for name in STEPS[1:5]:
        (root / "tests/python" / name).touch()
    for name in ("python", "compute-sanitizer", "dpkg"):
        (root / "bin" / name).write_text(STAND_IN)
        (root / "bin" / name).chmod(0o755)
    environment = {
        "PATH": f"{root}/bin:{os.environ['PATH']}",
        "POLYTRACE_INTERPRETER": "python",
        "FAILING": failing,
    }
    done = subprocess.run(
        [root / "run", "gpu-check"], env=environment, capture_output=True, text=True, timeout=60
    )
    return done.returncode, dict(re.findall(r"(?m)^(\S+) +(passed|FAILED|not run)", done.stdout))


def test_every_step_passes(tmp_path):
    assert check_gpu(tmp_path, "") == (0, dict.fromkeys(STEPS, "passed"))
    calls = (tmp_path / "calls").read_text()
    assert len(re.findall("compute-sanitizer .*--report-api-errors no", calls)) == 2


@pytest.mark.parametrize(
    ("failing", "step"),
    [("test_8_bits", "test_8_bits.py"), ("memcheck", "memcheck"), ("bench.gpu", "benchmark")],
)
def test_it_goes_on_after_a_failed_step(tmp_path, failing, step):
    assert check_gpu(tmp_path, failing) == (1, dict.fromkeys(STEPS, "passed") | {step: "FAILED"})


@pytest.mark.parametrize("failing", ["library.deb", "POLYTRACE_CUDA=ON"])
def test_a_failed_build_leaves_no_older_one_to_be_tested(tmp_path, failing):
    assert check_gpu(tmp_path, failing) == (
        1,
        dict.fromkeys(STEPS, "not run") | {"build": "FAILED"},
    )
