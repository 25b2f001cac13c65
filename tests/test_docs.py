"""Run the code on each page of the manual, in order, in an empty folder."""

import re
import shlex
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from kronfit.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def blocks(page):
    """Each block's language and code, the latter placed on the lines that it has on the page."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        code = re.sub(rf"(?m)^{block[1]}", "", block[3])
        yield block[2], "\n" * text.count("\n", 0, block.start(3)) + code


def run_command(line, capsys):
    """A command must succeed, unless its comment says otherwise, as in `# exit 1`."""
    words = shlex.split(line, comments=True)[1:]
    words, redirect = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    expected = re.search(r"# exit (\d)", line)
    capsys.readouterr()
    code = main(words)
    printed = capsys.readouterr()
    assert code == (int(expected[1]) if expected else 0), f"{line}\n{printed.err}"
    if redirect:
        Path(redirect).write_text(printed.out, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = LINK.findall(re.sub(r"`[^`]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("kronfit "):
                    run_command(line, capsys)
    pyplot.close("all")
