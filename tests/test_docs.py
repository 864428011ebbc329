"""The Python examples in the docs run, page by page, and the commands in them name real choices."""

import re
import shlex
from pathlib import Path

import pytest

from quantlib_tasks.cli.arguments import checked_arguments

from .tasks.runner_support import as_csv, quantlib_run, save_bert, sentences

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """What the walk-through's reader has."""
    monkeypatch.chdir(tmp_path)
    save_bert("my-model")
    Path("reviews.csv").write_text(as_csv([(text, str(len(text) % 2)) for text in sentences(100)]))


def test_the_walkthroughs_commands_run(project, capsys):
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "walkthrough.md").read_text(), re.DOTALL):
        for command in block.splitlines():
            quantlib_run(*shlex.split(command)[1:])
    assert "The gate passed" in capsys.readouterr().out and list(Path("outputs/models").glob("*.safetensors"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, project):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page.name, "exec"), names)
    assert "ql" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_exist(page):
    text = page.read_text().replace("\\\n", "")
    for command in re.findall(r"^(?:python tasks/run.py|quantlib-run) (.*)", text, re.MULTILINE):
        checked_arguments(shlex.split(command, comments=True))
    targets = {
        *re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE),
        *(path.stem for path in ROOT.glob("conf/table/*")),
    }
    assert set(re.findall(r"(?:^|`)make (\w+)", text, re.MULTILINE)) <= targets
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
