"""What keeps the source easy to read, beside the rules for imports in pyproject.toml."""

import ast
import re

from tests.test_docs import ROOT

PACKAGES = ("train", "model", "data")
MOST_IMPORTS = 20


def test_no_file_imports_over_twenty_of_our_modules():
    counts = {}
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        modules = {node.module for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)}
        counts[path] = sum(module.partition(".")[0] in PACKAGES for module in modules)
    assert 10 < max(counts.values()) <= MOST_IMPORTS, max(counts, key=counts.get)


def test_only_a_remedy_names_a_method_outside_the_methods_and_the_configuration():
    """A remedy is a message that tells the user which `objective:` to set. `kto_tag` is a column in public data."""
    named, homes = {}, (ROOT / "train/methods", ROOT / "train/config")
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        text = re.sub(r"objective: \w+|kto_tag", "", path.read_text())
        if names := re.findall(r"(?<![a-z])(?:sft|dpo|kto|grpo|orpo|simpo|distill)(?![a-z])", text.lower()):
            named[path] = names
    assert any(path.parent in homes for path in named)
    assert not {path: names for path, names in named.items() if path.parent not in homes}
