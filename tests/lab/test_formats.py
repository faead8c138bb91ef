"""Folders that earlier releases wrote. Never write `format-1` again: it stands for users' runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from optax_mup._lab import entry
from optax_mup._lab.train import folder
from tests.lab.helpers import metrics, saved


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_interrupted_run_of_format_1_goes_on(capsys):
    shutil.copytree(Path(__file__).with_name("format-1"), "old")
    np.tile(np.arange(8, dtype="<u2"), 40).tofile("tokens.bin")
    before = metrics("old")
    assert entry.main(["train", "--resume", "old"]) == 0
    assert "Resumed after step 10" in capsys.readouterr().out
    *kept, last = metrics("old")
    assert kept == before
    assert last["validation_loss"] < before[-1]["validation_loss"]
    assert folder.read_run(Path("old"))["status"] == "finished"
    counts = [x for path, x in saved("old")["opt_state"].items() if path.endswith("count")]
    assert {int(count) for count in counts} == {12}


def test_a_folder_with_no_checkpoints_settings_or_checksum_opens(capsys):
    """These are all that format 1 requires."""
    text = Path("text.txt").absolute()
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 30)
    Path("old").mkdir()
    Path("old/config.toml").write_text(
        f'data = "{text.as_posix()}"\nsteps = 40\nrule = "sso"\ncontext = 16\n'
    )
    outcome = {"status": "finished", "validation_loss": 1.5, "worst_ratio": 1.0}
    Path("old/run.json").write_text(json.dumps({"format": 1, "versions": {}} | outcome))
    assert entry.main(["train", "--resume", "old"]) == 0
    assert "validation loss 1.5000" in capsys.readouterr().out
    assert entry.main(["train", "--resume", "old", "--steps", "41"]) == 1
