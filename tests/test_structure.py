"""Rules of the source tree that the linters do not check."""

import ast
import collections
from pathlib import Path

import gpuledger


def test_no_class_name_is_defined_twice():
    places = collections.defaultdict(list)
    for path in Path(gpuledger.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path))
    assert "Ledger" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
