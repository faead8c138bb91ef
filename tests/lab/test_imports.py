"""Imports point one way, and reach the library only through its public API."""

import ast
from pathlib import Path

import pytest

LAB = Path(__file__).parents[2] / "optax_mup/_lab"
# From the top down. Every other module is in one layer below these.
LAYERS = ["entry", "cli", "experiments", "train", "data"]


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(LAB.glob("[a-z]*")), ids=lambda part: part.stem)
def test_imports_point_down(part):
    for file in part.glob("*.py") if part.is_dir() else [part]:
        for name in imported(file):
            match name.split("."):
                case ["optax_mup", "_lab", target, *_]:
                    assert depth(target) >= depth(part.stem), (file, name)
                case ["optax_mup", target, *_]:
                    assert target == "_tables", (file, name)
