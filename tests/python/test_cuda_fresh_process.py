"""PyTorch sets itself up during a process's first calls, which is no change of a model's state."""

import pytest

from accelerator import gpu_only
from pairs import run_python

# On an H100, the first attention call reorders the attention backends.
FIRST_ATTENTION_IS_WRAPPED = """
    import sys

    import torch

    import polytrace

    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x.flip(2), x.sin()) + x

    torch.set_grad_enabled(False)
    device, fast_cuda = sys.argv[1], sys.argv[2] == "True"
    wrapped = polytrace.wrap(Attention(), strict=True, fast_cuda=fast_cuda)
    inputs = [torch.randn(2, 8, 256, 64, device=device, dtype=torch.float16) for _ in range(5)]
    results = [wrapped(x) for x in inputs]
    stats = polytrace.stats(wrapped)
    assert stats.fallbacks == 0 and stats.replays >= 3, polytrace.explain(wrapped)
    for x, result in zip(inputs, results):
        torch.testing.assert_close(result, Attention()(x), rtol=0, atol=1e-2)
"""


@gpu_only
@pytest.mark.parametrize("fast_cuda", [False, True])
def test_the_first_attention_call_of_a_process_may_be_a_wrapped_one(device, fast_cuda):
    run_python(FIRST_ATTENTION_IS_WRAPPED, device, fast_cuda)
