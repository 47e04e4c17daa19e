"""Every ```sh and ```python block of the manual runs. ```bash marks commands that need other hardware or accounts."""

import re
import shlex
from pathlib import Path

import pytest

from docs.configuration import page
from train.cli import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    path.name: found for path in PAGES if (found := re.findall(r"```(sh|python)\n(.*?)```", path.read_text(), re.S))
}


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == page(), "run `make docs`"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_make_targets_exist(path):
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", path.read_text()):
        assert (path.parent / link).exists(), link
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", path.read_text(), re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


@pytest.mark.ci
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "planning.md")) for name in BLOCKS]
)
def test_the_commands_run(name, visible_devices, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, block in BLOCKS[name]:
        if language == "python":
            exec(block, {})
            assert "Warning:" not in (said := capsys.readouterr().err), said
        for line in block.splitlines() if language == "sh" else ():
            command, _, file = line.partition(" > ")
            program, *arguments = shlex.split(command.replace("python -m train", "podtune"), comments=True)
            assert program == "podtune"
            capsys.readouterr()
            assert run_command(arguments) == 0, (line, capsys.readouterr().err)
            printed = capsys.readouterr()
            assert "Warning:" not in printed.err, (line, printed.err)
            if file:
                Path(file).write_text(printed.out)
