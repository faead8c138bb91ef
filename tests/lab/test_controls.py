"""The recipe and the controls, as keys of the config."""

from pathlib import Path

import jax
import numpy as np
import pytest

import optax_mup as mup
from optax_mup._lab import entry, settings
from optax_mup._lab.config import Config
from optax_mup._lab.train import learner, optimizer
from tests.helpers import stepper
from tests.lab.helpers import TINY, metrics

CONTROLS = (
    "--rule recipe --layers 2 --layer-multipliers 1 0.5 --final-radius 2 --initial-momentum 0.8 "
    "--final-momentum 0.7 --head-lr-multiplier 2 --gain-decay-multiplier 1"
)


@pytest.mark.slow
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


@pytest.mark.slow_except("plateau")
@pytest.mark.parametrize("given", [{}, {"cooldown": 0.2}], ids=["straight", "plateau"])
def test_the_trainers_recipe_is_the_librarys_with_its_defaults(given):
    params = {"bias": np.zeros(3, "f"), "kernel": np.eye(3, dtype="f")}
    ends = []
    config = Config(steps=200, batch_size=64, max_logit=0.0, **given)
    for tx in (optimizer.build(config, mup.Layout()), mup.recipe(200, batch_tokens=4096, **given)):
        moved, state, step = params, tx.init(params), stepper(tx)
        for i in range(200):
            moved, state = step(moved, state, jax.tree.map(lambda x, i=i: x + np.sin(i), params))
        ends.append(moved)
    for path in params:
        np.testing.assert_allclose(ends[0][path], ends[1][path], atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "warmup", "cooldown"),
    [(600, 0.02, 0.98), (30, 0.05, 0.5), (7, 1, 0), (7, 0, 1), (1, 0, 0)],
)
def test_the_rate_rises_and_falls_in_straight_lines_and_is_never_0(steps, warmup, cooldown):
    config = Config(steps=steps, warmup=warmup, cooldown=cooldown, learning_rate=0.1)
    count, rise, fall = np.arange(steps), max(warmup * steps, 1), max(cooldown * steps, 1)
    expected = 0.1 * np.minimum(1, np.minimum((count + 1) / rise, (steps - count) / fall))
    np.testing.assert_allclose(jax.jit(optimizer.schedule(config))(count), expected, atol=2e-8)


@pytest.mark.parametrize("ends", [(10, 20), (600, 900, 4000)], ids=str)
def test_an_extension_has_the_rates_of_a_run_that_was_planned_so_long(ends):
    extended = optimizer.schedule(Config(extends=ends[:-1], steps=ends[-1]))
    for start, end in zip((0, *ends), ends, strict=False):
        planned, counts = optimizer.schedule(Config(steps=end)), np.arange(start, end)
        np.testing.assert_allclose(jax.vmap(extended)(counts), planned(counts), 1e-4)


# A parameter's role, and its in and out axes from the end, by the name of its module.
MODULES = {
    "embed": ("embedding", [-2], [-1]),
    "head": ("head", [-2], [-1]),
    **dict.fromkeys(["attention_norm", "mlp_norm", "final_norm"], ("gain", [], [-1])),
    **dict.fromkeys(["query", "key", "value"], ("hidden", [-3], [-2, -1])),
    "out": ("hidden", [-3, -2], [-1]),
    **dict.fromkeys(["up", "down", "router"], ("hidden", [-2], [-1])),
}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"head_size": 64, "layers": 3, "compute_dtype": "bfloat16", "split_heads": True},
        {"head_size": 128, "split_heads": True},
        {"scan_layers": True, "experts": 3, "remat": True, "split_heads": True},
        {"scan_layers": True, "experts": 3, "layers": 1, "layer_multipliers": [0.5]},
    ],
    ids=str,
)
def test_the_traced_layout_is_the_one_that_stored_runs_were_trained_with(keys):
    config = Config(**keys)
    (_, params), layout = learner.blank_model(config, 256), optimizer.read_layout(config, 256)
    for path, spec in mup.resolve(params, layout=layout).items():
        module = path.split("/")[-2]
        role, *sides = MODULES[module]
        ins, outs = (int(np.prod([spec.shape[axis] for axis in side])) for side in sides)
        pieces = config.heads if config.split_heads and module in ("query", "key", "value") else 1
        assert (spec.role, spec.scale) == (role, 8 if role == "head" else 1), path
        assert (spec.in_sizes, spec.out_sizes) == ((ins,), (outs // pieces,) * pieces), path
        assert spec.stack_axes == tuple(range(len(spec.shape) - sum(map(len, sides)))), path


@pytest.mark.parametrize(
    "keys",
    [{}, {"scan_layers": True, "layers": 1}, {"scan_layers": True, "compute_dtype": "bfloat16"}],
    ids=str,
)
def test_the_trainers_attention_has_a_ceiling_and_the_librarys_default(keys):
    config = Config(**keys)
    attention = optimizer.read_layout(config, 256).attention
    assert {(x.unproved, x.rotary) for x in attention} == {("", True)}
    assert sum(x.layers for x in attention) == config.layers
    assert (config.max_logit, Config(rule="sso").max_logit) == (80, 0)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["recipe", "sso"])
@pytest.mark.usefixtures("workspace", "no_run_plots")
def test_max_logit_reaches_the_optimizer(rule):
    command = f"train {TINY} --steps 10 --data text.txt --rule {rule} --max-logit 2 --out a"
    assert entry.main(command.split()) == 0
    assert metrics("a")[-1]["logit_ceiling"] == pytest.approx(2, 1e-3)


def test_the_published_hyperball_promises_no_bound_on_the_other_roles():
    assert optimizer.promises_bound(Config(rule="hyperball"))
    assert not optimizer.promises_bound(Config(rule="hyperball", variant="published"))


@pytest.mark.parametrize("scan_layers", [False, True])
def test_multipliers_reach_their_parameters(scan_layers):
    config = Config(scan_layers=scan_layers, layer_multipliers=[1, 0.5], gain_lr_multiplier=3)
    specs = mup.resolve(
        learner.blank_model(config, 256)[1], layout=optimizer.read_layout(config, 256)
    )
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
        ("--rule reparametrize --max-logit 50", "no effect on the rule reparametrize"),
        ("--extends 700", "must rise"),
        ("--variant published", "no effect on the rule recipe"),
    ],
)
@pytest.mark.usefixtures("workspace")
def test_a_control_that_cannot_act_is_refused(flags, message, capsys):
    assert entry.main(["train", *flags.split()]) == 1
    assert message in " ".join(capsys.readouterr().err.split())
