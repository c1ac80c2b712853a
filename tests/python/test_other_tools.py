"""Transforms, higher-order operators and other libraries work as they do without polytrace."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import polytrace
from pairs import Net, Pair, assert_matches, picture, run_python


class Double(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 2


def after_a_refusal_in_inference_mode(x):
    with torch.inference_mode():  # leaving it puts the thread's dispatch keys back
        id(x)
    return torch.vmap(Double.apply)(x)


def bare_operator(x):
    return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


TOOLS = {
    "vmap": lambda x: torch.vmap(Double.apply)(x),
    "grad": lambda x: torch.func.grad(lambda y: Double.apply(y).square().sum())(x),
    "jvp": lambda x: torch.func.jvp(Double.apply, (x,), (x,)),
    "functionalize": lambda x: torch.func.functionalize(lambda y: y.clone().add_(1))(x),
    "flex_attention": lambda x: flex_attention(x, x, x),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)),
    "bare operator": bare_operator,
    "compile": lambda x: torch.compile(lambda y: y.sin() + 1, backend="aot_eager")(x),
    "after a refusal": after_a_refusal_in_inference_mode,
}


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_started_inside_the_model_falls_back(name):
    tool, x = TOOLS[name], picture(16, 16)
    net = polytrace.wrap(Net(lambda self, x: tool(x)))
    got = [net(x) for _ in range(4)]  # before the plain model, so that the tool starts up watched
    assert_matches(got, [tool(net.conv(x))] * 4)
    assert polytrace.stats(net).fallbacks == 4
    assert "polytrace failed" not in polytrace.explain(net)
    Pair(Net()).replays(x)


def test_a_higher_order_operator_is_named():
    pair = Pair(Net(lambda self, x: bare_operator(x)))
    pair.falls_back(picture(), because="higher-order operator")


def test_compiled_code_is_not_compiled_again_for_a_watched_call():
    graphs = []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(1) or graph)
    pair = Pair(Net(lambda self, x: compiled(x)))
    pair.falls_back(picture(), because="torch.compile")
    assert len(graphs) == 1


OTHER_LIBRARY = """
    import sys
    import torch

    libraries, seen = [], []

    def register(name):
        key = torch._C._dispatch_key_parse(name)

        def fallback(operator, *args, **kwargs):
            seen.append(name)
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
                return operator(*args, **kwargs)

        libraries.append(torch.library.Library("_", "IMPL"))
        libraries[-1].fallback(fallback, name)

    before, after_import, after_call = (argument.split() for argument in sys.argv[1:])
    list(map(register, before))
    import polytrace
    list(map(register, after_import))

    model, x = polytrace.wrap(lambda x: x * torch.tensor([2.0])), torch.randn(3)
    assert torch.equal(model(x), x * 2)
    list(map(register, after_call))
    assert torch.equal(model(x), x * 2) and not seen
    reader = polytrace.wrap(lambda x: torch.tensor([x[0], x[1]]))
    assert all(torch.equal(reader(y), y[:2]) for y in (x, -x))
    print(polytrace.stats(model).replays, polytrace.explain(model))

    for name in before + after_import + after_call:
        with torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(name)):
            x.neg()
        assert seen.pop() == name
"""
WRAPPER, MODE = "TESTING_ONLY_GenericWrapper", "TESTING_ONLY_GenericMode"


@pytest.mark.parametrize(
    "keys",
    [(f"DeferredInit {MODE}", "", ""), ("", WRAPPER, "DeferredInit"), ("", "DeferredInit", MODE)],
)
def test_another_library_keeps_its_dispatch_key(keys):
    assert run_python(OTHER_LIBRARY, *keys)[0].startswith("1 ")


def test_without_a_free_dispatch_key_the_model_runs_eagerly():
    output, _ = run_python(OTHER_LIBRARY, WRAPPER, MODE, "")
    assert output.startswith("0 ") and "hold every dispatch key" in output
