"""Rules for the source that no linter holds it to."""

import ast
from pathlib import Path

import sounder

FILES = sorted(Path(sounder.__file__).parent.rglob("*.py"))
NODES = [node for file in FILES for node in ast.walk(ast.parse(file.read_text()))]


def test_nothing_is_mocked_or_read_from_locals():
    names = {node.id for node in NODES if isinstance(node, ast.Name)}
    imports = [ast.unparse(node) for node in NODES if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "locals" not in names
    assert [line for line in imports if "unittest" in line] == []
