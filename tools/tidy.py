"""Runs clang-tidy over a finished build, skipping what has passed before with the same inputs."""

import argparse
import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIGURATION = ROOT / ".clang-tidy"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polytrace-tidy"
JOBS = 2  # each takes over a gigabyte with libtorch's headers


@dataclasses.dataclass(frozen=True)
class Unit:
    source: Path
    command: str = ""
    inputs: tuple[Path, ...] = ()  # unknown for a file that the build does not compile


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def units_of(build: Path) -> list[Unit]:
    inputs = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").strip().split("\n\n"):
        heading, *paths = record.splitlines()
        inputs[heading.partition(": #deps")[0]] = [
            Path(os.path.normpath(build / path.strip())) for path in paths
        ]
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        target = words[words.index("-o") + 1]
        source = Path(entry["file"])
        if source.suffix == ".cu":
            continue  # only nvcc understands its command, and the kernels' headers are in others
        units[source] = Unit(source, entry["command"], tuple(inputs.get(target, ())))
    return list(units.values())


def portable(data: bytes) -> bytes:
    """The same in every clone. Commands and unity files hold the clone's path."""
    return data.replace(os.fsencode(ROOT), b"")


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(portable(path.read_bytes())).hexdigest()


def record_of(unit: Unit, version: str) -> Path:
    digests = sorted({digest_of(path) for path in (CONFIGURATION, *unit.inputs)})
    text = "\n".join([version, unit.command, *digests])
    return PASSED / hashlib.sha256(portable(text.encode())).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clang_tidy")
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*", help="checked even if no unit has them")
    arguments = parser.parse_args()

    units = units_of(arguments.build.absolute())
    covered = {path for unit in units for path in (unit.source, *unit.inputs)}
    sources = [path.resolve() for path in arguments.files if path.suffix == ".cpp"]
    # The CUDA library is the one part that a build may leave out for want of its headers.
    covered.add(ROOT / "src/backends/cuda/library.cpp")
    units += [Unit(source) for source in sources if source not in covered]

    version = output_of(arguments.clang_tidy, "--version").partition("Host CPU")[0]
    pending = [unit for unit in units if not record_of(unit, version).exists()]
    pending.sort(key=lambda unit: len(unit.inputs), reverse=True)  # the slow ones first
    print(f"clang-tidy: {len(pending)} of {len(units)} units to check", flush=True)
    PASSED.mkdir(parents=True, exist_ok=True)

    def passes(unit: Unit) -> bool:
        options = ["--quiet", f"--config-file={CONFIGURATION}", f"-p={arguments.build}"]
        run = subprocess.run(
            [arguments.clang_tidy, *options, unit.source], capture_output=True, text=True
        )
        if run.returncode != 0:
            print(run.stdout + run.stderr, flush=True)
        elif unit.inputs:
            record_of(unit, version).touch()
        return run.returncode == 0

    with concurrent.futures.ThreadPoolExecutor(JOBS) as pool:
        failures = list(pool.map(passes, pending)).count(False)
    print(f"clang-tidy: {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
