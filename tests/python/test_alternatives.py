"""One specialization for one graph, whatever its guards and the order of its keywords."""

import itertools

import pytest
import torch
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public name

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture


def looks_at_sides(self, x):
    """Comes to one graph by two ways, and to another by a third."""
    if x.shape[2] % 2 == 0 or x.shape[3] % 2 == 0:
        return x.sin()
    return x.cos()


def blend(self, x, *, add, scale):
    return ((x + add) * scale).reshape(add.shape[0], -1)


def keywords(order, side=8):
    tensors = {"add": picture(side, side), "scale": torch.randn(side)}
    return {name: tensors[name] for name in order}


def counts(pair):
    stats = pair.stats
    return stats.recordings, stats.confirmations, stats.graphs


@pytest.mark.parametrize("confirm", [True, False])
def test_other_guards_for_a_known_graph_are_a_confirmation(confirm):
    pair = Pair(Net(looks_at_sides), confirm=confirm)
    pair.replays(picture(8, 8))
    pair.replays(picture(7, 8))
    assert counts(pair) == (1, 1, 1)
    assert pair.explanation.count("specialization") == 1
    assert "2 replays, 1 confirmation\n    recorded at x=1x4x8x8" in pair.explanation
    assert (
        " from x=1x4x7x8\n      with x.size(2) % 2 != 0, x.size(3) % 2 == 0\n"
        "      without x.size(2) % 2 == 0\n"
    ) in pair.explanation
    # Neither set of guards has grown to admit this.
    pair.replays(picture(7, 9))
    assert counts(pair) == (2, 1, 2)


def test_a_graph_on_disk_is_known_too():
    Pair(Net(looks_at_sides)).replays(picture(8, 8))
    for _ in range(2):
        pair = Pair(Net(looks_at_sides))
        pair.replays(picture(7, 8))
        assert counts(pair) == (0, 1, 1) and pair.stats.disk_hits == 1


def test_an_export_has_each_alternative_and_no_more(tmp_path):
    model, path = Net(looks_at_sides), tmp_path / "model.pt"
    polytrace.export(model, path, picture, [(8, 8), (7, 8)])
    for x in (picture(4, 5), picture(5, 4)):
        assert_matches(load(path)(x), model(x))
    with pytest.raises(torch.jit.Error, match="no specialization"):
        load(path)(picture(5, 5))


def test_many_alternatives_are_explained_briefly():
    pair = Pair(Net(lambda self, x: x * {0: 2}.get(x.shape[3], 1)))
    for width in range(2, 12):
        pair.replays(picture(2, width))
    assert counts(pair) == (1, 9, 1)
    assert pair.explanation.count("    alternative ") == 4
    assert "and 5 more alternatives" in pair.explanation


def test_the_unets_odd_path_is_recorded_once_in_any_order_of_keywords():
    pair = Pair(models.unet())
    names = ("sample", "timestep", "encoder_hidden_states")
    sizes = [(17, 17), (15, 17), (17, 15), (16, 18), (13, 21), (18, 9)]
    for size, order in zip(sizes, itertools.permutations(range(3)), strict=True):
        inputs = models.unet_inputs(*size)
        pair.replays(**{names[i]: inputs[i] for i in order})
    assert counts(pair) == (1, 5, 1), pair.explanation


@pytest.mark.parametrize("restart", [False, True])
def test_keywords_in_another_order_share_the_graph(restart):
    pair = Pair(Net(blend))
    pair.replays(picture(), **keywords(["add", "scale"]))
    pair = Pair(Net(blend)) if restart else pair
    pair.replays(picture(9, 9), **keywords(["scale", "add"], 9))
    assert counts(pair) == (0 if restart else 1, 1, 1)
    assert pair.explanation.count("specialization") == 1


@pytest.mark.parametrize("confirm", [True, False])
def test_a_model_still_sees_the_order_of_its_keywords(confirm):
    def by_order(self, x, **tensors):
        first, second = tensors.values()
        return x + first - second

    def by_first_name(self, x, **tensors):
        return x + tensors["a"] - tensors["b"] if next(iter(tensors)) == "a" else x + tensors["b"]

    for rest, graphs in [(by_order, 1), (by_first_name, 2)]:
        pair = Pair(Net(rest), confirm=confirm)
        for side, order in itertools.product((8, 9), ("ab", "ba")):
            pair.replays(picture(side), **{name: picture(side) for name in order})
        assert pair.stats.graphs == graphs


@pytest.mark.parametrize("orders", [("ab", "ba"), ("ba", "ab")])
def test_an_export_takes_its_tensors_in_the_order_of_the_latest_call(tmp_path, orders):
    model = polytrace.wrap(lambda a, b: a - 2 * b)
    for order in orders:
        model(**{name: picture() for name in order})
    assert polytrace.stats(model).recordings == 1
    polytrace.export(model, tmp_path / "model.pt")
    exported, tensors = load(tmp_path / "model.pt"), {name: picture(5) for name in orders[-1]}
    want = tensors["a"] - 2 * tensors["b"]
    assert_matches(exported(*tensors.values()), want)
    assert_matches(exported(**tensors), want)
