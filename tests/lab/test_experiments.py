import json
import re
from pathlib import Path

import numpy as np
import pytest

from optax_mup._lab import entry
from optax_mup._lab.commands import COMMANDS, Sweep
from optax_mup._lab.experiments import plan
from optax_mup._lab.train import learner, loop

EXPERIMENTS = sorted(Path(__file__).parents[2].glob("configs/experiments/*.toml"))
TINY = """
data = "text.txt"
rule = "optax_adamw"
head_size = 8
layers = 1
context = 16
batch_size = 8
steps = 10
checkpoint_every = 0
"""

pytestmark = pytest.mark.xdist_group("experiments")


@pytest.fixture
def command(workspace, no_run_plots, capsys):
    def run(flags, status=0):
        assert entry.main(flags.split()) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def results(folder):
    assert Path(folder, "plot.png").read_bytes().startswith(b"\x89PNG")
    text = Path(folder, "results.json").read_text()
    return json.loads(text, parse_constant=pytest.fail)["results"]


def loss_of(run):
    return json.loads(Path(run, "run.json").read_text())["validation_loss"]


def test_a_sweep_skips_its_runs_and_refuses_other_settings(command, monkeypatch):
    Path("c.toml").write_text(f"{TINY}width = 16\nlearning_rates = [0.001, 0.05]")
    flags = "sweep c.toml --depths 1 --learning-rates 0.001,0.05 1e30"
    printed = command(flags)
    (curve,) = results("runs/sweep-c")
    best = loss_of("runs/sweep-c/c/layers=1_learning_rate=0.05_seed=0")
    assert curve["losses"][1:] == [best, None]
    assert curve["optimum"] == {"learning_rate": 0.05, "loss": best, "fitted": False}
    assert Path("runs/sweep-c/table.txt").read_text() in printed
    assert (curve["axis"], curve["size"], curve["variant"]) == ("layers", 1, "c")
    assert f"{best:.4f}  diverged  0.05*" in printed

    monkeypatch.delattr(loop, "Learner")
    assert command(flags).count("(done before)") == 3
    assert "`steps` is 11, but the run in" in command(f"{flags} --steps 11", status=1)
    assert "belongs to `optax-mup sweep`" in command("compare c.toml --out runs/sweep-c", status=1)
    run = "runs/sweep-c/c/layers=1_learning_rate=0.05_seed=0"
    assert "belongs to `optax-mup train`" in command(f"{flags} --out {run}", status=1)
    Path(run, "metrics.jsonl").unlink()
    assert "metrics.jsonl is missing or damaged" in command(flags, status=1)


def test_a_comparison_tunes_on_the_first_seed(command, monkeypatch):
    variants = '[variants."_[red]$x^$"]\nlearning_rates = [0.001, 0.05]\n[variants.wild]\n'
    Path("c.toml").write_text(f"{TINY}width = 16\n{variants}learning_rate = 1e30")
    Path("d.toml").write_text(f"{TINY}width = 16\nlearning_rate = 0.001")
    flags = "compare c.toml d.toml --seeds 0 1 --out here"
    printed = command(flags)
    tuned, wild, plain = results("here")
    losses = [loss_of(f"here/_-red-x/learning_rate=0.05_seed={seed}") for seed in (0, 1)]
    assert [run["validation_loss"] for run in tuned["runs"]] == losses
    assert tuned["tuning"][0]["validation_loss"] == plain["runs"][0]["validation_loss"]
    assert wild["runs"] == [{"seed": 0}, {"seed": 1}]
    row = f"_[red]$x^$  0.05*  2 of 2    {np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}"
    assert row in printed

    monkeypatch.delattr(loop, "Learner")
    assert command(flags).count("(done before)") == 7


def samplings(folder):
    runs = sorted(Path(folder).rglob("run.json"))
    return [json.loads(run.read_text())["settings"].get("sampling") for run in runs]


def forget_the_sampling(folder):
    """Makes the runs as they were before the key existed."""
    for file in Path(folder).rglob("run.json"):
        run = json.loads(file.read_text())
        del run["settings"]["sampling"]
        file.write_text(json.dumps(run))


@pytest.mark.slow_except("compare-False")
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("name", ["sweep", "compare"])
def test_an_experiment_goes_on_with_the_sampling_that_it_began_with(command, name, named):
    top = f"{TINY}width = 16\nlearning_rates = [0.01]\n"
    Path("c.toml").write_text(f"{top}[variants.b]")
    command(f"{name} c.toml --seeds 1 --sampling random --out old")
    if not named:
        forget_the_sampling("old")
    Path("c.toml").write_text(f'{top}[variants.a]\n[variants.b]\n[variants.c]\nsampling = "epochs"')
    assert command(f"{name} c.toml --seeds 0 1 --out old").count("(done before)") == 1
    assert samplings("old") == [*["random"] * 3, "random" if named else None, *["epochs"] * 2]
    assert "has 'random'" in command(f"{name} c.toml --seeds 1 --sampling epochs --out old", 1)
    command(f"{name} c.toml --seeds 0 --out new")
    assert samplings("new") == ["epochs"] * 3


@pytest.mark.slow
def test_an_experiment_of_an_earlier_recipe_goes_on_with_that_recipes_defaults(command):
    Path("c.toml").write_text(f"{TINY}width = 16\n".replace('rule = "optax_adamw"', ""))
    command("compare c.toml --seeds 0 --max-logit 0 --weight-decay 0.05 --out old")
    (file,) = Path("old").rglob("run.json")
    run = json.loads(file.read_text())
    del run["settings"]["max_logit"]
    file.write_text(json.dumps(run))
    assert command("compare c.toml --seeds 0 1 --out old").count("(done before)") == 1
    new = json.loads(max(Path("old").rglob("run.json")).read_text())["settings"]
    assert (new["rule"], new["seed"], new["max_logit"], new["weight_decay"]) == (
        "recipe",
        1,
        0,
        0.05,
    )


def test_variants_that_began_with_different_samplings_each_keep_their_own(command):
    top = f"{TINY}width = 16\nlearning_rates = [0.01]\n"
    Path("c.toml").write_text(f'{top}[variants.a]\n[variants.b]\nsampling = "random"')
    command("compare c.toml --seeds 0 --out old")
    Path("c.toml").write_text(f"{top}[variants.a]\n[variants.b]")
    assert command("compare c.toml --seeds 0 1 --out old").count("(done before)") == 2
    assert samplings("old") == ["epochs", "epochs", "random", "random"]


def test_the_coordinate_check_measures_each_width_once(command, monkeypatch):
    Path("c.toml").write_text(TINY)
    flags = "coord-check c.toml --widths 8 16 --steps 1"
    # Two such narrow widths give no verdict.
    assert command(flags, status=1).count("measured") == 2
    layer = results("runs/coord-check-c")["layers"]["blocks/0/attention/logits"]
    assert np.shape(layer["change"]) == (2, 2)
    monkeypatch.delattr(learner, "first_params")
    assert command(flags, status=1).count("(done before)") == 2


@pytest.mark.slow
def test_the_coordinate_check_passes_mup_and_fails_the_baseline(command, monkeypatch):
    Path("c.toml").write_text(TINY.replace('data = "text.txt"', "") + "scan_layers = true")
    flags = "coord-check c.toml --widths 32 512 --head-size 16 --context 32"
    assert "Passed" in command(f"{flags} --rule adamw")
    layer = results("runs/coord-check-c")["layers"]["blocks/attention/logits"]
    assert np.shape(layer["change"]) == (2, 6)
    assert "Failed in" in command(f"{flags} --learning-rate 0.001 --out plain", status=1)
    assert "blocks/mlp/down" in results("plain")["offenders"]

    monkeypatch.delattr(learner, "first_params")
    forget_the_sampling("runs/coord-check-c")
    assert command(f"{flags} --rule adamw").count("(done before)") == 2
    assert "`rule` is 'muon'" in command(f"{flags} --rule muon", status=1)


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("sweep", "widths = [16]\ndepths = [1]", "`widths` or `depths`"),
        ("sweep", "widths = [16, 20]", "`width` (20) must be a multiple"),
        ("sweep", "widths = 16", "`widths` in c.toml is 16, but it should be a valid list"),
        ("sweep", "learning_rates = []", "should have at least 1 item"),
        ("sweep", "lerning_rates = [1]", "Did you mean `learning_rates`?"),
        ("sweep --widths 16 x", "", "`--widths` is 'x'"),
        ("sweep --widths 16 --width 16", "", "both `widths` and `width`"),
        ("sweep --out .", "", "never overwritten"),
        ("sweep --distributed", "", "one process"),
        ("compare", "[variants.a]\nk = 2", "in 'a', `k` has no effect"),
        ("compare", "[variants.a]\n[variants.A]", "would share the folder a"),
        ("compare", "variants = [1]", "must be sections"),
        ("compare", "[a]", "The only sections are [variants.NAME]"),
        ("coord-check", "widths = [16]", "two or more"),
        ("coord-check --steps 1001", "", "the limit is 1000"),
        ("coord-check", "[variants.a]", "It is for `optax-mup sweep` and `compare`."),
        ("compare", "depths = [1]", "It is for `optax-mup sweep`."),
        ("train", "resume = true", "unknown key 'resume'"),
        ("train", "[variants.a]", "It is for `optax-mup sweep` and"),
        ("compare", "widths = [16]", "It is for `optax-mup sweep` and `coord-check`"),
        ("compare", "[variants.r0.5]", 'write [variants."r0.5"]'),
    ],
)
def test_refusals(command, monkeypatch, flags, content, message):
    monkeypatch.delattr(loop, "Learner")
    Path("c.toml").write_text(TINY + content)
    name, _, rest = flags.partition(" ")
    (line,) = command(f"{name} c.toml {rest}", status=1).splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_flags_override_variants_and_variants_the_file(tmp_path):
    path = tmp_path / "c.toml"
    path.write_text("seeds = [1, 2]\nwidths = [32, 64]\n[variants.a]\nseed = 5\n[variants.b]")
    a, b = plan.load(Sweep, [path], {"width": 96})
    assert (a.grid.seeds, a.config.seed, b.grid.seeds) == (None, 5, [1, 2])
    assert (a.grid.widths, a.config.width) == (None, 96)


def test_default_widths_follow_the_head_size():
    (variant,) = plan.load(Sweep, [], {"head_size": 48})
    assert variant.grid.widths == [96, 192, 384]


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_each_experiment_loads_and_shows_its_command(path):
    (name,) = re.findall(rf"optax-mup (\S+) configs/experiments/{path.name}", path.read_text())
    assert len(plan.load(COMMANDS[name], [path], {})) > 1
