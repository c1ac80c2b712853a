"""A module that is given the `__dict__` of a wrapped one runs its own methods."""

import collections

import pytest
import torch

import polytrace
from pairs import assert_matches, picture


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2

    def forward(self, x):
        return x * self.gain


class Shifting(Scaling):
    def forward(self, x):
        return x + self.gain


@pytest.fixture
def model():
    wrapped = polytrace.wrap(Scaling())
    for _ in range(2):
        wrapped(picture())
    return wrapped


def test_a_copy_of_the_attributes_leaves_the_model_wrapped(model):
    clone, x = Shifting.__new__(Shifting), picture()
    clone.__dict__.update(model.__dict__)
    model.__dict__ = model.__dict__
    assert_matches([clone(x), clone.forward(x), model(x)], [x + 2, x + 2, x * 2])
    assert polytrace.stats(model).replays == 2


class Proxy:
    forward = __call__ = Shifting.forward


class ProxyWithoutWeakReferences:
    __slots__ = ("__dict__",)
    forward = __call__ = Shifting.forward


class ShiftingMapping(collections.OrderedDict, Shifting):
    pass


class ExtensionProxy(torch.ScriptMethod):
    forward = __call__ = Shifting.forward


@pytest.mark.parametrize("assign", [setattr, object.__setattr__])
@pytest.mark.parametrize(
    "cls", [Shifting, Proxy, ProxyWithoutWeakReferences, ShiftingMapping, ExtensionProxy]
)
def test_sharing_the_attributes_unwraps_the_model(model, cls, assign):
    clone, x = cls.__new__(cls), picture()
    with pytest.warns(UserWarning, match="Scaling is no longer wrapped"):
        assign(clone, "__dict__", model.__dict__)
    clone.gain = 3
    assert_matches([clone(x), clone.forward(x), model(x)], [x + 3, x + 3, x * 3])


@pytest.mark.parametrize("copied", [dict, dict.copy, lambda held: held | {}, lambda held: {**held}])
def test_no_way_of_copying_the_attributes_takes_the_wrappers(model, copied):
    assert copied(vars(model)).keys() == vars(Scaling()).keys()


def test_swapped_attributes_go_without_their_wrappers(model):
    other, x = Shifting(), picture()
    other.gain = 3
    with pytest.warns(UserWarning, match="Scaling is no longer wrapped"):
        model.__dict__, other.__dict__ = other.__dict__, model.__dict__
    assert_matches([model(x), other(x)], [x * 3, x + 2])


def test_attributes_that_are_held_stay_the_models_own():
    model, x = Scaling(), picture()
    held = vars(model)
    polytrace.wrap(model)
    for gain in (2, 5):
        held["gain"] = gain
        replays = polytrace.stats(model).replays
        assert_matches([model(x) for _ in range(3)], [x * gain] * 3)
        assert polytrace.stats(model).replays > replays
    polytrace.unwrap(model)
    assert vars(model) is held
    assert type(held) is dict
    assert held.keys() == vars(Scaling()).keys()


@pytest.mark.parametrize("wraps_the_giver", [True, False])
def test_a_model_that_already_shares_its_attributes_is_left_plain(wraps_the_giver):
    giver, taker, x = Scaling(), Shifting(), picture()
    taker.__dict__ = giver.__dict__
    with pytest.warns(UserWarning, match="is not wrapped, since its `__dict__` is shared"):
        polytrace.wrap(giver if wraps_the_giver else taker)
    taker.gain = 9
    assert_matches([giver(x), taker(x)], [x * 9, x + 9])


def test_a_sweep_refuses_a_model_that_shares_its_attributes():
    model, other = Scaling(), Shifting()
    other.__dict__ = model.__dict__
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="no other object shares"):
        polytrace.sweep(model, lambda height, width: torch.randn(height, width))
