from pathlib import Path

import numpy as np
import pytest

from optax_mup._lab import entry
from optax_mup._lab.data import token_files
from tests.lab.helpers import TINY, metrics


@pytest.fixture(autouse=True)
def _prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    np.tile(np.arange(280, 300, dtype=np.uint16), 20).tofile("set/train.bin")
    np.tile(np.arange(290, 310, dtype=np.uint16), 2).tofile("set/val.bin")


def test_a_folder_validates_on_its_own_file_and_a_file_on_its_end():
    corpus = token_files.load("set", None, 8)
    assert isinstance(corpus.tokens, np.memmap)
    assert corpus.vocabulary == 310
    assert set(corpus.batch(0, 0, 64, 8).ravel()) == set(range(280, 300))
    assert set(corpus.validation(8, 8).ravel()) == set(range(290, 310))
    alone = token_files.load("set/train.bin", 50304, 8)
    assert (alone.vocabulary, alone.validation(4, 8).max()) == (50304, 299)


def test_training_on_tokens_with_every_option_of_the_model(capsys):
    options = "--scan-layers --compute-dtype bfloat16 --accumulation-steps 2 --experts 3"
    flags = f"train {TINY} --tokens set --steps 30 --rule muon {options} --mesh-fsdp 2"
    assert entry.main(flags.split()) == 0
    assert "400 tokens of set" in capsys.readouterr().out
    first, *_, last = metrics("runs/muon-1")
    assert last["loss"] < 0.2 * first["loss"]
    assert 0 <= last["expert_overload"] <= 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens absent.bin", "cannot read the tokens absent.bin"),
        ("--tokens .", "cannot read the tokens train.bin"),
        ("--tokens text.txt", "Text goes to `--data`"),
        ("--tokens odd.bin", "no token file"),
        ("--tokens int64.bin", "Save them as uint16"),
        ("--tokens uint32.bin", "Save them as uint16"),
        ("--tokens set/val.bin", "it has 40 tokens, and this `context` needs 170"),
        ("--tokens set --vocabulary 300", "holds the token 309"),
        ("--tokens set --data text.txt", "both name the corpus"),
        ("--vocabulary 300", "needs `tokens`"),
        ("--data set/train.bin", "`--tokens`"),
    ],
)
def test_refusals(flags, message, capsys):
    Path("text.txt").write_text("text" * 500)
    Path("odd.bin").write_bytes(bytes(1001))
    np.arange(500, dtype=np.int64).tofile("int64.bin")
    np.arange(0, 128_000, 100, dtype=np.uint32).tofile("uint32.bin")
    np.full(500, 200, np.uint16).tofile("set/train.bin")
    assert entry.main(f"train {TINY} {flags}".split()) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
