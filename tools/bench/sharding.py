"""A wrapped decode on two single-thread Gloo ranks, beside the same on one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed

import models
import polytrace
from bench.figures import check_error
from timing import interleaved_medians

SPEC = Path(__file__).resolve().parents[2] / "examples/sdxl_vae_sharding.json"


def measure(rounds: int = 7, side: int = 32) -> dict[str, float]:
    """The median seconds of "one_rank" and of "two_ranks", taken in turn."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "POLYTRACE_CACHE_DIR": "off",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench.sharding", folder, str(rounds), str(side)]
        with subprocess.Popen([*command, "1"], env=environment) as second:
            try:
                return dict(json.loads(subprocess.check_output([*command, "0"], env=environment)))
            finally:
                second.kill()


@torch.no_grad()
def run_rank(folder: str, rounds: int, side: int, rank: int) -> dict[str, float]:
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    sharded = polytrace.wrap(polytrace.shard(models.sd_vae(), SPEC), strict=True)
    latent = torch.randn(1, 4, side, side)
    whole = polytrace.wrap(models.sd_vae(), strict=True) if rank == 0 else None

    def one_rank() -> torch.Tensor | None:
        image = whole.decode(latent).sample if whole else None
        distributed.barrier()  # where the other rank sleeps meanwhile
        return image

    def two_ranks() -> torch.Tensor:
        image: torch.Tensor = sharded.decode(latent).sample
        distributed.barrier()
        return image

    eager = one_rank()
    one_rank(), two_ranks()
    replayed = two_ranks()
    if eager is not None:
        check_error("a decode on two ranks", replayed, eager)
    times = interleaved_medians({"one_rank": one_rank, "two_ranks": two_ranks}, rounds)
    if polytrace.stats(sharded).replays != rounds + 1:
        raise SystemExit("The sharded model was not replayed")
    distributed.destroy_process_group()
    return times


if __name__ == "__main__":
    folder, rounds, side, rank = sys.argv[1], *map(int, sys.argv[2:])
    times = run_rank(folder, rounds, side, rank)
    if rank == 0:
        print(json.dumps(times))
