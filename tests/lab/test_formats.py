"""Folders that earlier releases wrote. Never write `format-1` again: it stands for users' runs."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from optax_mup._lab import entry
from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.train import folder
from tests.lab.helpers import before_step, main, metrics, saved, shard, terminate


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


@pytest.mark.parametrize("mesh", ["1", "2"])
def test_a_run_of_the_recipes_format_1_is_upgraded_when_it_resumes(mesh, capsys):
    shutil.copytree(Path(__file__).parents[1] / "release/c7b892f/run", "old")
    np.tile(np.arange(8, dtype="<u2"), 40).tofile("tokens.bin")
    before = metrics("old")
    assert entry.main(["train", "--resume", "old", "--mesh-fsdp", mesh]) == 0
    assert "Resumed after step 10" in capsys.readouterr().out
    after = metrics("old")
    assert after[: len(before)] == before
    assert after[-1]["loss"] < before[-1]["loss"]
    assert saved("old")["opt_state"]["6/count"] == 20


def test_a_run_that_began_under_another_default_rule_resumes_with_its_own_file(capsys):
    shutil.copytree(Path(__file__).with_name("format-1"), "old")
    np.tile(np.arange(8, dtype="<u2"), 40).tofile("tokens.bin")
    defaults = ("rule", "learning_rate", "radius", "warmup", "cooldown")
    lines = [
        x for x in Path("old/config.toml").read_text().splitlines() if not x.startswith(defaults)
    ]
    Path("mine.toml").write_text("\n".join([*lines, 'out = "old"']))
    assert entry.main(["train", "mine.toml", "--resume"]) == 0
    assert "Training with sso" in capsys.readouterr().out
    assert Config().rule == "recipe"


@pytest.mark.parametrize("own_file", ["", "mine.toml"])
@pytest.mark.parametrize("stored", ["lab/format-1", "release/c7b892f/run"])
def test_a_run_that_drew_at_random_goes_on_so(stored, own_file, monkeypatch, capsys):
    shutil.copytree(Path(__file__).parents[1] / stored, "old")
    np.tile(np.arange(8, dtype="<u2"), 40).tofile("tokens.bin")
    config = Path("old/config.toml").read_text().replace('sampling = "random"\n', "")
    Path("mine.toml").write_text(config)
    Path("epochs.toml").write_text(f'{config}sampling = "epochs"')
    for other in ("--sampling epochs", "epochs.toml"):
        assert main(f"train {other} --resume old") == 1
        assert "`sampling` is 'epochs', but the run in old has 'random'" in capsys.readouterr().err

    real, drawn = Corpus.starts, {}

    def starts(self, seed, step, *rest):
        drawn[step] = real(self, seed, step, *rest)
        return drawn[step]

    monkeypatch.setattr(Corpus, "starts", starts)
    # The second start reads the settings that the first has written.
    with before_step(1, terminate):
        assert main(f"train {own_file} --resume old") == 75
    assert main(f"train {own_file} --resume old") == 0
    for step in (10, 11):
        assert drawn[step].tolist() == [*np.random.default_rng([0, step]).integers(280, size=4)]


def corpora():
    shard("t.bin", np.arange(2000) % 300)
    Path("a.jsonl").write_text('{"text": "one document"}\n' * 80)
    Path("folder").mkdir()
    Path("folder/a.txt").write_text("some text\n" * 80)
    Path("folder/b.gz").write_bytes(gzip.compress(b"more text\n"))
    Path("folder/up").symlink_to("..")
    Path("pair").mkdir()
    for name in ("train", "val"):
        (np.arange(5 * 10**6) % 999).astype("<u2").tofile(f"pair/{name}.bin")


@pytest.mark.parametrize(
    ("source", "checksum", "vocabulary", "first", "misread"),
    [
        ({"tokens": "t.bin"}, 3513043979, 55433, [254, 255, 256], True),
        ({"data": "a.jsonl"}, 1494305270, 256, [101, 120, 116], True),
        ({"data": "folder"}, 1017958261, 256, [120, 116, 10], True),
        ({"tokens": "pair"}, 491867034, 999, [285, 286, 287], False),
        ({"data": "folder/a.txt"}, 1017958261, 256, [120, 116, 10], False),
    ],
)
def test_a_run_goes_on_with_the_corpus_as_its_release_read_it(
    source, checksum, vocabulary, first, misread
):
    """The numbers are those of commit bef351c."""
    corpora()
    corpus = load_corpus(Config(**source), checksum)
    assert (corpus.checksum, corpus.vocabulary) == (checksum, vocabulary)
    assert corpus.batch(0, 3, 2, 64)[1, :3].tolist() == first
    assert (load_corpus(Config(**source)).checksum != checksum) == misread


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
