"""A photograph through a published autoencoder, wrapped beside eager."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image

import photographs
import polytrace
from timing import format_seconds, interleaved_medians

MODEL = "stabilityai/sd-vae-ft-mse"
TOLERANCE = 1e-4
LATENT_SIDE = 32
ROW = "{:<9} {:<8} {:<7} {:>7} {:>10} {:>10} {:>6}"


@dataclasses.dataclass(frozen=True)
class Step:
    """An encode or a decode."""

    replayed: torch.Tensor
    error: float
    is_accurate: bool
    seconds: dict[str, float]


def error_of(result: torch.Tensor, reference: torch.Tensor) -> float:
    return float((result - reference).abs().max() / reference.abs().max())


class Autoencoders:
    """A published autoencoder, plain and wrapped. A call that cannot be replayed raises."""

    def __init__(self, name: str) -> None:
        self.plain = AutoencoderKL.from_pretrained(name).eval()
        self.wrapped = polytrace.wrap(copy.deepcopy(self.plain), strict=True, cache_dir=False)

    def round_trips(self, picture: Image.Image, rounds: int) -> Iterator[dict[str, Step]]:
        """At an even latent size, and then at an odd one."""
        scale = 2 ** (len(self.plain.config.block_out_channels) - 1)
        height, width = photographs.even_sides(picture, LATENT_SIDE)
        for less in (0, 1):
            image = photographs.to_tensor(picture, (height - less) * scale, (width - less) * scale)
            encode = self._step(lambda model, x: model.encode(x).latent_dist.mean, image, rounds)
            decode = self._step(lambda model, z: model.decode(z).sample, encode.replayed, rounds)
            yield {"encode": encode, "decode": decode}

    @torch.no_grad()
    def _step(
        self, call: Callable[[Any, torch.Tensor], torch.Tensor], x: torch.Tensor, rounds: int
    ) -> Step:
        call(self.wrapped, x)  # the first call at a size is watched
        results: dict[str, torch.Tensor] = {}
        works = {
            "eager": lambda: results.update(eager=call(self.plain, x)),
            "replay": lambda: results.update(replay=call(self.wrapped, x)),
        }
        replays = polytrace.stats(self.wrapped).replays
        seconds = interleaved_medians(works, rounds)
        if polytrace.stats(self.wrapped).replays != replays + rounds:
            raise RuntimeError(f"a call was not replayed\n{polytrace.explain(self.wrapped)}")
        error = error_of(results["replay"], results["eager"])
        if error <= TOLERANCE:
            return Step(results["replay"], error, True, seconds)
        # With large activations, eager's own rounding can exceed the tolerance.
        truth = call(copy.deepcopy(self.plain).double(), x.double())
        is_nearer = error_of(results["replay"], truth) <= error_of(results["eager"], truth)
        return Step(results["replay"], error, is_nearer, seconds)


def sides_of(image: torch.Tensor) -> str:
    return f"{image.shape[2]}x{image.shape[3]}"


def show(path: Path | None, folder: Path) -> None:
    source = path or photographs.sample_path()
    try:
        picture = photographs.read(source)
        folder.mkdir(parents=True, exist_ok=True)
    except (photographs.UnreadablePictureError, OSError) as error:
        raise SystemExit(str(error)) from None
    try:
        autoencoders = Autoencoders(MODEL)
    except OSError as error:
        raise SystemExit(f"Cannot load {MODEL}, a download of 335 MB: {error}") from None
    print(
        f"{MODEL} in float32, on the CPU.\n"
        f"The picture is {path or photographs.SAMPLE_CREDIT}.\n"
        "'error' is a replay's largest difference from eager, over eager's largest value.\n\n"
        + ROW.format("picture", "latent", "step", "error", "eager", "replay", "speed")
    )
    saved = []
    for steps in autoencoders.round_trips(picture, rounds=3):
        latent, image = steps["encode"].replayed, steps["decode"].replayed
        for name, step in steps.items():
            eager, replay = step.seconds["eager"], step.seconds["replay"]
            figures = format_seconds(eager), format_seconds(replay), f"{eager / replay:.1f}x"
            row = ROW.format(sides_of(image), sides_of(latent), name, f"{step.error:.0e}", *figures)
            print(row, flush=True)
            if not step.is_accurate:
                raise SystemExit("polytrace differs from eager, and is further from float64")
        saved.append(photographs.save(image, folder, f"{source.stem}-{sides_of(image)}"))
    print("\nThe decoded pictures:", *saved, sep="\n  ")
