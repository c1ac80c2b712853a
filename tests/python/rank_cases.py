"""What every rank of test_sharding.py runs. `rank_cases.py FOLDER RANKS` forks the ranks, so that
they import only once, and each writes the outcome of every case into the folder."""

import copy
import datetime
import json
import multiprocessing
import os
import pickle
import resource
import sys
import time
import traceback
from concurrent import futures
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.jit._trace import trace
from torch.nn import functional

import polytrace
from layouts import LAYOUTS, SPEC, flax_name, original_name, seeded_vae
from original_autoencoder import OriginalAutoencoder
from pairs import Net, Pair, assert_matches, picture

CASES = {2: {}, 4: {}}
TIMEOUT = datetime.timedelta(seconds=120)
BY_OUTPUTS = {"conv.weight": ["mp"], "conv.bias": ["mp"]}


def on(*counts):
    def register(case):
        for count in counts:
            CASES[count][case.__name__] = case
        return case

    return register


def sharded_pair(model, spec=BY_OUTPUTS, mesh=None, **options):
    pair = Pair(model, **options)
    assert polytrace.shard(pair.wrapped, spec, mesh) is pair.wrapped
    return pair


def twice(self, x):
    return self.conv(x) + x


def bytes_of(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def shares_of(model):
    return {name: (t.shape, t.numpy().tobytes()) for name, t in model.state_dict().items()}


def outboxes(process="self"):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/dev/shm/polytrace-" in line}


def new_group(shares_memory):
    """Without shared memory on one rank, all go through Gloo as they would between machines."""
    group, known = distributed.new_group(timeout=TIMEOUT), outboxes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if not shares_memory and distributed.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    polytrace.shard(Net(), BY_OUTPUTS, group)(picture())
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    distributed.barrier()
    assert len(outboxes() - known) == shares_memory * group.size()
    assert not any(map(os.path.exists, outboxes()))
    return group


def both_ways():
    return [new_group(shares_memory=True), new_group(shares_memory=False)]


@on(2, 4)
def the_real_spec_matches_one_process_and_is_replayed(rank, folder):
    pair = sharded_pair(seeded_vae(), SPEC, strict=True)
    assert bytes_of(pair.wrapped) <= 1.1 / distributed.get_world_size() * bytes_of(pair.plain)
    for size in [(4, 4), (5, 3, 2)]:
        latent = picture(*size)
        pair.replays_with(lambda vae, latent=latent: vae.decode(latent).sample)
    for size in [(16, 16), (19, 25)]:
        image = torch.randn(1, 3, *size)
        pair.replays_with(lambda vae, image=image: vae.encode(image).latent_dist.mean)
    assert pair.stats.graphs == 2, pair.explanation
    for rewrite in ["fold_norm", "fold_upsample", "fold_padding", "recognize_gather"]:
        assert rewrite in pair.explanation


@on(2)
def each_rank_computes_only_its_share(rank, folder):
    from torch.utils.flop_counter import FlopCounterMode

    def operations(vae):
        with FlopCounterMode(display=False) as counter:
            vae.decode(picture(2, 2))
        return counter.get_total_flops()

    vae = seeded_vae().requires_grad_(False)
    whole = operations(vae)
    assert operations(polytrace.shard(vae, SPEC)) <= 0.52 * whole


@on(2, 4)
def one_rank_replays_while_another_is_watched(rank, folder):
    def decode(vae):
        return vae.decode(picture(3, 5)).sample

    for watched, group in enumerate(both_ways()):
        pair = sharded_pair(seeded_vae(), SPEC, group)
        pair.compare(decode)
        if rank == watched:
            pair.wrapped.note = "a change of state"
        pair.compare(decode)
        assert pair.stats.replays == (rank != watched) and pair.stats.fallbacks == 0


@on(2)
def ranks_may_differ_in_options_and_memory_format(rank, folder):
    for options in [{"exact": True}, {"confirm": False}, {"verify": True}]:
        pair = sharded_pair(Net(twice), **(options if rank else {}))
        for x in [picture(6, 7), picture(1, 1), picture(5, 1), picture(6, 7, batch=3)]:
            x = x.contiguous(memory_format=torch.channels_last) if rank else x
            for _ in range(2):
                torch.testing.assert_close(pair.wrapped(x), pair.plain(x))
        if rank and "verify" in options:
            assert pair.stats.replays == 0 and "twice on this rank" in pair.explanation
        else:
            assert pair.stats.replays == 4, pair.explanation


@on(2, 4)
def large_empty_and_half_precision_activations(rank, folder):
    for group in both_ways():
        pair = sharded_pair(nn.Conv2d(1, 64, 1), {"weight": ["mp"]}, group)
        x = torch.randn(1, 1, 270, 250)  # several pieces, the last one short
        want = pair.plain(x)
        assert all((pair.wrapped(x) - want).abs_().max() < 1e-5 for _ in range(2))
        assert pair.stats.replays == 1
        pair.replays(torch.randn(0, 1, 3, 3))
        pair = sharded_pair(Net(twice).bfloat16(), mesh=group, tolerance=2e-2)
        pair.replays(picture(5, 7).bfloat16())


@on(2)
def additions_keep_the_order_of_the_gathers(rank, folder):
    def crossed(self, x):
        first, second = self.conv(x), self.conv(x[:, :, 1:])
        return (first + x).sum() * (second + second) + self.conv(second).add_(1)

    pair, x = sharded_pair(Net(crossed), exact=rank == 0), picture()
    pair.replays(x)


@on(2)
def a_convolved_mask_keeps_its_whole_numbers(rank, folder):
    model = Net(lambda self, x: x == 36, conv=nn.Conv2d(4, 8, 3, padding=1))
    nn.init.ones_(model.conv.weight), nn.init.zeros_(model.conv.bias)
    pair = sharded_pair(model)
    assert pair.replays(torch.ones(1, 4, 64, 64)).any()
    assert "recognize_convolution" not in pair.explanation


@on(2)
def a_question_about_a_mask_may_get_another_answer(rank, folder):
    class Masked(Net):
        def forward(self, x, mask):
            return self.conv(x) if mask.all() else self.conv(self.conv(x * mask))

    pair, x = sharded_pair(Masked()), picture()
    for mask in [x > -9, x > 0, x > -9]:
        pair.replays(x, mask)


def mixed_layers():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(8, 8, 3, groups=2, bias=False),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 2),
        nn.AdaptiveAvgPool1d(8),
        nn.LayerNorm(8),
        nn.Linear(8, 12),
    )


@on(2, 4)
def inputs_and_lone_biases_can_be_split(rank, folder):
    spec = {"0.weight": (None, "mp"), "1.weight": ("mp",), "3.weight": ("mp",), "5.bias": ["mp"]}
    pair = sharded_pair(mixed_layers(), spec | {"6.kernel": ("mp", None), "6.bias": ("mp",)})
    for size in [(6, 6), (7, 5, 2)]:
        pair.replays(picture(*size))


@on(2, 4)
def partial_sums_keep_the_memory_format(rank, folder):
    pair = sharded_pair(nn.Conv2d(8, 4, 3), {"weight": [None, "mp"]})
    x = torch.randn(2, 8, 5, 6)
    pair.replays(x)
    pair.replays(x.contiguous(memory_format=torch.channels_last))


@on(2)
def adapters_and_hooks_can_be_added(rank, folder):
    from peft import LoraConfig, inject_adapter_in_model

    adapter = LoraConfig(r=2, init_lora_weights=False, target_modules=["0", "6"])
    pair = sharded_pair(mixed_layers(), {"0.weight": ["mp"], "6.weight": [None, "mp"]})
    pair.edit(lambda model: model[0].register_forward_hook(lambda layer, x, y: y.flip(1)))
    pair.edit(lambda model: inject_adapter_in_model(adapter, model))
    pair.replays(picture(), settling=2)


@on(4)
def a_mesh_with_two_axes(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "mp"))
    spec = {
        "0.weight": ("mp", "dp"),
        "3.weight": (("dp", "mp"),),
        "6.weight": "(None, ('mp','dp'))",
    }
    model = mixed_layers()
    save_file(model.state_dict(), folder / f"mixed{rank}")
    pair = sharded_pair(model, spec, mesh)
    assert torch.equal(model.state_dict()["3.weight"], pair.plain[3].weight.chunk(4)[rank])
    polytrace.load_weights(model, folder / f"mixed{rank}")
    pair.replays(picture())

    pair = sharded_pair(Net(twice), mesh=mesh)
    assert pair.wrapped.state_dict()["conv.weight"].shape[0] == 2
    pair.replays(picture(6 + mesh.get_local_rank("dp"), 6))


@on(2)
def other_spellings_give_the_same_shares(rank, folder):
    vae, spec = seeded_vae(), json.loads(SPEC.read_text())
    want = shares_of(polytrace.shard(copy.deepcopy(vae), str(SPEC)))
    names = {flax_name(name): name for name in vae.state_dict()}
    lists = {
        key: json.loads(f"[{value[1:-2]}]".replace("None", "null").replace("'", '"'))
        for key, value in spec.items()
    }
    tree = {}
    for key, value in lists.items():
        *path, leaf = key.split(".")
        branch = tree
        for piece in path:
            branch = branch.setdefault(piece, {})
        branch[leaf] = value
    for spelling in [
        lists,
        {"params": tree},
        {tuple(key.split(".")): tuple(value) for key, value in lists.items()},
        {key: json.dumps(value) for key, value in lists.items()},
        {key: " P" + value.replace(",", " , ").replace("'", '"') for key, value in spec.items()},
        {key: value.replace(",)", ")") for key, value in spec.items()},
        {key: value.replace("'", "") for key, value in spec.items()},
        {key: list(map(str, value)) for key, value in lists.items()},
        {names[key]: value for key, value in spec.items()},
        {names[key]: value[::-1] for key, value in lists.items()},
        {original_name(names[key]): value[::-1] for key, value in lists.items()},
    ]:
        assert shares_of(polytrace.shard(copy.deepcopy(vae), spelling)) == want
    for encoding in ["utf-8-sig", "utf-16"]:
        path = folder / f"spec{rank}.json"
        path.write_text(json.dumps(lists, indent=2), encoding=encoding, newline="\r\n")
        assert shares_of(polytrace.shard(copy.deepcopy(vae), path)) == want


@on(2)
def a_bad_entry_is_named_and_changes_nothing(rank, folder):
    vae, spec = seeded_vae(), json.loads(SPEC.read_text())
    before, marker = shares_of(vae), folder / "evaluated"
    for key, value, cause in [
        ("decoder.up_blocks_4.resnets_0.conv1.kernel", "('mp',)", "names no parameter"),
        ("quant_conv.bias", "(None,'mp',)", "has 2 axes, and the parameter has 1"),
        ("decoder.conv_out.kernel", "(None,None,None,'mp',)", "3, which does not divide by 2"),
        ("quant_conv.kernel", "('mp',)", "side of the kernel"),
        ("quant_conv.kernel", "(None,None,'mp','mp')", "'mp' twice"),
        ("decoder.conv_in.bias", "('pm',)", "names the axis 'pm'"),
        ("quant_conv.weight", [None, "mp"], "contradicts an earlier one"),
        ("quant_conv.bias", f"open('{marker}', 'w')", "not a list of mesh axes"),
        ("quant_conv.bias", "(" * 150, "not a list of mesh axes"),
        ("quant_conv.bias", [0], "not a list of mesh axes"),
    ]:
        with pytest.raises(ValueError, match=f"entry '{key}' .*{cause}"):
            polytrace.shard(vae, spec | {key: value})
    assert shares_of(vae) == before and not marker.exists()
    assert type(vae.decoder.conv_in) is nn.Conv2d

    with pytest.raises(ValueError, match=r"'weight' splits Embedding\.weight"):
        polytrace.shard(nn.Embedding(4, 4), {"weight": ["mp"]})
    with pytest.raises(ValueError, match="reads without calling"):
        polytrace.shard(nn.TransformerEncoderLayer(4, 2), {"linear1.weight": ["mp"]})
    tied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match="several names"):
        polytrace.shard(tied, {"0.weight": ["mp"]})
    with pytest.raises(ValueError, match="already sharded"):
        polytrace.shard(polytrace.shard(vae, spec), spec)


@on(2)
def a_sharded_model_loads_its_share_of_any_layout(rank, folder):
    vae, latent, path = seeded_vae(), picture(2, 3), folder / f"ae{rank}"
    for layout in LAYOUTS.values():
        save_file(layout(vae.state_dict()), path)
        with torch.device("meta"):
            model = OriginalAutoencoder()
        polytrace.load_weights(polytrace.shard(model, SPEC).to_empty(device="cpu"), path)
        assert bytes_of(model) <= 0.55 * bytes_of(vae)
        assert_matches(model.decode(latent), vae.decode(latent).sample)


@on(2)
def a_model_that_was_replayed_can_be_sharded_and_copied(rank, folder):
    pair, x = Pair(Net(twice)), picture()
    pair.replays(x)
    with torch.inference_mode():
        polytrace.shard(pair.wrapped, BY_OUTPUTS)
    pair.replays(x)
    assert pair.wrapped.state_dict().keys() == pair.plain.state_dict().keys()
    assert_matches(copy.deepcopy(pair.wrapped)(x), pair.plain(x))

    pickles = [None, None]
    distributed.all_gather_object(pickles, pickle.dumps(pair.wrapped))
    assert_matches(pickle.loads(pickles[rank])(x), pair.plain(x))
    with pytest.raises(RuntimeError, match=f"sharded for rank {1 - rank} of 2"):
        pickle.loads(pickles[1 - rank])(x)


@on(2)
def what_cannot_be_sharded_is_refused(rank, folder):
    pair, x = sharded_pair(Net(twice)), picture()
    with torch.enable_grad():
        result = pair.wrapped(x)
        assert_matches(result, pair.plain(x))
        with pytest.raises(RuntimeError, match="derivative for polytrace::all_gather"):
            result.sum().backward()
    for refused in [
        lambda: polytrace.export(pair.wrapped, folder / "model.pt", picture, [(8, 8)]),
        lambda: trace(pair.wrapped, x),
        lambda: trace(copy.deepcopy(pair.wrapped), x),
        lambda: polytrace.check(pair.wrapped, picture, [(8, 8), (9, 9)]),
    ]:
        with pytest.raises(RuntimeError, match="sharded"):
            refused()
    assert not (folder / "model.pt").exists()
    pair.replays(x)


@on(2)
def a_replay_that_fails_midway_is_not_made_again(rank, folder):
    model = Net(lambda self, x, rows: self.conv(x)[:, :, rows])
    pair, x = sharded_pair(model), picture()
    pair.replays(x, torch.tensor([1]))
    if rank:
        pair.wrapped.note = "a change of state"
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        pair.wrapped(x, torch.tensor([99]))
    pair.replays(picture(), torch.tensor([2]))


@on(2)
def ranks_out_of_step_get_an_error(rank, folder):
    for group in both_ways():
        pair = sharded_pair(Net(twice), mesh=group)
        with pytest.raises(
            RuntimeError, match=f"gather conv: rank {1 - rank} is not at this layer"
        ):
            pair.wrapped(picture(4, 6) if rank else picture(6, 4))
        with pytest.raises(RuntimeError, match="process group has failed"):
            pair.wrapped(picture())


def refuses_inputs(model, *args, layer="conv", **kwargs):
    with pytest.raises(RuntimeError, match=f"different inputs at the split layer {layer}"):
        model(*args, **kwargs)


@on(2, 4)
def different_inputs_are_refused_on_every_rank(rank, folder):
    x = picture(40, 40)
    speck, hole, outlier = x.clone(), x.clone(), x.clone()
    speck[0, 2, 17, 5] += 0.01
    hole[0, 0, 3, 3] = torch.nan
    outlier[0, 0, 0, 0] = -9999
    others = [picture(40, 40), x.flip(1), x.flip(3), x * 1.001, speck, hole]
    cases = [(x, other) for other in others] + [(outlier, outlier + speck - x)]
    for group, spec in zip(both_ways(), [BY_OUTPUTS, {"conv.weight": [None, "mp"]}], strict=True):
        pair = sharded_pair(Net(twice), spec, group)
        for usual, odd in cases:
            own = odd if rank == 1 else usual
            refuses_inputs(copy.deepcopy(pair.wrapped), own)
            pair.replays(usual)
            refuses_inputs(pair.wrapped, own)
        pair.replays(hole)


@on(2)
def differences_that_arise_inside_are_refused(rank, folder):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.conv = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 8, 3, padding=1)
            self.norm = nn.GroupNorm(2, 4)

        def forward(self, x, noise=1.0):
            x = self.first(x) + noise * torch.randn_like(x)
            return self.conv(functional.interpolate(functional.silu(self.norm(x)), scale_factor=2))

    pair, x = sharded_pair(Block(), BY_OUTPUTS | {"first.weight": ["mp"]}), picture()
    pair.replays(x)
    assert "fold_norm" in pair.explanation and "fold_upsample" in pair.explanation
    torch.manual_seed(rank)
    refuses_inputs(pair.wrapped, x)
    pair.replays(x)
    refuses_inputs(pair.wrapped, x, 1.0 + rank)  # which one rank replays
    pair.replays(x)
    pair.wrapped.norm.bias.add_(rank)
    refuses_inputs(pair.wrapped, x)


@on(2)
def inputs_may_differ_by_rounding(rank, folder):
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)]:
        pair, x = sharded_pair(Net(twice).to(dtype), tolerance=tolerance), picture(60, 60).to(dtype)
        pair.replays(x.nextafter(picture(60, 60).to(dtype)) if rank else x)


@on(4)
def one_odd_rank_stops_a_whole_mesh(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "mp"))
    pair, x = (
        sharded_pair(mixed_layers(), {"0.weight": ["mp"], "6.weight": ["dp"]}, mesh),
        picture(),
    )
    refuses_inputs(pair.wrapped, x + (rank == 3), layer="0")
    pair.replays(x)


@on(2)
def shares_of_different_weights_are_refused(rank, folder):
    def refuses_weights(model):
        with pytest.raises(RuntimeError, match="shares of different weights"):
            model(x)

    x, path = picture(), folder / f"weights{rank}"
    for build, odd in [
        (lambda: nn.Conv2d(4, 4, 3), "weight"),
        (lambda: nn.Conv2d(4, 4, 3), "bias"),
        (lambda: nn.GroupNorm(2, 4), "weight"),
    ]:
        model, plain = build(), build()
        getattr(model, odd).add_(rank)
        own = copy.deepcopy(model.state_dict())
        refuses_weights(polytrace.wrap(polytrace.shard(model, {"weight": ["mp"]})))

        save_file(plain.state_dict(), path)
        polytrace.load_weights(model, path)
        for _ in range(2):
            assert_matches(model(x), plain(x))
        assert polytrace.stats(model).replays == 1
        shares = copy.deepcopy(model.state_dict())

        save_file(own, path)
        refuses_weights(polytrace.load_weights(model, path))
        model.load_state_dict(shares, assign=True)
        assert_matches(model(x), plain(x))


@on(2)
def a_value_out_of_range_is_refused_on_every_rank(rank, folder):
    model = polytrace.shard(nn.Linear(2, 2, bias=False).half(), {"weight": ["mp"]})
    before = shares_of(model)
    save_file({"weight": torch.tensor([[1, 1], [1, 1e5]])}, folder / f"large{rank}")
    with pytest.raises(ValueError, match='"weight" holds 100000'):
        polytrace.load_weights(model, folder / f"large{rank}")
    assert shares_of(model) == before


@on(2)
def a_split_parameter_has_the_whole_shape_and_is_replayed(rank, folder):
    def scaled(self, x):
        weight = self.conv.weight
        assert isinstance(weight, nn.Parameter) and weight.device == next(self.parameters()).device
        return x.to(weight.dtype) * weight.shape[0] + weight.numel() + len(self.conv.bias)

    pair = sharded_pair(Net(scaled))
    pair.replays(picture())
    pair.edit(lambda model: model.double())
    assert pair.wrapped.conv.weight.dtype == next(pair.wrapped.parameters()).dtype == torch.float64
    x = picture().double()
    pair.replays(x)
    assert_matches(copy.deepcopy(pair.wrapped)(x), pair.plain(x))
    pair.wrapped.conv.weight.requires_grad = False
    assert not next(pair.wrapped.parameters()).requires_grad


@on(2)
def the_values_of_a_split_parameter_are_refused(rank, folder):
    model, x = Net(lambda self, x: functional.conv2d(x, self.conv.weight)), picture()
    held = model.conv.weight
    pair = sharded_pair(model)
    before, weight = shares_of(model), model.conv.weight
    for use in [
        lambda: pair.wrapped(x),
        lambda: torch.inference_mode()(pair.wrapped)(x),
        lambda: model.conv.bias.sum(),
        lambda: weight[0],
        lambda: weight.tolist(),
        lambda: weight.numpy(),
        lambda: weight.data.mul_(2),
        lambda: setattr(weight, "data", pair.plain.conv.weight),
        lambda: nn.init.zeros_(weight),
        lambda: copy.deepcopy(weight),
        lambda: functional.conv2d(x, held),
        lambda: held.shape,
    ]:
        with pytest.raises(RuntimeError, match=r"conv\.(weight|bias) is split over the ranks"):
            use()
    assert shares_of(model) == before
    model.conv.weight = pair.plain.conv.weight
    with pytest.raises(RuntimeError, match="something other than a share"):
        model.conv(x)


@on(2)
def two_threads_on_one_group_get_an_error(rank, folder):
    model, x = polytrace.shard(Net(), BY_OUTPUTS, new_group(shares_memory=True)), picture()
    with futures.ThreadPoolExecutor(2) as pool:
        if rank == 0:
            # One call waits for rank 1, which holds back until the other has been refused.
            refused = next(futures.as_completed([pool.submit(model, x) for _ in range(2)], 20))
        distributed.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="has ended or failed"):
                model(x)
    if rank == 0:
        assert "two threads" in str(refused.exception())
    with pytest.raises(RuntimeError, match=["two threads", "has ended or failed"][rank]):
        model(x)


@on(2)
def a_waiting_rank_has_no_file_to_leave_behind(rank, folder):
    model = polytrace.shard(Net(), BY_OUTPUTS, distributed.new_group(timeout=TIMEOUT))
    processes = [None, None]
    distributed.all_gather_object(processes, os.getpid())
    time.sleep(0.3 * rank)
    files = list(filter(os.path.exists, outboxes(processes[0])))
    model(picture())
    assert not files


@on(2)
def a_silent_rank_gives_an_error(rank, folder):
    for group in both_ways():
        pair, x = sharded_pair(Net(twice), mesh=group), picture()
        pair.replays(x)
        distributed.barrier()
        group.set_timeout(datetime.timedelta(seconds=0.2))
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"gather conv: .*imed out waiting 200ms"):
                pair.wrapped(x)
        distributed.barrier()


@on(2, 4)
def a_rank_that_died_gives_an_error(rank, folder):
    pairs, x = [sharded_pair(Net(twice), mesh=group) for group in both_ways()], picture()
    for pair in pairs:
        pair.replays(x)
    distributed.barrier()
    if rank == 1:
        return  # and ends, this being the last case
    for pair, cause in zip(pairs, ["another rank has ended", ""], strict=True):
        with pytest.raises(RuntimeError, match=f"could not gather conv: {cause}"):
            pair.wrapped(x)


def run_rank(folder, rank, ranks):
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(str(folder / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=TIMEOUT,
    )
    for name, case in CASES[ranks].items():
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                case(rank, folder)
            outcome = "passed"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    os._exit(0)


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    forked = multiprocessing.get_context("fork")
    children = [forked.Process(target=run_rank, args=(folder, i, ranks)) for i in range(ranks)]
    for child in children:
        child.start()
    for child in children:
        child.join()
