"""The `polytrace` command, on a copy of the stored cache and on caches recorded here."""

import json
import os
import pty
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import polytrace
from test_architectures import flux

BINARY = Path(sys.executable).parent / "polytrace"
FIXTURES = Path(__file__).parent.parent / "fixtures"
EVEN, ODD = "9ac9d0a3e879e1ec", "7020ba8b6255619b"


@pytest.fixture
def cache(isolated):
    folder = shutil.copytree(FIXTURES / "cache-format-1", Path(os.environ["POLYTRACE_CACHE_DIR"]))
    folder.chmod(0o700)
    os.utime(file_of(folder, ODD), (1e9, 1e9))
    os.utime(file_of(folder, EVEN))
    return folder


def file_of(cache, entry):
    (path,) = cache.glob(f"*-{entry}.*")
    return path


def cli(*arguments, status=0):
    done = subprocess.run([BINARY, *arguments], capture_output=True, encoding="utf-8")
    assert done.returncode == status, done.stderr
    if status == 2:
        assert done.stdout == ""
        return done.stderr
    return done.stdout


def data(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status))


def ids(*arguments):
    return [entry["id"] for entry in data("ls", *arguments)]


def record(forward, *inputs, name="Net"):
    """Records a model of its own class, and returns the entry's id."""
    polytrace.wrap(type(name, (torch.nn.Module,), {"forward": forward})())(*inputs)
    return ids()[0]


@pytest.mark.parametrize("stored", ["cache-format-1", "cache-format-2"])
def test_the_stored_cache_still_serves_its_model(stored, capfd):
    shutil.copytree(FIXTURES / stored, Path(os.environ["POLYTRACE_CACHE_DIR"])).chmod(0o700)
    assert cli("verify") == "2 entries are sound\n"
    assert sorted(len(data("show", entry)["operations"]) for entry in ids()) == [5, 6]
    halver = runpy.run_path(str(FIXTURES / "halver.py"))
    model = polytrace.wrap(halver["Halver"]())
    for size in [(24, 32), (9, 14)]:
        model(*halver["inputs"](*size))
    same_torch = torch.__version__.startswith("2.16.0")
    stats = polytrace.stats(model)
    assert (stats.disk_hits, stats.recordings) == ((2, 0) if same_torch else (0, 2))
    assert len(ids()) == (2 if same_torch else 4)
    assert capfd.readouterr().err == ""


def test_ls(cache):
    heading, even, odd = cli("ls").splitlines()
    assert re.split("  +", heading) == ["ID", "MODEL", "GRAPH", "SIZE", "LAST USE", "SET APART BY"]
    assert all(part in even for part in [EVEN, "Halver.forward", "just now", "size(2) % 4 == 0"])
    assert all(part in odd for part in [ODD, "days ago", "size(2) % 4 != 0"])
    entry = data("ls")[1]
    assert entry["size"] == file_of(cache, ODD).stat().st_size
    assert entry["last_use"] == "2001-09-09T01:46:40Z"
    assert {"condition": "image.size(2) % 4 != 0", "source": "halver.py:14"} in entry["guards"]


def test_one_graph_is_listed_and_mapped_once():
    def forward(self, x, y):
        return x - y if x.shape[2] % 2 == 0 or x.shape[3] % 2 == 0 else x

    model = polytrace.wrap(type("Net", (torch.nn.Module,), {"forward": forward})())
    for order, size in [("yx", (8, 8)), ("xy", (7, 8)), ("xy", (8, 8))]:
        model(**{name: torch.ones(1, 1, *size) for name in order})
    _, first, *others = cli("ls").splitlines()
    assert "Net.forward" in first and "x.size(2) % 2 == 0" in first
    assert len(others) == 2 and all("  or " in row and "Net" not in row for row in others)
    assert "or x.size(2) % 2 != 0" in others[0]
    assert len({entry["graph"] for entry in data("ls")}) == data("stats")["graphs"] == 1
    assert [graph["sizes"] for graph in data("map", "net")["graphs"]] == [24 * 24 * 3 // 4]


def test_looking_makes_no_folder():
    assert "No entries" in cli("ls")
    assert ids() == data("clear")["removed"] == data("verify")["damaged"] == []
    assert not Path(cli("dir").strip()).exists()


def test_show(cache):
    text = cli("show", ODD[:3].upper())
    for part in ["image=2x3x17x17", "halver.py:14", "float32 on cpu", "%5 = aten::relu(%4)"]:
        assert part in text
    assert len(data("show", ODD)["operations"]) == 6


def test_diff_is_not_misled_by_renumbered_tensors(cache):
    operations = cli("diff", EVEN, ODD).split("Operations\n")[1]
    assert operations.splitlines() == [
        "at operation 1",
        "- %5 = aten::upsample_nearest2d.vec(%4, None, [2.0, 2.0])",
        "+ %5 = aten::relu(%4)",
        "+ %6 = aten::upsample_nearest2d.vec(%5, [image.size(2), image.size(3)], None)",
    ]
    added = data("diff", EVEN, ODD)["guards"]["added"]
    assert [guard["text"] for guard in added] == ["image.size(2) % 4 != 0  (halver.py:14)"]
    assert cli("diff", ODD, ODD).count(": the same") == 3


def test_diff_sees_swapped_operands():
    def swapped(self, x):
        sine = x.sin()
        return x.cos() - sine

    first = record(lambda self, x: x.sin() - x.cos(), torch.ones(2))
    changes = data("diff", first, record(swapped, torch.ones(2)))["operations"]
    assert [change["index"] for change in changes["added"]] == [2]


@pytest.mark.parametrize(
    "shape",
    [
        *["image=5x3x8x12", "image=5X3X8X12", "image=5\u00d73\u00d78\u00d712", "image=5,3,8,12"],
        *["image = 5 3 8 12", "image=[5, 3, 8, 12]", "image=(5,3,8,12,)", "[5,3,8,12]"],
        "image=torch.Size([5, 3, 8, 12])",
    ],
)
def test_match_takes_any_spelling_and_tied_sizes_follow(cache, shape):
    assert cli("match", "hal", "--shape", shape) == f"{EVEN}  serves image=5x3x8x12, tint=5x3\n"


def test_match_names_the_guard_that_each_entry_fails(cache):
    assert cli("match", "Halver", "--shape", "image=2x3x8x9").splitlines() == [
        "No entry of Halver.forward serves this call.",
        f"{EVEN}  fails: it needs image.size(3) % 4 == 0  (halver.py:14)",
        f"{ODD}  fails: it needs image.size(2) % 4 != 0  (halver.py:14)",
    ]
    answer = data("match", "Halver", "--shape", "image=2x3x8x8", "--shape", "tint=4x3")
    assert answer["match"] is None
    assert answer["entries"][0]["guard"]["condition"] == "image.size(0) == tint.size(0)"
    assert "rank 4, not 2" in cli("match", "Halver", "--shape", "image=8x8")
    assert "at least 1" in cli("match", "Halver", "--shape", "image=2x3x0x8")


def test_match_follows_a_scaled_tie():
    record(lambda self, x, mask: x.repeat(8) * mask, torch.ones(2), torch.ones(16))
    assert "serves x=5, mask=40" in cli("match", "net", "--shape", "x=5")
    assert "serves x=3, mask=24" in cli("match", "net", "--shape", "mask=24")


def test_map(cache, tmp_path):
    ranges = ["--heights", "7-9", "--widths", "7..9"]
    lines = cli("map", "halver", *ranges, "--svg", tmp_path / "map.svg").splitlines()
    assert [line.strip() for line in lines[3:6]] == ["7 A A A", "8 . B .", "9 A A A"]
    assert lines[-1].endswith("no entry: 2 sizes")
    assert data("map", "halver", *ranges)["cells"][1] == [None, EVEN, None]
    labels = list(ElementTree.parse(tmp_path / "map.svg").getroot().itertext())
    assert (labels.count("A"), labels.count("B")) == (6 + 1, 1 + 1)  # with the legend's
    assert data("map", "halver")["heights"] == list(range(8, 32))
    assert data("map", "halver", "--step", "4")["holes"] == 0
    assert data("map", "halver", "--input", "tint", "--widths", "4")["graphs"] == []


def test_the_verbs_on_a_transformer():
    model, inputs = flux()
    polytrace.wrap(model)
    model(**inputs(4, 4))
    (entry,) = ids()
    shown = cli("show", entry)
    assert "aten::to.dtype(timestep, float32, False" in shown
    assert "aten::arange.start(<number>, <number>, float32, None, 'cpu'" in shown
    assert "diffusers/models/transformers/transformer_flux.py:" in shown
    assert "img_ids=100x3, txt_ids=4x3" in cli("match", "flux", "--shape", "1x100x4")

    assert "hidden_states.size(1) down, encoder_hidden_states.size(1) across" in cli("map", "flux")
    assert data("map", "flux")["holes"] == 0
    widths = data("map", "flux", "--across", "hidden_states.size(-1)", "--widths", "3-5")
    assert widths["cells"][0] == [None, entry, None]

    model(**inputs(4, 4), return_dict=False)
    model.fuse_qkv_projections()
    model(**inputs(4, 4))
    model.double()(**{name: x.double() for name, x in inputs(4, 4).items()})
    summaries = [re.split("  +", row)[-1] for row in cli("ls").splitlines()[1:]]
    assert len(set(summaries)) == 4 and "float64" in summaries[0] and "operations" in summaries[1]
    assert summaries[3].endswith(entry[:8]) and summaries[3].startswith("see diff ")


def test_the_map_of_a_text_encoder():
    record(lambda self, ids: ids + 1 if ids.shape[1] % 2 else ids - 1, torch.ones(2, 7))
    drawn = data("map", "net")
    assert (drawn["down"], drawn["across"]) == ("ids.size(0)", "ids.size(1)")
    assert drawn["holes"] == 24 * 12


def test_stats(cache, monkeypatch):
    monkeypatch.setenv("POLYTRACE_CACHE_MAX_SIZE", "2 MiB")
    size = sum(path.stat().st_size for path in cache.iterdir())
    assert data("stats")["models"] == [
        {"model": "Halver.forward", "entries": 2, "graphs": 2, "size": size}
    ]
    assert f"{size} B of 2.0 MiB" in cli("stats")


def test_verify_and_prune(cache):
    assert cli("verify") == "2 entries are sound\n"
    newer = cache / f"{0:016}-{1:016}.v3.ptrace"
    newer.write_text("from a later release")
    assert len(data("verify")["newer"]) == 1
    damaged = file_of(cache, ODD)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    assert f"{ODD}  damaged: its checksum" in cli("verify", status=1)
    assert "checksum" in cli("show", ODD, status=2)
    assert data("prune")["removed"] == [ODD]
    assert data("verify")["sound"] == 1
    assert newer.exists()


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        (["rm", ODD[:2]], [EVEN]),
        (["rm", ODD, EVEN, ODD], []),
        (["rm", "--model", "halver"], []),
        (["prune"], [EVEN, ODD]),
        (["prune", "--older-than", "30d"], [EVEN]),
        (["prune", "--max-size", "0.6K"], [EVEN]),
        (["clear"], []),
    ],
)
def test_deleting_touches_only_polytraces_files(cache, arguments, left):
    (cache / "inner").mkdir()
    name = file_of(cache, ODD).name
    foreign = [cache / "notes.ptrace", cache / "draft.tmp", cache / "inner" / name]
    for path in foreign:
        path.write_text("mine")
    assert f"Removed {2 - len(left)} entr" in cli(*arguments)
    assert ids() == left
    assert all(path.read_text() == "mine" for path in foreign)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "a verb is required"),
        ("list", "not expected: list"),
        ("show", "ID is required"),
        ("show ffff", "has the id 'ffff'"),
        (f"rm {ODD} ffff", "has the id 'ffff'"),
        ("rm", "needs an ID"),
        ("ls unet", "the cache has Halver.forward"),
        ("match halver", "--shape is required"),
        ("match halver --shape latent=1", "it takes image, tint"),
        ("match halver --shape image=2xHx8", "'Hx8' where a size belongs"),
        ("match halver --shape image=2x", "lacks its last size"),
        ("match halver --shape image=2x-3", "negative"),
        ("match halver --shape image=99999999999999999999", "too large"),
        ("match halver --shape tint=2x3 --shape tint=2x3", "given twice"),
        ("map halver --heights 9-3", "not a rising range"),
        ("map halver --widths 1-1000000000", "more than 256"),
        ("map halver --input latent", "no input named 'latent'"),
        ("map halver --down image", "not a size such as"),
        ("map halver --down image:4", "past the rank, 4"),
        ("map halver --down image:2 --across image:-2", "the same size"),
        ("map halver --svg /dev/null/map.svg", "cannot write /dev/null/map.svg"),
        ("prune --max-size lots", "'lots' is not a size"),
        ("prune --older-than 30", "'30' is not an age"),
        ("ls --cache-dir /dev/null", "Not a directory"),
    ],
)
def test_errors_name_the_cause_and_change_nothing(cache, arguments, cause):
    assert cause in cli(*arguments.split(), status=2)
    assert ids() == [EVEN, ODD]


def test_ambiguous_names_list_the_candidates(cache):
    plus = record(lambda self, x: x + 1, torch.ones(2), name="HalverPlus")
    assert "Halver.forward, HalverPlus.forward" in cli("ls", "hal", status=2)
    assert (ids("halver"), ids("halverp")) == ([EVEN, ODD], [plus])
    twin = "7" + "f" * 15
    (cache / f"{0:016}-{twin}.v1.ptrace").touch()
    assert twin in cli("rm", "7", status=2)


def test_which_folder(cache, monkeypatch):
    assert cli("dir") == f"{cache}\n"
    monkeypatch.setenv("POLYTRACE_CACHE_DIR", "off")
    assert "the disk cache is off" in cli("ls", status=2)
    assert ids("--cache-dir", cache) == [EVEN, ODD]
    assert json.loads(cli("--json", "--cache-dir", cache, "dir")) == {"folder": str(cache)}


def test_names_stay_text(tmp_path):
    name = "Gr\u00f6\u00dfe<script>&\x1b[2J\n\u202e"
    entry = record(lambda self, x: x + 1, torch.ones(1, 1, 4, 4), name=name)
    assert data("ls")[0]["model"] == f"{name}.forward"
    svg = tmp_path / "map.svg"
    shown = "Gr\u00f6\u00dfe<script>&\\x1b[2J\\x0a\\u202e.forward"
    for verb in [["ls"], ["stats"], ["show", entry], ["diff", entry, entry]]:
        assert shown in cli(*verb)
    assert shown in cli("map", "gr", "--svg", svg)
    assert shown in cli("ls", "other", status=2)
    assert shown in "".join(ElementTree.parse(svg).getroot().itertext())


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_needs_a_terminal_and_obeys_no_color(cache, monkeypatch, no_color, coloured):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    reader, terminal = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb") as output:
        subprocess.run([BINARY, "ls"], stdout=output, check=True)
        assert (b"\x1b[" in screen.read(4096)) == coloured
    assert "\x1b" not in cli("map", "halver")


def test_help_version_and_no_libtorch():
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", cli("--version"))
    for verb in re.findall(r"(?m)^  (\w+)  ", cli("--help")):
        assert f"Example:\n  polytrace {verb} " in cli(verb, "--help")
    libraries = subprocess.check_output(["ldd", BINARY], text=True)
    assert "libc.so" in libraries
    assert "libtorch" not in libraries
