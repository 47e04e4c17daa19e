"""Every ```sh and ```python block of the manual runs. ```bash marks commands that need other hardware or accounts."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from docs import commands, configuration
from tests.model.formats.servers import llama_server
from train.cli import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# A block of YAML that opens with a file's name, as a comment, is saved as that file.
BLOCK = re.compile(r"```(sh|python|yaml(?=\n# \w+\.yaml\n))\n(.*?)```", re.S)
BLOCKS = {path.name: found for path in PAGES if (found := BLOCK.findall(path.read_text()))}


@pytest.mark.parametrize("module", [commands, configuration], ids=lambda module: module.__name__)
def test_the_generated_pages_are_current(module):
    assert Path(module.__file__).with_suffix(".md").read_text() == module.page(), "run `make docs`"


def anchors(path):
    titles = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", path.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_make_targets_exist(path):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        assert (page := path.parent / link if link else path).exists(), link
        assert not anchor or anchor in anchors(page), (link, anchor)
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", path.read_text(), re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


@pytest.mark.ci
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "planning.md")) for name in BLOCKS]
)
def test_the_commands_run(name, visible_devices, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, block in BLOCKS[name]:
        if language == "yaml":
            Path(block.split()[1]).write_text(block)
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
    if name == "evaluating.md":
        assert json.loads(printed.out)["eval_exact_match"] > 0.5
    if name == "tutorial.md":
        assert json.loads(printed.out) == {"customer": "Zoe", "item": "lamps", "quantity": 2, "city": "Oslo"}
        if shutil.which("llama-server"):
            request = json.loads(re.search("-d '(.*)'", (ROOT / "docs" / name).read_text())[1])
            with llama_server("runs/orders/gguf/model.gguf") as ask:
                assert ask("v1/chat/completions", **request)["choices"][0]["message"]["content"] == printed.out.strip()


def test_the_manual_is_short_and_cites_no_commit():
    texts = [path.read_text() for path in PAGES if path.name not in ("CHANGELOG.md", "CONTRIBUTING.md")]
    assert sum(len(text.split()) for text in texts) <= 22_000
    assert not [word for text in texts for word in re.findall(r"\b(?=\w*[a-f])(?=\w*\d)[0-9a-f]{7,40}\b", text)]
