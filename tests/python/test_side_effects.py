"""Side effects happen once for each call, and a model that stops having them is replayed."""

import logging
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import polytrace
from pairs import Net, Pair, assert_matches, picture


def test_a_counter_advances_once_for_each_call():
    def rest(self, x):
        self.calls += 1
        return x * self.calls

    pair = Pair(Net(rest, calls=0))
    pair.falls_back(picture(), because="changes state: `Net.calls`  (test_side_effects.py:")
    assert pair.wrapped.calls == 5


def test_a_collecting_hook_sees_real_tensors_and_its_removal_ends_the_fallback():
    net, seen, x = polytrace.wrap(Net()), [], picture()
    with net.conv.register_forward_hook(lambda module, args, out: seen.append(out)):
        outputs = [net(x) for _ in range(40)]
    assert_matches(seen, outputs, tolerance=0)
    for _ in range(2):
        net(x)
    assert polytrace.stats(net).replays == 1


def test_a_known_fallback_is_rarely_watched(monkeypatch):
    # An impure question would end the watch before it is answered.
    pure = polytrace._policy._PURE_TORCH_FUNCTIONS | {"_dispatch_tls_is_dispatch_key_included"}
    monkeypatch.setattr(polytrace._policy, "_PURE_TORCH_FUNCTIONS", pure)
    watched = []

    def rest(self, x):
        watched.append(
            torch._C._dispatch_tls_is_dispatch_key_included("TESTING_ONLY_GenericWrapper")
        )

    net = polytrace.wrap(Net(rest))
    for _ in range(600):
        net(picture(2, 2))
    assert watched[:3] == [True, True, False]
    assert len(watched) == 600 and sum(watched) < 20


@pytest.mark.parametrize("module", [random, np.random])
def test_other_random_generators_draw_once(module):
    net, x = Net(lambda self, x: x * module.random()), picture()
    module.seed(0)
    want = [net(x) for _ in range(5)]
    polytrace.wrap(net)
    module.seed(0)
    assert_matches([net(x) for _ in range(5)], want, tolerance=0)
    assert polytrace.stats(net).fallbacks == 5


def test_printing_logging_and_warning_happen_once(capsys, caplog):
    logger = logging.getLogger("polytrace_test")
    actions = [
        lambda: print("hello"),
        lambda: logger.error("hello"),
        lambda: warnings.warn("hello", stacklevel=1),
    ]
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        for action in actions:
            net = polytrace.wrap(Net(lambda self, x, action=action: action()))
            for _ in range(5):
                net(picture())
    assert capsys.readouterr().out.count("hello") == len(caplog.records) == len(shown) == 5


def test_a_silent_logger_is_no_side_effect_until_it_is_turned_up(caplog):
    logger = logging.getLogger("polytrace_test")
    pair, x = Pair(Net(lambda self, x: logger.debug("hello") or x)), picture()
    pair.replays(x)
    with caplog.at_level(logging.DEBUG, logger.name):
        pair.wrapped(x)
    assert len(caplog.records) == 1


def test_an_ignored_warning_is_no_side_effect_until_the_filters_change():
    pair, x = Pair(Net(lambda self, x: warnings.warn("hello", stacklevel=1) or x)), picture()
    with warnings.catch_warnings(action="ignore"):
        pair.replays(x)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        pair.wrapped(x)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, x: x + (x.round() - x).detach(),
        lambda self, x: Double.apply(x),
        lambda self, x: checkpoint(self.conv, x, use_reentrant=False),
        lambda self, x: torch.ops.aten.add.Tensor(x, torch.from_numpy(np.arange(8.0)).float()),
    ],
)
def test_idioms_that_have_no_side_effect(rest):
    Pair(Net(rest)).replays(picture(), settling=2)


def reseed(self, x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


def swap_data(self, x):
    self.conv.bias.data = self.conv.bias + 1
    return x


def reuse_array(self, x):
    array = np.zeros(8, "f")
    tensor = torch.from_numpy(array)
    array += 1
    return x + tensor


@pytest.mark.parametrize(
    ("rest", "because"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda self, x: x * x.flatten().tolist()[0], "reads a tensor's values"),
        (lambda self, x: x * float(np.asarray(x).sum()), "reads a tensor's values"),
        (lambda self, x: torch.tensor([x.sum(), x.mean()]), "reads a tensor's values"),
        (lambda self, x: x * torch.tensor([self.conv.bias[0]]), "reads a tensor's values"),
        (lambda self, x: torch.from_dlpack(x) + 1, "fallback"),
        (lambda self, x: x[x > 0], "size may depend"),
        (lambda self, x: torch.where(x > 0), "size may depend"),
        (
            lambda self, x: x.flatten().repeat_interleave((x > 0).flatten().long()),
            "size may depend",
        ),
        (lambda self, x: x.to_sparse().to_dense(), "not a plain dense one"),
        (lambda self, x: x + torch.randn(8, generator=torch.Generator()), "generator"),
        (lambda self, x: x * {}.get(id(x), 2), "side effects: id"),
        (reseed, "side effects"),
        (swap_data, "`.data`"),
        (reuse_array, "shares with an array"),
    ],
)
def test_explained_fallbacks(rest, because):
    pair = Pair(Net(rest))
    pair.falls_back(picture(), because=because)
    assert "test_side_effects.py:" in pair.explanation


def test_gradients_flow_and_the_message_says_what_to_do(capfd):
    pair, x = Pair(Net()), picture().requires_grad_()
    pair.replays(x)
    with torch.enable_grad():
        for _ in range(3):
            pair.compare(lambda model: torch.autograd.grad(model(x).sum(), x))
    assert capfd.readouterr().err.count("call the model under torch.no_grad()") == 1
    pair.replays(x, settling=0)


def test_a_lazily_filled_table_settles():
    def rest(self, x):
        if x.shape[3] not in self.tables:
            self.tables[x.shape[3]] = torch.arange(x.shape[3]).sin()
        return x + self.tables[x.shape[3]]

    pair = Pair(Net(rest, tables={}))
    for width in [8, 9, 10, 11, 8]:
        pair.replays(picture(8, width), settling=2)


@pytest.fixture
def another_thread():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield
    done.set()


@pytest.mark.usefixtures("another_thread")
def test_a_stored_size_settles_and_stays_a_plain_number():
    def rest(self, x):
        self.last, self.scratch = x.shape[2], [None] * 3
        return x * self.last

    pair = Pair(Net(rest), confirm=False)
    for height in [8, 9, 8]:
        pair.replays(picture(height), settling=2)
        assert type(pair.wrapped.last) is int and pair.wrapped.last == height
    pair.wrapped.scratch.append(1)
    pair.wrapped(picture(8))
    assert len(pair.wrapped.scratch) == 3


def test_a_scale_multiplied_on_entry_and_divided_on_exit_settles():
    def rest(self, x, by):
        self.scale *= by
        x = x * self.scale
        self.scale /= by
        return x

    pair, numbers = Pair(Net(rest, scale=0.7)), random.Random(0)
    for _ in range(40):
        pair.plain.scale = pair.wrapped.scale = numbers.random()
        pair.replays(picture(), numbers.random(), settling=2)
        assert pair.wrapped.scale == pair.plain.scale
    assert pair.stats.graphs == 1 and 0 < pair.stats.fallbacks < 20


def test_writes_to_tensors_are_replayed():
    def rest(self, x, total):
        self.count += 1
        total[0].add_(x[0])
        return total * self.count

    net = Net(rest)
    net.register_buffer("count", torch.zeros(()))
    pair, x = Pair(net), picture()
    pair.replays_with(lambda model: (model(x, total := torch.ones_like(x)), total))
    assert pair.wrapped.count == 2


def test_effects_before_a_question_about_a_mask_happen_once():
    def rest(self, x, total, mask):
        total[0].expand(3).fill_(2.0)
        total += torch.rand(())
        return x + total if mask.all() else x - total

    pair, x = Pair(Net(rest)), picture()
    for last, settling in [(True, 1), (False, 1), (True, 0), (False, 0)]:
        mask = torch.tensor([[True, last]])
        pair.replays_with(lambda model, mask=mask: model(x, torch.zeros(8), mask), settling)


def test_a_custom_operator_runs_once_for_each_call():
    calls = []

    @torch.library.custom_op("polytrace_test::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    count.register_fake(torch.empty_like)
    operator = torch.ops.polytrace_test.count.default
    always = polytrace.wrap(lambda x, mask: operator(x))
    asking = polytrace.wrap(lambda x, mask: operator(x) + (1 if mask.all() else 2))
    for last in [True, False] * 3:
        for function in (always, asking):
            function(torch.ones(2), torch.tensor([[True, last]]))
    assert len(calls) == 12 and polytrace.stats(always).replays == 5


def test_a_replay_that_fails_halfway_writes_once():
    def rest(self, x, total, index):
        total += torch.rand(())
        return x.flatten()[index]

    def use(model):
        total = torch.zeros(())
        with pytest.raises(IndexError):
            model(x, total, torch.tensor([999]))
        return total

    pair, x = Pair(Net(rest)), picture()
    pair.replays_with(lambda model: model(x, torch.zeros(()), torch.tensor([0])))
    pair.compare(use)


@pytest.mark.parametrize("confirm", [True, False])
def test_random_numbers_are_eagers(confirm):
    def rest(self, x, generator):
        return (
            torch.dropout(x, 0.5, True)
            + torch.rand_like(x)
            + torch.randn(x.shape, generator=generator)
        )

    def use(model):
        generator = torch.Generator().manual_seed(height)
        return model(x, generator), generator.get_state()

    pair = Pair(Net(rest), confirm=confirm)
    for height in (8, 9, 16):
        x = picture(height)
        pair.replays_with(use)
    assert pair.stats.recordings == 1


def test_state_that_changes_between_calls_is_warned_of(capfd):
    pair, x = Pair(Net()), picture()
    for step in range(60):
        pair.edit(lambda model, step=step: setattr(model, "step", step))
        pair.compare(lambda model: model(x))
    assert pair.stats.fallbacks > pair.stats.confirmations, pair.explanation
    assert capfd.readouterr().err.count("never replayed") == 1


def test_a_model_that_is_never_replayed_is_watched_less_and_recovers(capfd):
    # With `exact` it cannot be followed.
    pair = Pair(Net(lambda self, x: x * {0: 2}.get(x.shape[3], 1)), exact=True)
    for width in range(1, 200):
        x = picture(2, width)
        pair.compare(lambda model, x=x: model(x))
    assert pair.stats.recordings + pair.stats.confirmations < 40
    warnings_shown = capfd.readouterr().err.splitlines()
    assert len(warnings_shown) == 1 and "breaks the guard x.size(3) ==" in warnings_shown[0]
    pair.replays(picture(3, 3), settling=2)
    pair.replays(picture(3, 4))
