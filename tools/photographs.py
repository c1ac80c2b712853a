"""Photographs from files to tensors and back, for the demo."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

SAMPLE_CREDIT = "Grace Hopper, a U.S. Navy photograph from matplotlib's sample data"


class UnreadablePictureError(Exception):
    pass


def sample_path() -> Path:
    from matplotlib import cbook  # which the demo of seeded models does without

    return Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def read(path: Path) -> Image.Image:
    """Upright and in RGB, with anything transparent laid over white."""
    try:
        with Image.open(path) as stored:
            return _in_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        reason = "it is not in a picture format that Pillow knows"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise UnreadablePictureError(f"Cannot read {path}: {reason}")


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip these deep greys at 255.
        values = np.nan_to_num(np.asarray(picture, dtype=np.float64), posinf=0, neginf=0).clip(0)
        whites = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535)
        white = next((white for white in whites if values.max() <= white), values.max())
        picture = Image.fromarray((values * 255 / white).round().astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")


def even_sides(picture: Image.Image, side: int) -> tuple[int, int]:
    """An even height and width near the picture's proportions, with about `side` squared cells."""
    stretch = min(max(math.sqrt(picture.height / picture.width), 0.5), 2)
    return 2 * round(side * stretch / 2), 2 * round(side / stretch / 2)


def to_tensor(picture: Image.Image, height: int, width: int) -> torch.Tensor:
    """Scaled and cropped to a batch of one, from -1 to 1."""
    pixels = np.array(ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


def save(image: torch.Tensor, folder: Path, name: str) -> Path:
    """As a PNG, with a number after the name if that is taken. No file is ever overwritten."""
    pixels = ((image[0].permute(1, 2, 0) + 1) * 127.5).round().clamp(0, 255).byte()
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{name}{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
    path = next(path for path in paths if not path.exists() and not path.is_symlink())
    with path.open("xb") as file:
        Image.fromarray(pixels.numpy()).save(file, "PNG")
    return path
