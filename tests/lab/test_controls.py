"""The recipe and the controls, as keys of the config."""

from pathlib import Path

import jax
import numpy as np
import pytest

import optax_mup as mup
from optax_mup._lab import entry, settings
from optax_mup._lab.config import Config
from optax_mup._lab.train import learner, rules
from tests.helpers import stepper
from tests.lab.helpers import TINY, metrics

CONTROLS = (
    "--rule recipe --layers 2 --layer-multipliers 1 0.5 --final-radius 2 --initial-momentum 0.8 "
    "--final-momentum 0.7 --head-lr-multiplier 2 --gain-decay-multiplier 1"
)


@pytest.mark.usefixtures("workspace", "no_run_plots")
def test_a_run_with_every_control_learns_and_its_folder_opens_again():
    command = f"train {TINY} --steps 30 --data text.txt {CONTROLS} --out a".split()
    assert entry.main(command) == 0
    first, *_, last = metrics("a")
    assert last["validation_loss"] < 0.5 * first["loss"]
    bounds = [record["norms"]["blocks/1/mlp/up/kernel"]["bound"] for record in (first, last)]
    assert bounds == pytest.approx([4, 2])
    assert settings.load(Path("a/config.toml"), {}).layer_multipliers == (1, 0.5)
    assert entry.main([*command, "--resume"]) == entry.main(["train", "--resume", "a"]) == 0
    assert entry.main(["train", "--resume", "a", "--layer-multipliers", "1,1"]) == 1


def test_the_trainers_recipe_is_the_librarys_with_its_defaults():
    params = {"bias": np.zeros(3, "f"), "kernel": np.eye(3, dtype="f")}
    ends = []
    for tx in (rules.optimizer(Config(rule="recipe", steps=200)), mup.recipe(200)):
        moved, state, step = params, tx.init(params), stepper(tx)
        for i in range(200):
            moved, state = step(moved, state, jax.tree.map(lambda x, i=i: x + np.sin(i), params))
        ends.append(moved)
    for path in params:
        np.testing.assert_allclose(ends[0][path], ends[1][path], atol=1e-4)


def test_the_published_hyperball_promises_no_bound_on_the_other_roles():
    assert rules.promises_bound(Config(rule="hyperball"))
    assert not rules.promises_bound(Config(rule="hyperball", variant="published"))


@pytest.mark.parametrize("scan_layers", [False, True])
def test_multipliers_reach_their_parameters(scan_layers):
    config = Config(scan_layers=scan_layers, layer_multipliers=[1, 0.5], gain_lr_multiplier=3)
    specs = mup.resolve(learner.blank_model(config, 256)[1], layout=rules.layout(config))
    last = specs[f"blocks/{'' if scan_layers else '1/'}attention_norm/scale"]
    assert last.lr_multiplier * (last.layer_multipliers or [1])[-1] == 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer-multipliers 1 2 3", "has 3 numbers, and `layers` is 2"),
        ("--layer-multipliers 1 0", "greater than 0"),
        ("--rule sso --head-decay-multiplier 2", "multiplies `weight_decay`, which is 0"),
        ("--rule muon --final-radius 1", "no effect on the rule muon"),
        ("--rule optax_muon --gain-lr-multiplier 2", "no effect on the rule optax_muon"),
        ("--initial-momentum 0.5 --warmup 0", "acts during the warmup"),
        ("--weight-decay 40", "erases the weights"),
        ("--rule pre_decay --final-radius 0.01", "erases the weights"),
        ("--variant published", "no effect on the rule recipe"),
    ],
)
@pytest.mark.usefixtures("workspace")
def test_a_control_that_cannot_act_is_refused(flags, message, capsys):
    assert entry.main(["train", *flags.split()]) == 1
    assert message in " ".join(capsys.readouterr().err.split())
