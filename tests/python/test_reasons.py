"""`explain` and `polytrace why` lead a user to the line that costs time, and say what to do."""

import abc
import importlib
import inspect
import os
import re
import time
from pathlib import Path

import diffusers
import psutil
import pytest
import torch

import polytrace
from pairs import Net, Pair, picture, run_python
from test_architectures import flux
from test_cli import cli, data
from test_pipelines import text_to_image
from test_regions import Block, Stack


def line_of(function, offset=0):
    return f"test_reasons.py:{inspect.getsourcelines(function)[1] + offset}"


def called(model, times=8):
    model = polytrace.wrap(model)
    for _ in range(times):
        model(picture())
    return model


def free_memory():
    return psutil.virtual_memory().available


def thrifty(self, x):
    return x if free_memory() else -x


def test_a_reason_names_the_package_the_way_there_the_submodule_and_a_remedy(capfd):
    text = polytrace.explain(called(Stack(Block(), Block(thrifty))), full=True)
    found = re.search(r"eager in submodules because (.*)\n +(.*)\n +(.*)", text)
    assert re.search(r"side effects: .*  \(psutil/\w+\.py:\d+\)", found[1])
    assert re.fullmatch(
        rf"from free_memory \({line_of(free_memory, 1)}\), thrifty \({line_of(thrifty, 1)}\), "
        r"forward \(test_regions.py:\d+\), in the Block `blocks.1`",
        found[2],
    )
    assert found[3].startswith("Make that call outside the model")
    (warning,) = capfd.readouterr().err.splitlines()
    assert re.search(r"\(test_regions.py:\d+\)\. Keep the value in a tensor", warning)


def test_a_warning_does_not_pass_a_name_to_the_terminal_as_it_is(capfd):
    called(type("Odd\x1b[2J\nName", (Net,), {})(thrifty))
    (warning,) = capfd.readouterr().err.splitlines()
    assert "Odd\\x1b[2J\\x0aName" in warning and "\x1b" not in warning


def test_files_of_one_name_are_told_apart(tmp_path, monkeypatch):
    (tmp_path / "vendor_a").mkdir()
    (tmp_path / "vendor_a/layer.py").write_text("def rest(self, x):\n    return x * x.sum().item()")
    monkeypatch.syspath_prepend(tmp_path)
    rest = importlib.import_module("vendor_a.layer").rest
    assert "  (vendor_a/layer.py:2)\n" in polytrace.explain(called(Net(rest)))


def test_a_forgotten_no_grad_names_the_call(capfd):
    with torch.enable_grad():
        text = polytrace.explain(called(Net()))
    for message in (text, capfd.readouterr().err):
        assert "torch.no_grad()" in message and f"({line_of(called, 3)})" in message
    assert re.search(r" 0%  of .* replayed\n  100%  eager in 8 calls because", text)


def test_an_argument_names_the_call_and_strict_gives_the_remedy():
    model = polytrace.wrap(Net(lambda self, x, other: x), strict=True)
    with pytest.raises(polytrace.FallbackError, match=r"called at test_reasons.py:\d+\. Pass "):
        model(picture(), iter([]))


def test_the_cause_of_confirmations():
    model = polytrace.wrap(Net(lambda self, x: x * self.gain))
    for gain in range(12):
        model.gain = gain + 0.5
        model(picture())
    text = polytrace.explain(model)
    assert re.search(r"11 confirmations because `Net.gain` changed\n +Pass what changes", text)


def test_time_goes_to_the_submodule_that_spends_it():
    def slow(self, x):
        time.sleep(0.02)
        return x

    # The sleep gives the one lower bound that a busy machine cannot break.
    text = polytrace.explain(called(Stack(Block(), Block(slow)), times=24), full=True)
    total, unit = re.search(r"of ([\d.]+) (m?s) replayed", text).groups()
    share = int(re.search(r"(\d+)%  eager in submodules because .*time.sleep", text)[1])
    assert (share + 1) / 100 * (float(total) + 0.05) / (1000 if unit == "ms" else 1) >= 20 * 0.02
    assert 96 <= sum(map(int, re.findall(r"(\d+)%  ", text))) <= 104


def test_only_a_real_search_of_subclasses_is_a_reason():
    """einops names `__subclasses__` in code that it runs once."""

    class Backend(abc.ABC):  # noqa: B024
        pass

    def rest(self, x, searches):
        count = len(searches(Backend)) if searches else 1 + isinstance(x, Backend)
        return x * (count or len(Backend.__subclasses__()))

    pair = Pair(Net(rest))
    pair.replays(picture(), None)
    for searches in (lambda kind: (), lambda kind: next(map(type.__subclasses__, [kind])) or [1]):
        Pair(Net(rest)).falls_back(picture(), searches, because="side effects: type.__subclasses__")


def test_a_step_cache_is_named_by_its_file():
    model, inputs = flux()
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.1))
    polytrace.wrap(model)
    for _ in range(8):
        with model.cache_context("cond"):
            model(**inputs(4, 4))
    text = polytrace.explain(model, full=True)
    assert "(diffusers/hooks/first_block_cache.py:" in text and "step cache" in text


def test_a_pipeline_with_64_specializations_fits_a_screen():
    pipe = text_to_image()
    pipe.register_modules(unet=Net(lambda self, x: x.view(int(str(x.shape[2])), -1)))
    polytrace.wrap(pipe)
    for side in range(1, 65):
        for _ in range(2):
            pipe.unet(picture(side, 2))
    pipe.vae.decode(picture())
    pipe.text_encoder(torch.ones(1, 7, dtype=torch.long))
    text = polytrace.explain(pipe)
    assert len(text.splitlines()) <= 24 and "64 recordings, the latest because it breaks" in text
    assert text.endswith("AutoencoderKL.encode is wrapped, but was never called on its own\n")
    assert polytrace.explain(pipe.unet, full=True).count("  specialization ") == 64


PROGRAM = """
    import sys, torch, polytrace

    class Doubler(torch.nn.Module):
        def forward(self, x):
            return x * (x.sum().item() if "reads" in sys.argv else 2)

    model = polytrace.wrap(Doubler())
    for _ in range(50):
        model(torch.ones(3))
    print(polytrace.explain(model), end="")
"""


def test_why_repeats_explain_for_the_latest_run_of_each_model():
    assert "No wrapped model" in cli("why") and data("why") == []
    slow, _ = run_python(PROGRAM, "reads")
    heading, text = cli("why").split("\n", 1)
    assert re.fullmatch(r"python\S*, process \d+: ended, last call .*", heading)
    assert text == slow and "No entries" in cli("ls")
    (cost,) = data("why")[0]["models"][0]["costs"]
    assert (cost["kind"], cost["calls"], cost["share"]) == ("eager", 50, 1)

    mended, _ = run_python(PROGRAM)
    assert cli("why", "doub").split("\n", 1)[1] == mended
    assert [one["models"][0]["replays"] for one in data("why", "--all")] == [49, 0]
    assert "has Doubler.forward" in cli("why", "unet", status=2)
    assert "excludes" in cli("why", "doub", "--zero", status=2)
    assert data("why", "--zero") == {"removed": 2}
    assert data("why") == [] and len(data("ls")) == 1


def bytes_written_by_this_thread():
    return Path("/proc/thread-self/io").read_text().partition("wchar:")[2].split()[0]


def test_why_sees_the_replays_of_a_running_process_which_write_nothing():
    model = called(Net(), times=1)
    before = bytes_written_by_this_thread()
    for _ in range(20):
        model(picture())
    assert bytes_written_by_this_thread() == before
    deadline = time.monotonic() + 60
    while (process := data("why")[0])["models"][0]["replays"] != 20:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert (process["process"], process["running"]) == (os.getpid(), True)
    assert 0 < process["models"][0]["share_replayed"] < 1
    assert data("why", "--zero") == {"removed": 0}


def test_a_built_in_that_is_called_through_its_call_method_is_seen():
    class Base:
        pass

    count = polytrace.wrap(lambda x: x * (1 + len(Base.__subclasses__.__call__())))
    for _ in range(2):
        count(torch.ones(1))
    kept = type("Derived", (Base,), {})
    assert count(torch.ones(1)).item() == 2 and kept and polytrace.stats(count).replays == 0


def test_causes_without_a_line_of_their_own_stay_apart():
    call = polytrace.wrap(lambda x, other: x + 1)
    for other in (iter([]), memoryview(b"")):
        call(torch.ones(1), other)
    text = polytrace.explain(call, full=True)
    assert "list_iterator" in text and "memoryview" in text


def test_counters_never_reach_a_file_that_took_their_descriptor(tmp_path):
    source = """
        import os, sys, time, torch, polytrace
        call = polytrace.wrap(lambda x: -x, cache_dir=sys.argv[1] + "/cache")
        call(torch.ones(1))
        os.closerange(3, 256)
        files = [open(f"{sys.argv[1]}/{i}.txt", "w") for i in range(16)]
        call(torch.ones(1))
        time.sleep(2.5)
        for file in files:
            file.write("mine")
            file.close()
    """
    run_python(source, tmp_path)
    assert [file.read_text(errors="replace") for file in tmp_path.glob("*.txt")] == ["mine"] * 16
