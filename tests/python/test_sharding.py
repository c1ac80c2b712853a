"""Sharded models on Gloo ranks over the loopback interface. The cases are in rank_cases.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import polytrace
import rank_cases

ROOT = Path(__file__).resolve().parents[2]


def run_ranks(*command):
    paths = [str(ROOT / "tools"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def runs():
    """The folder and the error output of the one run for each number of ranks."""
    return {}


@pytest.mark.parametrize(
    ("ranks", "case"),
    [(ranks, case) for ranks, cases in rank_cases.CASES.items() for case in cases],
)
def test_on_every_rank(ranks, case, runs, tmp_path):
    if ranks not in runs:
        runs[ranks] = tmp_path, run_ranks(rank_cases.__file__, tmp_path, str(ranks)).stderr
    folder, errors = runs[ranks]
    files = [folder / f"{case}.{rank}" for rank in range(ranks)]
    outcomes = [file.read_text() if file.exists() else f"no outcome:\n{errors}" for file in files]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


UNDER_TORCHRUN = """
import torch, polytrace
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, x = torch.nn.Conv2d(4, 4, 3), torch.randn(1, 4, 7, 7)
with torch.no_grad():
    want = model(x)
    polytrace.wrap(polytrace.shard(model, {"kernel": "(None,None,None,'mp',)"}))
    for _ in range(2):
        torch.testing.assert_close(model(x), want)
print(f"{len(model.state_dict()['weight'])} filters, {polytrace.stats(model).replays} replay")
torch.distributed.destroy_process_group()
"""


def test_under_torchrun(tmp_path):
    script = tmp_path / "decode.py"
    script.write_text(UNDER_TORCHRUN)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = run_ranks("-m", "torch.distributed.run", *options, script).stdout
    assert output.count("2 filters, 1 replay") == 2


@pytest.mark.parametrize(
    ("cause", "content"),
    [
        ("is not JSON", b'{"bias": ("mp",)}'),
        ("is not JSON", b"[" * 100_000),
        ("must be a JSON object", b'["bias"]'),
        ("has no entries", b"{}"),
        ("limit of 4 MiB", b" " * (5 << 20)),
        ("'bias' contradicts", b'{"bias": ["mp"], "bias": [null]}'),
        ("not a parameter's name", b'{"\\ud800": ["mp"]}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spec_file(cause, content, tmp_path):
    (tmp_path / "spec.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        polytrace.shard(nn.Linear(2, 2), tmp_path / "spec.json")


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        polytrace.shard(nn.Linear(2, 2), {"bias": ["mp"]})
