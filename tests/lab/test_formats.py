"""Folders that earlier releases wrote. Never write `format-1` again: it stands for users' runs."""

import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pydantic
import pytest

import optax_mup as mup
from optax_mup._lab import entry
from optax_mup._lab.config import CHANGEABLE_KEYS, Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.train import checkpoints, folder, learner, optimizer, resume
from optax_mup._lab.train.mesh import make_mesh
from optax_mup._migrate import runs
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


@pytest.mark.parametrize("stored", ["lab/format-1", "release/c7b892f/run"])
def test_a_stored_run_keeps_the_defaults_that_it_began_with(stored, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / stored, "old")
    began = resume.config_of("old", None, {})
    assert (began.sampling, began.final_radius) == ("random", None)

    later = {"rule": "muon", "sampling": "epochs", "momentum": 0.5, "seed": 7, "final_radius": 1.0}
    fields = {key: (Config.model_fields[key].annotation, value) for key, value in later.items()}
    monkeypatch.setattr(resume, "Config", pydantic.create_model("New", __base__=Config, **fields))
    # The user's own file leaves every setting to its default.
    Path("mine.toml").write_text('tokens = "tokens.bin"\nout = "old"')
    for file in (None, Path("mine.toml")):
        resumed = resume.config_of("old", file, {})
        for key in Config.model_fields.keys() - CHANGEABLE_KEYS:
            assert getattr(resumed, key) == getattr(began, key), key


def test_every_key_that_shapes_a_run_has_a_value_for_runs_that_do_not_name_it():
    assert Config.model_fields.keys() - CHANGEABLE_KEYS <= runs.UNNAMED_SETTINGS.keys()


@pytest.mark.slow_except("lab/format-1-mine.toml")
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


@pytest.mark.parametrize(
    ("source", "checksum", "vocabulary", "first"),
    [
        ({"tokens": "pair"}, 491867034, 999, [285, 286, 287]),
        ({"data": "a.txt"}, 1017958261, 256, [120, 116, 10]),
    ],
)
def test_a_corpus_has_the_checksum_and_batches_that_it_had(source, checksum, vocabulary, first):
    """The numbers are those of commit bef351c."""
    Path("a.txt").write_text("some text\n" * 80)
    Path("pair").mkdir()
    for name in ("train", "val"):
        (np.arange(5 * 10**6) % 999).astype("<u2").tofile(f"pair/{name}.bin")
    corpus = load_corpus(Config(**source))
    assert (corpus.checksum, corpus.vocabulary) == (checksum, vocabulary)
    assert corpus.batch(0, 3, 2, 64)[1, :3].tolist() == first


def test_a_run_that_took_a_shards_header_for_tokens_is_refused_and_still_opens(capsys):
    shutil.copytree(Path(__file__).with_name("format-1"), "old")
    shard("tokens.bin", np.arange(2000) % 300)
    # The checksum that commit bef351c gave this file.
    run = folder.read_run(Path("old")) | {"checksum": 3513043979}
    Path("old/run.json").write_text(json.dumps(run))

    def contents():
        return {file: file.read_bytes() for file in Path("old").rglob("*") if file.is_file()}

    before = contents()
    assert main("train --resume old") == 1
    assert "an earlier release read its files differently" in capsys.readouterr().err
    assert contents() == before
    assert entry.main(["sample", "old", "--prompt", "1 2", "--length=3", "--temperature=0"]) == 0
    assert capsys.readouterr().out == "1 2 3 4 5\n"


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


@pytest.mark.parametrize(
    ("rule", "others"),
    [("muon", "adam"), ("post_clip", "adam"), ("pre_decay", "adam"), ("pre_decay", "steepest")],
)
def test_the_state_of_a_rule_that_was_a_chain_is_restored(rule, others):
    config = Config(rule=rule, others=others, width=8, head_size=4, layers=1)
    run = learner.Learner(config, 12, make_mesh(config))
    rate, free = optimizer.schedule(config), {"constrained": False}
    only_hidden = {"*": free, "role:hidden": {"constrained": True}}
    last = {
        ("muon", "adam"): [],
        ("post_clip", "adam"): [mup.spectral_post_clip(2.0)],
        ("pre_decay", "steepest"): [mup.spectral_pre_decay(rate, 0.5)],
        ("pre_decay", "adam"): [
            mup.spectral_pre_decay(rate, 0.5, layout=only_hidden),
            mup.spectral_post_clip(2.0, layout={"role:hidden": free}),
        ],
    }[rule, others]
    chain = optax.chain(mup.muon(rate, others=others), *last)
    shapes = {"params": run.params, "opt_state": jax.eval_shape(chain.init, run.params)}
    numbers = itertools.count()
    state = jax.tree.map(lambda x: jax.device_put(np.full(x.shape, next(numbers), x.dtype)), shapes)
    with checkpoints.Checkpoints(Path("old"), 0, print) as writer:
        writer.save(3, state)

    run.restore(checkpoints.read(Path("old"), 3, run.targets))
    before, after = (jax.tree.leaves(x) for x in (state["opt_state"], run.opt_state))
    np.testing.assert_equal(*jax.device_get((after[: len(before)], before)))
    if last:
        assert run.opt_state[-1].count == state["opt_state"][-1].count


# Last, because an upgrade clears JAX's caches, which the tests above share.
@pytest.mark.slow_except("2")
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
