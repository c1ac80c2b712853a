"""The demo's handling of photographs, and published weights against eager."""

import os

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import ExifTags, Image

import photographs
import polytrace
import pretrained
from pairs import Pair

downloads = pytest.mark.skipif(
    not os.environ.get("POLYTRACE_TEST_PRETRAINED"),
    reason="downloads models: set POLYTRACE_TEST_PRETRAINED=1",
)


@downloads
@pytest.mark.parametrize("name", [pretrained.MODEL, "stabilityai/sdxl-vae"])
def test_a_photograph_goes_through_a_published_autoencoder(name):
    autoencoders, picture = (
        pretrained.Autoencoders(name),
        photographs.read(photographs.sample_path()),
    )
    parities = []
    for steps in autoencoders.round_trips(picture, rounds=1):
        assert steps["encode"].is_accurate and steps["decode"].error <= 1e-4
        image = steps["decode"].replayed
        assert (image - photographs.to_tensor(picture, *image.shape[2:])).abs().mean() < 0.1
        parities.append([side % 2 for side in steps["encode"].replayed.shape[2:]])
    assert parities == [[0, 0], [1, 1]]
    assert "fold_norm x" in polytrace.explain(autoencoders.wrapped, full=True)


@downloads
def test_a_published_unet_samples_eager_s_picture():
    name, steps = "google/ddpm-cifar10-32", 20
    pair, scheduler = Pair(UNet2DModel.from_pretrained(name)), DDPMScheduler.from_pretrained(name)
    scheduler.set_timesteps(steps)

    def sample(unet):
        image = torch.randn(1, 3, 32, 32)
        for timestep in scheduler.timesteps:
            image = scheduler.step(unet(image, timestep).sample, timestep, image).prev_sample
        return image

    pair.compare(sample)
    assert pair.stats.replays == steps - 1, pair.explanation


def grey(mode):
    return Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode, dither=Image.Dither.NONE)


@pytest.mark.parametrize(
    ("name", "picture", "shade"),
    [
        ("grey.png", grey("L"), 102),
        ("palette.gif", grey("P"), 102),
        ("print.jpg", grey("CMYK"), 102),
        ("colour.webp", grey("RGB"), 102),
        ("bits.bmp", grey("1"), 0),
        ("clear.png", Image.new("RGBA", (6, 4)), 255),
        ("clear-grey.png", Image.new("LA", (6, 4)), 255),
        ("deep.png", Image.fromarray(np.full((4, 6), 102 * 257, np.uint16)), 102),
        ("float.tiff", Image.fromarray(np.full((4, 6), 0.4, np.float32)), 102),
    ],
)
def test_any_usual_mode_is_read_as_rgb(tmp_path, name, picture, shade):
    picture.save(tmp_path / name)
    pixels = np.asarray(photographs.read(tmp_path / name), dtype=int)
    assert pixels.shape == (4, 6, 3) and np.abs(pixels - shade).max() <= 1


def test_a_picture_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey("RGB").save(tmp_path / "turned.jpg", exif=exif)
    assert photographs.read(tmp_path / "turned.jpg").size == (4, 6)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (640, 480)])
def test_any_proportions_give_about_the_same_area(size):
    picture = Image.new("RGB", size)
    height, width = photographs.even_sides(picture, 32)
    assert height % 2 == width % 2 == 0 and 900 < height * width < 1150
    assert photographs.to_tensor(picture, height, width).shape == (1, 3, height, width)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing.png", "No such file"),
        ("", "Is a directory"),
        ("text.png", "not in a picture format"),
        ("cut.jpg", "truncated"),
    ],
)
def test_a_bad_file_is_named_with_the_reason(tmp_path, name, reason):
    (tmp_path / "text.png").write_text("no picture")
    (tmp_path / "cut.jpg").write_bytes(photographs.sample_path().read_bytes()[:5000])
    with pytest.raises(SystemExit, match=f"Cannot read {tmp_path / name}: .*{reason}"):
        pretrained.show(tmp_path / name, tmp_path)


def test_saving_overwrites_nothing(tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    image = photographs.to_tensor(grey("RGB"), 4, 6)
    saved = photographs.save(image, tmp_path, "mine")
    assert (tmp_path / "mine.png").read_text() == "mine"
    assert torch.equal(photographs.to_tensor(photographs.read(saved), 4, 6), image)
