"""What a signal handler raises reaches the caller, wherever in a call it strikes."""

import contextlib
import decimal
import functools
import itertools
import signal
import sys

import pytest
import torch

import polytrace
from pairs import Net, Pair, assert_matches, picture
from polytrace import _policy

# PyTorch and polytrace would both take the last two for failures of their own.
ERRORS = [TimeoutError, KeyboardInterrupt, RuntimeError, TypeError]


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) in (handler, signal.SIG_IGN)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, before)


def raising(error):
    def handler(number, frame):
        raise error

    return handler


def forgetful(error):
    def handler(number, frame):
        del number, frame
        raise error

    return functools.partial(handler)


def leaving(error):
    def handler(*arguments):
        signal.signal(arguments[0], signal.SIG_IGN)
        raise error

    return handler


def signal_inside(monkeypatch, name, argument):
    """Sends one signal from inside a function of the policy, when it is asked about `argument`."""
    function, unsent = getattr(_policy, name), [signal.SIGUSR1]

    def interrupted(given):
        if given == argument and unsent:
            signal.raise_signal(unsent.pop())
        return function(given)

    monkeypatch.setattr(_policy, name, interrupted)


@pytest.mark.parametrize("make_handler", [raising, forgetful, leaving])
@pytest.mark.parametrize("where", ["walk", "hook", "tap"])
def test_a_signal_while_the_policy_is_asked(monkeypatch, make_handler, where):
    module = type(sys)("settings")
    module.kind = type("Kind", (), {"__module__": "settings"})
    kind = module.kind if where == "walk" else None
    rests = {
        "walk": lambda self, x: x,
        "hook": lambda self, x: (module.kind, x)[1],
        "tap": lambda self, x: (getattr(module, "KIND".lower()), x)[1],
    }
    pair, x, error = Pair(Net(rests[where], held=kind)), picture(), TimeoutError()
    signal_inside(monkeypatch, "is_library", "settings")
    with handling(signal.SIGUSR1, make_handler(error)), pytest.raises(TimeoutError) as caught:
        pair.wrapped(x)
    assert caught.value is error
    pair.replays(x)


def test_a_signal_during_the_state_check(monkeypatch):
    pair = Pair(Net(lambda self, x: x * int(self.gain), gain=decimal.Decimal(2)))
    pair.replays(x := picture())
    signal_inside(monkeypatch, "setting_behind", decimal.Decimal)
    with handling(signal.SIGUSR1, raising(TimeoutError)), pytest.raises(TimeoutError):
        pair.wrapped(x)
    pair.replays(x, settling=0)


@pytest.mark.parametrize("earlier_events", range(4))
def test_a_signal_in_an_audit_hook(earlier_events):
    signals = [None] * earlier_events + [signal.SIGUSR1]

    def audit(event, _):
        if event == "sys.setprofile" and signals and (number := signals.pop(0)):
            signal.raise_signal(number)

    pair, x = Pair(Net(lambda self, x: x)), picture()
    sys.addaudithook(audit)
    try:
        with handling(signal.SIGUSR1, raising(TimeoutError)), pytest.raises(TimeoutError):
            pair.wrapped(x)
    finally:
        signals.clear()  # an audit hook cannot be removed
    assert sys.getprofile() is None
    pair.replays(x)


def signal_without_data(self, x):
    if hasattr(x.size(2), "node"):
        self.height = x.size(2)
        with contextlib.suppress(Exception):
            signal.raise_signal(signal.SIGUSR1)
    return x


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("error", ERRORS)
def test_a_signal_in_the_pass_without_data(error, strict):
    net = polytrace.wrap(Net(signal_without_data, height=0), strict=strict)
    with handling(signal.SIGUSR1, raising(error("expired"))), pytest.raises(error) as caught:
        net(picture())
    assert type(caught.value) is error and type(net.height) is int


def test_a_handler_that_returns_keeps_its_effects():
    def rest(self, x):
        if hasattr(x.size(2), "node") and not self.sums:
            signal.raise_signal(signal.SIGUSR1)
        return x

    pair = Pair(Net(rest, sums=[]))
    with handling(signal.SIGUSR1, lambda *_: pair.wrapped.sums.append(torch.ones(2).sum().item())):
        pair.replays(picture(), settling=2)
    assert pair.wrapped.sums == [2]


def test_a_timeout_at_any_moment_of_the_first_calls():
    def rest(self, x):
        for _ in range(20):
            x = self.conv(x).view(x.size(0), -1, x.size(2), x.size(3)).tanh()
        return x

    plain, x, fired = Net(rest), picture(), []

    def expire(*_):
        fired.append(True)
        raise TimeoutError

    with handling(signal.SIGALRM, expire):
        for step in itertools.count(1):
            function = polytrace.wrap(lambda x: plain(x), cache_dir=False)
            fired.clear()
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * 1.08**step)
                while not fired:
                    function(x)
            struck_after_a_replay = polytrace.stats(function).replays > 0
            assert_matches([function(x), function(x)], [plain(x)] * 2)
            assert polytrace.stats(function).replays > 0, polytrace.explain(function)
            if struck_after_a_replay:
                break


def test_a_signal_ends_a_replay_between_two_operations():
    steps = 400

    def count(x, done):
        for _ in range(steps):
            x = torch.mm(x, x).tanh()
            done.add_(1)
        return x

    function, x, done = polytrace.wrap(count, strict=True), torch.randn(384, 384), torch.zeros(())
    function(x, done)
    function(x, done)
    assert polytrace.stats(function).replays == 1

    def interrupt_once_begun(*_):
        if done > 0:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    done.zero_()
    with handling(signal.SIGALRM, interrupt_once_begun), pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
        function(x, done)
    assert 0 < done < steps
