"""Configs, flags and data as people write them. Nothing here compiles."""

import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from optax_mup._lab import config, entry, settings
from optax_mup._lab.data import text
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.train import loop

CONFIGS = sorted(Path(__file__).parents[2].glob("configs/*.toml"))
TEXT = "Größe und Maß\n" * 100


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs the command, and gives the one line with which it refuses before building a model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(loop, "Learner")

    def run(*arguments):
        assert entry.main(["train", *arguments]) == 1
        assert not Path("runs").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_every_rule_has_a_commented_config():
    assert {settings.load(path, {}).rule for path in CONFIGS} == set(get_args(config.RuleName))
    assert all(path.read_text().startswith("# ") for path in CONFIGS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rat = 0.1", "unknown key 'learning_rat'. Did you mean `learning_rate`?"),
        (b"[model]\nwidth = 64", "need no [section]"),
        (b'steps = "ten"', "`steps` in c.toml is 'ten', but it should be a valid integer"),
        (b"radius = nan", "`radius` in c.toml is nan"),
        (b'rule = "adam"', "should be 'recipe', 'sso'"),
        (b"rule = sso", "not valid TOML"),
        ("steps = 5".encode("utf-16"), "Save it as UTF-8"),
        (b"width = 100", "multiple of `head_size`"),
        (b"k = 4", "`k` has no effect on the rule recipe. Remove it, or set `rule`"),
        (b'rule = "pre_decay"\nlearning_rate = 2', "erases the weights"),
    ],
)
def test_a_bad_config(refusal, content, message):
    Path("c.toml").write_bytes(content)
    assert message in refusal("c.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.toml", "cannot read the config absent.toml"),
        ("--stpes 5", "Did you mean `steps`?"),
        ("--steps 2.5", "`--steps` is '2.5'"),
        ("--steps 0", "`steps` is 0"),
        ("--data absent.txt", "cannot read the data absent.txt"),
        ("--data .", "is empty"),
        ("--data ~nobody-at-all", "cannot read the data ~nobody-at-all"),
        ("--data *.txt", "matches no text"),
        ("--out /dev/null/run", "cannot write the run folder /dev/null/run"),
    ],
)
def test_bad_flags(refusal, arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"short", "too short: it has 5 bytes"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
        (f"{TEXT}a\0b\n{TEXT}".encode(), "line 101 of d.txt has a NUL byte"),
        (b"plain\n" * 2**18 + b"\0", "line 262145 of d.txt has a NUL byte"),
        (("plain\n" * 200).encode("utf-16-le"), "save it as UTF-8 if it is UTF-16"),
    ],
    ids=["empty", "short", "utf-16", "cp1252", "NUL", "late NUL", "utf-16 with no mark"],
)
def test_bad_data(refusal, content, message):
    Path("d.txt").write_bytes(content)
    assert message in refusal("--data", "d.txt")


def test_data_past_the_limit_is_refused_unread(refusal):
    with Path("d.txt").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    assert "the limit is 2 GiB" in refusal("--data", "d.txt")


def test_an_existing_run_folder_is_kept(refusal):
    Path("old").mkdir()
    Path("old/config.toml").write_text("mine")
    assert "never overwritten" in refusal("--out", "old")
    assert [path.read_text() for path in Path("old").iterdir()] == ["mine"]


def test_without_a_package_the_command_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "optax_mup._lab.train.run", None)
    line = refusal()
    assert 'pip install ".[train]"' in line
    assert "pip install --upgrade flax" in line


def test_files_saved_on_windows_read_as_clean_ones(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        return tmp_path / name

    loaded = settings.load(saved("c.toml", "steps = 7\nradius = 3\n"), {"steps": 9})
    assert (loaded.steps, loaded.radius) == (9, 3.0)
    assert text.load(str(saved("d.txt", TEXT)), 8).tokens[:].tobytes() == TEXT.encode()


def test_a_folder_gives_its_visible_text_in_order(tmp_path):
    files = {"b/c.md": b"2" * 90, "a.txt": b"1" * 90, ".git/x": b"3", "d.png": b"\x89PNG\0"}
    files |= {"run/.claimed": b"train", "run/config.toml": b"4"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    corpus = text.load(str(tmp_path), 8)
    assert corpus.tokens[:].tobytes() == b"1" * 90 + b"2" * 90
    assert corpus.notices == (f"Files skipped as not text: 1, such as {tmp_path / 'd.png'}",)


def test_validation_text_is_never_trained_on():
    corpus = Corpus(np.arange(200), 200)
    seen = np.concatenate([corpus.batch(0, step, 64, 8) for step in range(50)])
    assert (seen.min(), seen.max()) == (0, 179)
    assert set(corpus.validation(4, 8).ravel()) == set(range(180, 200))
