"""Every example in the README and the docs runs as it is written.

The `python`, `sh` and `console` blocks of a page run in order, in one folder and one namespace,
and then its `cpp` blocks, which are statements or have an `int main()`.
docs_setting.py has what they may take for granted.

- A block right after `<!-- not run: REASON -->` is skipped with that reason.
- A Python block that starts with `# FILE, started with: COMMAND` is saved and started so.
- In a `console` block, the output must have the lines that are shown, except for numbers, ids and
  what `...` stands for.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import pytest

import docs_setting

ROOT = Path(__file__).resolve().parents[2]
BUILD = os.environ.get("POLYTRACE_BUILD_DIR")
BLOCK = re.compile(
    r"^(?: *<!-- not run: (?P<reason>[^\n]+) -->\n+)?"
    r" *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
PROGRAM_LANGUAGES = {"python", "cpp", "sh", "console"}
DATA_LANGUAGES = {"", "text", "json", "cmake"}


@dataclasses.dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    code: str
    reason: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"


def examples_in(path):
    text, page = path.read_text(encoding="utf-8"), str(path.relative_to(ROOT))
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("code")) + 1
        code = textwrap.dedent(found["code"])
        yield Example(page, line, found["language"], code, found["reason"])


EXAMPLES = [
    example
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for example in examples_in(path)
]
RUN = [one for one in EXAMPLES if one.language in PROGRAM_LANGUAGES and not one.reason]


def shell(script, where, statuses=(0,)):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        env=os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode in statuses, f"{where}: {script}\n{done.stdout}"
    return done.stdout


def without_figures(line):
    figure = r"\b[0-9a-f]{8,16}\b|just now|\d+(\.\d+)?( m?s\b| min ago)?"
    return re.sub(figure, "N", " ".join(line.split()))


def run_console(example):
    for entry in re.split(r"(?m)^\$ ", example.code)[1:]:
        command, *shown = entry.replace("\\\n", "").splitlines()
        output = shell(command, example, statuses=(0, 1))  # 1 is a finding
        assert "Traceback" not in output, f"{example}: {output}"
        printed = [without_figures(line) for line in output.splitlines()]
        for line in shown:
            pattern = ".*".join(map(re.escape, without_figures(line).split("...")))
            assert not line or any(re.fullmatch(pattern, one) for one in printed), (
                f"{example}: `{command}` does not print `{line}`, but:\n{output}"
            )


def run_python(example, namespace):
    if started := re.match(r"# (\S+), started with: (.+)", example.code):
        Path(started[1]).write_text(example.code, encoding="utf-8")
        shell(started[2], example)
    else:
        padded = "\n" * (example.line - 1) + example.code
        exec(compile(padded, ROOT / example.page, "exec"), namespace)


def cpp_program(examples):
    """A whole program gets a namespace. Other blocks are nested, to see the names before them."""
    include = re.compile(r"(?m)^#include .*")
    top = [line for example in examples for line in include.findall(example.code)]
    top.append(docs_setting.CPP)
    main = ["int main(int, char** arguments) {", docs_setting.CPP_VARIABLES]
    for page in dict.fromkeys(example.page for example in examples):
        own = [example for example in examples if example.page == page]
        main.append(f'if (std::string(arguments[1]) == "{page}")')
        for example in own:
            code = f'\n#line {example.line} "{page}"\n{include.sub("", example.code)}'
            if "int main()" in code:
                name = f"program{len(top)}"
                top.append(f"namespace {name} {{{code.replace('int main()', 'auto main()')}}}")
                code = f"{name}::main();"
            main.append("{" + code)
        main.append("}" * len(own))
    return "\n".join([*top, *main, "}\n"])


@pytest.fixture(scope="module")
def cpp_examples():
    """One program for all pages, since libtorch's headers are most of the compiler's time."""
    if not BUILD:
        pytest.skip("needs the build of ./run test")
    build, libtorch = Path(BUILD).resolve(), docs_setting.libtorch_root()
    source = build / "docs_examples.cpp"
    source.write_text(cpp_program([one for one in RUN if one.language == "cpp"]), encoding="utf-8")
    headers = [
        ROOT,
        ROOT / "include",
        libtorch / "include",
        libtorch / "include/torch/csrc/api/include",
    ]
    libraries = [build / "src", build / "examples", libtorch / "lib"]
    compiled, program = source.with_suffix(".o"), source.with_suffix("")
    launcher = ["ccache"] if shutil.which("ccache") else []
    for command in [
        [
            *launcher,
            "c++",
            "-std=c++20",
            *(f"-I{one}" for one in headers),
            "-c",
            source,
            "-o",
            compiled,
        ],
        ["c++", compiled, "-o", program, *(f"-L{one}" for one in libraries)]
        + [f"-Wl,-rpath,{one}" for one in libraries]
        + ["-lexample_models", "-lpolytrace", "-ltorch_cpu", "-lc10"],
    ]:
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return program


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return docs_setting.make_files(tmp_path_factory.mktemp("docs"), ROOT)


@pytest.mark.parametrize("page", dict.fromkeys(example.page for example in RUN))
def test_examples_run(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(files, tmp_path, dirs_exist_ok=True))
    examples, namespace = [one for one in RUN if one.page == page], docs_setting.namespace()
    for example in examples:
        if example.language == "python":
            run_python(example, namespace)
        elif example.language == "sh":
            shell(example.code, example)
        elif example.language == "console":
            run_console(example)
    if any(example.language == "cpp" for example in examples):
        done = subprocess.run([request.getfixturevalue("cpp_examples"), page], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("example", [one for one in EXAMPLES if one.reason], ids=str)
def test_examples_that_cannot_run_here(example):
    if example.language == "python":
        compile(example.code, str(example), "exec")
    elif example.language == "sh":
        subprocess.run(["bash", "-n"], input=example.code, text=True, check=True)
    pytest.skip(f"{example} {example.reason}")


def test_no_block_escapes_by_another_name_for_its_language():
    known = PROGRAM_LANGUAGES | DATA_LANGUAGES
    assert [str(example) for example in EXAMPLES if example.language not in known] == []
