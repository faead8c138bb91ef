import contextlib
import io
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from optax_mup._lab import entry
from optax_mup._lab.train import plots
from tests.lab.helpers import SSO, TEXT


class Finished(NamedTuple):
    folder: Path
    printed: str


@pytest.fixture(scope="session")
def sso_run(tmp_path_factory):
    """An unbroken run of `SSO`, only to be read. Its tests belong in the xdist group "sso_run"."""
    root = tmp_path_factory.mktemp("sso_run")
    # Rich and Matplotlib could take this name for markup.
    name = "[red]$x$.txt"
    (root / name).write_text(TEXT)
    with contextlib.chdir(root), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert entry.main([*SSO.split(), "--data", name]) == 0
    return Finished(root / "runs/sso-1", printed.getvalue())


@pytest.fixture(autouse=True)
def _pytest_sees_unraisable_errors_again(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working folder that holds only `text.txt`."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)


@pytest.fixture
def in_the_foreground():
    """Tests that a shell starts in the background ignore Ctrl-C, and so would the command."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def no_run_plots(monkeypatch):
    """Drawing a run takes longer than training it. `test_train.py` checks the pictures."""
    monkeypatch.setattr(plots, "plot_run", lambda *_: None)
