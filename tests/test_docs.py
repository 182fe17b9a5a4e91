"""The manual's snippets run as pasted, its commands parse, and its links lead somewhere.

Every `python` block imports and defines all that it uses. A page's first block also makes its data,
and later ones may name the usual paths of `recipes.sample_data`. A `text` block right after a
`python` block is its output, in which `...` stands for any text. A block below the line
`<!-- not run: reason -->` is only checked for undefined names.
"""

import doctest
import inspect
import re
import runpy
import shlex
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyflakes.api
import pyflakes.messages
import pyflakes.reporter
import pytest
import transformers

from recipes import sample_data
from recipes.command import main
from tests import cifar_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<not_run><!-- not run: [^\n]+ -->\s*)?^```(?P<language>\w*)\n(?P<code>.*?)^```$"
    r"(?=(?:\s*^```text\n(?P<output>.*?)^```$)?)",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Block:
    page: Path
    line: int
    code: str
    output: str | None
    is_run: bool
    is_first: bool

    @property
    def name(self):
        return f"{self.page.stem}-{self.line}"


def blocks(language):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        found = [match for match in BLOCK.finditer(text) if match["language"] == language]
        for match in found:
            line = text.count("\n", 0, match.start("code"))
            is_run, is_first = not match["not_run"], match is found[0]
            yield Block(page, line, match["code"], match["output"], is_run, is_first)


def commands():
    for block in blocks("sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            program = r"datamodules|python recipes/\w+\.py|.*-m recipes\.\w+"
            pattern = rf"({program}) (fit|test|predict|inspect|prepare|tune)\b.*"
            is_whole = not re.search(r"FILE|\.\.\.|tuned.yaml", line)
            if block.is_run and is_whole and re.fullmatch(pattern, line):
                yield pytest.param(line.replace("$fold", "0"), id=block.name)


def make_the_data_named_in(code):
    for name in sample_data.__all__:
        make = getattr(sample_data, name)
        path = inspect.signature(make).parameters["path"].default
        if path in code and not Path(path).exists():
            make()


@cache
def can_be_loaded(tokenizer):
    try:
        transformers.AutoTokenizer.from_pretrained(tokenizer)
    except OSError:
        return False
    return True


def assert_output_is(shown, printed):
    """Runs of spaces and line breaks count as one space."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    is_same = doctest.OutputChecker().check_output(shown, printed, flags)
    assert is_same, f"The page shows:\n{shown}\nThe code printed:\n{printed}"


@pytest.fixture
def work_in(tmp_path_factory, monkeypatch):
    """Enters a folder with a cache of its own. The blocks of one page share both."""
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")
    monkeypatch.setenv("PL_TRAINER_ENABLE_PROGRESS_BAR", "0")
    monkeypatch.setenv("PL_TRAINER_ENABLE_MODEL_SUMMARY", "0")

    def enter(name, code):
        for tokenizer in re.findall(r"HuggingFaceTB/SmolLM[\w-]+", code):
            if not can_be_loaded(tokenizer):
                pytest.skip(f"{tokenizer} cannot be downloaded")
        folder = tmp_path_factory.getbasetemp() / "docs" / name
        folder.mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("DATAMODULES_CACHE", f"{folder}-cache")
        if "CIFAR10DataModule" in code and not (folder / "data").exists():
            cifar_files.write_python(folder / "data", *cifar_files.made_up())

    return enter


class UndefinedNames(pyflakes.reporter.Reporter):
    def __init__(self):
        self.found = []

    def syntaxError(self, filename, msg, lineno, offset, text):
        self.found.append(f"{filename}:{lineno}: {msg}")

    def flake(self, message):
        if isinstance(message, pyflakes.messages.UndefinedName | pyflakes.messages.ImportStarUsed):
            self.found.append(str(message))


def undefined_names(code):
    pyflakes.api.check(code, "snippet", reporter := UndefinedNames())
    return reporter.found


def test_a_name_that_is_not_defined_is_noticed():
    assert "MyModel" in undefined_names("def build():\n    return MyModel()")[0]
    assert undefined_names("return 1 +")


@pytest.mark.parametrize("block", list(blocks("python")), ids=lambda block: block.name)
def test_a_snippet_stands_alone_and_prints_what_is_shown(block, work_in, capsys):
    assert not undefined_names(block.code)
    if not block.is_run:
        return
    work_in(block.page.stem, block.code)
    if not block.is_first:
        make_the_data_named_in(block.code)
    exec(compile(block.code, block.name, "exec"), {"__name__": "__main__"})
    if block.output is not None:
        assert_output_is(block.output, capsys.readouterr().out)


EXAMPLE_OUTPUTS = {
    "classify_photos": "ImageFolderDataModule: 81 train...Validation loss: ...",
    "fine_tune_on_chats": "ChatSFTDataModule: 100 train...Training loss: ...",
    "inspect_boxes": "DetectionDataModule: 36 train...report.html...Images: (4, 3, 128, 128)...",
    "plain_pytorch_loop": "Inputs: age, monthly_spend, ...Validation accuracy: 9...%",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, work_in, capsys):
    work_in(path.name, path.read_text(encoding="utf-8"))
    runpy.run_path(str(path), run_name="__main__")
    assert_output_is(EXAMPLE_OUTPUTS[path.stem], capsys.readouterr().out)


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_parses(line, work_in, monkeypatch, capsys):
    work_in("commands", "")
    make_the_data_named_in(line)
    if not Path("recipes").exists():
        Path("recipes").symlink_to(ROOT / "recipes")
    recipe = re.search(r"recipes[/.](\w+)(?:\.py)? ", line)
    arguments = shlex.split(
        line[recipe.end() :] if recipe else line.partition(" ")[2], comments=True
    )
    monkeypatch.setattr(sys, "argv", ["datamodules", *arguments, "--print_config"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(f"recipes/{recipe[1]}.py", run_name="__main__") if recipe else main()
    assert not ended.value.code and "batch_size" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
