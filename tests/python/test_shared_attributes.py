"""A module that is given the `__dict__` of a wrapped one runs its own methods."""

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


@pytest.mark.parametrize("assign", [setattr, object.__setattr__])
@pytest.mark.parametrize("cls", [Shifting, Proxy, ProxyWithoutWeakReferences])
def test_sharing_the_attributes_unwraps_the_model(model, cls, assign):
    clone, x = cls.__new__(cls), picture()
    with pytest.warns(UserWarning, match="Scaling is no longer wrapped"):
        assign(clone, "__dict__", model.__dict__)
    clone.gain = 3
    assert_matches([clone(x), clone.forward(x), model(x)], [x + 3, x + 3, x * 3])
