"""polytrace.check, and the command's verbs for TorchScript files."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.jit._serialization import save  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace

import models
import polytrace
from pairs import Net, picture

STORED = Path(__file__).parents[1] / "fixtures/export-format-1.pt"
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
LATENTS = [(height, width) for height in range(8, 24) for width in range(8, 24)]
CRASHING = [(height, width) for height, width in LATENTS if height % 4 or width % 4]


def cli(*arguments, status):
    command = [Path(sys.executable).parent / "polytrace", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 2 else done.stdout


def small_inputs(height, width):
    return models.unet_inputs(height, width, batch=1)


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = models.unet()

    def forward(self, x, t, text):
        return self.unet(x, t, text).sample


def test_the_240_crashing_latents_are_named_from_the_model():
    report = polytrace.check(models.unet(), small_inputs, [(16, 16), *LATENTS])
    assert report.crashes == CRASHING
    assert len(report.crashes) == 240
    assert report.wrong == []
    assert report.safe_size in CRASHING
    with pytest.raises(AssertionError, match=r"% 4 == 0  \(\S+/unet_2d_condition.py:\d+\)"):
        report.assert_ok()


def test_the_240_crashing_latents_are_named_from_the_file(tmp_path):
    trace(Denoiser(), small_inputs(16, 16), check_trace=False).save(tmp_path / "unet.pt")
    shapes = ["--shape", "x=1x4xHxW", "--shape", "t=", "--shape", "text=1x7x24"]
    found = json.loads(
        cli("check", tmp_path / "unet.pt", *shapes, "--dtype", "t=int64", "--json", status=1)
    )
    assert list(map(tuple, found["crashes"])) == CRASHING
    for told in ("H % 4 == 0 and W % 4 == 0", "unet_2d_blocks.py:", "upsampling.py:", "original"):
        assert told in found["report"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_silently_wrong_branch_is_found(wrapped):
    model = Net(lambda self, x: x if x.shape[3] % 2 == 0 else -x)
    if wrapped:
        polytrace.wrap(model, strict=True)
    report = polytrace.check(model, picture, [(8, 8), (8, 9), (9, 10)])
    assert (report.crashes, report.wrong, report.safe_size) == ([], [(8, 9)], None)
    assert "x.size(3) % 2 == 0  (test_check.py:" in str(report)
    assert "8  .  !" in str(report)
    assert model.conv.weight.requires_grad


def test_a_sound_model_passes_even_if_it_is_random():
    report = polytrace.check(
        Net(lambda self, x: x + torch.randn_like(x)), picture, [(8, 8), (5, 7)]
    )
    report.assert_ok()
    assert report.safe_size == (8, 8)


def test_a_segfault_does_not_take_the_caller_down():
    def model(x):
        if x.shape[2] == 9:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x + 1

    report = polytrace.check(model, picture, [(8, 8), (9, 8), (10, 8)])
    assert report.crashes == [(9, 8)]
    assert "Segmentation fault" in str(report)


def test_a_model_that_cannot_run_is_an_error():
    with pytest.raises(RuntimeError, match="missing 1 required"):
        polytrace.check(lambda x, t: x, picture, [(8, 8)])


def test_an_export_is_shown_and_passes_the_check():
    assert "x.size(2) % 2 == 0" in cli("show", STORED, status=0)
    assert {entry["method"] for entry in json.loads(cli("show", STORED, "--json", status=0))} == {
        "forward"
    }
    assert "at 0 of 9" in cli("check", STORED, "--shape", "x=1x4xHx2W", "--range", "4-6", status=0)
    assert "x.dim() == 4" in cli("check", STORED, "--shape", "x=HxW", "--range", "4-4", status=1)


def test_a_saved_guarded_trace_is_shown(tmp_path):
    model = Net(lambda self, x: x if x.shape[3] % 2 == 0 else -x)
    polytrace.trace(model, picture).save(tmp_path / "whole.pt")
    polytrace.warm(polytrace.wrap(model), picture)
    trace(torch.nn.Sequential(Net(), model), picture()).save(tmp_path / "nested.pt")
    for name in ("whole.pt", "nested.pt"):
        shown = cli("show", tmp_path / name, status=0)
        assert shown.count("x.size(3) % 2 == 0") == shown.count("x.size(3) % 2 != 0") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", __file__], "not a TorchScript file"),
        (["check", "absent.pt"], "No such file"),
        (["check", STORED], "the argument x needs a --shape"),
        (["check", STORED, "--shape", "y=1"], "no argument y: forward takes x"),
        (["check", STORED, "--shape", "x=1xQ"], "not like 2x4xHxW"),
        (["check", STORED, "--shape", "x=1", "--dtype", "x=real"], "no dtype real"),
        (["check", STORED, "--range", "1-100000"], "256 sides at most"),
        (["check", STORED, "--method", "decode"], "no method decode; it has forward"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    assert cause in cli(*arguments, status=2)


def test_other_archives_are_told_apart(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(Net().state_dict(), path)
    assert "holds no code" in cli("show", path, status=2)
    traced = trace(Net(), picture())
    for manifest, cause in [
        ({}, "polytrace did not export it"),
        ({"polytrace": b"\x03"}, "needs a later polytrace"),
        ({"polytrace": b"\x01\x05"}, "truncated"),
    ]:
        save(traced, path, manifest)
        assert cause in cli("show", path, status=2)


def test_a_wrong_branch_in_a_decoder_is_found_beside_a_large_fill():
    class Autoencoder(torch.nn.Module):
        def encode(self, x):
            return x

        def decode(self, x):
            return torch.cat([x + 1 if x.size(2) % 2 else x * 2, torch.full_like(x, -1e9)])

    assert polytrace.check(Autoencoder(), picture, [(8, 8), (9, 8), (6, 7)]).wrong == [(9, 8)]
