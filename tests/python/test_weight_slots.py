"""A weight is found anew in each call, so moving or replacing it costs nothing."""

import functools
import weakref

import pytest
import torch
from torch import nn

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture


def move(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1


def replace(model):
    state = {name: tensor * 1.1 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("change", [move, replace])
def test_moved_and_replaced_weights_are_replayed_at_once(change, confirm):
    pair, latent = Pair(models.vae(), confirm=confirm), picture()
    pair.replays_with(lambda model: model.decode(latent).sample)
    for _ in range(3):
        memory = weakref.ref(pair.wrapped.decoder.conv_in.weight.untyped_storage())
        pair.edit(change)
        assert memory() is None
        pair.replays_with(lambda model: model.decode(latent).sample, settling=0)


def test_a_model_that_comes_back_from_another_type_is_replayed_at_once():
    """As from another device. Transformers leaves an attribute on each parameter."""
    net = Net(lambda self, x: self.tied(x), tied=nn.Conv2d(4, 4, 3, padding=1))
    net.tied.weight = net.conv.weight
    pair, x = Pair(net), picture()
    pair.edit(lambda model: setattr(model.conv.bias, "is_initialized", True))
    pair.replays(x)
    pair.edit(lambda model: model.double().float())
    pair.replays(x, settling=0)


def by_identity(self, x):
    return x * (2 if self.a is self.b else 3) * self.a * self.b


def by_alias(self, x):
    self.a.add_(1)
    return x * self.b


@pytest.mark.parametrize("rest", [by_identity, by_alias])
@pytest.mark.parametrize(
    "tie", [lambda m: setattr(m, "b", m.a), lambda m: setattr(m, "b", m.a.view(1))]
)
def test_weights_that_come_together_or_apart(rest, tie):
    pair, x = Pair(Net(rest, a=torch.rand(1), b=torch.rand(1))), picture()
    for change in [lambda m: None, tie, lambda m: setattr(m, "b", m.a.clone()), tie]:
        pair.edit(change)
        pair.replays(x)


@functools.lru_cache
def doubled(weight):
    return weight * 2


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, x: x * self.gain.data,
        lambda self, x: (x, self.gain),
        lambda self, x: x * doubled(self.gain),
        lambda self, x: x * self.by_address.get(id(self.gain), 1),
        lambda self, x: x * getattr(self.gain, "factor", 1),
        lambda self, x: x * (2 if self.gain is self.others[0] else 3),
    ],
)
def test_a_weight_that_is_known_by_another_way(rest):
    pair, x = Pair(Net(rest, gain=torch.rand(1), others=[torch.rand(1)], by_address={})), picture()

    def marked(model):
        model.gain = torch.rand(1)
        model.gain.factor = 5

    pair.edit(lambda model: model.by_address.update({id(model.gain): 4}))
    pair.edit(lambda model: model.others.append(model.gain))
    for change in [
        lambda model: None,
        lambda model: setattr(model, "gain", torch.rand(1)),
        lambda model: setattr(model.gain, "data", torch.rand(1)),
        lambda model: setattr(model, "gain", model.others[0]),
        marked,
    ]:
        pair.edit(change)
        pair.replays(x, settling=2)


def test_weights_in_a_dict_that_the_model_has_let_go_of_are_freed():
    pair = Pair(Net(lambda self, x: x * self.adapter["gain"], adapter={"gain": torch.rand(1)}))
    pair.replays(picture())
    old = weakref.ref(pair.wrapped.adapter["gain"])
    pair.edit(lambda model: setattr(model, "adapter", {"gain": torch.rand(1)}))
    pair.replays(picture())
    assert old() is None


def test_a_weight_as_an_argument():
    pair, x = Pair(Net(lambda self, x, y: x * (y is self.gain), gain=torch.rand(1))), picture()
    for _ in range(2):
        pair.replays(x, torch.rand(1))
        pair.edit(lambda model: setattr(model, "gain", torch.rand(1)))
        pair.replays_with(lambda model: model(x, model.gain))


def test_a_call_that_replaces_a_weight_falls_back():
    def rest(self, x):
        self.total = self.total + 1
        return x * self.total

    Pair(Net(rest, total=torch.zeros(1))).falls_back(picture(), because="`Net.total`")


def test_an_export_holds_the_present_weights(tmp_path):
    pair, x = Pair(Net()), picture()
    pair.replays(x)
    pair.edit(replace)
    polytrace.export(pair.wrapped, tmp_path / "net.pt")
    loaded = polytrace._C.Loaded(bytes(tmp_path / "net.pt"))
    assert_matches(loaded.run("forward", [x]), pair.plain(x))


def test_weights_may_be_swapped_in_a_call():
    def rest(self, x):
        y = x * self.a
        torch.utils.swap_tensors(self.a, self.b)
        return y

    pair = Pair(Net(rest, a=torch.rand(1), b=torch.rand(1)))
    pair.falls_back(picture(), because="side effects")
