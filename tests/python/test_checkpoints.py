"""load_weights on every layout, on files that do not fit, and models of the original layout."""

import json
import math
import os
import random
import shutil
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


def holder(values):
    return nn.ParameterDict({"first": torch.zeros(1), "w": nn.Parameter(values, False)})


def assert_loads(saved, values, dtype):
    model = holder(torch.zeros(values.shape, dtype=dtype))
    polytrace.load_weights(model, saved({"first": torch.ones(1), "w": values}))
    assert torch.equal(model.w.view(torch.uint8), values.to(dtype).view(torch.uint8))


@pytest.mark.parametrize(
    ("stored", "dtype", "held", "lost"),
    [
        (torch.float32, torch.float16, [65519, 1e-12, math.inf, math.nan], [1e5, -65520]),
        (torch.bfloat16, torch.float16, [-65280], [65536]),
        (torch.float32, torch.bfloat16, [3e38], [3.4e38]),
        (torch.float64, torch.float32, [1e38, -math.inf], [1e39, -1e300]),
        (torch.float32, torch.float8_e4m3fn, [460, math.nan], [470, -1e4, math.inf]),
        (torch.float32, torch.float8_e4m3fnuz, [245], [250, -math.inf]),
        (torch.float16, torch.float8_e5m2, [60000, math.inf], [62000]),
        (torch.float32, torch.float8_e5m2fnuz, [60000], [62000, math.inf]),
        (torch.float8_e5m2, torch.float8_e4m3fn, [448], [512]),
        (torch.float64, torch.complex64, [1e38], [1e39]),
        (torch.int64, torch.int32, [2**31 - 1, -(2**31)], [2**31]),
        (torch.int8, torch.uint8, [127], [-1]),
        (torch.int64, torch.uint64, [2**63 - 1], [-1]),
        (torch.uint64, torch.int64, [2**63 - 1], [2**63]),
        (torch.uint16, torch.int16, [2**15 - 1], [2**15]),
        (torch.uint8, torch.bool, [0], [2]),
    ],
)
def test_a_conversion_may_only_round(stored, dtype, held, lost, saved):
    for value in held:
        assert_loads(saved, torch.tensor([1, value], dtype=stored), dtype)
    model = holder(torch.zeros(len(held) + 1, dtype=dtype))
    for value in lost:
        path = saved({"first": torch.ones(1), "w": torch.tensor([*held, value], dtype=stored)})
        with pytest.raises(ValueError, match='1 out of range: "w" holds'):
            polytrace.load_weights(model, path)
        assert not model.first.any() and not model.w.view(torch.uint8).any()


def test_complex_values_do_not_fill_a_real_model(saved):
    path = saved({"first": torch.ones(1), "w": torch.tensor([1j])})
    assert '"w" holds "C64" for the model\'s Float' in refusal(holder(torch.zeros(1)), path)


@pytest.mark.parametrize(
    ("stored", "wider"),
    [
        (torch.float8_e4m3fnuz, torch.float32),
        (torch.float8_e5m2fnuz, torch.float16),
        (torch.complex64, torch.complex128),
        (torch.uint16, torch.int32),
        (torch.uint32, torch.int64),
        (torch.uint64, torch.int64),
    ],
)
def test_the_rarer_types_are_read(stored, wider, saved):
    for dtype in (stored, wider):
        assert_loads(saved, (100 * torch.randn(3, 2).abs().clamp(max=2)).to(stored), dtype)


def test_metadata_may_hold_any_text(tmp_path):
    weights = nn.Linear(2, 2).state_dict()
    save_file(weights, tmp_path / "ae", metadata={"a": "\\", "tags": '"[{,' * 600_000})
    model = polytrace.load_weights(nn.Linear(2, 2), tmp_path / "ae")
    assert_same_weights(model.state_dict(), weights)


def test_wrappers_in_the_file_or_the_model_are_ignored(saved):
    def build():
        inner = nn.ParameterDict({"kernel": torch.randn(2, 2), "weight": torch.randn(2, 2)})
        return nn.ModuleDict({"inner": inner, "last": nn.Linear(2, 2)})

    def wrap(module, name):
        return nn.ModuleDict({name: module})

    def nested(model):
        return nn.ModuleDict({name: wrap(part, "_orig_mod") for name, part in model.items()})

    ways = [
        lambda model: model,
        lambda model: wrap(model, "module"),
        lambda model: wrap(wrap(model, "module"), "_orig_mod"),
        lambda model: wrap(nested(model), "module"),
    ]
    source = build()
    for in_file in ways:
        path = saved(in_file(source).state_dict())
        for in_model in ways:
            model = build()
            polytrace.load_weights(in_model(model), path)
            assert_same_weights(model.state_dict(), source.state_dict())


def test_a_layer_may_itself_be_called_module(saved):
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    source.module, model.module = nn.Linear(2, 2), nn.Linear(2, 2)
    for prefix in ["", "module.", "_orig_mod."]:
        polytrace.load_weights(model, saved(source.state_dict(prefix=prefix)))
        assert_same_weights(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard_size", ["10GB", "100KB"])
def test_a_folder_that_diffusers_saved(variant, shard_size, vae, tmp_path):
    vae.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    files = sorted(tmp_path.glob("diffusion_pytorch_model*"))
    assert (len(files) > 2) == (shard_size == "100KB")
    for path in {tmp_path, files[0], *tmp_path.glob("*index*")}:
        model = polytrace.load_weights(AutoencoderKL.from_config(vae.config), path)
        assert_same_weights(model.state_dict(), vae.state_dict())


def test_the_choice_in_a_folder(tmp_path):
    def add(name):
        weights = nn.Linear(2, 2).state_dict()
        save_file(weights, folder / name)
        return weights

    def loaded():
        return polytrace.load_weights(model, folder).state_dict()

    model, folder = nn.Linear(2, 2), tmp_path / "vae"
    folder.mkdir()
    (folder / "._model.safetensors").write_bytes(b"")
    assert_same_weights(add("model.fp16.safetensors"), loaded())
    add("model.bf16.safetensors")
    assert '"model.bf16.safetensors", "model.fp16.safetensors"' in refusal(model, folder)
    assert_same_weights(add("model.safetensors"), loaded())
    assert 'Give one of its folders: "vae"' in refusal(model, tmp_path)


SHARDS = {"weight": "model-00001-of-00002.safetensors", "bias": "model-00002-of-00002.safetensors"}


@pytest.fixture
def sharded(tmp_path):
    """The weights of a linear layer, and their index."""
    weights, index = nn.Linear(2, 2).state_dict(), tmp_path / "saved/model.safetensors.index.json"
    index.parent.mkdir()
    for name, file in SHARDS.items():
        save_file({name: weights[name]}, index.parent / file)
    index.write_text(json.dumps({"weight_map": SHARDS}, indent=2))
    return weights, index


def test_an_index_from_windows_in_a_cache_of_links(sharded, tmp_path):
    weights, index = sharded
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(index.parent.iterdir())):
        shutil.move(file, tmp_path / f"blob{number}")
        (snapshot / file.name).symlink_to(f"../blob{number}")
    for path in [snapshot, *snapshot.iterdir()]:
        assert_same_weights(polytrace.load_weights(nn.Linear(2, 2), path).state_dict(), weights)


def index_with(**files):
    return json.dumps({"weight_map": SHARDS | files})


BAD_INDEXES = [
    ("not a JSON object", index_with()[:-1]),
    ("not a JSON object", ""),
    ("see byte 9", '{"a": 1,}'),
    ("too large", '{"a": 1e999}'),
    ('no "weight_map"', '{"_class_name": "AutoencoderKL"}'),
    ('no "weight_map"', '{"weight_map": ["bias"]}'),
    ('no file for "bias"', index_with(bias=2)),
    ("inside its folder", index_with(bias="../saved/" + SHARDS["bias"])),
    ("inside its folder", index_with(bias="FOLDER/" + SHARDS["bias"])),
    ("inside its folder", index_with(bias=SHARDS["bias"] + "\0")),
    ("inside its folder", index_with(bias="")),
    ("does not hold it", index_with(bias=SHARDS["weight"])),
    ('1 missing: "bias"', json.dumps({"weight_map": {"weight": SHARDS["weight"]}})),
    ("limit of 16 MiB", " " * (17 << 20)),
    ("more than 500000 values", "[" * 600_000),
]


@pytest.mark.parametrize(("cause", "text"), BAD_INDEXES, ids=[cause for cause, _ in BAD_INDEXES])
def test_a_bad_index_is_refused(cause, text, sharded):
    _, index = sharded
    index.write_text(text.replace("FOLDER", str(index.parent)))
    assert cause in refusal(nn.Linear(2, 2), index)


def test_a_lost_shard_or_index_is_named(sharded):
    model, (_, index) = nn.Linear(2, 2), sharded
    (index.parent / SHARDS["bias"]).unlink()
    with pytest.raises(FileNotFoundError, match=SHARDS["bias"]):
        polytrace.load_weights(model, index)
    index.unlink()
    assert "a shard that no index" in refusal(model, index.parent / SHARDS["weight"])
    assert "shards without their index" in refusal(model, index.parent)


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
    assert "holds no safetensors checkpoint" in refusal(model, tmp_path)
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
