"""A gradient that is not finite costs the recipe's run one step. Nothing but such ends it."""

import itertools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from optax_mup._lab.train import learner
from tests.lab.helpers import TINY, main, metrics, status

RECIPE = f"train {TINY} --steps 40 --checkpoint-every 10 --data text.txt --out run"
pytestmark = pytest.mark.usefixtures("workspace", "no_run_plots")


def spoiling(steps, first=1):
    """A token beyond the vocabulary looks up a row of NaN."""
    real, count = learner.Learner.step, itertools.count(first)

    def step(self, batch):
        return real(self, jnp.where(next(count) in steps, batch + 999, batch))

    return mock.patch.object(learner.Learner, "step", step)


def test_a_few_bad_steps_are_skipped_counted_and_left_out_of_the_loss(capsys):
    with spoiling({1, 15, 16, 40}):
        assert main(RECIPE) == 0
    first, *later = metrics("run")
    assert (first["loss"], first["skipped_steps"]) == (None, 1)
    assert [r["skipped_steps"] for r in later if r["step"] in (10, 20, 40)] == [1, 3, 4]
    assert np.isfinite([r["loss"] for r in later]).all()
    assert later[-1]["validation_loss"] < 0.6 * later[0]["loss"]
    assert "skipped by step 40, for gradients that were not finite: 4" in capsys.readouterr().out


def test_a_run_whose_steps_are_all_skipped_stops_and_says_so(capsys):
    with spoiling(range(9, 99)):
        assert main(RECIPE) == 1
    assert "the 22 steps up to step 30 were all skipped" in capsys.readouterr().err
    assert status("run") == "diverged"
    with spoiling({21}, first=21):
        assert main("train --resume run") == 0
    assert metrics("run")[-1]["skipped_steps"] == 13
