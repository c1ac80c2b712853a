"""Autocast keeps the cast of a weight until its block ends, and so may use a stale one."""

import contextlib

import pytest
import torch

from pairs import Net, Pair, assert_matches, picture
from random_programs import followed_calls

ROUNDING = 2e-2


def autocast(**options):
    return torch.autocast("cpu", **options)


def in_own_block(**options):
    def rest(self, x):
        with autocast(**options):
            return self.inner(x)

    return rest


def clearing(self, x):
    torch.clear_autocast_cache()
    return self.inner(x)


def pair_of(rest):
    return Pair(Net(rest, inner=torch.nn.Conv2d(4, 4, 3)), tolerance=ROUNDING)


def compare_in_one_block(pair, block):
    """A weight is written before each call. The sizes make for replays and followed calls."""
    inputs = [picture(side, side) for side in (8, 8, 8, 9, 9, 8)]
    results = []
    for model in (pair.plain, pair.wrapped):
        with block():
            results.append([(model.inner.weight.neg_(), model(x))[1] for x in inputs])
    assert_matches(results[1], results[0], ROUNDING)


@pytest.mark.parametrize(
    ("rest", "block"),
    [
        (lambda self, x: self.inner(x), autocast),
        (lambda self, x: self.inner(x), lambda: autocast(cache_enabled=False)),
        (in_own_block(), autocast),
        (in_own_block(), contextlib.nullcontext),
    ],
)
def test_a_write_between_calls_is_replayed(rest, block):
    pair = pair_of(rest)
    compare_in_one_block(pair, block)
    assert pair.stats.replays == 4 and followed_calls(pair.wrapped) == 1, pair.explanation


@pytest.mark.parametrize(
    ("rest", "block"),
    [
        (in_own_block(), lambda: autocast(enabled=False)),
        (in_own_block(cache_enabled=False), autocast),
        (in_own_block(cache_enabled=True), lambda: autocast(cache_enabled=False)),
        (clearing, autocast),
    ],
)
def test_a_use_of_the_cache_that_a_replay_lacks_falls_back(rest, block):
    pair = pair_of(rest)
    pair.replays(picture())
    compare_in_one_block(pair, block)
    assert "autocast" in pair.explanation and pair.stats.fallbacks > 0


@pytest.mark.parametrize("block", [autocast, contextlib.nullcontext])
def test_a_write_between_two_uses_in_one_call(block):
    def rest(self, x, writes):
        with autocast():
            first = self.inner(x)
            if writes:
                self.inner.weight.neg_()
            return first + self.inner(x)

    def use(model, writes):
        with block():
            return model(picture(), writes)

    pair = pair_of(rest)
    pair.replays_with(lambda model: use(model, writes=False))
    for _ in range(3):
        pair.compare(lambda model: use(model, writes=True))
    assert followed_calls(pair.wrapped) == 1
    assert "a weight whose cast autocast has kept" in pair.explanation
