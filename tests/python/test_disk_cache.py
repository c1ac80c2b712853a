"""The disk cache as a model meets it: across real restarts, and with a folder in any state."""

import json
import os
import runpy
import shutil
import stat
from pathlib import Path

import pytest
import torch

from pairs import Net, Pair, picture, run_python, start_python

FIXTURES = Path(__file__).parent.parent / "fixtures"
PROGRAM = """
    import dataclasses, json, sys, torch, polytrace

    class Model(torch.nn.Conv2d):
        def forward(self, x):
            x = super().forward(x)
            return x.sin() * 2 if x.shape[2] % 4 else x.cos()

    torch.set_grad_enabled(False)
    plain = Model(4, 4, 3, padding=1)
    model = polytrace.wrap(Model(4, 4, 3, padding=1))
    model.load_state_dict(plain.state_dict())
    for side in 2 * [int(argument) for argument in sys.argv[1:]]:
        x = torch.randn(1, 4, side, side)
        assert torch.allclose(model(x), plain(x), atol=1e-5)
    print(json.dumps(dataclasses.asdict(polytrace.stats(model))))
"""


def restart(*sides, program=PROGRAM, **environment):
    output, errors = run_python(program, *sides, **environment)
    stats = json.loads(output)
    assert stats["replays"] == len(sides) and stats["fallbacks"] == 0
    return stats["recordings"], stats["disk_hits"], errors.splitlines()


def entries(folder):
    return sorted(path for path in folder.rglob("*.ptrace*") if path.stat().st_size)


def test_restarts_with_other_weights_a_moved_folder_and_changed_code(tmp_path):
    assert restart(8, 9) == (2, 0, [])
    assert restart(12, 15, 16) == (0, 2, [])
    moved = shutil.move(tmp_path / "cache", tmp_path / "móved here")
    assert restart(8, 9, POLYTRACE_CACHE_DIR=str(moved)) == (0, 2, [])
    edited = PROGRAM.replace("x.cos()", "x.exp()")
    assert restart(8, 9, program=edited, POLYTRACE_CACHE_DIR=str(moved)) == (1, 1, [])


def test_eight_processes_share_a_folder():
    for process in [start_python(PROGRAM, 8, 9, OMP_NUM_THREADS="1") for _ in range(8)]:
        assert process.communicate(timeout=300)[1] == "" and process.returncode == 0
    assert restart(8, 9) == (0, 2, [])


def stats_of_a_new_model(rest=lambda self, x: x.sin(), sizes=(8,), **options):
    pair = Pair(Net(rest), **options)
    for size in sizes:
        pair.replays(picture(size))
    return pair.stats.recordings, pair.stats.disk_hits


def test_stored_guards_never_stand_alone():
    assert stats_of_a_new_model() == (1, 0)

    def branches(self, x):
        return x.sin() if x.shape[2] == 8 else x.cos()

    assert stats_of_a_new_model(branches, sizes=(8, 9), confirm=False) == (1, 1)


def test_a_stored_graph_does_not_excuse_reading_values():
    assert stats_of_a_new_model(lambda self, x: x * 1.0) == (1, 0)
    pair = Pair(Net(lambda self, x: x * float(x.numpy().max())))
    pair.falls_back(picture(), because="reads a tensor's values")


def test_changed_settings_never_get_the_stored_graph():
    assert stats_of_a_new_model(lambda self, x: x.softmax(1)) == (1, 0)
    assert stats_of_a_new_model(lambda self, x: x.softmax(2)) == (1, 0)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:40], lambda data: data[:-1] + bytes([data[-1] ^ 1])]
)
def test_damage_is_one_warning_and_heals(tmp_path, damage):
    restart(8)
    (entry,) = entries(tmp_path / "cache")
    entry.write_bytes(damage(entry.read_bytes()))
    recordings, disk_hits, warnings = restart(8, 12)
    assert (recordings, disk_hits, len(warnings)) == (1, 0, 1)
    assert restart(8) == (0, 1, [])


@pytest.mark.skipif(not torch.__version__.startswith("2.16.0"), reason="another PyTorch's entries")
def test_each_use_turns_a_file_of_format_1_into_one_of_format_2(tmp_path, capfd):
    cache = shutil.copytree(FIXTURES / "cache-format-1", tmp_path / "cache")
    cache.chmod(0o700)
    halver = runpy.run_path(str(FIXTURES / "halver.py"))
    for side, formats in [(8, [".v1", ".v2"]), (9, [".v2", ".v2"]), (12, [".v2", ".v2"])]:
        pair = Pair(halver["Halver"]())
        pair.replays(*halver["inputs"](side, side))
        assert (pair.stats.recordings, pair.stats.disk_hits) == (0, 1)
        assert sorted(entry.suffixes[0] for entry in entries(cache)) == formats
    assert capfd.readouterr().err == ""


def test_an_unusable_folder_never_fails_a_call(tmp_path, capfd):
    (tmp_path / "file").write_text("mine")
    assert stats_of_a_new_model(sizes=(8, 9), cache_dir=tmp_path / "file" / "cache") == (1, 0)
    assert len(capfd.readouterr().err.splitlines()) == 1


def test_which_folder_is_used(tmp_path, monkeypatch):
    stats_of_a_new_model(cache_dir=False)
    assert not list(tmp_path.iterdir())
    stats_of_a_new_model(cache_dir=tmp_path / "given")
    assert entries(tmp_path) == entries(tmp_path / "given") != []
    monkeypatch.delenv("POLYTRACE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    stats_of_a_new_model()
    assert len(entries(tmp_path / "xdg" / "polytrace")) == 1
    assert stat.S_IMODE((tmp_path / "xdg" / "polytrace").stat().st_mode) == 0o700


def test_an_entry_holds_no_weights_and_no_path(tmp_path):
    pair = Pair(torch.nn.Linear(256, 256))
    pair.replays(torch.randn(2, 256))
    (entry,) = entries(tmp_path / "cache")
    assert entry.stat().st_size < 1024 and os.fsencode(tmp_path) not in entry.read_bytes()
