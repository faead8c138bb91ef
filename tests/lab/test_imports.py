"""Imports point one way, and reach the library only through its public API."""

import ast
import os
import subprocess
import sys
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


def test_the_installed_command_gives_help_without_the_slow_imports():
    command = [Path(sys.executable).with_name("optax-mup"), "sweep", "--help"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "--learning-rates" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in modules
    assert not modules & {"flax", "matplotlib", "orbax.checkpoint"}
