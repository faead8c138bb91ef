import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from optax_mup._lab import entry, settings
from optax_mup._lab.train import sample
from tests.lab.helpers import CHEAP, TINY, main, saved

pytestmark = [
    pytest.mark.xdist_group("sso_run"),
    pytest.mark.usefixtures("workspace", "no_run_plots"),
]


@pytest.fixture
def said(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert entry.main(["sample", *map(str, words)]) == status
        printed = capsys.readouterr()
        return (printed.err if status else printed.out).removesuffix("\n")

    return run


def test_each_token_is_the_likeliest_given_the_context_before_it(sso_run, said):
    before = sorted(sso_run.folder.rglob("*"))
    text = said(sso_run.folder, "--prompt", "the quick b", "--length", 9, "--temperature", 0)
    assert sorted(sso_run.folder.rglob("*")) == before
    model = sample.load_model(sso_run.folder, settings.load(sso_run.folder / "config.toml", {}))
    tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    assert (len(tokens), text[:14]) == (20, "the quick brow")
    for end in (11, 19):
        features, _ = model.features(tokens[None, max(end - 16, 0) : end])
        assert model.logits(features)[0, -1].argmax() == tokens[end]


def test_the_seed_decides_the_draws_and_no_control_reaches_the_terminal(sso_run, said):
    one, same, other = (said(sso_run.folder, "--temperature", 50, "--seed", s) for s in (1, 1, 2))
    assert one == same != other
    assert not re.search(r"[\x00-\x08\x1b\r]", one + other)


@pytest.mark.slow
def test_a_run_on_tokens_takes_numbers_or_a_tokenizer(said, monkeypatch):
    words = ["one", "two", "three", "four", "five"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    np.save("t.npy", np.tile(np.arange(5), 60))
    flags = "--rule reparametrize --scan-layers --mesh-fsdp 2 --vocabulary 8 --steps 20"
    assert main(f"train {TINY} {flags} --tokens t.npy --out a") == 0
    Path("t.npy").unlink()
    greedy = ("a", "--length", 3, "--temperature", 0)
    assert said(*greedy, "--prompt", "[2, 3]") == "2 3 4 0 1"
    with_words = (*greedy, "--prompt", "four", "--tokenizer", "tokenizer.json")
    assert said(*with_words) == "four five one two"
    assert "name their `--tokenizer`" in said("a", "--prompt", "four", status=1)
    assert "the token 8, and the run's vocabulary is 8" in said("a", "--prompt", 8, status=1)
    assert "cannot load the tokenizer no.json" in said("a", "--tokenizer", "no.json", status=1)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install tokenizers" in said(*with_words, status=1)


def test_refusals(sso_run, said):
    assert main(f"{CHEAP} --checkpoint-every 0 --out none") == 0
    for words, message in {
        (): "needs a run folder",
        ("absent",): "holds no run",
        ("none",): "has no checkpoint",
        ("none", "--length", 0): "`length` is 0",
        ("none", "--width", 8): "unknown argument '--width'",
        (sso_run.folder, "--tokenizer", "t.json"): "trained on bytes",
    }.items():
        assert message in said(*words, status=1)


def test_the_manuals_way_to_load_the_weights(sso_run):
    page = Path(__file__).parents[2] / "docs/command-line.md"
    (code,) = re.findall(r"^```py\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    shutil.copytree(sso_run.folder, "runs/recipe-1")
    exec(code, names := {})
    assert {type(x) for x in names["weights"].values()} == {np.ndarray}
    np.testing.assert_equal(names["weights"], {**saved("runs/recipe-1")["params"]})
