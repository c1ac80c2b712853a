"""Times `polytrace ls` over 1,000 and 10,000 entries."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import polytrace
from timing import format_seconds, interleaved_medians

COUNTS = (1_000, 10_000)
BATCH = 10


class OneSize(torch.nn.Module):
    """Pins its input's length, so that each length is an entry."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(int(x.shape[0]), 1).relu()


def record_entries(root: Path, count: int) -> list[Path]:
    """A few for each wrapper, because one that never replays stops recording."""
    with torch.no_grad():
        for start in range(0, count, BATCH):
            model = polytrace.wrap(OneSize(), cache_dir=root / str(start))
            for length in range(start + 1, start + BATCH + 1):
                model(torch.zeros(length))
    return sorted(root.glob("*/*.ptrace"))


def list_entries(folder: Path, count: int) -> None:
    command = [str(Path(sys.executable).parent / "polytrace"), "ls", "--cache-dir", str(folder)]
    rows = subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n") - 1
    if rows != count:
        raise RuntimeError(f"polytrace ls listed {rows} of {count} entries")


def measure() -> dict[str, float]:
    """The median seconds, as `ls_1000` and `ls_10000`."""
    with tempfile.TemporaryDirectory() as scratch:
        entries = record_entries(Path(scratch, "recorded"), max(COUNTS))
        works = {}
        for count in COUNTS:
            folder = Path(scratch, str(count))
            folder.mkdir(mode=0o700)
            for entry in entries[:count]:
                (folder / entry.name).hardlink_to(entry)
            works[f"ls_{count}"] = partial(list_entries, folder, count)
        return interleaved_medians(works, rounds=15)


if __name__ == "__main__":
    times = measure()
    for name, taken in times.items():
        print(f"{name:9} {format_seconds(taken)}")
    print(f"ratio     {times['ls_10000'] / times['ls_1000']:.1f}")
