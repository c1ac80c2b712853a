"""Measures polytrace on a GPU in float16, beside eager and torch.compile, and the targets."""

import argparse
import dataclasses
import functools
import importlib
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch
from diffusers import UNet2DConditionModel

import models
from timing import format_seconds, interleaved_medians, seconds

TOLERANCE = 2e-2
ROUNDS = 10
STEPS = 4  # in a row, as a pipeline makes them, before the GPU is waited for
CALLS_TO_FULL_SPEED = 3  # one is watched, one is captured and one is launched
SECONDS_TO_FULL_SPEED = 3


def sdxl_unet() -> Any:
    return UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    ).eval()


def noise(*sizes: int) -> torch.Tensor:
    return torch.randn(sizes, dtype=torch.float16)


def unet_arguments(side: int, text_width: int) -> dict[str, Any]:
    return {
        "sample": noise(2, 4, side, side),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": noise(2, 77, text_width),
    }


def sdxl_arguments() -> dict[str, Any]:
    added = {"text_embeds": noise(2, 1280), "time_ids": noise(2, 6)}
    return {**unet_arguments(128, 2048), "added_cond_kwargs": added}


def flux_arguments() -> dict[str, Any]:
    return {
        "hidden_states": noise(1, 4096, 64),
        "encoder_hidden_states": noise(1, 512, 4096),
        "pooled_projections": noise(1, 768),
        "timestep": torch.rand(1, dtype=torch.float16),
        "img_ids": torch.rand(4096, 3) * 64,
        "txt_ids": torch.zeros(512, 3),
    }


@dataclasses.dataclass(frozen=True)
class Workload:
    build: Callable[[], Any]
    method: str
    arguments: Callable[[], dict[str, Any]]
    targets: dict[str, float]  # at least this many times as fast as each


WORKLOADS = {
    "SD 1.5 UNet, batch 2, 64x64": Workload(
        models.sd_unet,
        "forward",
        lambda: unet_arguments(64, 768),
        {"eager": 2.2, "torch.compile": 1.1},
    ),
    "SDXL UNet, batch 2, 128x128": Workload(
        sdxl_unet, "forward", sdxl_arguments, {"eager": 1.5, "torch.compile": 1.0}
    ),
    "SD autoencoder decode, 128x128": Workload(
        models.sd_vae, "decode", lambda: {"z": noise(1, 4, 128, 128)}, {"eager": 2.0}
    ),
    "FLUX blocks, 4,096 + 512 tokens": Workload(
        models.flux_blocks, "forward", flux_arguments, {"eager": 1.2, "torch.compile": 0.95}
    ),
}


class Contest:
    """One workload, in a process of its own. Its engines share one model."""

    def __init__(self, workload: Workload) -> None:
        self.targets = workload.targets
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.plain = getattr(workload.build().half(), workload.method)
            self.arguments = workload.arguments()
        self.compiled = torch.compile(self.plain, mode="reduce-overhead")
        self.compile_seconds = seconds(lambda: self.run(self.compiled, CALLS_TO_FULL_SPEED))

    @torch.no_grad()
    def run(self, engine: Callable[..., Any], calls: int = STEPS) -> torch.Tensor:
        for _ in range(calls):
            torch.compiler.cudagraph_mark_step_begin()
            result: torch.Tensor = engine(**self.arguments, return_dict=False)[0]
        torch.cuda.synchronize()
        return result

    def report(self) -> str:
        importlib.invalidate_caches()  # it may have been built since this process began
        import polytrace

        want = self.run(self.plain).float()
        fast = polytrace.wrap(self.plain, fast_cuda=True, strict=True, cache_dir=False)
        start_up = seconds(lambda: self.run(fast, CALLS_TO_FULL_SPEED))
        error = float((self.run(fast).float() - want).abs().max() / want.abs().max())
        if not error <= TOLERANCE or "CUDA graphs: 1 held" not in polytrace.explain(fast):
            raise RuntimeError(f"the error is {error:.0e}\n{polytrace.explain(fast)}")

        engines = {
            "polytrace": fast,
            "eager": self.plain,
            "torch.compile": self.compiled,
            "plain replay": polytrace.wrap(self.plain, cache_dir=False),
            "fp8": polytrace.wrap(self.plain, fast_cuda=True, precision="fp8", cache_dir=False),
            "int8": polytrace.wrap(self.plain, fast_cuda=True, precision="int8", cache_dir=False),
        }
        works = {name: functools.partial(self.run, engine) for name, engine in engines.items()}
        interleaved_medians(works, 1)
        times = interleaved_medians(works, ROUNDS)

        own = times.pop("polytrace")
        lines = [f"  {'polytrace':<20} {format_seconds(own / STEPS):>9}  error {error:.0e}"]
        for name, taken in times.items():
            line = (
                f"  {name:<20} {format_seconds(taken / STEPS):>9}  polytrace is {taken / own:.2f}x"
            )
            if target := self.targets.get(name):
                line += f"  >= {target:g} {verdict(taken / own >= target)}"
            lines.append(line)
        lines.append(
            f"  {'time to full speed':<20} {format_seconds(start_up):>9}  "
            f"< {SECONDS_TO_FULL_SPEED} s {verdict(start_up < SECONDS_TO_FULL_SPEED)}  "
            f"(torch.compile, sharing the machine: {format_seconds(self.compile_seconds)})"
        )
        return "\n".join(lines)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


@functools.cache
def contest_of(title: str) -> Contest:
    return Contest(WORKLOADS[title])


def prepare(title: str) -> None:
    contest_of(title)


def report(title: str) -> str:
    return contest_of(title).report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait", action="store_true", help="time only after a line of input")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")

    spawn = multiprocessing.get_context("spawn")
    processes = {title: ProcessPoolExecutor(1, spawn) for title in WORKLOADS}
    preparing = {title: process.submit(prepare, title) for title, process in processes.items()}
    if arguments.wait and not sys.stdin.readline():
        for child in multiprocessing.active_children():
            child.kill()
        raise SystemExit("the benchmark was called off")
    wait(preparing.values())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, float16")
    failed = []
    for title, process in processes.items():
        print(title, flush=True)
        with process:
            try:
                preparing[title].result()
                print(process.submit(report, title).result())
            except Exception:  # the other workloads may still have something to show
                traceback.print_exc()
                failed.append(title)
    if failed:
        raise SystemExit(f"These failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
