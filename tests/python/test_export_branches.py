"""A file is right or refuses, whatever the model asks of its sizes and layouts."""

import functools
import numbers
import operator
import threading

import numpy as np
import pytest
import torch
from torch.jit._serialization import load  # PyTorch 2.16 dropped the public names
from torch.jit._trace import trace
from torch.utils import _pytree

import polytrace
from pairs import Net, Pair, assert_matches, picture


def by_export(model, examples, path):
    numbered = [(number + 1, 1) for number in range(len(examples))]
    polytrace.export(model, path, lambda number, _: examples[number - 1], numbered)
    return load(path)


def by_earlier_calls(model, examples, path):
    wrapped = polytrace.wrap(model, strict=True)
    for x in examples:
        wrapped(x)
    polytrace.export(wrapped, path)
    return load(path)


def by_trace(model, examples, _):
    wrapped = polytrace.wrap(model, strict=True)
    for x in examples[:-1]:
        wrapped(x)
    return trace(Holder(wrapped), examples[-1], check_trace=False)


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(params=[by_export, by_earlier_calls, by_trace])
def lower(request, tmp_path):
    return lambda model, *examples: request.param(model, examples, tmp_path / "model.pt")


def matches_int(size):
    match size:
        case int():
            return True
    return False


@functools.singledispatch
def dispatches_to_int(size):
    return False


dispatches_to_int.register(int, lambda size: True)

# Each is true of a plain number, and false of a bare `torch.SymInt`.
TYPE_QUESTIONS = {
    "isinstance": lambda size: isinstance(size, int),
    "a tuple of types": lambda size: isinstance(size, (str, int)),
    "abstract class": lambda size: isinstance(size, numbers.Integral),
    "float": lambda size: isinstance(size / 2, float),
    "bool": lambda size: isinstance(size > 0, bool),
    "not symbolic": lambda size: not isinstance(size, torch.SymInt),
    "type": lambda size: type(size) is int,
    "type called by C": lambda size: set(map(type, [size, 1])) == {int},
    "class": lambda size: size.__class__.__name__ == "int",
    "match": matches_int,
    "singledispatch": dispatches_to_int,
    "asked by NumPy": np.isscalar,
    "asked by PyTorch": lambda size: _pytree.tree_any_only(int, bool, [size]),
    "is True": lambda size: (size > 0) is True,
    "operator.is_": lambda size: operator.is_(size < 0, False),
}


def capped_if(question):
    """Both sides make the same tape up to a height of 8."""

    def model(x):
        height = x.size(2)
        return x * (min(height, 8) if question(height) else height)

    return model


@pytest.mark.parametrize("name", TYPE_QUESTIONS)
def test_a_question_about_a_sizes_type_gets_eagers_answer(name, lower):
    model = capped_if(TYPE_QUESTIONS[name])
    for _ in range(100):  # the interpreter has shortcuts for code that ran often
        model(picture(1, 1))
    lowered = lower(model, picture(4, 4))
    x = picture(6, 9)
    assert_matches(lowered(x), model(x))
    with pytest.raises(torch.jit.Error, match=r"size\(2\) <= 8"):
        lowered(picture(16, 4))


def test_a_comparison_that_is_not_true_yet_is_guarded(lower):
    def model(x):
        return x + 1 if (x.size(2) > x.size(3)) is True else -x

    wide, tall = picture(3, 5), picture(7, 2)
    with pytest.raises(torch.jit.Error, match=r"size\(2\) <= .*size\(3\)|size\(3\) >= .*size\(2\)"):
        lower(model, picture(4, 4))(tall)
    both = lower(model, picture(4, 4), picture(5, 4))
    assert_matches((both(wide), both(tall)), (model(wide), model(tall)))


def is_hashable(size):
    try:
        return size not in {0}
    except TypeError:
        return False


def is_square(x):
    height, width = x.shape[2:]
    return x + 1 if height is width else -x


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (capped_if(lambda size: hasattr(size, "denominator")), "asks for a size's `denominator`"),
        (capped_if(is_hashable), "needs a size as a plain number"),
        (is_square, "compares a size with `is`"),
        (lambda x: x + 1 if x.shape[2] is x.shape[3] else -x, "compares a size with `is`"),
    ],
)
def test_a_question_that_cannot_be_answered_serves_the_sizes_that_ran(model, cause, lower):
    seen = picture(4, 5), picture(9, 9)
    lowered = lower(model, *seen)
    assert_matches([lowered(x) for x in seen], [model(x) for x in seen])
    with pytest.raises(torch.jit.Error, match=r"test_export_branches.py:\d+, which " + cause):
        lowered(picture(16, 16))


def test_questions_about_other_things_pin_nothing(lower):
    def model(x, other=None, flag=True):
        height = x.size(2)
        assert not torch.is_tensor(height) and not hasattr(height, "__len__")
        assert isinstance(flag, int) and flag is True and x is not other
        assert type(height) is type(x.size(3)) and x.dtype is torch.float32
        return x * height

    x = picture(13, 7)
    assert_matches(lower(model, picture())(x), model(x))


def test_guards_alone_follow_a_question_about_a_type():
    model = capped_if(TYPE_QUESTIONS["type"])
    pair = Pair(Net(lambda self, x: model(x)), confirm=False)
    for height in (4, 6, 16, 12):
        pair.replays(picture(height))
    assert (pair.stats.recordings, pair.stats.confirmations) == (2, 0)


def test_sizes_are_disguised_on_one_thread_and_during_one_pass(monkeypatch):
    sizes, types = [], []

    def look(size):
        sizes.append(size)
        thread = threading.Thread(target=lambda: types.append(type(size)))
        thread.start()
        thread.join()

    # Only the pass without data gets here.
    monkeypatch.setattr(torch.SymInt, "__neg__", lambda size: look(size) or 0 - size)
    polytrace.wrap(lambda x: x * -x.size(2))(picture())
    assert types == [torch.SymInt]
    assert type(sizes[0]) is torch.SymInt and not isinstance(sizes[0], int)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def copy_was_needless(x):
    dense = x.contiguous()
    return dense is x


LAYOUT_QUESTIONS = {
    "argument": lambda x: x.is_contiguous(),
    "format": lambda x: x.is_contiguous(memory_format=torch.channels_last),
    "operator": lambda x: torch.ops.aten.is_contiguous(x),
    "result": lambda x: x.relu().is_contiguous(),
    "beside a copy": lambda x: x.contiguous().dim() == 4 and x.relu().is_contiguous(),
    "identity of a copy": copy_was_needless,
}


@pytest.mark.parametrize("name", LAYOUT_QUESTIONS)
@pytest.mark.parametrize("layouts", [(torch.clone, channels_last), (channels_last, torch.clone)])
def test_a_branch_on_a_layout_refuses_the_other_side(name, layouts, lower):
    def model(x):
        return x * 2 if LAYOUT_QUESTIONS[name](x) else -x

    recorded, other = layouts
    lowered = lower(model, recorded(picture(4, 4)))
    x = picture(5, 6)
    for _ in range(3):  # TorchScript optimizes after the first calls
        assert_matches(lowered(recorded(x)), model(recorded(x)))
    with pytest.raises(torch.jit.Error, match="branches on layouts"):
        lowered(other(x))


def test_a_file_takes_each_side_of_a_branch_on_an_arguments_layout(lower):
    def model(x):
        return x * 2 if x.is_contiguous() else -x

    lowered = lower(model, picture(4, 4), picture(4, 4).mT)
    for x in (picture(5, 6), picture(7, 3).mT):
        assert_matches(lowered(x), model(x))


UNUSED_DRAWS = {
    "factory": lambda x: torch.randn(3),
    "behind other operations": lambda x: torch.rand_like(x).sum() + 1,
    "in place": lambda x: torch.empty(x.size(2)).uniform_(),
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "twice the same": lambda x: (torch.randperm(5), torch.randperm(5)),
}


@pytest.mark.parametrize("name", UNUSED_DRAWS)
def test_an_unused_draw_is_still_made(name, lower):
    def model(x):
        UNUSED_DRAWS[name](x)
        y = x + torch.randn_like(x)
        UNUSED_DRAWS[name](x)
        return y

    def outcome(function):
        torch.manual_seed(1)
        return function(x), torch.rand(2)

    lowered, x = lower(model, picture(4, 4)), picture(5, 6)
    for _ in range(4):  # TorchScript optimizes after the first calls
        assert_matches(outcome(lowered), outcome(model))


def test_a_loaded_file_replays_its_layout_tests_and_draws(tmp_path):
    def model(x):
        torch.randn(3)
        return x + torch.randn_like(x) if x.relu().is_contiguous() else -x

    by_export(model, [picture(4, 4)], tmp_path / "model.pt")
    loaded, x = polytrace.load(tmp_path / "model.pt"), picture(5, 6)
    for seed in range(2):
        torch.manual_seed(seed)
        want = model(x)
        torch.manual_seed(seed)
        assert_matches(loaded(x), want)
    assert polytrace.stats(loaded).replays == 1
