"""What looks like a side effect, and is none, costs no fallback."""

import functools
import importlib.metadata
import itertools

import numpy as np
import pytest
import torch
import transformers

import polytrace
from pairs import Net, Pair, picture


def helper():
    pass


def test_the_address_of_what_is_guarded():
    pair = Pair(Net(lambda self, x: x * {id(helper): 2, id(self): 3}[id(self)]), strict=True)
    pair.replays(picture())


def test_the_address_of_anything_else_falls_back():
    pair = Pair(Net(lambda self, x: x * (id(x) > 0)))
    pair.falls_back(picture(), because="side effects: id")


def test_a_miss_in_a_memo():
    @functools.lru_cache(maxsize=2)
    def table(width):
        return torch.arange(width) * len(importlib.metadata.version("torch"))

    pair = Pair(Net(lambda self, x: x + table(x.shape[3])), strict=True)
    for width in (5, 6, 7, 5):
        table.cache_clear() if width == 7 else None
        x = picture(4, width)
        pair.wrapped(x)
        pair.replays(x, settling=0)


@pytest.mark.parametrize("size", [0, 1])
def test_a_memo_that_misses_in_every_call_is_not_replayed(size):
    counter = itertools.count()

    @functools.lru_cache(maxsize=size)
    def draw(name):
        return next(counter)

    model = polytrace.wrap(Net(lambda self, x: (x, draw("a"), draw("b"))))
    drawn = [model(picture())[1] for _ in range(6)]
    assert drawn == list(range(0, 12, 2)) and polytrace.stats(model).replays == 0


@pytest.mark.parametrize("make", [lambda: torch.rand(1), torch.Generator])
def test_a_memo_that_is_keyed_by_an_argument(make):
    @functools.cache
    def noise(key):
        return torch.rand(1)

    model, keys = polytrace.wrap(Net(lambda self, x, key: noise(key) + 0)), [make(), make()]
    for key in keys * 3:
        assert model(picture(), key) == noise(key)
    assert "keyed by a tensor or a generator" in polytrace.explain(model)


def test_a_memo_that_writes_once_in_a_followed_call():
    weight = torch.ones(1)

    @functools.cache
    def prepare(width):
        weight.add_(1)

    def rest(self, x):
        y = x * 0 + weight
        prepare(x.shape[3])
        return y

    model = polytrace.wrap(Net(rest))
    for expected, width in [(1, 4), (2, 4), (2, 4), (2, 5), (3, 5), (3, 5)]:
        assert model(picture(4, width)).unique() == expected
    assert polytrace.stats(model).replays > 0


def test_state_that_is_set_once(capfd):
    def rest(self, x):
        if x.shape[3] not in self.tables:
            self.tables[x.shape[3]] = torch.rand(x.shape[3])
        return x + self.tables[x.shape[3]]

    pair = Pair(Net(rest, tables={}), strict=True)
    for width in (5, 6):
        pair.replays(picture(4, width), settling=2)
    assert capfd.readouterr().err == ""


def test_state_that_is_filled_in_on_each_call_falls_back_on_the_second():
    pair = Pair(Net(lambda self, x: self.seen.setdefault(len(self.seen), x), seen={}), strict=True)
    pair.wrapped(picture())
    with pytest.raises(polytrace.FallbackError, match="changes state"):
        pair.wrapped(picture())


@pytest.mark.parametrize("family", ["CLIPText", "Qwen3", "Llama", "Gemma2"])
def test_text_encoders_under_strict(family):
    config = getattr(transformers, family + "Config")(
        vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, head_dim=16, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    pair = Pair(getattr(transformers, family + "Model")(config), strict=True)
    ids, mask = torch.randint(99, (1, 12)), (torch.arange(12) < 9)[None].long()
    pair.replays_with(lambda m: m(ids, mask, output_hidden_states=True).hidden_states, settling=2)


def test_the_default_device_is_guarded():
    pair, x = Pair(Net(lambda self, x: (x.sin(), str(torch.ones(0).device)))), picture()
    pair.replays(x)
    with torch.device("cpu"):
        pair.replays(x)
        pair.replays(picture(5, 9))
    with torch.device("meta"):
        assert pair.wrapped(x)[1] == "meta"
    pair.replays(x, settling=0)


def test_a_device_block_inside_the_model():
    def rest(self, x):
        with torch.device("cpu"):
            return x + torch.ones(1)

    Pair(Net(rest), strict=True).replays(picture())


def test_a_question_about_the_gpu(monkeypatch):
    """An autocast block asks it. Here PyTorch's own code gets to a device that is not there."""
    properties = type("Properties", (), {"major": property(lambda _: print(end="") or 9)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties())

    def rest(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return x.sin()

    Pair(Net(rest), strict=True).replays(picture())


def test_the_first_look_up_of_an_operator():
    vars(torch.ops.aten).pop("sinc", None)
    model = polytrace.wrap(Net(lambda self, x: torch.ops.aten.sinc.default(x)), strict=True)
    for _ in range(2):
        model(picture())
    assert polytrace.stats(model).replays == 1


@pytest.mark.parametrize(
    "rest",
    [
        lambda x: x.flatten(2).view(1, 4, side := int(x.flatten(2).shape[2] ** 0.5), side),
        lambda x: x[..., : round(x.shape[3] * 0.7)],
        lambda x: x[..., : int(x.shape[3] / 1.5)] * float(x.shape[2]),
        lambda x: x.view(len(x[0, 0]), -1),
        lambda x: x * np.sqrt(x[0, 0].numel() / x.numel()),
        lambda x: x + torch.linspace(0, 1, x.shape[3]),
        lambda x: x + torch.linspace(0, x.shape[2], steps=x.shape[3]),
    ],
)
@pytest.mark.parametrize("confirm", [True, False])
def test_arithmetic_on_sizes_pins_nothing(rest, confirm):
    pair = Pair(Net(lambda self, x: rest(x)), confirm=confirm)
    for side in (8, 9, 11, 12):
        pair.replays(picture(side, side), settling=int(confirm or side == 8))
    assert pair.stats.recordings == 1 and "alternative" not in pair.explanation


def test_rounding_a_size_halfway_goes_to_the_even_side():
    pair = Pair(Net(lambda self, x: x[..., : round(x.shape[3] / 2)]), confirm=False)
    for width in (8, 5, 7, 9, 11, 6):
        pair.replays(picture(4, width))


def test_a_size_that_must_be_plain_pins_no_other():
    pair = Pair(Net(lambda self, x: x * {8: 2}.get(x.shape[3], 1)), confirm=False)
    pair.replays(picture(8, 8))
    pair.replays(picture(5, 8, batch=1), settling=0)
    pair.replays(picture(5, 9))


@pytest.mark.parametrize("confirm", [True, False])
def test_a_replay_counts_as_a_use_of_a_bounded_memo(confirm):
    def results(wrap):
        counter = itertools.count(1)

        @functools.lru_cache(maxsize=2)
        def draw(name, *, scale):
            return next(counter) * scale

        draw("a", scale=2)
        model, drawn = wrap(Net(lambda self, x: draw("a", scale=2))), []
        for side, other in zip([8, 8, 8, 9, 9, 8], "bbcdef", strict=True):
            drawn += [model(picture(side)), draw(other, scale=1)]
        return model, (drawn, draw.cache_info().misses)

    model, got = results(lambda model: polytrace.wrap(model, confirm=confirm))
    assert got == results(lambda model: model)[1]
    assert polytrace.stats(model).replays > 0
