"""A wrapped model beside a plain copy, and small models to put in the pair."""

import copy
import os
import subprocess
import sys
import textwrap

import torch
from torch.utils import _pytree

import polytrace


def assert_matches(got, want, tolerance=1e-4):
    """The same nesting, types, sizes and strides, and values close relative to the largest."""
    got_leaves, got_nesting = _pytree.tree_flatten(got)
    want_leaves, want_nesting = _pytree.tree_flatten(want)
    assert got_nesting == want_nesting
    for a, b in zip(got_leaves, want_leaves, strict=True):
        assert type(a) is type(b)
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        largest = b.detach().cdouble().abs().nan_to_num(0, 0, 0).max().item() if b.numel() else 0
        torch.testing.assert_close(
            a, b, rtol=0, atol=tolerance * largest, equal_nan=True, check_stride=True
        )


class Pair:
    def __init__(self, model, tolerance=1e-4, **options):
        self.plain = copy.deepcopy(model.eval())
        self.wrapped = polytrace.wrap(model, **options)
        self.tolerance = tolerance
        self.seed = 0

    @property
    def stats(self):
        return polytrace.stats(self.wrapped)

    @property
    def explanation(self):
        return polytrace.explain(self.wrapped, full=True)

    def edit(self, change):
        for model in (self.plain, self.wrapped):
            torch.manual_seed(1)
            change(model)

    def compare(self, use):
        """Runs `use(model)` on each from one seed; both must end in the same random state."""
        self.seed += 1
        outcomes = []
        for model in (self.plain, self.wrapped):
            torch.manual_seed(self.seed)
            outcomes.append((use(model), torch.get_rng_state()))
        (want, want_state), (got, got_state) = outcomes
        assert_matches(got, want, self.tolerance)
        assert torch.equal(got_state, want_state)
        return got

    def replays_with(self, use, settling=1):
        """Compares the calls that may be watched, and then one that must be replayed."""
        for _ in range(settling):
            self.compare(use)
        before = self.stats
        result = self.compare(use)
        after = self.stats
        assert after.replays > before.replays, self.explanation
        assert after.fallbacks == before.fallbacks, self.explanation
        return result

    def replays(self, *args, settling=1, **kwargs):
        return self.replays_with(lambda model: model(*args, **kwargs), settling)

    def falls_back(self, *args, because, **kwargs):
        before = self.stats
        for _ in range(5):
            self.compare(lambda model: model(*args, **kwargs))
        assert self.stats.fallbacks == before.fallbacks + 5, self.explanation
        assert because in self.explanation


class Net(torch.nn.Module):
    """Runs a convolution and hands its result to `rest(self, features, ...)`."""

    def __init__(self, rest=lambda self, x: x, **attributes):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)
        self.rest = rest
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.rest(self, self.conv(x), *args, **kwargs)


def layers_run_by(call):
    """How many convolutions and linear layers run their Python for it."""
    layers = {kind.forward.__code__ for kind in (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)}
    ran = []
    sys.setprofile(lambda frame, event, _: ran.append(event == "call" and frame.f_code in layers))
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(ran)


def picture(height=8, width=8, batch=1):
    return torch.randn(batch, 4, height, width)


def start_python(source, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(source, *arguments, **environment):
    """Runs a program in a new process, and returns what it wrote to stdout and stderr."""
    process = start_python(source, *arguments, **environment)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output, errors
