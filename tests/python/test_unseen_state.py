"""State and side effects that neither a model's bytecode nor the profile hook shows."""

import abc
import collections
import copy
import copyreg
import ctypes
import datetime
import decimal
import functools
import gc
import importlib
import importlib.util
import io
import itertools
import logging
import operator
import queue
import random
import re
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import models
import polytrace
from pairs import Net, Pair, assert_matches, picture


def assert_follows(read, edit):
    """`read` gives a number. The call is replayed before `edit` and after it, and differs."""
    pair, x = Pair(Net(lambda self, x: x * read())), picture()
    before = pair.replays(x)
    edit()
    assert not torch.equal(pair.replays(x), before)


class Lazy(types.ModuleType):
    def __getattr__(self, name):
        raise AttributeError(name)


class Derived(types.ModuleType):
    pass


@pytest.fixture(params=[types.ModuleType, Derived, Lazy])
def settings(request, monkeypatch):
    module = request.param("polytrace_test_settings")
    module.gain_up = [1.0]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


LOOKUPS = {
    "getattr": getattr,
    "attrgetter": lambda module, name: operator.attrgetter(name)(module),
    "map": lambda module, name: next(map(getattr, [module], [name])),
    "format": lambda module, name: [float(("{0." + name + "[0]}").format(module))],
    "dict": lambda module, name: module.__dict__[name],
    "vars": lambda module, name: vars(module)[name],
    "object": object.__getattribute__,
    "sys.modules": lambda module, name: getattr(sys.modules[module.__name__], name),
    "import": lambda module, name: getattr(importlib.import_module(module.__name__), name),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_computed_name_in_a_module(settings, lookup, in_place):
    def edit():
        if in_place:
            settings.gain_up[0] = 5.0
        else:
            settings.gain_up = [5.0]

    assert_follows(lambda: lookup(settings, "_".join(["gain", "up"]))[0], edit)


@pytest.mark.parametrize("has", [hasattr, lambda module, name: name in dir(module)])
def test_a_computed_name_that_a_module_gains(settings, has):
    name = "gain down".replace(" ", "_")
    assert_follows(lambda: 1 + has(settings, name), lambda: setattr(settings, name, 0))


def test_the_dict_of_a_module_that_is_a_global(settings):
    read = eval('lambda: settings.__dict__["gain up".replace(" ", "_")][0]', {"settings": settings})
    assert_follows(read, lambda: setattr(settings, "gain_up", [5.0]))


def test_a_name_that_is_not_looked_up_is_no_change(settings):
    name = "gain up".replace(" ", "_")
    pair, x = Pair(Net(lambda self, x: x * getattr(settings, name)[0])), picture()
    pair.replays(x)
    settings.unrelated = iter([])
    pair.replays(x, settling=0)


@pytest.mark.parametrize("find", [lambda name: sys.modules[name], importlib.import_module])
def test_a_module_replaced_under_a_computed_name(settings, find):
    name, other = settings.__name__, types.ModuleType(settings.__name__)
    other.gain_up = [5.0]
    assert_follows(lambda: find(name).gain_up[0], lambda: sys.modules.update({name: other}))


def test_a_computed_name_that_the_model_assigns(settings):
    name = "last size".replace(" ", "_")
    net = polytrace.wrap(Net(lambda self, x: setattr(settings, name, x.shape[2])))
    for height in (8, 8, 8, 9, 9, 9, 8):
        net(picture(height))
        assert settings.last_size == height


def test_a_patch_to_a_library_module_that_is_handed_on(monkeypatch):
    def activate(library):
        return library.softsign(torch.ones(()))

    def activate_boxed(box):
        return box.library.nn.functional.softsign(torch.ones(()))

    assert_follows(lambda: activate(F), lambda: monkeypatch.setattr(F, "softsign", torch.exp))
    assert_follows(
        lambda: activate_boxed(types.SimpleNamespace(library=torch)),
        lambda: monkeypatch.setattr(F, "softsign", torch.sin),
    )


def test_patches_to_pythons_own_library(monkeypatch):
    table, gain = collections.UserDict(gain=1.0), [2.0]
    for edit in [
        lambda: monkeypatch.setattr(collections.UserDict, "__getitem__", lambda *_: gain[0]),
        lambda: gain.insert(0, 3.0),
    ]:
        assert_follows(lambda: table["gain"], edit)

    class Box:
        gain = 1.0

    for edit in [
        lambda: monkeypatch.setitem(copyreg.dispatch_table, Box, lambda _: (float, (2,))),
        lambda: monkeypatch.setattr(copy, "_reconstruct", lambda *_: 3.0),
    ]:
        assert_follows(lambda: getattr(made := copy.copy(Box()), "gain", made), edit)


@pytest.mark.parametrize("ask", [isinstance, lambda item, kind: issubclass(type(item), kind)])
@pytest.mark.parametrize("through_subclass", [False, True])
def test_the_registry_of_an_abstract_class(ask, through_subclass):
    kind, member = abc.ABCMeta("Kind", (), {}), type("Member", (), {})
    item, registry = member(), abc.ABCMeta("Narrow", (kind,), {}) if through_subclass else kind
    assert_follows(lambda: 1 + ask(item, kind), lambda: registry.register(member))


def test_another_classs_registration_is_no_change():
    pair, x = Pair(Net(lambda self, x: x * isinstance(self, collections.abc.Hashable))), picture()
    pair.replays(x)
    collections.abc.Sized.register(type("Other", (), {}))
    pair.replays(x, settling=0)


# What the model holds, how it reads it, and an edit.
GUARDED_NATIVES = {
    "attribute": (lambda: decimal.Context(prec=1), lambda c: c.prec,
                  lambda c: setattr(c, "prec", 5)),
    "factory": (lambda: collections.defaultdict(int), lambda d: d.default_factory() + 1,
                lambda d: setattr(d, "default_factory", lambda: 4)),
    "view": (lambda: memoryview(bytearray(b"a")), lambda v: v[0], lambda v: v.__setitem__(0, 3)),
    "error": (lambda: ValueError(1), lambda e: e.args[0], lambda e: setattr(e, "args", (2,))),
    "flags": (lambda: np.ones(2), lambda a: 1 + a.flags.writeable, lambda a: a.setflags(False)),
    "bound argument": (lambda: operator.methodcaller("__add__", []), lambda m: len(m([1])),
                       lambda m: m.__reduce__()[1][1].append(1)),
    "name": (lambda: type("A", (), {}), lambda c: len(c.__name__),
             lambda c: setattr(c, "__name__", "Other")),
    "lock": (threading.Lock, lambda k: 1 + (k.acquire(False) and not k.release()),
             lambda k: k.acquire()),
    "closed": (lambda: io.BufferedWriter(io.BytesIO()), lambda f: 1 + f.closed,
               io.BufferedWriter.close),
}  # fmt: skip


@pytest.mark.parametrize("name", GUARDED_NATIVES)
def test_state_inside_an_object_written_in_c(name):
    make, read, edit = GUARDED_NATIVES[name]
    held = make()
    assert_follows(lambda: read(held), lambda: edit(held))


def test_the_precision_of_decimal_arithmetic():
    with decimal.localcontext() as context:
        assert_follows(lambda: float(decimal.Decimal(1) / 3), lambda: setattr(context, "prec", 1))


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: io.StringIO("1\n" * 99), lambda stream: int(next(stream))),
        (lambda: ctypes.pointer(ctypes.c_int(2)), lambda pointer: pointer[0]),
        (lambda: ctypes.CDLL(None).abs, lambda function: function(2)),
        (lambda: torch.UntypedStorage(2), len),
        (lambda: np.random.RandomState(0), bool),  # Cython
        (lambda: lambda: None, lambda function: len(function.__globals__["LOOKUPS"])),
    ],
)
def test_an_object_that_cannot_be_guarded_falls_back(make, read):
    held = make()
    Pair(Net(lambda self, x: x * read(held))).falls_back(picture(), because="cannot be guarded")


def test_objects_that_are_merely_held_cost_nothing():
    held = [threading.Lock(), re.compile("a"), datetime.date.today(), queue.SimpleQueue()]
    held += [sys.stderr, print, time.time, random.Random(), torch.distributed.HashStore()]
    backend = SDPBackend.MATH
    pair = Pair(Net(lambda self, x: x * len(held) * len(backend.name) * (backend == backend)))
    pair.replays(picture())


@pytest.mark.parametrize(
    "use",
    [
        lambda store: store.add("calls", 1),
        lambda store: store.add(*("calls", 1)),
        lambda store: functools.partial(store.add, "calls")(1),
        lambda store: operator.methodcaller("add", "calls", 1)(store),
    ],
)
def test_a_method_of_pybind11_runs_on_each_call(use):
    store = torch.distributed.HashStore()
    function = polytrace.wrap(lambda x: x * min(use(store), 1))
    for _ in range(5):
        function(torch.ones(1))
    assert store.add("calls", 0) == 5 and "side effects" in polytrace.explain(function)


def test_a_property_of_pybind11_is_read_on_each_call():
    store = torch.distributed.HashStore()
    function = polytrace.wrap(lambda x: x * store.timeout.seconds)
    for seconds in (1, 1, 1, 2):
        store.set_timeout(datetime.timedelta(seconds=seconds))
        assert function(torch.ones(())) == seconds


@pytest.mark.parametrize(
    "call",
    [
        lambda f: list(map(f, ["hello"])),
        lambda f: sorted(["hello"], key=f),
        lambda f: list(itertools.starmap(f, [["hello"]])),
        lambda f: operator.call(f, "hello"),
        lambda f: functools.partial(f, "hello")(),
        lambda f: collections.Counter(map(f, ["hello"])),
        lambda f: re.sub("h", functools.partial(f, "hello"), "h"),
    ],
)
def test_a_built_in_that_c_calls(call, capsys):
    function = polytrace.wrap(lambda x: (call(print), x + 1)[1])
    for _ in range(5):
        function(torch.ones(1))
    assert capsys.readouterr().out.count("hello") == 5
    assert "side effects: print" in polytrace.explain(function)


def test_an_unbound_method_that_c_calls():
    pair = Pair(Net(lambda self, x: x * next(map(torch.Tensor.tolist, [self.conv.bias]))[0]))
    pair.falls_back(picture(), because="reads a tensor's values")


def test_a_pure_built_in_that_c_calls_is_replayed():
    Pair(Net(lambda self, x: sum(map(torch.sin, sorted([x, x[0]], key=len))))).replays(picture())


def test_the_interpreter_is_left_as_it_was():
    classes = [types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType]
    version_tag = 1 << 19
    before = [cls.__flags__ & ~version_tag for cls in classes]
    made = []
    net = polytrace.wrap(Net(lambda self, x: made.append(type("Late", (types.ModuleType,), {}))))
    net(picture())
    assert [cls.__flags__ & ~version_tag for cls in classes] == before
    assert made[0]("late").__name__ == "late"


CLONINGS = {
    "update": lambda clone, source: vars(clone).update(source),
    "copy": lambda clone, source: setattr(clone, "__dict__", source.copy()),
    "unpack": lambda clone, source: setattr(clone, "__dict__", {**source}),
    "items": lambda clone, source: vars(clone).update((k, v) for k, v in source.items()),
    "keys": lambda clone, source: vars(clone).update({k: source[k] for k in source}),
    "deep": lambda clone, source: vars(clone).update(copy.deepcopy(source)),
}


@pytest.mark.parametrize("fill", CLONINGS.values(), ids=CLONINGS)
def test_a_clone_made_from_the_dict_is_a_plain_model(fill):
    pair, x = Pair(Net(lambda self, x: x * self.gain, gain=1)), picture()
    before = pair.replays(x)
    clone = Net.__new__(Net)
    fill(clone, vars(pair.wrapped))
    clone.gain = 2
    assert_matches([clone(x), clone.forward(x), copy.copy(clone)(x)], [before * 2] * 3)
    pair.replays(x, settling=0)


def test_a_clone_of_an_autoencoder_decodes_with_its_own_layers():
    pair, z = Pair(models.vae()), picture()
    before = pair.replays_with(lambda vae: vae.decode(z).sample)
    clone = object.__new__(type(pair.wrapped))
    vars(clone).update(vars(pair.wrapped), post_quant_conv=None)
    assert not torch.allclose(clone.decode(z).sample, before)


def test_whether_a_cuda_stream_is_capturing_is_guarded(monkeypatch):
    """A built-in of the same name stands in for PyTorch's, which needs a GPU to say yes."""
    capturing, pointer = [False], ctypes.c_void_p
    body = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer)(lambda *_: capturing[0])
    name, no_arguments = ctypes.c_char_p(b"_cuda_isCurrentStreamCapturing"), 4
    parts = ctypes.cast(name, pointer), ctypes.cast(body, pointer), no_arguments, None
    definition = (pointer * 4)(*parts)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, ctypes.py_object)
    builtin = make(("PyCFunction_NewEx", ctypes.pythonapi))(definition, None, "torch._C")
    # polytrace keeps the built-ins that it has judged, so their parts must stay too.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((body, name, definition)))
    monkeypatch.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", builtin)
    assert_follows(
        lambda: 1 + torch.cuda.is_current_stream_capturing(), lambda: capturing.insert(0, True)
    )


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_the_target_of_a_weak_reference_dies(in_a_cycle):
    held = [Net()]
    held[0].others = [held[0]] * in_a_cycle
    reference, x = weakref.ref(held[0]), picture()
    function = polytrace.wrap(lambda x: x + (reference() is None), strict=True)
    assert all(torch.equal(function(x), x) for _ in range(3))
    held.clear()
    gc.collect()
    assert all(torch.equal(function(x), x + 1) for _ in range(2))
    assert polytrace.stats(function).replays == 3


@pytest.mark.parametrize("name", ["__doc__", "__name__", "__qualname__", "__module__"])
def test_what_a_function_says_of_itself(name):
    def described():
        """Short."""

    assert_follows(lambda: len(getattr(described, name)), lambda: setattr(described, name, "x"))


def test_a_loggers_handlers():
    logger = logging.getLogger("polytrace_test_handlers")
    assert_follows(lambda: len(logger.handlers), lambda: logger.addHandler(logging.NullHandler()))


def test_a_class_that_comes_to_match_a_sequence():
    class Empty:
        def __len__(self):
            return 0

    def read():
        match Empty():
            case []:
                return 2
        return 1

    assert_follows(read, lambda: collections.abc.Sequence.register(Empty))


def test_a_module_that_changes_its_class():
    module, other = types.ModuleType("plain"), type("Other", (types.ModuleType,), {"gain": 4})
    assert_follows(lambda: getattr(module, "gain", 1), lambda: setattr(module, "__class__", other))


@pytest.mark.parametrize(
    ("read", "because"),
    [
        (lambda: len(Lazy.__subclasses__()), "__subclasses__"),
        (lambda: len(picture.__annotations__), "__annotations__"),
        (lambda: len(np.geterr()["divide"]), "side effects"),
        (lambda: int(np.datetime64("now") > np.datetime64("2020")), "datetime64"),
        (lambda: int(importlib.util.find_spec("polytrace_test_absent") is None), "fallback"),
    ],
)
def test_other_state_of_the_process_falls_back(read, because):
    Pair(Net(lambda self, x: x * read())).falls_back(picture(), because=because)
