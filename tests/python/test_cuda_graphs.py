"""When a CUDA graph is captured, evicted and given up, and that results are eager's throughout."""

import concurrent.futures
import contextlib
import gc

import pytest
import torch

import polytrace
from accelerator import controls, emulated_only, everywhere, gpu_only, graphs, live_graphs_and_pools
from pairs import Net, Pair, assert_matches, picture


def chain(self, x):
    return self.conv(x.sin()).cos() * 2 + x


def pair_on(device, rest=chain, **options):
    return Pair(Net(rest).to(device), fast_cuda=True, **options)


def call(pair, times=1, side=8):
    """Each time on new values."""
    device = pair.plain.conv.weight.device
    for _ in range(times):
        x = picture(side, side).to(device)
        result = pair.compare(lambda model, x=x: model(x))
    return result


@everywhere
@pytest.mark.parametrize("options", [{}, {"exact": True, "tolerance": 0}, {"verify": True}])
def test_a_size_is_captured_once_it_repeats(device, options):
    pair = pair_on(device, **options)
    for expected in [(0, 0, 0), (1, 1, 0), (1, 1, 1), (1, 1, 2)]:
        call(pair)
        assert graphs(pair.wrapped) == expected
    for side in range(9, 14):
        call(pair, side=side)
    assert graphs(pair.wrapped) == (1, 1, 2)


@everywhere
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_belong_to_the_caller(device, mode):
    def rest(self, x):
        y = chain(self, x)
        return y, y[:, 1:, ::2], y, x.transpose(1, 3).exp()

    pair = pair_on(device, rest)
    with mode():
        results = [call(pair, side=side) for side in (8, 8, 8, 9, 9, 9, 8)]
        kept = [[tensor.clone() for tensor in result] for result in results]
        for side in (8, 9):
            whole, part, again, _ = call(pair, side=side)
            whole.zero_()
            assert again is whole and not part.any()
            assert whole.is_inference() == (mode is torch.inference_mode)
    torch.testing.assert_close(results, kept, rtol=0, atol=0)
    assert graphs(pair.wrapped) == (2, 2, 5)


@everywhere
def test_results_of_two_types_share_memory(device):
    def rest(self, x):
        halves = chain(self, x).flatten()[:7].half()
        return halves[:6].view(torch.int32), halves[1:]

    pair = pair_on(device, rest, exact=True, tolerance=0)
    call(pair, times=5)
    assert graphs(pair.wrapped) == (1, 1, 3)


@everywhere
def test_arguments_of_any_layout(device):
    pair = pair_on(device, lambda self, x, other: chain(self, x) + other)
    for view in [lambda t: t[:1, :, 1:9, ::2], lambda t: t[1:, :1, :1, 3:11].expand(1, 4, 8, 8)]:
        for _ in range(3):
            x, other = picture().to(device), view(picture(16, 16, batch=2).to(device))
            pair.compare(lambda model, x=x, other=other: model(x, other))
    assert graphs(pair.wrapped) == (2, 2, 2)


@everywhere
def test_weights_may_be_written_moved_and_replaced(device):
    def move(model):
        storage, kept = model.conv.weight.untyped_storage(), model.conv.weight.clone()
        storage.resize_(storage.nbytes() + 4096)  # as offloading does, in the same storage
        model.conv.weight.data.copy_(kept + 1)

    def replace(model):
        model.conv.weight = torch.nn.Parameter(torch.randn_like(model.conv.weight))

    pair = pair_on(device)
    call(pair, 3)
    pair.edit(lambda model: model.conv.weight.data.mul_(3))
    call(pair, 8)
    assert graphs(pair.wrapped) == (1, 1, 9)
    pair.edit(move)
    call(pair, 2)
    assert graphs(pair.wrapped) == (1, 2, 10)
    pair.edit(replace)
    call(pair, 3)
    assert graphs(pair.wrapped)[1:] == (3, 11)


@everywhere
def test_a_change_in_how_libraries_round_is_captured_anew(device):
    pair = pair_on(device)
    call(pair, 10)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    try:
        call(pair, 2)
    finally:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    assert graphs(pair.wrapped) == (1, 2, 9)


@everywhere
def test_autocast_sees_new_weights(device):
    pair = pair_on(device, tolerance=2e-2)
    for _ in range(4):
        with torch.autocast(device.type, torch.bfloat16):
            call(pair)
        pair.edit(lambda model: model.conv.weight.data.neg_())
    assert graphs(pair.wrapped) == (1, 1, 2)


@everywhere
def test_the_least_recently_used_graph_goes(device):
    pair = pair_on(device)
    for side in range(1, 17):
        call(pair, 2, side)
    call(pair, 1, side=1)
    call(pair, 2, side=17)
    assert graphs(pair.wrapped) == (16, 17, 1)
    call(pair, 1, side=1)
    assert graphs(pair.wrapped) == (16, 17, 2)
    call(pair, 1, side=2)
    assert graphs(pair.wrapped) == (16, 17, 2)


@emulated_only
def test_sizes_that_evict_each_other_are_captured_ever_more_rarely(device):
    controls().memory_bytes = 8 * 3000  # either graph fits alone
    pair = pair_on(device)
    for _ in range(100):
        call(pair, side=8), call(pair, side=7)
    held, captured, launched = graphs(pair.wrapped)
    assert held <= 1 and 2 < captured < 30 and launched > 80


@emulated_only
def test_bytes_are_bounded_and_the_pool_is_shared(device):
    before = live_graphs_and_pools()
    controls().memory_bytes = 8 * 5000  # a graph takes 32 bytes for each pixel
    pair = pair_on(device)
    call(pair, 2, side=8), call(pair, 2, side=9)
    assert live_graphs_and_pools() == (before[0] + 2, before[1] + 1)
    call(pair, 2, side=10)
    assert live_graphs_and_pools() == before
    call(pair, 3, side=10)
    assert graphs(pair.wrapped) == (1, 4, 1)
    call(pair, 20, side=13)
    assert graphs(pair.wrapped) == (0, 6, 1)
    assert "too much of the device's memory" in pair.explanation


@emulated_only
@pytest.mark.parametrize("how", ["moved", "unwrapped", "deleted"])
def test_graphs_go_with_the_model(device, how):
    before = live_graphs_and_pools()
    pair = pair_on(device)
    call(pair, 3)
    assert live_graphs_and_pools() != before
    if how == "moved":
        pair.wrapped.to("meta")
    elif how == "unwrapped":
        polytrace.unwrap(pair.wrapped)
    else:
        del pair
    assert live_graphs_and_pools() == before


@everywhere
def test_a_function_lets_go_at_its_first_call_after_a_move(device):
    model, x = Net(chain).to(device), picture().to(device)
    fast = polytrace.wrap(lambda x: model(x), fast_cuda=True)
    for _ in range(3):
        fast(x)
    assert graphs(fast) == (1, 1, 1)
    model.double()
    assert_matches(fast(x.double()), model(x.double()))
    assert graphs(fast) == (0, 1, 1)


@emulated_only
def test_a_failed_capture_is_not_tried_again(device):
    controls().captures_fail = True
    pair = pair_on(device)
    call(pair, 2)
    controls().captures_fail = False
    call(pair, 3)
    assert graphs(pair.wrapped) == (0, 0, 0)
    assert (pair.stats.replays, pair.stats.fallbacks) == (4, 0)
    assert "capturing failed: operation not permitted" in pair.explanation


@emulated_only
def test_no_graph_is_launched_while_the_caller_captures(device):
    pair = pair_on(device)
    call(pair, 2)
    controls().caller_captures = True
    call(pair, 2)
    assert graphs(pair.wrapped) == (1, 1, 0)


def writes_its_argument(self, x, other):
    other.add_(1)
    return chain(self, x) + other


@everywhere
@pytest.mark.parametrize(
    ("rest", "obstacle"),
    [
        (lambda self, x, other: chain(self, x + torch.randn_like(x)), None),
        (writes_its_argument, None),
        (lambda self, x, other: (other[0], chain(self, x), other), None),
        (lambda self, x, other: chain(self, x) + torch.randn_like(x), "draws random numbers"),
        (lambda self, x, other: other.add_(chain(self, x)), "memory from outside the graph"),
        (lambda self, x, other: (chain(self, x), other[0]), "memory from outside the graph"),
        (lambda self, x, other: chain(self, x) + other.as_strided((8,), (1,), 3), "not known"),
    ],
)
def test_what_a_graph_cannot_hold_runs_before_it_or_without_it(device, rest, obstacle):
    pair = pair_on(device, rest)
    for _ in range(4):
        x, other = picture().to(device), picture().to(device)
        pair.compare(lambda model, x=x, other=other: (model(x, own := other.clone()), own))
    assert pair.stats.replays == 3
    assert graphs(pair.wrapped) == ((0, 0, 0) if obstacle else (1, 1, 2))
    assert obstacle is None or obstacle in pair.explanation


@everywhere
def test_a_generator_advances_as_in_eager(device):
    def rest(self, x, generator):
        return chain(self, x + torch.randn(x.shape, generator=generator, device=x.device))

    pair = pair_on(device, rest)
    generators = {
        model: torch.Generator(device).manual_seed(3) for model in (pair.plain, pair.wrapped)
    }
    x = picture().to(device)
    pair.replays_with(lambda model: model(x, generators[model]), settling=3)
    assert graphs(pair.wrapped) == (1, 1, 2)


@everywhere
def test_each_answer_about_a_mask_has_its_graph(device):
    pair = pair_on(device, lambda self, x, mask: chain(self, x if mask.all() else x * mask))
    x = picture().to(device)
    for value in (1, 0) * 4:
        mask = torch.full((8, 8), value, device=device)
        pair.compare(lambda model, mask=mask: model(x, mask))
    assert graphs(pair.wrapped) == (2, 2, 4)


@everywhere
def test_threads_on_streams_of_their_own(device):
    pair = pair_on(device)
    for side in (8, 9):
        call(pair, side=side)

    def work(side):
        own = (
            torch.cuda.stream(torch.cuda.Stream())
            if device.type == "cuda"
            else contextlib.nullcontext()
        )
        with own, torch.no_grad():
            inputs = [torch.randn(1, 4, side, side, device=device) for _ in range(20)]
            for x, got in [(x, pair.wrapped(x)) for x in inputs]:
                assert_matches(got, pair.plain(x))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (8, 9, 8, 9)))
    assert graphs(pair.wrapped)[:2] == (2, 2) and graphs(pair.wrapped)[2] >= 76


@gpu_only
def test_a_scalar_on_the_cpu_is_read_on_every_call(device):
    pair = pair_on(device, lambda self, x, gain: chain(self, x * gain))
    x = picture().to(device)
    for gain in range(4):
        pair.compare(lambda model, gain=gain: model(x, torch.tensor(float(gain))))
    assert graphs(pair.wrapped) == (1, 1, 2)


@gpu_only
def test_the_model_can_leave_the_device_and_return(device):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    pair = pair_on(device)
    call(pair, 3)
    pair.edit(lambda model: model.cpu())
    before = reserved()
    for _ in range(2):
        pair.edit(lambda model: model.to(device))
        call(pair, 3, side=1024)
        assert graphs(pair.wrapped)[0] == 1
        pair.edit(lambda model: model.cpu())
        assert graphs(pair.wrapped)[0] == 0 and reserved() <= before
        call(pair, 2)


@gpu_only
def test_inside_the_callers_own_graph(device):
    pair = pair_on(device)
    call(pair, 3)
    x, graph = picture().to(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = pair.wrapped(x)
    x.normal_()
    graph.replay()
    assert_matches(got, pair.plain(x))
    assert pair.stats.replays == 3


@gpu_only
def test_a_device_that_is_not_the_current_one(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pairs = [pair_on(torch.device("cuda", index)) for index in range(2)]
    for pair in pairs * 3:
        call(pair)
    assert [graphs(pair.wrapped) for pair in pairs] == [(1, 1, 1)] * 2
    assert torch.cuda.current_device() == 0
