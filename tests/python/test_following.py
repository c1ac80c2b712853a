"""A call that was never made before runs on the fast kernels, and its model's code runs once."""

import copy
import os
import pickle
import re
import threading
import warnings

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F

import models
import polytrace
from accelerator import backend, device, everywhere  # noqa: F401
from pairs import Net, Pair, assert_matches, picture, run_python
from random_programs import followed_calls

PRODUCTS = {"aten::addmm", "aten::mm", "aten::mkldnn_convolution", "aten::_slow_conv2d_forward"}


def products_in(call):
    """The result, and how many products PyTorch's own kernels computed for it."""
    with torch.profiler.profile() as profile:
        result = call()
    return result, sum(event.name in PRODUCTS for event in profile.events())


def fast_at_once(pair, use, counted_as="confirmations"):
    before = pair.stats
    want, eager = products_in(lambda: use(pair.plain))
    got, left = products_in(lambda: use(pair.wrapped))
    assert_matches(got, want)
    assert left <= eager // 4 and eager, pair.explanation
    assert getattr(pair.stats, counted_as) == getattr(before, counted_as) + 1, pair.explanation


def decode(*size):
    latent = picture(*size)
    return lambda model: model.decode(latent).sample


def denoise(*size, timestep=None, tokens=None, **options):
    latent, drawn, text = models.unet_inputs(*size, **options)
    return lambda model: model(latent, timestep or drawn, text[:, :tokens].clone()).sample


@pytest.mark.parametrize("confirm", [True, False])
def test_an_autoencoder_at_new_sizes(confirm):
    pair = Pair(models.vae(), confirm=confirm)
    pair.compare(decode(8, 8))
    for size in [(9, 13), (16, 11), (5, 20)]:
        fast_at_once(pair, decode(*size), "confirmations" if confirm else "replays")
        fast_at_once(pair, decode(*size), "replays")


def test_a_unet_at_new_sizes_batches_prompt_lengths_and_numbers():
    pair = Pair(models.unet())
    for use in [denoise(16, 16), denoise(17, 17), denoise(8, 8, timestep=999.0)]:
        pair.compare(use)
    for size in [(20, 12), (15, 17), (17, 15), (21, 22), (16, 18)]:
        fast_at_once(pair, denoise(*size))
    fast_at_once(pair, denoise(16, 16, batch=3))
    fast_at_once(pair, denoise(16, 16, tokens=3))
    for timestep in range(1, 12):
        fast_at_once(pair, denoise(8, 8, timestep=timestep + 0.5))


def test_a_fresh_adapter():
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "to_v"])
    pair = Pair(models.unet())
    pair.edit(lambda model: model.add_adapter(config, "first"))
    pair.compare(denoise(8, 8))
    pair.edit(lambda model: (model.delete_adapters("first"), model.add_adapter(config, "second")))
    fast_at_once(pair, denoise(8, 8))


def test_the_first_call_after_a_restart():
    run_python("""
        import models, polytrace, torch
        with torch.no_grad():
            polytrace.wrap(models.vae()).decode(torch.randn(1, 4, 8, 8))
    """)
    pair = Pair(models.vae())
    fast_at_once(pair, decode(11, 9))
    assert pair.stats.disk_hits == 1


def test_pinned_sizes_are_followed_however_many_there_are():
    pair = Pair(Net(lambda self, x: self.conv(x) * len(f"{x.shape[2]}")))
    for height in range(2, 60):
        pair.compare(lambda model, height=height: model(picture(height)))
    assert followed_calls(pair.wrapped) == 57 and pair.stats.fallbacks == 0


def test_a_first_call_and_an_exact_one_are_eagers_own():
    for options, sizes in [({}, [8]), ({"exact": True}, [8, 9])]:
        pair = Pair(models.vae(), tolerance=0, cache_dir=False, **options)
        for size in sizes:
            pair.compare(decode(size, size))
        assert followed_calls(pair.wrapped) == 0


def taking_a_turn(turn, **attributes):
    """A model that has been seen without its turn, and takes it at the next call."""

    def rest(self, x, turns):
        y = self.conv(x.relu())
        if turns:
            y = turn(self, x, y)
        return self.conv(y) + x

    pair = Pair(Net(rest, **attributes))
    pair.compare(lambda model: model(picture(), 0))
    pair.compare(lambda model: model(picture(9, 7), 1))
    assert followed_calls(pair.wrapped) == 1, pair.explanation
    return pair


def test_a_side_effect_happens_once():
    read, write = os.pipe()
    taking_a_turn(lambda self, x, y: y * os.write(write, b".") * float(y.max()))
    assert os.read(read, 100) == b".."


def caught(self, x, y):
    try:
        return y + torch.ones(1000)
    except RuntimeError:
        return y * 2


def reusing_an_array(self, x, y):
    array = np.ones(1, np.float32)
    factor = torch.from_numpy(array)
    for _ in range(3):
        y = y * factor
        array += 1
    return y


def reseeding(self, x, y):
    y = y + torch.randn_like(y)
    torch.manual_seed(5)
    return y * torch.rand_like(y)


def on_another_thread(self, x, y):
    results = []
    thread = threading.Thread(target=lambda: results.append(y.sin()))
    thread.start()
    thread.join()
    return results[0]


def with_gradients(self, x, y):
    with torch.enable_grad():
        y = y.detach().requires_grad_()
        return torch.autograd.grad(self.conv(y).square().sum(), y)[0]


def swapping_data(self, x, y):
    self.conv.weight.data = self.conv.weight.data * 2
    y.data = y.data.flip(2)
    return y


TURNS = {
    "unknown operation": lambda self, x, y: y.rot90(2, (2, 3)),
    "list": lambda self, x, y: y * y.tolist()[0][0][0][0],
    "numpy": lambda self, x, y: torch.from_numpy(y.numpy() * 2),
    "text": lambda self, x, y: y * len(repr(y.shape) + repr(y)[:7]),
    "literal": lambda self, x, y: y * torch.tensor([y[0, 0, 0, 0], y.sum()])[0],
    "copies": lambda self, x, y: copy.deepcopy(y) + pickle.loads(pickle.dumps(y)),
    "mask": lambda self, x, y: y + y[y > -1e9].mean(),
    "write to a weight": lambda self, x, y: y + self.conv.bias.add_(1).sum(),
    "write to an operand": lambda self, x, y: y + x.mul_(2),
    "write through a view": lambda self, x, y: (y[:, 0].data.zero_(), y)[1],
    "reshaped in place": lambda self, x, y: y.unsqueeze_(0).squeeze_(0),
    "vmap": lambda self, x, y: torch.vmap(torch.sin)(y),
    "caught error": caught,
    "reused array": reusing_an_array,
    "seed": reseeding,
    "thread": on_another_thread,
    "gradients": with_gradients,
    "data": swapping_data,
}


@pytest.mark.parametrize("name", TURNS)
def test_a_call_that_leaves_the_graph(name):
    taking_a_turn(TURNS[name])


def test_a_tensor_that_escapes_is_an_ordinary_one():
    pair = taking_a_turn(lambda self, x, y: self.kept.extend([y, y.mT[1:]]) or y, kept=[])
    assert_matches(pair.wrapped.kept, pair.plain.kept)
    whole, part = pair.wrapped.kept
    assert whole.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()


def test_an_error_is_eagers_and_what_was_kept_before_it_is_right():
    def rest(self, x, kept):
        kept.append(self.conv(x))
        return F.pad(kept[0], (7, 7, 0, 0), mode="reflect")

    pair = Pair(Net(rest))
    pair.compare(lambda model: model(picture(), []))
    x, ours, theirs = picture(8, 5), [], []
    with pytest.raises(RuntimeError) as eager:
        pair.plain(x, theirs)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        pair.wrapped(x, ours)
    pair.wrapped.conv.weight.zero_()
    assert_matches(ours, theirs)
    assert followed_calls(pair.wrapped) == 1


def test_verify_covers_a_followed_call():
    pair = Pair(models.vae(), tolerance=0, verify=True)
    for size in [8, 9]:
        pair.compare(decode(size, size))
    assert followed_calls(pair.wrapped) == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_other_modes(mode):
    pair = Pair(models.unet(), tolerance=2e-2 if mode is not torch.inference_mode else 1e-4)
    with mode():
        for size in [16, 20]:
            got = pair.compare(denoise(size, size))
            assert got.is_inference() == torch.is_inference_mode_enabled()
    assert followed_calls(pair.wrapped) == 1


@everywhere
def test_on_the_cuda_backend(device):  # noqa: F811
    pair = Pair(models.vae().to(device), fast_cuda=True)
    for size in [8, 9, 10]:
        pair.compare(lambda vae, size=size: vae.decode(picture(size).to(device)).sample)
    assert followed_calls(pair.wrapped) == 2 and "captured" not in polytrace.explain(pair.wrapped)


def test_a_view_keeps_its_base_and_its_gradient():
    def rest(self, x):
        part = x[:, 1:]
        x.mul_(self.gain)
        return x, part, (part * self.gain).sum()

    pair = Pair(Net(rest, gain=torch.nn.Parameter(torch.rand(1))).requires_grad_(False))
    pair.replays(picture())
    whole, part, _ = pair.wrapped(picture(5, 6))
    assert part._base is whole and followed_calls(pair.wrapped) == 1
    x = picture()
    with torch.enable_grad():
        pair.edit(lambda model: model.gain.requires_grad_())
        pair.edit(lambda model: model(x)[2].backward())
    assert_matches(pair.wrapped.gain.grad, pair.plain.gain.grad)


@pytest.mark.parametrize("share", [np.from_dlpack, torch.Tensor.numpy])
def test_a_large_weight_that_an_array_overwrites_during_the_call(share):
    def rest(self, x):
        y = F.linear(x, self.weight)
        self.array[3] += 1
        return y

    pair = Pair(Net(lambda self, x: F.linear(x, self.weight), weight=torch.randn(4096, 8)))
    pair.replays(picture())
    pair.edit(lambda model: vars(model).update(rest=rest, array=share(model.weight)))
    pair.compare(lambda model: model(picture()))
    assert followed_calls(pair.wrapped) == 1


def test_a_lack_of_memory_reaches_the_models_own_try():
    def rest(self, x, count):
        try:
            return x.repeat(count, 1, 1, 1)[:1]
        except RuntimeError:
            return -x

    pair = Pair(Net(rest))
    pair.replays(picture(), 2)
    pair.compare(lambda model: model(picture(), 2**31 - 1))


def test_roll_lays_out_its_result_by_its_sizes():
    rolled = polytrace.wrap(lambda x: x.sin().roll(4, 1))
    for channels in (4, 5):
        x = torch.randn(1, channels, 3, 3).contiguous(memory_format=torch.channels_last)
        assert_matches(rolled(x), x.sin().roll(4, 1))
    assert followed_calls(rolled) == 1


def test_numbers_that_never_repeat_are_bound_when_they_do(tmp_path):
    pair, x = Pair(Net(lambda self, x, scale: x * scale)), picture()
    for step in range(12):
        pair.compare(lambda model, step=step: model(x, step + 0.5))
    with pytest.raises(RuntimeError, match="other numbers in each of its latest calls"):
        polytrace.export(pair.wrapped, tmp_path / "net.pt")
    pair.replays(x, 11.5)
    assert pair.stats.confirmations == 12


def warnings_of(call):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in given]


def test_a_kernels_warning_at_a_new_size():
    pair = Pair(Net(lambda self, x: x.sin().std(0)))
    pair.replays(picture(batch=2))
    eager = warnings_of(lambda: pair.plain(picture()))
    assert eager and warnings_of(lambda: pair.wrapped(picture())) == eager
    assert followed_calls(pair.wrapped) == 1


def test_a_kernels_warning_that_was_hidden_when_its_precedent_was_set():
    pair = Pair(Net(lambda self, x: x.sin()[:, :1].expand_as(x).masked_fill_(x > 0, 1) + x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pair.wrapped(picture())
    eager = warnings_of(lambda: pair.plain(picture(5, 6)))
    assert eager and warnings_of(lambda: pair.wrapped(picture(5, 6))) == eager
    assert followed_calls(pair.wrapped) == 1


class Quantizing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256))
        self.steps = None

    def forward(self, x, order=None):
        y = self.layers(x)
        y = y if order is None else y[order]
        if self.steps is None:
            return y * 2
        return y, (y * self.steps).round().to(torch.int8).float() * 2


@pytest.mark.parametrize("from_disk", [False, True])
def test_precedents_of_a_model_that_did_not_quantize_its_activations(from_disk):
    pair = Pair(Quantizing())
    pair.replays(torch.randn(64, 256))
    pair = Pair(Quantizing()) if from_disk else pair
    pair.edit(lambda model: setattr(model, "steps", 30))
    pair.tolerance = 0
    for rows in (50, 40):
        pair.replays(torch.randn(rows, 256))
    assert followed_calls(pair.wrapped) > 0


def test_quantized_weights_give_a_model_away_before_its_first_side_exit():
    pair = Pair(Quantizing())
    pair.replays(torch.randn(64, 256), torch.randperm(64))
    pair.edit(lambda model: setattr(model, "steps", torch.tensor(30, dtype=torch.int8)))
    pair.tolerance = 0
    for rows in (50, 40):
        pair.replays(torch.randn(rows, 256), torch.randperm(rows))
    assert followed_calls(pair.wrapped) > 0
