"""What keeps the source easy to read, beside the rules for imports in pyproject.toml."""

import ast

from tests.test_docs import ROOT

PACKAGES = ("train", "model", "data")
MOST_IMPORTS = 20


def test_no_file_imports_over_twenty_of_our_modules():
    counts = {}
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        modules = {node.module for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)}
        counts[path] = sum(module.partition(".")[0] in PACKAGES for module in modules)
    assert 10 < max(counts.values()) <= MOST_IMPORTS, max(counts, key=counts.get)
