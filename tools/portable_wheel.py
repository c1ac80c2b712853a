"""Turns a wheel from pip into one that needs only its PyTorch release.

python tools/portable_wheel.py WHEEL FOLDER
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# `import torch` has loaded these, and a second copy of one would have state of its own.
PYTORCHS_LIBRARIES = ("libtorch*", "libc10*", "libgomp*", "libcuda*")


def run(*command: str | Path) -> None:
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    subprocess.run(command, check=True, env=os.environ | {"PATH": path}, stdout=sys.stderr)


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def tie_to_release(tree: Path, release: str) -> None:
    """Puts PyTorch's release into an unpacked wheel's version and requirement."""
    metadata = only(tree, "*.dist-info") / "METADATA"
    text = metadata.read_text(encoding="utf-8")
    text = re.sub(r"(?m)^Version: .*", rf"\g<0>+torch{release}", text, count=1)
    text = re.sub(r"(?m)^Requires-Dist: torch\b.*", f"Requires-Dist: torch=={release}", text)
    metadata.write_text(text, encoding="utf-8")
    for folder in [*tree.glob("*.dist-info"), *tree.glob("*.data")]:
        folder.rename(folder.with_stem(f"{folder.stem}+torch{release}"))


def point_at_libtorch(tree: Path) -> None:
    """auditwheel moves the programs among the packages. conda keeps libtorch three levels up."""
    program = only(tree, "*.scripts/polytrace-torchscript")
    folders = [only(tree, "*.libs").name, "torch/lib", "../.."]
    run("patchelf", "--set-rpath", ":".join(f"$ORIGIN/../{name}" for name in folders), program)


def add_licences(tree: Path) -> None:
    """Those of the libraries that were copied or compiled in, as Debian and Ubuntu keep them."""
    copied = [library.name.partition("-")[0] for library in tree.glob("*.libs/*")]
    for name in [*copied, "libcli11", "libxxhash", "nlohmann-json"]:
        for notice in Path("/usr/share/doc").glob(f"{name}[0-9-]*/copyright"):
            shutil.copyfile(notice, only(tree, "*.dist-info") / "licenses" / name)


def make_portable(wheel: Path, destination: Path) -> Path:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        excluded = [f"--exclude={library}" for library in PYTORCHS_LIBRARIES]
        run(sys.executable, "-m", "auditwheel", "repair", *excluded, "-w", scratch / "whole", wheel)
        run(sys.executable, "-m", "wheel", "unpack", "-d", scratch, only(scratch, "whole/*.whl"))
        tree = only(scratch, "polytrace-*")
        point_at_libtorch(tree)
        add_licences(tree)
        tie_to_release(tree, importlib.metadata.version("torch").partition("+")[0])
        run(sys.executable, "-m", "wheel", "pack", "-d", scratch, tree)
        packed = only(scratch, "*.whl")
        destination.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(packed, destination / packed.name))


if __name__ == "__main__":
    print(make_portable(Path(sys.argv[1]), Path(sys.argv[2])))
