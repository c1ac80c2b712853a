"""The build says what it found, and CUDA's libraries cost nothing until they are needed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import polytrace
from pairs import run_python

ROOT = Path(__file__).resolve().parents[2]
LIBTORCH = Path(torch.__file__).parent
LIBRARY = Path(polytrace._C.__file__).resolve().with_name("libpolytrace_cuda.so")


def configure(folder, *options):
    command = ["cmake", ROOT, f"-DLibtorch_ROOT={LIBTORCH}", *options]
    environment = {**os.environ, "CUDACXX": "/bin/false"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_without_a_working_toolkit_the_build_is_for_the_cpu(tmp_path):
    result = configure(tmp_path)
    assert result.returncode == 0, result.stderr
    assert "polytrace is built without CUDA, since" in result.stdout
    units = json.loads((tmp_path / "compile_commands.json").read_text())
    assert not any("polytrace_cuda_library.dir" in unit["command"] for unit in units)

    result = configure(tmp_path, "-DPOLYTRACE_CUDA=ON")
    assert result.returncode != 0
    assert "POLYTRACE_CUDA is on, but" in result.stderr


@pytest.mark.skipif(not LIBRARY.exists(), reason="polytrace was built without CUDA")
def test_the_cuda_library_loads_but_only_on_demand():
    script = f"""
        import ctypes, os, torch, polytrace
        model = polytrace.wrap(torch.nn.GroupNorm(2, 4).requires_grad_(False), fast_cuda=True)
        for _ in range(3):
            model(torch.randn(1, 4, 3, 3))
        assert polytrace.stats(model).replays == 2
        assert "libpolytrace_cuda" not in open("/proc/self/maps").read()
        assert ctypes.CDLL({str(LIBRARY)!r}, os.RTLD_NOW).polytrace_cuda_driver()
    """
    run_python(script)
    needs = subprocess.check_output(
        ["readelf", "-d", LIBRARY.with_name("libpolytrace.so")], text=True
    )
    assert "libtorch_cpu" in needs and "cuda" not in needs
