"""What a model lets go of is freed by the next call, and what the user keeps stays ready."""

import gc
import weakref

import pytest
import torch

import models
import polytrace
from pairs import Net, Pair, picture


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def assign(model):
    model.load_state_dict({k: -v for k, v in model.state_dict().items()}, assign=True)


def conv():
    return torch.nn.Conv2d(4, 4, 3, padding=1)


REPLACEMENTS = {
    "checkpoint": assign,
    "parameter": lambda m: setattr(m.conv, "weight", torch.nn.Parameter(-m.conv.weight)),
    "child": lambda m: setattr(m, "conv", conv()),
    "data": lambda m: setattr(m.conv.weight, "data", -m.conv.weight),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_replaced_weights_are_freed_by_the_next_call(replace):
    pair, x = Pair(Net()), picture()
    for _ in range(3):
        pair.replays(x)
        old = memory_of(pair.wrapped.conv.weight)
        pair.edit(replace)
        pair.wrapped(x)
        assert old() is None


def test_weights_are_freed_while_the_model_falls_back():
    def rest(self, x):
        self.calls += 1
        return x

    net, x = polytrace.wrap(Net(rest, calls=0)), picture()
    for _ in range(30):
        net(x)
        old = memory_of(net.conv.weight)
        assign(net)
        net(x)
        assert old() is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_replaced_child_that_refers_to_itself_and_its_parent(wrapped):
    net, x = polytrace.wrap(Net()), picture()
    net.conv.family = [net.conv, net]
    if wrapped:
        polytrace.wrap(net.conv)(x)
    net(x)
    old = memory_of(net.conv.weight)
    net.conv = conv()
    net(x)
    gc.collect()
    assert old() is None


def test_an_adapter_in_a_hook_is_freed():
    net, x = polytrace.wrap(Net()), picture()
    hook = net.conv.register_forward_hook(lambda _, args, y, up=conv(): y + up(y))  # noqa: B008
    net(x)
    old = memory_of(net.conv._forward_hooks[hook.id].__defaults__[0].weight)
    hook.remove()
    net(x)
    assert old() is None


@pytest.mark.parametrize("decoded_before", [False, True])
def test_a_method_that_is_not_called_again_lets_go_too(decoded_before):
    vae = polytrace.wrap(models.vae())
    vae.encode(torch.randn(1, 3, 16, 16))
    if decoded_before:
        vae.decode(picture())
    old = memory_of(vae.encoder.conv_in.weight)
    assign(vae)
    vae.decode(picture())
    assert old() is None


def test_children_that_the_user_holds_stay_ready_until_dropped():
    net, x, layers = polytrace.wrap(Net()), picture(), [conv(), conv()]
    for index in (0, 1, 0, 1, 0):
        net.conv = layers[index]
        net(x)
    assert polytrace.stats(net).replays == 3
    old = memory_of(layers.pop().weight)
    net(x)
    assert old() is None and polytrace.stats(net).replays == 4
