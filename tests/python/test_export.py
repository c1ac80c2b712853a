"""warm, export, and torch.jit.trace of a wrapped model."""

import copy
import io
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace
from torch.nn import functional
from torch.utils import _pytree

import models
import polytrace
from pairs import Net, assert_matches, picture, run_python

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def one_picture(height, width):
    return picture(height, width)


def assert_same_values(got, want):
    assert_matches(*_pytree.tree_map(torch.Tensor.contiguous, (got, want)))


def halver(self, x):
    small = functional.avg_pool2d(x, 2)
    if x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0:
        return x + functional.interpolate(small, scale_factor=2.0)
    return x - functional.interpolate(small, size=x.shape[2:])


def test_libtorch_alone_runs_the_unet_and_the_autoencoder_at_unseen_sizes(path, tmp_path):
    program = Path(os.environ.get("POLYTRACE_BUILD_DIR", ROOT / "build/run"), "examples/run_export")
    assert b"libpolytrace" not in program.read_bytes()

    def run(method, *inputs):
        torch.save(inputs, tmp_path / "inputs")
        subprocess.run(
            [program, path, method, tmp_path / "inputs", tmp_path / "result"], check=True
        )
        return torch.load(tmp_path / "result")

    unet = models.unet()
    polytrace.export(unet, path, models.unet_inputs, ranges={"batch": 2, "channels": 4})
    for size in [(12, 20), (13, 13), (9, 15)]:
        inputs = models.unet_inputs(*size)
        assert_same_values(run("forward", *inputs), unet(*inputs).sample)

    vae = models.vae()
    polytrace.export(vae, path, one_picture, [(4, 4)])
    latent, image = picture(3, 5), torch.randn(1, 3, 27, 34)
    assert_same_values(run("decode", latent), vae.decode(latent).sample)
    moments = vae.encode(image).latent_dist
    assert_same_values(run("encode", image), (moments.mean, moments.logvar))


def written_in_place(self, x):
    y = x.clone()
    y[:, :2] += 1
    y[..., torch.tensor([0, 2])] = 0.5
    return y.mul_(-0.0).add_(x)


BODIES = {
    "branches": halver,
    "sizes as numbers": lambda self, x: x * x.shape[2] ** -0.5 + x.shape[3] / 3 - x.shape[2] ** 2,
    "negative division": lambda self, x: x * ((3 - x.shape[2]) // 4) + (3 - x.shape[3]) % 4,
    "numbers first": lambda self, x: (
        1 - x,
        2 ** x.tanh(),
        7 // (x.abs() + 1),
        torch.div(2, x.exp()),
    ),
    "bools": lambda self, x: (((x > 0) * True).masked_fill(x > 1, False), torch.full([2], True)),
    "infinities": lambda self, x: x.masked_fill(x > 0, float("-inf")).clamp(min=-1e-7),
    "factories": lambda self, x: x + torch.arange(x.shape[3]) + torch.tensor([[[1.0]]] * 4),
    "lists": lambda self, x: (*x.chunk(2, 1), x.split(4, 1)[0], torch.cat([x, x], 2).sum([])),
    "strings": lambda self, x: functional.gelu(
        functional.pad(x, (1, 1, 1, 1), "reflect"), approximate="tanh"
    ),
    "in place": written_in_place,
    "the same twice": lambda self, x: (x, x),
}


@pytest.mark.parametrize("body", BODIES)
def test_an_export_matches_eager_at_unseen_sizes(body, path):
    model = Net(BODIES[body])
    polytrace.export(model, path, one_picture)
    assert "forward" not in vars(model)
    loaded = load(path)
    for size in [(10, 14), (9, 6), (12, 5)]:
        x = picture(*size)
        assert_same_values(loaded(x), model(x))


def test_the_file_needs_no_polytrace_holds_weights_once_and_moves(path):
    model = Net(lambda self, x: halver(self, x) + torch.ones(x.shape[3]) * self.large[0])
    model.large = torch.randn(250_000)
    polytrace.export(model, path, one_picture, [(8, 8), (7, 7)])
    assert path.stat().st_size < 1_100_000
    source = """
        import sys, torch
        from torch.jit._serialization import load
        result = load(sys.argv[1], map_location="meta")(torch.empty(1, 4, 5, 6).to("meta"))
        print(result.device, "polytrace" in sys.modules)
    """
    assert run_python(source, path)[0] == "meta False\n"


def test_tensors_go_in_order_under_their_names(path):
    def model(x, extra, pair):
        return {"sum": x + extra["text_embeds"], "rest": [pair[0] * pair[1]], "count": 3}

    def inputs(height, width):
        x, y, a, b = (picture(height, width) for _ in range(4))
        return {"x": x, "extra": {"text_embeds": y}, "pair": (a, b)}

    polytrace.export(model, path, inputs, [(8, 8)])
    x, y, a, b = (picture(5, 6) for _ in range(4))
    assert_matches(load(path)(x, pair_1=b, pair_0=a, text_embeds=y), (x + y, a * b))


@pytest.mark.parametrize(
    ("x", "guard"),
    [
        (torch.ones(1, 4, 7, 8), r"x.size\(2\) % 2 == 0  \(test_export.py:\d+\)"),
        (torch.ones(4, 8, 8), r"x.dim\(\) == 4"),
        (torch.ones(1, 4, 8, 8).double(), "x.dtype == torch.float32"),
        (torch.ones(0, 4, 8, 8), r"x.size\(0\) >= 1"),
    ],
)
def test_what_nothing_admits_quotes_the_guard(x, guard, path):
    polytrace.export(Net(halver), path, one_picture, [(8, 8)])
    with pytest.raises(torch.jit.Error, match="one needs " + guard):
        load(path)(x)


def test_other_layouts_get_the_copy_that_the_recorded_one_did_not_need(path):
    def model(x):
        return x.contiguous().view(-1) * 2

    polytrace.export(model, path, one_picture, [(8, 8)])
    x = picture(5, 6).transpose(2, 3)
    assert_matches(load(path)(x), model(x))


def test_a_branch_on_a_mask_is_taken_in_the_file_too(path):
    @polytrace.wrap
    def model(x, mask):
        return x * 2 if (mask == 1).all() else x * mask

    x, full, holed = picture(5, 3), torch.ones(1, 3).long(), torch.arange(3)[None]
    model(x, full)
    polytrace.export(model, path)
    with pytest.raises(torch.jit.Error, match="a mask for which"):
        load(path)(x, holed)
    model(x, holed)
    polytrace.export(model, path)
    assert_matches((load(path)(x, full), load(path)(x, holed)), (x * 2, x * holed))


def test_a_model_that_reads_strides_is_exported_for_those_alone(path):
    polytrace.export(lambda x: x * x.stride(3), path, one_picture, [(8, 8)])
    x = picture()
    assert_matches(load(path)(x), x)
    with pytest.raises(torch.jit.Error, match="stride"):
        load(path)(x.transpose(2, 3))


def test_contradicted_guards_serve_only_their_confirmed_sizes(path):
    def model(x):
        return x * (3 if not hasattr(x.shape[2], "node") and x.shape[2] == 9 else 2)

    polytrace.export(model, path, one_picture, [(8, 8), (10, 8), (9, 8)])
    loaded = load(path)
    for height in (8, 9, 10):
        x = picture(height)
        assert_matches(loaded(x), model(x))
    x = picture(9, 5)
    assert_matches(loaded(x), model(x))
    with pytest.raises(torch.jit.Error, match="contradicted"):
        loaded(picture(11, 8))


def test_the_file_holds_the_present_state_and_the_latest_numbers(path):
    model = polytrace.wrap(
        Net(lambda self, x, gain: halver(self, x) * gain + self.shift, shift=1.0)
    )
    for shift in (1.0, 2.0):
        model.shift = shift
        with pytest.raises(RuntimeError, match="present state"):
            polytrace.export(model, path)
        for gain in (3.0, 4.0):
            model(picture(8, 8), gain)
            model(picture(7, 7), gain)
    assert polytrace.stats(model).recordings == 2
    polytrace.export(model, path)
    for x in (picture(6, 10), picture(9, 4)):
        assert_matches(load(path)(x), model(x, 4.0))


def test_warm_reports_holes_and_export_refuses_them(path):
    model = polytrace.wrap(Net(lambda self, x: x * x.sum().item() if x.shape[2] % 2 else x))
    holes = polytrace.warm(model, one_picture, [(8, 8), (7, 8)])
    assert list(holes) == [(7, 8)]
    assert "reads a tensor's values" in holes[7, 8]
    model(picture())
    assert polytrace.stats(model).replays == 1
    with pytest.raises(RuntimeError, match="7x8, because the model reads"):
        polytrace.export(model, path, one_picture, [(8, 8), (7, 8)])
    assert not path.exists()


def test_a_long_warm_up_is_not_throttled():
    model = polytrace.wrap(lambda x: x.relu())
    assert polytrace.warm(model, one_picture, [(side, 2) for side in range(1, 450)]) == {}
    model(picture(2, 3))
    assert polytrace.stats(model).fallbacks == 0


def test_what_cannot_be_exported_is_named(path):
    def autocast(x):
        with torch.autocast("cpu"):
            return x @ x

    def export(model, inputs=one_picture, sizes=((8, 8),), path=path):
        polytrace.export(model, path, inputs, sizes)

    with pytest.raises(RuntimeError, match="autocast"):
        export(autocast)
    with pytest.raises(RuntimeError, match="Generator"):
        export(lambda g: torch.rand(2, generator=g), lambda h, w: (torch.Generator(),))
    with pytest.raises(RuntimeError, match=r"cannot write .*No such file"):
        export(Net(), path=path / "absent")
    with pytest.raises(RuntimeError, match="9x8, because its arguments other than tensors differ"):
        export(torch.mul, lambda h, w: (picture(h, w), h), [(8, 8), (9, 8)])
    with pytest.raises(TypeError, match="height, width"):
        export(Net(), sizes=[8])
    with pytest.raises(ValueError, match="need inputs"):
        export(Net(), inputs=None)
    with pytest.raises(ValueError, match="not wrapped"):
        polytrace.warm(Net(), one_picture, [(8, 8)])


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_export_still_opens(version):
    stored = ROOT / f"tests/fixtures/export-format-{version}.pt"
    loaded = polytrace.load(stored)
    for x in (picture(6, 10), picture(9, 4)):
        want = halver(None, x * torch.arange(4.0).view(4, 1, 1))
        assert_matches(load(stored)(x), want)
        for _ in range(2):
            assert_matches(loaded(x), want)
    assert polytrace.stats(loaded).replays == 2


@pytest.mark.parametrize("nested", [False, True])
def test_a_trace_keeps_the_guards(nested):
    inner = Net(halver)
    model = torch.nn.Sequential(Net(), inner, torch.nn.Tanh()) if nested else inner
    plain = copy.deepcopy(model)
    polytrace.wrap(inner)
    with torch.enable_grad():
        even = trace(model, picture(8, 8))
    x, odd = picture(6, 10), picture(9, 4)
    assert_matches(even(x), plain(x))
    with pytest.raises(torch.jit.Error, match=r"x.size\(2\) % 2 == 0"):
        even(odd)

    both = trace(model, picture(7, 7))
    saved = load(io.BytesIO(both.save_to_buffer()))
    for traced in (both, saved):
        assert_matches((traced(x), traced(odd)), (plain(x), plain(odd)))
    for held in (saved, plain):
        list(held.parameters())[-1].add_(1)
    assert_matches(saved(x), plain(x))


def test_a_trace_of_the_unet_serves_the_sizes_seen_before():
    unet = polytrace.wrap(models.unet())
    unet(*models.unet_inputs(17, 19))
    traced = trace(unet, models.unet_inputs(16, 16), strict=False, check_trace=False)
    for inputs in (models.unet_inputs(12, 8), models.unet_inputs(9, 15)):
        assert_same_values(traced(*inputs)["sample"], unet(*inputs).sample)


def test_a_model_that_falls_back_is_not_traced():
    model = polytrace.wrap(Net(lambda self, x: x if x.sum() > 0 else -x))
    with pytest.raises(polytrace.FallbackError, match="reads a tensor's values"):
        trace(model, picture())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_wrapper_steps_aside_for_onnx(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    traced = trace(polytrace.wrap(Net(halver), strict=True), picture(), check_trace=False)
    assert "prim::If" not in str(traced.inlined_graph)
    assert "aten::upsample" in str(traced.inlined_graph)


def test_a_number_that_changes_the_type_is_kept(path):
    net = Net(lambda self, x: ((x > 0) * 1, (x > 0) + 0, (x > 0).int() / 1))
    polytrace.export(net, path, one_picture, [(8, 8)])
    x = picture(5, 6)
    assert_same_values(load(path)(x), net(x))


class OwnCall(Net):
    def __call__(self, x):
        return super().__call__(x) + 1


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (Net(lambda self, x: x.view(torch.int32)), "another type"),
        (Net(lambda self, x: (x, None) if x.size(2) % 2 else (None, x)), "put together"),
        (OwnCall(), "__call__"),
    ],
)
def test_what_a_file_would_get_wrong_is_refused(net, cause, path):
    with pytest.raises((RuntimeError, ValueError), match=cause):
        polytrace.export(net, path, one_picture, [(8, 8), (9, 9)])
    assert not path.exists()
