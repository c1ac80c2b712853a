"""Where a call cannot be replayed whole, its clean submodules are."""

import concurrent.futures
import copy
import gc
import re
import types
import uuid
import weakref

import accelerate
import diffusers
import psutil
import pytest
import torch
from torch import nn

import models
import polytrace
from accelerator import device, everywhere, graphs  # noqa: F401
from pairs import Pair, assert_matches, layers_run_by, picture
from test_architectures import flux

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, rest=lambda self, x: x, **attributes):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.rest = rest
        vars(self).update(attributes)

    def forward(self, x, options=None):
        return self.rest(self, x + self.second(self.first(x).tanh()))


class Stack(nn.Module):
    """It reads a value between its blocks."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks or [Block() for _ in range(3)])

    def forward(self, x, options=None):
        for block in self.blocks:
            x = block(x, options) / max(x.abs().max().item(), 1)
        return x


def in_regions(pair, use, settling=4):
    """Returns how many layers a partial call then runs in Python."""
    for _ in range(settling):
        pair.compare(use)
    before = pair.stats
    pair.compare(use)
    assert pair.stats.partial == before.partial + 1, pair.explanation
    assert pair.stats.fallbacks == before.fallbacks
    count = layers_run_by(lambda: use(pair.wrapped))
    use(pair.plain)
    return count


def on(x):
    return lambda model: model(x)


def test_clean_blocks_are_replayed_and_share_a_graph(capfd):
    pair = Pair(Stack())
    assert in_regions(pair, on(picture())) == 0
    assert pair.stats.graphs == 1 and pair.stats.replays == 0
    assert "blocks.0, blocks.1, blocks.2: replayed" in pair.explanation
    assert re.search(r"6 calls because the model reads .*test_regions.py", pair.explanation)
    assert re.search(r"\d+%  of .* replayed", pair.explanation)
    assert polytrace.explain(pair.wrapped, plans=True).count("  region blocks.") == 1
    assert len(capfd.readouterr().err.splitlines()) == 1


def test_the_search_goes_down_to_what_is_clean():
    inner = Stack(Block(), Block(lambda self, x: x * x.sum().item() / 100))
    pair = Pair(Stack(Block(), inner))
    assert in_regions(pair, on(picture()), settling=6) == 2
    assert "blocks.0, blocks.1.blocks.0: replayed" in pair.explanation
    assert re.search(r"blocks.1.blocks.1: eager because the model reads", pair.explanation)
    assert "too small to be worth its checks" in pair.explanation


def test_a_new_size_is_followed_in_regions():
    pair = Pair(Stack())
    in_regions(pair, on(picture()))
    in_regions(pair, on(picture(5, 11)), settling=0)


def test_a_layer_is_a_region_once_its_work_is_large():
    pair = Pair(Stack(Block(lambda self, x: x * x.sum().item() / 1e4)))
    for _ in range(8):
        pair.compare(on(picture()))
    assert pair.stats.partial == 0
    assert in_regions(pair, on(picture(96, 96)), settling=6) == 0


def test_strict_still_raises():
    pair = Pair(Stack(), strict=True)
    for _ in range(5):
        with pytest.raises(polytrace.FallbackError, match="reads a tensor's values"):
            pair.wrapped(picture())
    assert pair.stats.partial == 0


def test_verify_and_exact_reach_regions():
    pair = Pair(Stack(), tolerance=0, verify=True, exact=True)
    assert in_regions(pair, on(picture())) == 6


def test_gradients_reach_every_block():
    pair, x = Pair(Stack()), picture()
    in_regions(pair, on(x))
    for _ in range(5):
        with torch.enable_grad():
            pair.edit(lambda model: model(x).sum().backward())
    assert_matches(*([p.grad for p in m.parameters()] for m in (pair.wrapped, pair.plain)))


def test_a_block_that_is_called_alone_stays_plain():
    pair, x = Pair(Stack()), picture()
    in_regions(pair, on(x))
    assert layers_run_by(lambda: pair.wrapped.blocks[0](x)) == 2
    assert type(vars(pair.wrapped.blocks[0])) is dict
    assert layers_run_by(lambda: copy.deepcopy(pair.wrapped)(x)) == 6


def test_an_error_in_a_region_is_eagers():
    pair = Pair(Stack())
    in_regions(pair, on(picture()))
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        pair.wrapped(torch.randn(1, 3, 8, 8))
    in_regions(pair, on(picture()), settling=1)


def test_the_whole_is_replayed_again_once_the_hook_is_gone():
    pair, seen, use = Pair(models.unet()), [], lambda model: model(*inputs).sample
    inputs = models.unet_inputs(8, 8)
    hook = pair.wrapped.mid_block.register_forward_hook(lambda *args: seen.append(args[2]))
    assert in_regions(pair, use) <= 4  # the small layers at the top
    assert len(seen) == 6
    assert_matches(seen[-1], seen[0])
    hook.remove()
    pair.replays_with(use)


@pytest.mark.parametrize(
    "read",
    [
        lambda self: self.settings.gain,
        lambda self: getattr(self, "sett" + "ings".lower()).gain,
        lambda self: vars(self)["settings"].gain,
        lambda self: next(v for k, v in self.__dict__.items() if k.startswith("sett")).gain,
        lambda self: object.__getattribute__(self, "settings").gain,
        lambda self: super(Block, self).__getattribute__("settings").gain,
        lambda self: super(Block, self).__dict__["settings"].gain,
        lambda self: copy.copy(self).settings.gain,
        lambda self: self.first.parents[0].settings.gain,
    ],
)
def test_a_region_guards_whatever_it_reads_of_its_module(read):
    block = Block(lambda self, x: x * read(self), settings=types.SimpleNamespace(gain=1))
    block.first.parents = [block]
    pair, use = Pair(Stack(block, Block())), on(picture())
    for gain in (1, 2, 3):
        pair.edit(lambda model, gain=gain: setattr(model.blocks[0].settings, "gain", gain))
        assert in_regions(pair, use) == 0


def test_what_a_region_does_not_read_may_change():
    pair, x = Pair(Stack(Block(log=[]))), picture()

    def use(model):
        model.blocks[0].log.append(len(model.blocks[0].log))
        model.blocks[0].last = (torch.ones(1),)
        return model(x)

    assert in_regions(pair, use) == 0
    last = weakref.ref(pair.wrapped.blocks[0].last[0])
    del pair.wrapped.blocks[0].last
    assert last() is None


def test_a_region_sees_an_attribute_that_it_found_absent_or_has_written():
    def rest(self, x):
        self.is_warm = True
        return x * getattr(self, "gain", 1)

    pair, use = Pair(Stack(Block(rest))), on(picture())
    assert in_regions(pair, use, settling=6) == 0
    pair.edit(lambda model: vars(model.blocks[0]).update(gain=2))
    in_regions(pair, use)
    pair.edit(lambda model: vars(model.blocks[0]).update(is_warm=False))
    pair.compare(lambda model: (use(model), model.blocks[0].is_warm))


def test_a_region_that_writes_to_its_module_is_not_replayed():
    def rest(self, x):
        self.last = x
        return x

    pair = Pair(Stack(Block(rest), Block()))
    for _ in range(8):
        pair.compare(lambda model: (model(picture()), model.blocks[0].last))
    assert pair.stats.partial > 0


def test_a_replaced_block_and_an_unwrapped_model_are_let_go_of():
    pair, use = Pair(Stack()), on(picture())
    in_regions(pair, use)
    replaced = weakref.ref(pair.wrapped.blocks[1])
    pair.edit(lambda model: model.blocks.__setitem__(1, Block()))
    in_regions(pair, use)
    gc.collect()
    assert replaced() is None
    weight = weakref.ref(pair.wrapped.blocks[0].first.weight)
    del pair
    gc.collect()
    assert weight() is None


def test_threads_share_regions():
    pair, inputs = Pair(Stack()), [picture(side, 8) for side in range(4, 12)]
    call = torch.no_grad()(pair.wrapped)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, inputs * 8))
    assert_matches(results, [pair.plain(x) for x in inputs * 8])
    assert pair.stats.partial > 0


@everywhere
def test_each_region_is_captured(device):  # noqa: F811
    pair = Pair(Stack().to(device), fast_cuda=True)
    in_regions(pair, on(picture().to(device)))
    assert graphs(pair.wrapped)[:2] == (3, 3)


def pair_with(build, change, wrapped_first):
    """Hooks do not survive a copy, so each model gets its own."""
    pair = Pair(build())
    if not wrapped_first:
        polytrace.unwrap(pair.wrapped)
    pair.edit(change)
    polytrace.wrap(pair.wrapped)
    return pair


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lambda: diffusers.FirstBlockCacheConfig(threshold=0.1),
        lambda: diffusers.TaylorSeerCacheConfig(3, taylor_factors_dtype=torch.float32),
        lambda: diffusers.MagCacheConfig(mag_ratios=[1.0] * 40, num_inference_steps=40),
        lambda: diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500),
    ],
    ids=["first_block", "taylor", "magnitude", "pyramid"],
)
def test_step_caches(config, wrapped_first):
    pair = pair_with(lambda: flux()[0], lambda model: model.enable_cache(config()), wrapped_first)
    inputs = flux()[1](4, 4)

    def use(model):
        with model.cache_context("cond"):
            return model(**inputs).sample

    for step in range(16):
        inputs["hidden_states"] = inputs["hidden_states"] + (0.001 if step % 3 else torch.randn(4))
        pair.compare(use)
    assert pair.stats.partial >= 9, pair.explanation


def offload_to_disk(model, folder):
    folder = folder / str(id(model))
    model.enable_group_offload(CPU, CPU, "block_level", 1, offload_to_disk_path=str(folder))


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_group_offloading(wrapped_first, tmp_path):
    pair = pair_with(lambda: flux()[0], lambda m: offload_to_disk(m, tmp_path), wrapped_first)
    inputs = flux()[1](4, 4)
    assert in_regions(pair, lambda model: model(**inputs).sample, settling=6) <= 3


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_sequential_offloading_frees_each_weight(method, wrapped_first):
    pair = pair_with(models.vae, lambda model: accelerate.cpu_offload(model, CPU), wrapped_first)
    x = picture() if method == "decode" else torch.randn(1, 3, 16, 16)
    loaded = []

    def note_weight(layer, _):
        assert all(weight() is None for weight in loaded)

    def use(model):
        result = getattr(model, method)(x)
        return result.sample if method == "decode" else result.latent_dist.mean

    assert in_regions(pair, use) == 0
    coder = getattr(pair.wrapped, method + "r")
    hook = coder.conv_in._hf_hook
    unload = hook.post_forward
    hook.post_forward = lambda layer, y: (
        loaded.append(weakref.ref(layer.weight)),
        unload(layer, y),
    )[1]
    coder.conv_out.register_forward_pre_hook(note_weight)
    in_regions(pair, use)
    assert len(loaded) == 6


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm():
    build = lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1))  # noqa: E731
    pair = pair_with(build, lambda model: [nn.utils.weight_norm(c) for c in model[::2]], True)
    for _ in range(2):
        assert in_regions(pair, on(picture())) == 0
        pair.edit(lambda model: model[0].weight_g.mul_(2))


def test_a_host_that_asks_for_free_memory_and_passes_ids():
    """A stand-in for ComfyUI."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = Block()

        def forward(self, x, options):
            options["block_index"] += 1
            for patch in options["patches"]:
                x = patch(x, options)
            chunks = 1 if psutil.virtual_memory().available > x.nbytes else 2
            return torch.cat([part.softmax(3) for part in self.project(x).chunk(chunks, 2)], 2)

    def patch(x, options):
        return x * 2 if options["sigma"].item() > 0.5 else x

    pair = Pair(Stack(Block(), Attention(), Block()))
    for run in range(3):
        ids = [uuid.uuid4()]

        def use(model, ids=ids):
            options = {"ids": ids, "sigma": torch.rand(1), "patches": [patch], "block_index": 0}
            return model(picture(), options), options["block_index"]

        assert in_regions(pair, use, settling=5 if run == 0 else 0) == 0


def test_a_loop_over_frames_reuses_one_turns_plan():
    model = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
    pair = Pair(model)

    def decode(frames):
        latent = torch.randn(1, 4, frames, 2, 2)
        return lambda model: model.decode(latent).sample

    for frames in (2, 2, 3, 4, 5):
        pair.compare(decode(frames))
    before = pair.stats
    for frames in (6, 7):
        pair.compare(decode(frames))
    assert pair.stats.partial == before.partial + 2, pair.explanation
    assert pair.stats.graphs == before.graphs
    pair.replays_with(decode(7))
