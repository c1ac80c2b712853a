"""The installed package, the CMake package, and each way to install with pip."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from test_docs import EXAMPLES

ROOT = Path(__file__).resolve().parents[2]
BUILD = os.environ.get("POLYTRACE_BUILD_DIR")
LIBTORCH = f"-DLibtorch_ROOT={Path(torch.__file__).parent}"

needs_build = pytest.mark.skipif(not BUILD, reason="needs the build and install of ./run test")
compiles_everything = pytest.mark.skipif(
    not os.environ.get("POLYTRACE_TEST_INSTALLS"),
    reason="takes minutes: set POLYTRACE_TEST_INSTALLS=1",
)

USER_SCRIPT = """
import torch, polytrace
model = torch.nn.Conv2d(4, 4, 3).requires_grad_(False)
x = torch.randn(1, 4, 9, 9)
expected = model(x)
polytrace.wrap(model, cache_dir=False)
for _ in range(2):
    torch.testing.assert_close(model(x), expected)
assert polytrace.stats(model).replays == 1
print(polytrace.__file__)
"""

USER_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(user CXX)
add_executable(app user.cpp)
""" + next(example.code for example in EXAMPLES if example.language == "cmake")

USER_PROGRAM = """
#include <ATen/ops/ones.h>
#include <polytrace/polytrace.h>
#include <iostream>
int main() {
  const auto fast = polytrace::wrap([](const at::Tensor& x) { return x.sum(); }, {.cache_dir = ""});
  fast(at::ones({3}));
  const float sum = fast(at::ones({5})).item<float>();
  std::cout << sum << " after " << fast.stats().replays << " replay";
}
"""


def attempt(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def output_of(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


DEMO_SCRIPT = """
import torch, models, polytrace
torch.set_grad_enabled(False)
plain, unet = models.unet(), polytrace.wrap(models.unet(), cache_dir="cache")
for size in [(16, 16), (16, 16), (15, 17), (15, 17)]:
    inputs = models.unet_inputs(*size)
    torch.testing.assert_close(unet(*inputs).sample, plain(*inputs).sample, rtol=0, atol=1e-4)
assert polytrace.stats(unet).replays == 2
polytrace.export(unet, "unet.pt")
print(open("/proc/self/maps").read())
"""


def check_demo(python, scripts, folder):
    """Runs the demo's UNet and both programs. Returns the files that Python had loaded."""
    shutil.copy(ROOT / "tools/models.py", folder)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    maps = output_of(python, "-c", DEMO_SCRIPT, cwd=folder, env=environment)
    why = output_of(scripts / "polytrace", "why", "--cache-dir", "cache", cwd=folder)
    assert "UNet2DConditionModel.forward: 2 replays" in why
    assert "% 4 == 0" in output_of(scripts / "polytrace", "show", "unet.pt", cwd=folder)
    return set(map(Path, re.findall(r" (/\S+)", maps)))


def check_install(python, scripts, folder):
    """Uses the package and the CLI from outside the checkout. Returns the package's folder."""
    package = Path(output_of(python, "-c", USER_SCRIPT, cwd=folder).strip()).parent
    environment = {"POLYTRACE_CACHE_DIR": str(folder / "cache")}
    assert json.loads(output_of(scripts / "polytrace", "ls", "--json", env=environment)) == []
    binaries = [*package.glob("*.so"), scripts / "polytrace"]
    assert len([b for b in binaries if b.name != "libpolytrace_cuda.so"]) == 3
    for binary in binaries:
        for line in output_of("readelf", "--dynamic", binary).splitlines():
            assert "PATH" not in line or line.endswith("[$ORIGIN]"), binary
    assert (package / "py.typed").exists()
    return package


@needs_build
def test_the_install_works_outside_the_checkout(tmp_path):
    package = check_install(sys.executable, Path(sysconfig.get_path("scripts")), tmp_path)
    assert package.is_relative_to(sys.prefix)


def test_another_pytorch_is_refused_before_the_extension_loads():
    script = """
import sys, torch
release = torch.__version__.partition("+")[0]
torch.__version__ = "2.99.0+cpu"
try:
    import polytrace
except ImportError as error:
    print(error)
assert "polytrace._C" not in sys.modules
torch.__version__ = release + "+another.accelerator"
import polytrace
"""
    message = output_of(sys.executable, "-c", script)
    assert f"built for PyTorch {torch.__version__}, and this is 2.99.0+cpu" in message
    assert "pip install --no-build-isolation" in message


def test_a_build_that_sees_no_pytorch_says_what_to_do(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = f"-DPython_EXECUTABLE={tmp_path / 'bare/bin/python'}"
    result = attempt("cmake", ROOT, "-DPOLYTRACE_PYTHON=ON", python, cwd=tmp_path)
    assert result.returncode != 0
    assert "pip install --no-build-isolation" in result.stderr


def test_the_core_configures_without_python(tmp_path):
    result = attempt(
        "cmake",
        ROOT,
        LIBTORCH,
        "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON",
        "--no-warn-unused-cli",
        cwd=tmp_path,
    )
    assert (result.returncode, result.stderr) == (0, "")
    sources = [
        unit["file"] for unit in json.loads((tmp_path / "compile_commands.json").read_text())
    ]
    assert any("/src/api/" in source or "polytrace.dir" in source for source in sources)
    assert not any("_C.dir" in source for source in sources)


@needs_build
def test_a_cpp_project_finds_a_moved_install(tmp_path):
    output_of("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    assert (prefix / "bin/polytrace").exists()
    assert not list(prefix.rglob("_C*"))
    (tmp_path / "CMakeLists.txt").write_text(USER_PROJECT)
    (tmp_path / "user.cpp").write_text(USER_PROGRAM)
    build = tmp_path / "build"
    output_of("cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", LIBTORCH)
    output_of("cmake", "--build", build)
    assert output_of(build / "app") == "5 after 1 replay"
    libraries = [line.split()[0] for line in output_of("ldd", build / "app").splitlines()]
    assert "libpolytrace.so" in libraries
    assert not any("python" in library for library in libraries)


def borrowing_environment(prefix):
    """Makes one that has this one's PyTorch and build tools, and returns its Python."""
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    packages = Path(
        output_of(python, "-c", "import site; print(site.getsitepackages()[0])").strip()
    )
    borrowed = {
        str(importlib.metadata.distribution(name).locate_file(""))
        for name in ("torch", "pip", "scikit-build-core")
    }
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    (packages / "torch").symlink_to(Path(torch.__file__).parent)
    return python


@compiles_everything
def test_the_wheel_brings_its_libraries_and_names_its_pytorch(tmp_path):
    wheel = Path(output_of(ROOT / "run", "wheel").strip())
    release = torch.__version__.partition("+")[0]
    assert f"+torch{release}-" in wheel.name and "manylinux" in wheel.name
    prefix = tmp_path / "environment"
    python = borrowing_environment(prefix)
    output_of(
        python, "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed", wheel
    )
    (metadata,) = prefix.glob("lib/*/site-packages/polytrace-*/METADATA")
    assert f"Requires-Dist: torch=={release}\n" in metadata.read_text()
    loaded = check_demo(python, prefix / "bin", tmp_path)
    for program in prefix.glob("lib/*/site-packages/polytrace.scripts/*"):
        loaded |= set(map(Path, re.findall(r"=> (\S+)", output_of("ldd", program))))
    brought = [path for path in loaded if re.match("lib(spdlog|fmt|hwy|polytrace)", path.name)]
    assert len(brought) >= 4 and all(path.is_relative_to(prefix) for path in brought)
    assert not list(prefix.glob("lib/*/site-packages/polytrace*/lib[tcg]*"))  # none of PyTorch's


@compiles_everything
@pytest.mark.parametrize("source", ["clone", "sdist", "git URL"])
def test_pip_installs_the_last_commit(source, tmp_path):
    prefix = tmp_path / "environment"
    python = borrowing_environment(prefix)

    # These let the builds share their compiled objects.
    environment = os.environ | {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_BASEDIR": str(tmp_path),
        "SKBUILD_BUILD_DIR": "build/run",
        "TMPDIR": str(tmp_path),
    }

    def pip(verb, *arguments):
        options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
        output_of(python, "-m", "pip", verb, *options, *arguments, cwd=tmp_path, env=environment)

    clone = tmp_path / "clone"
    output_of("git", "clone", ROOT, clone)
    target = f"git+{clone.as_uri()}" if source == "git URL" else clone
    if source == "sdist":
        script = f"import scikit_build_core.build as b; b.build_sdist({str(tmp_path)!r})"
        output_of(python, "-c", script, cwd=clone)
        (target,) = tmp_path.glob("*.tar.gz")
    pip("install", "--ignore-installed", target)
    clone.rename(tmp_path / "gone")
    assert check_install(python, prefix / "bin", tmp_path).is_relative_to(prefix)
    check_demo(python, prefix / "bin", tmp_path)
