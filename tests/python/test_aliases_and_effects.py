"""What a replay reads and writes is what the model meant, not what once happened to be the same."""

import pytest
import torch

import polytrace
from pairs import Net, Pair, assert_matches, picture, run_python


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda frame, first: frame.data - first,
        lambda frame, first: first.data - frame,
        lambda frame, first: frame.data.add_(1) * first.sum(),
        lambda frame, first: (first[1:], frame[1:], first[1:].data * 2, frame.data),
    ],
)
def test_data_of_an_argument_that_once_equalled_another(function, confirm):
    wrapped = polytrace.wrap(function, confirm=confirm, strict=True)
    for height in (3, 5):
        video = torch.randn(4, height, 8)
        copy = video.clone()
        for index in range(4):
            assert_matches(wrapped(video[index], video[0]), function(copy[index], copy[0]), 0)
            assert torch.equal(video, copy)
    assert polytrace.stats(wrapped).replays >= 6
    assert "contradicted" not in polytrace.explain(wrapped, full=True)


library = torch.library.Library("polytrace_undeclared", "DEF")
for name, analysis in [("double", "CONSERVATIVE"), ("double_unannounced", "FROM_SCHEMA")]:
    library.define(f"{name}(Tensor x) -> ()", alias_analysis=analysis)
    library.impl(name, lambda x: (x.mul_(2), None)[1], "CPU")
double = torch.ops.polytrace_undeclared.double.default
double_unannounced = torch.ops.polytrace_undeclared.double_unannounced.default


@pytest.mark.parametrize("write", [double, double_unannounced])
def test_a_custom_operator_may_write_what_it_is_given(write):
    def rest(self, x):
        y, copy = self.conv(x), x / 1
        write(x)
        x += 1
        write(x)
        return (y + x).sin() * copy

    Pair(Net(rest)).replays(picture(16, 16))


def test_a_write_by_an_inferred_schema_is_undone_with_the_rest():
    def rest(self, x, total):
        double(total)
        return x + total

    pair, x = Pair(Net(rest), verify=True), picture()
    pair.replays_with(lambda model: (model(x, total := torch.ones(8)), total))


def test_thousands_of_writes_to_an_argument():
    def count(x):
        for row in range(2000):
            x[row] += row
        return x

    wrapped, x = polytrace.wrap(count), torch.zeros(2000, 2)
    for _ in range(3):
        wrapped(x)
    assert polytrace.stats(wrapped).replays == 2
    assert torch.equal(x[:, 0], 3 * torch.arange(2000.0))
    assert polytrace.explain(wrapped, full=True).count("guard ") == 1


def test_an_operation_that_reorders_attention_once_is_no_change_of_state():
    """A process's first attention does this on some GPUs."""
    run_python("""
        import torch, polytrace

        order = torch._C._get_sdp_priority_order()[::-1]

        @torch.library.custom_op("first::attend", mutates_args=())
        def attend(x: torch.Tensor) -> torch.Tensor:
            torch._C._set_sdp_priority_order(order)
            return x + 1

        attend.register_fake(torch.empty_like)
        operator = torch.ops.first.attend.default
        wrapped = polytrace.wrap(lambda x: operator(x * 2) * 3, strict=True)
        for _ in range(2):
            assert wrapped(torch.ones(1)) == 9
        assert polytrace.stats(wrapped).replays == 1
        assert torch._C._get_sdp_priority_order() == order
    """)
