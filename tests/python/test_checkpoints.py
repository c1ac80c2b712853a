"""load_weights on every layout, on files that do not fit, and models of the original layout."""

import json
import os
import random
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import save_file
from torch import nn

import polytrace
from layouts import DIALECTS, LAYOUTS, SPEC, as_flax, as_original, seeded_vae
from original_autoencoder import OriginalAutoencoder
from pairs import Pair, assert_matches, picture

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def vae():
    return seeded_vae()


@pytest.fixture
def blank(vae):
    return AutoencoderKL.from_config(vae.config).eval()


@pytest.fixture
def saved(tmp_path):
    def save(weights):
        save_file(weights, tmp_path / "ae.safetensors", metadata={"format": "pt"})
        return tmp_path / "ae.safetensors"

    return save


def assert_same_weights(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def refusal(model, path):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(ValueError) as error:
        polytrace.load_weights(model, path)
    assert_same_weights(model.state_dict(), before)
    return str(error.value)


@pytest.mark.parametrize("layout", LAYOUTS | DIALECTS)
def test_each_layout_fills_both_kinds_of_model(layout, vae, blank, saved):
    path = saved((LAYOUTS | DIALECTS)[layout](vae.state_dict()))
    assert polytrace.load_weights(blank, path) is blank
    assert_same_weights(blank.state_dict(), vae.state_dict())
    original = polytrace.load_weights(OriginalAutoencoder(), path)
    assert_same_weights(original.state_dict(), as_original(vae.state_dict()))
    latent = picture(3, 2)
    assert_matches(original.decode(latent), vae.decode(latent).sample)


def test_the_flax_names_are_those_of_a_real_spec(vae):
    assert as_flax(vae.state_dict()).keys() == json.loads(SPEC.read_text()).keys()


def test_the_original_layout_loads_as_in_diffusers(blank, saved, tmp_path):
    path = saved(OriginalAutoencoder().state_dict())
    blank.save_config(tmp_path / "config")
    theirs = AutoencoderKL.from_single_file(
        str(path), config=str(tmp_path / "config"), local_files_only=True
    )
    assert_same_weights(polytrace.load_weights(blank, path).state_dict(), theirs.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cpp_autoencoder_matches_diffusers(layout, vae, saved, tmp_path):
    program = Path(os.environ.get("POLYTRACE_BUILD_DIR", ROOT / "build/run"), "examples/round_trip")
    image = torch.randn(1, 3, 24, 17)
    torch.save(image, tmp_path / "image.pt")
    path = saved(LAYOUTS[layout](vae.state_dict()))
    subprocess.run([program, path, tmp_path / "image.pt", tmp_path / "out.pt"], check=True)
    latent = vae.encode(image).latent_dist.mean
    got_latent, got_image = torch.load(tmp_path / "out.pt")
    assert_matches((got_latent, got_image), (latent, vae.decode(latent).sample), tolerance=1e-5)


def test_the_model_keeps_its_tensors_types_and_strides(vae, blank, saved):
    halves = {name: tensor.bfloat16() for name, tensor in vae.state_dict().items()}
    weight = blank.to(memory_format=torch.channels_last).decoder.conv_in.weight
    with torch.enable_grad():
        polytrace.load_weights(blank, saved(as_flax(halves)))
    assert_same_weights(blank.state_dict(), {name: half.float() for name, half in halves.items()})
    assert blank.decoder.conv_in.weight is weight and weight.requires_grad
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_a_wrapped_model_replays_with_the_new_weights(vae, blank, saved):
    latent = picture(3, 3)
    polytrace.wrap(blank).decode(latent)
    polytrace.load_weights(blank, saved(as_original(vae.state_dict())))
    for _ in range(2):
        assert_matches(blank.decode(latent).sample, vae.decode(latent).sample)
    assert polytrace.stats(blank).replays > 0


def test_tied_weights_and_buffers(saved):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        model(torch.randn(5, 3))
        return model

    weights = build().state_dict()
    path = saved({name: tensor for name, tensor in weights.items() if name != "2.weight"})
    assert_same_weights(polytrace.load_weights(build(), path).state_dict(), weights)


def test_a_model_that_cannot_be_written_is_refused(saved):
    model = nn.Linear(2, 2)
    path = saved(nn.Linear(2, 2).state_dict() | {"gain": torch.ones(2)})
    for gain in [torch.zeros(1).expand(2), torch.zeros(2).to_sparse()]:
        model.register_buffer("gain", gain)
        weight = model.weight.clone()
        with pytest.raises(ValueError, match='"gain" is sparse or expanded'):
            polytrace.load_weights(model, path)
        assert torch.equal(model.weight, weight)

    model.gain = torch.zeros(2)
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(bias=model.bias.half())
    )
    assert "'bias' in the model's state_dict is not one of" in refusal(model, path)


def test_keys_that_do_not_fit_give_one_short_message(vae, blank, saved):
    weights = {k: v for k, v in as_original(vae.state_dict()).items() if "decoder.up.0" not in k}
    weights |= {f"decoder.up.9.block.{i}.conv1.bias": torch.zeros(1) for i in range(5)}
    weights["encoder.conv_in.weight"] = torch.zeros(8, 3, 9)
    weights["quant_conv.bias"] = torch.zeros(8, dtype=torch.int8)
    weights["decoder.conv_norm_out.scale"] = torch.zeros(8)
    message = refusal(blank, saved(weights))
    _, missing, unexpected, misshapen, twice = message.splitlines()
    assert missing.startswith('  26 missing: "decoder.up_blocks.3.') and missing.endswith("...")
    assert unexpected.startswith('  5 unexpected: "decoder.up.9.block.0.conv1.bias"')
    assert misshapen.startswith("  2 misshapen: ")
    assert "is [8, 3, 9] for the model's [8, 3, 3, 3]" in misshapen and '"I8"' in misshapen
    assert twice.startswith("  1 given twice: ")
    assert len(message) < 900


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


DAMAGE = [
    ("only 0 bytes", b""),
    ("Git LFS pointer", b"version https://example.org/spec/v1\noid sha256:00\nsize 334643268\n"),
    ("torch.save", b"PK\3\4\0\0\10\10" + bytes(100)),
    ("limit of 16 MiB", struct.pack("<Q", 2**63) + b"{}"),
    ("more than the file has", struct.pack("<Q", 3) + b"{}"),
    ("not a JSON object", file_of(b'{"bias": \xff}')),
    ("not a JSON object", file_of(b"[" * 100_000 + b"]" * 100_000)),
    ("more than 500000 values", file_of(b"[" * 600_000)),
    ("malformed", file_of({"bias": 3})),
    ("malformed", file_of({"bias": entry([-2], 0, 8)}, bytes(8))),
    ("malformed", file_of({"bias": entry([2], 8, 0)}, bytes(8))),
    ("does not match its bytes", file_of({"bias": entry([2**40], 0, 8)}, bytes(8))),
    ("does not match its bytes", file_of({"bias": entry([2**32, 2**32], 0, 0)})),
    ("cut short", file_of({"bias": entry([2**40], 0, 2**42)}, bytes(8))),
    ("take 8 bytes, and it has 9", file_of({"bias": entry([2], 0, 8)}, bytes(9))),
    ("overlap", file_of({"bias": entry([2], 0, 8), "weight": entry([2, 1], 4, 12)}, bytes(12))),
    ('holds "F4"', file_of({"bias": entry([2], 0, 1, "F4")}, bytes(1))),
    ('"a\\nb"', file_of({"a\nb": entry([0], 0, 0)})),
]


@pytest.mark.parametrize(("cause", "content"), DAMAGE, ids=[cause for cause, _ in DAMAGE])
def test_a_damaged_file_is_refused(cause, content, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    path.write_bytes(content)
    assert cause in refusal(nn.Linear(1, 2), path)


def test_no_change_to_a_header_does_harm(saved):
    weights = nn.Linear(2, 3).state_dict()
    path = saved(weights)
    sound, chance = path.read_bytes(), random.Random(0)
    for length in range(len(sound)):
        path.write_bytes(sound[:length])
        refusal(nn.Linear(2, 3), path)
    for _ in range(500):
        damaged = bytearray(sound)
        damaged[chance.randrange(len(sound) - 36)] = chance.choice(b'0129-e.,:[]{}"\\ \0\xff')
        path.write_bytes(damaged)
        try:
            model = polytrace.load_weights(nn.Linear(2, 3), path)
        except ValueError:
            continue
        assert_same_weights(model.state_dict(), weights)


def test_other_things_than_a_model_and_a_file(saved, tmp_path):
    model = nn.Linear(1, 2)
    with pytest.raises(FileNotFoundError, match="absent"):
        polytrace.load_weights(model, tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        polytrace.load_weights(model, tmp_path)
    with pytest.raises(TypeError, match="Module"):
        polytrace.load_weights(saved(model.state_dict()), model)
    with pytest.raises(ValueError, match="meta device"):
        polytrace.load_weights(nn.Linear(1, 2, device="meta"), saved(model.state_dict()))


@pytest.mark.parametrize(("part", "channels", "scale"), [("encoder", 3, 8), ("decoder", 4, 1)])
def test_a_model_of_the_original_layout_is_one_graph(part, channels, scale):
    pair = Pair(getattr(OriginalAutoencoder(), part), strict=True)
    for height, width in [(2, 2), (3, 4), (5, 3)]:
        pair.replays(torch.randn(1, channels, height * scale + 1, width * scale))
    assert pair.stats.graphs == 1
    assert_same_weights(pair.wrapped.state_dict(), pair.plain.state_dict())
    assert not any(isinstance(module, nn.Sequential) for module in pair.wrapped.modules())


def test_editing_a_sequential_regroups_the_fusions():
    def conv():
        return nn.Conv2d(4, 4, 3, padding=1)

    def fusions_after(edit):
        pair.edit(edit)
        known = set(pair.explanation.splitlines())
        pair.replays(x)
        (line,) = (row for row in set(pair.explanation.splitlines()) - known if "rewrites:" in row)
        return {word for word in line.split() if word.startswith(("fuse_", "fold_"))}

    pair, x = Pair(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv())), picture()
    assert fusions_after(lambda model: None) == {"fuse_norm_silu", "fold_norm"}
    assert fusions_after(lambda model: model.insert(2, nn.Tanh())) == {"fuse_norm_silu"}
    assert fusions_after(lambda model: model.__setitem__(2, nn.Upsample(scale_factor=2))) == {
        "fuse_norm_silu",
        "fold_upsample",
        "fold_norm",
    }
    assert fusions_after(lambda model: model.__delitem__(1)) == {"fold_upsample", "fold_norm"}
