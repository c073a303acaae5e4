"""The examples, and the Python in the docs, run as written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from ppfkit.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(script, capsys):
    runpy.run_path(str(script))
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})


@pytest.mark.parametrize("page", ["README.md", "docs/data.md"])
def test_shell_commands_succeed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^ppfkit ([a-z]+ .*\.csv.*)", (ROOT / page).read_text(), re.MULTILINE)
    assert lines
    exec(BLOCK.findall((ROOT / "docs/data.md").read_text())[0], {})  # which writes log.csv
    extra_arguments = {"fit": ["--epochs", "1"]}
    for line in lines:
        arguments = shlex.split(line, comments=True)
        assert main(arguments + extra_arguments.get(arguments[0], [])) == 0, line


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in get_anchors(target), f"{page.name}: {name}#{anchor}"
