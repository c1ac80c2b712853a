"""The public functions and options, and that a wrapped model stays an ordinary one."""

import copy
import cProfile
import gc
import inspect
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.jit._script import script
from torch.jit._trace import trace
from torch.utils.flop_counter import FlopCounterMode

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture, run_python


def test_wrap_and_unwrap_leave_the_model_as_it_was():
    vae, z = models.vae(), picture()
    attributes, keys = dict(vars(vae)), list(vae.state_dict())
    signature = inspect.signature(vae.decode)
    assert polytrace.wrap(vae) is vae and list(vae.state_dict()) == keys
    assert inspect.signature(vae.decode) == signature and vae.decode.__name__ == "decode"
    vae.decode(z)
    polytrace.wrap(vae).decode(z)
    assert polytrace.stats(vae) == polytrace.Stats(
        replays=1, confirmations=0, recordings=1, fallbacks=0, graphs=1, disk_hits=0
    )
    assert polytrace.unwrap(vae) is vae and vars(vae) == attributes
    assert polytrace.stats(vae).replays == 0 and "not wrapped" in polytrace.explain(vae)


def test_wrapped_parts_run_plainly_inside_a_wrapped_whole():
    inner = polytrace.wrap(Net())
    pair, x = Pair(Net(lambda self, x: self.inner(x), inner=inner)), picture()
    pair.replays(x)
    assert polytrace.stats(inner).recordings == 0
    inner(x)
    assert pair.stats.recordings == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("unet", {}, "not str"),
        (Net, {}, "not type"),
        (Net(), {"confirm": "no"}, "confirm must be True or False"),
        (Net(), {"cache_dir": 3}, "cache_dir must be a path or False"),
        (Net(), {"fast": True}, "fast"),
    ],
)
def test_bad_input_to_wrap(model, options, message):
    with pytest.raises(TypeError, match=message):
        polytrace.wrap(model, **options)


def test_disabled_by_the_environment(monkeypatch):
    monkeypatch.setenv("POLYTRACE_DISABLE", "1")
    net = polytrace.wrap(Net())
    net(picture())
    assert "forward" not in vars(net) and polytrace.stats(net).recordings == 0
    assert "POLYTRACE_DISABLE" in polytrace.explain(net)


def test_debug_log_shows_each_decision():
    program = """
        import torch, polytrace
        double = polytrace.wrap(lambda x: x * 2)
        for size in (2, 2, 3):
            double(torch.ones(size))
    """
    lines = run_python(program, POLYTRACE_LOG="debug")[1].splitlines()
    assert [line.split(": ")[2].split()[0] for line in lines] == [
        "recorded",
        "replayed",
        "confirmed",
    ]


def test_strict_raises_in_place_of_falling_back():
    net = polytrace.wrap(Net(lambda self, x: x * x.sum().item()), strict=True)
    for _ in range(5):
        with pytest.raises(polytrace.FallbackError, match=r"values.*test_wrapping\.py:\d+"):
            net(picture())


def test_exact_is_eager_bit_for_bit():
    pair = Pair(models.unet(), tolerance=0, exact=True, verify=True)
    for size in [(16, 16), (13, 18)]:
        pair.replays(*models.unet_inputs(*size))


def test_verify_has_each_effect_once():
    pair = Pair(Net(lambda self, x, total: total.add_(x * torch.rand(()))), verify=True)
    x = picture()
    pair.replays_with(lambda model: model(x, torch.ones_like(x)))


def test_verify_catches_what_cannot_be_seen():
    net = Net(lambda self, x: -x if not hasattr(x.size(2), "node") and x.size(2) > 8 else x)
    polytrace.wrap(net, verify=True, confirm=False)(picture(8))
    with pytest.raises(polytrace.VerificationError, match="output 0 differs"):
        net(picture(9))


def replicate(model):
    return model._replicate_for_data_parallel()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, replicate])
def test_a_copy_is_a_plain_model_of_its_own(duplicate):
    pair, x = Pair(Net(lambda self, x: x * self.gain, gain=1)), picture()
    before = pair.replays(x)
    other = duplicate(pair.wrapped)
    other.gain = 2
    assert_matches(other(x), before * 2)
    pair.replays(x, settling=0)


def test_a_model_with_a_deepcopy_of_its_own():
    layer, x = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)), torch.ones(4)
    want = polytrace.wrap(layer)(x)
    other = copy.deepcopy(layer).double()
    assert "not wrapped" in polytrace.explain(other)
    for _ in range(2):
        assert_matches(polytrace.wrap(other)(x.double()).float(), want)
    assert polytrace.stats(other).replays == 1 and layer.bias.dtype == torch.float32


def test_saved_models_do_not_need_polytrace(tmp_path):
    pair, z = Pair(models.vae()), picture()
    want = pair.replays_with(lambda vae: vae.decode(z).sample)
    torch.save(pair.wrapped, file := io.BytesIO())
    assert b"polytrace" not in file.getvalue()
    pair.wrapped.save_pretrained(tmp_path)
    for loaded in [
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        type(pair.plain).from_pretrained(tmp_path),
    ]:
        assert_matches(loaded.decode(z).sample, want)


def test_moving_to_another_type_frees_the_old_weights():
    pair = Pair(Net())
    pair.replays(picture())
    old = weakref.ref(pair.wrapped.conv.weight.untyped_storage())
    pair.edit(lambda model: model.double())
    assert old() is None
    pair.replays(picture().double())


@pytest.mark.parametrize("swap", [False, True])
def test_moving_to_the_meta_device_frees_the_weights(swap, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    pair = Pair(Net())
    pair.replays(picture())
    old = weakref.ref(pair.wrapped.conv.weight.untyped_storage())
    pair.wrapped.to("meta")
    assert old() is None


def test_deleting_the_model_frees_it():
    pair = Pair(models.unet())
    pair.replays(*models.unet_inputs(8, 8))
    model = weakref.ref(pair.wrapped)
    weights = weakref.ref(pair.wrapped.conv_in.weight.untyped_storage())
    del pair
    gc.collect()
    assert model() is None and weights() is None


def test_inputs_and_outputs_are_not_kept():
    net, x = polytrace.wrap(Net()), picture()
    held = [weakref.ref(t.untyped_storage()) for t in (x, net(x), net(x))]
    del x
    assert polytrace.stats(net).replays == 1 and not any(ref() is not None for ref in held)


@pytest.mark.parametrize("confirm", [True, False])
def test_many_threads_on_a_cold_cache(confirm):
    pair = Pair(models.unet(), confirm=confirm)
    calls = [models.unet_inputs(8 + i % 3, 8 + i % 2) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(lambda inputs: pair.wrapped(*inputs)), calls))
    assert_matches(outputs, [pair.plain(*inputs) for inputs in calls])
    stats = pair.stats
    assert stats.replays >= 24 and stats.replays + stats.confirmations + stats.recordings == 48


def test_the_users_profiler_is_given_back():
    net = polytrace.wrap(Net())
    with cProfile.Profile():
        before = sys.getprofile()
        net(picture())
        assert sys.getprofile() is before
    assert polytrace.stats(net).recordings == 1 and gc.isenabled()


def test_other_tools_see_the_plain_model():
    pair, x = Pair(Net()), picture()
    want = pair.replays(x)
    with FlopCounterMode(display=False) as counter:
        pair.wrapped(x)
    assert counter.get_total_flops() == 2 * 64 * 4 * 4 * 9
    assert_matches(torch.vmap(pair.wrapped)(x[None])[0], want)
    assert_matches(torch.compile(pair.wrapped, backend="eager", fullgraph=True)(x), want)
    assert pair.stats.replays == 1


@pytest.mark.parametrize("convert", [script, lambda model: trace(model, picture())])
def test_a_torchscript_module_can_be_wrapped_and_unwrapped(convert):
    plain, x = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3)), picture()
    model = polytrace.wrap(convert(plain))
    assert_matches([model(x), model(x)], [plain(x)] * 2)
    assert polytrace.stats(model).fallbacks == 2
    assert_matches(polytrace.unwrap(model)(x), plain(x))
