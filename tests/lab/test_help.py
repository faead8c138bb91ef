"""What the installed command loads before it answers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_installed_command_gives_help_without_the_slow_imports():
    command = [Path(sys.executable).with_name("optax-mup"), "sweep", "--help"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "--learning-rates" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in modules
    assert not modules & {"flax", "matplotlib", "orbax.checkpoint"}
