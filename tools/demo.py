"""A diffusers UNet and autoencoder over even and odd sizes: a plain trace beside polytrace."""

import argparse
import copy
import dataclasses
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.jit._fuser import optimized_execution
from torch.jit._trace import trace as jit_trace  # PyTorch 2.16 dropped the public name

import models
import polytrace
import pretrained
from pretrained import error_of
from timing import format_seconds, interleaved_medians, timed

TOLERANCE = 1e-4
ROW = "{:<8} {:<40} {:<9} {:>6} {:>10} {:>10} {:>10} {:>10} {:>6}"
FIRST_CALLS = {
    "recordings": "recorded",
    "confirmations": "confirmed",
    "replays": "replayed",
    "fallbacks": "fell back",
}

Inputs = tuple[torch.Tensor, ...]


class Call(torch.nn.Module):
    """One way to call a model, as the module from tensors to a tensor that a plain trace needs."""

    def __init__(self, model: Any, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


def plain_trace(module: torch.nn.Module, inputs: Inputs) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return jit_trace(module, inputs, check_trace=False)


def verdict_on(trace: Any, inputs: Inputs, eager: torch.Tensor) -> str:
    try:
        with optimized_execution(False):
            result = trace(*inputs)
    except RuntimeError as error:
        mismatch = re.search(r"Expected size \d+ but got size \d+", str(error))
        return f"FAILS: {mismatch[0] if mismatch else type(error).__name__}"
    if result.shape == eager.shape and error_of(result, eager) <= TOLERANCE:
        return "right"
    return "WRONG, with no error"


def row(label: str, plain: Call, wrapped: Call, trace: Any, inputs: Inputs) -> str:
    eager, eager_first = timed(lambda: plain(*inputs))
    before = dataclasses.asdict(polytrace.stats(wrapped.model))
    first, our_first = timed(lambda: wrapped(*inputs))
    after = dataclasses.asdict(polytrace.stats(wrapped.model))
    first_call = next(word for name, word in FIRST_CALLS.items() if after[name] > before[name])
    error = error_of(torch.stack([first, wrapped(*inputs)]), eager)
    if not error <= TOLERANCE:
        raise SystemExit(f"At {label}, polytrace differs from eager by {error:.0e}")
    times = interleaved_medians(
        {"eager": lambda: plain(*inputs), "replay": lambda: wrapped(*inputs)}, rounds=3
    )
    return ROW.format(
        label,
        verdict_on(trace, inputs, eager),
        first_call,
        f"{error:.0e}",
        format_seconds(eager_first),
        format_seconds(our_first),
        format_seconds(times["eager"]),
        format_seconds(times["replay"]),
        f"{times['eager'] / times['replay']:.1f}x",
    )


def abridged(explanation: str) -> str:
    """Keeps the first two guards of each specialization."""

    def shorten(guards: re.Match[str]) -> str:
        rest = len(guards[2].splitlines())
        return f"{guards[1]}    ... and {rest} more, which explain(model, full=True) lists\n"

    explanation = re.sub(r" +rewrites: .*\n", "", explanation)
    return re.sub(r"(?m)((?:^ +guard .*\n){2})((?:^ +guard .*\n){2,})", shorten, explanation)


def compare(
    title: str,
    plain: Call,
    inputs_at: Callable[[int, int], Inputs],
    sizes: list[tuple[int, int]],
    cache_dir: str,
) -> None:
    wrapped = copy.deepcopy(plain)
    polytrace.wrap(wrapped.model, cache_dir=cache_dir)
    trace = plain_trace(plain, inputs_at(*sizes[0]))
    labels = [f"{height}x{width}" for height, width in sizes]
    print(f"\n{title}\n")
    print(ROW.format(*[""] * 4, "first call", "", "later", "", "").rstrip())
    print(
        ROW.format(
            "size",
            f"torch.jit.trace at {labels[0]}",
            "polytrace",
            "error",
            "eager",
            "polytrace",
            "eager",
            "replay",
            "speed",
        )
    )
    for label, size in zip(labels, sizes, strict=True):
        print(row(label, plain, wrapped, trace, inputs_at(*size)), flush=True)
    print(f"\n{abridged(polytrace.explain(wrapped.model, full=True))}", end="")


def try_workaround(unet: Call) -> None:
    trace = plain_trace(unet, models.unet_inputs(15, 15))
    print("\nThe known workaround is to trace at an odd size. This UNet, traced at 15x15:")
    for height, width in [(16, 16), (17, 22)]:
        inputs = models.unet_inputs(height, width)
        print(f"  {height}x{width}: {verdict_on(trace, inputs, unet(*inputs))}")

    def scaled_when_small(model: Any, latent: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        noise: torch.Tensor = model(latent, *rest).sample
        return noise * 1.1 if latent.shape[2] < 16 else noise

    branching = Call(unet.model, scaled_when_small)
    trace = plain_trace(branching, models.unet_inputs(15, 15))
    inputs = models.unet_inputs(16, 16)
    print("It works because the odd path happens to suit every size. Add `if height < 16: ...`:")
    print(f"  16x16: {verdict_on(trace, inputs, branching(*inputs))}")


@torch.no_grad()
def show_seeded_models() -> None:
    print(
        "Narrow diffusers models with seeded weights, on the CPU.\n"
        "'polytrace' is what its first call at a size did; the later ones are replays.\n"
        "'error' is their largest difference from eager, over eager's largest value."
    )
    unet = Call(models.unet(), lambda model, *inputs: model(*inputs).sample)
    decode = Call(models.vae(), lambda model, latent: model.decode(latent).sample)
    with tempfile.TemporaryDirectory() as cache_dir:
        compare(
            "UNet2DConditionModel",
            unet,
            lambda height, width: models.unet_inputs(height, width, batch=1),
            [(64, 64), (150, 157), (16, 16), (15, 17), (32, 48), (30, 37)],
            cache_dir,
        )
        try_workaround(unet)
        compare(
            "AutoencoderKL.decode (it has no such branch, so a plain trace serves too)",
            decode,
            lambda height, width: (torch.randn(1, 4, height, width),),
            [(16, 16), (15, 17), (32, 24)],
            cache_dir,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run demo", description=__doc__)
    parser.add_argument(
        "--pretrained",
        nargs="?",
        default=argparse.SUPPRESS,
        type=Path,
        metavar="PICTURE",
        help=f"take a photograph through {pretrained.MODEL} instead, which is downloaded",
    )
    arguments = parser.parse_args()
    if "pretrained" in arguments:
        pretrained.show(arguments.pretrained, Path(__file__).parents[1] / "build" / "demo")
    else:
        show_seeded_models()


if __name__ == "__main__":
    main()
