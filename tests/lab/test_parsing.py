"""What each command line means. Users' scripts rely on every row here. Nothing is trained."""

import json
import shlex
from pathlib import Path

import pytest

from optax_mup._lab import entry
from optax_mup._lab.experiments import compare, coordinates, sweep
from optax_mup._lab.train import run

FILES = {
    "c.toml": "steps = 7",
    "d.toml": "steps = 8",
    "-my c.toml": "steps = 7",
    "sweep": "steps = 7",
    "on.toml": "scan_layers = true",
    "grid.toml": "widths = [32, 64]\nseeds = [4, 5]",
    "old/config.toml": "steps = 9",
    "old/run.json": json.dumps({"format": 1}),
    "same.toml": "steps = 9\nlog_every = 3",
}
TRUE = ["true", "True", "TRUE", "1", "yes", "y", "on", "t"]
FALSE = ["false", "False", "FALSE", "0", "no", "n", "off", "f"]


def given(model):
    return model.model_dump(exclude_unset=True)


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Gives what the command would be started with: only the settings that were set."""
    monkeypatch.chdir(tmp_path)
    Path("old").mkdir()
    for name, content in FILES.items():
        Path(name).write_text(content)
    calls = []

    def train(config, resume):
        calls.append(given(config) | ({"resume": True} if resume else {}))

    def experiment(variants, out):
        calls.append((out.as_posix(), {v.name: given(v.config) | given(v.grid) for v in variants}))

    def check(variant, steps, out):
        calls.append((out.as_posix(), variant.grid.widths, steps))

    monkeypatch.setattr(run, "train", train)
    monkeypatch.setattr(sweep, "sweep", experiment)
    monkeypatch.setattr(compare, "compare", experiment)
    monkeypatch.setattr(coordinates, "check", check)

    def parsed(line, status=0):
        assert entry.main(shlex.split(line)) == status
        return calls.pop() if calls else None

    return parsed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--steps 5", {"steps": 5}),
        ("--steps=5", {"steps": 5}),
        ("--steps 1_000", {"steps": 1000}),
        ("--steps 5.0", {"steps": 5}),
        ("--batch-size 4 --head_size 8", {"batch_size": 4, "head_size": 8}),
        ("--batch-size=4 --head_size=8", {"batch_size": 4, "head_size": 8}),
        ("--learning-rate 1e-3 --radius 3", {"learning_rate": 0.001, "radius": 3.0}),
        ("--rule post_clip --method top_k --k 2", {"rule": "post_clip", "method": "top_k", "k": 2}),
        ("--mesh-data -1", {"mesh_data": -1}),
        ("--mesh-data=-1", {"mesh_data": -1}),
        ("--mesh-data -1 c.toml", {"mesh_data": -1, "steps": 7}),
        # The last of a repeated flag wins, and the others are not read.
        ("--steps 5 --steps 6", {"steps": 6}),
        ("--batch_size x --batch-size=2", {"batch_size": 2}),
        # The config file, anywhere.
        ("c.toml --seed 1", {"steps": 7, "seed": 1}),
        ("--seed 1 c.toml", {"steps": 7, "seed": 1}),
        ("--seed=1 c.toml --layers 3", {"steps": 7, "seed": 1, "layers": 3}),
        ("--seed 1 -- c.toml", {"steps": 7, "seed": 1}),
        ("'-my c.toml'", {"steps": 7}),
        ("sweep", {"steps": 7}),
        # A flag overrides the file even with the default's value.
        ("c.toml --steps 600", {"steps": 600}),
        ("on.toml", {"scan_layers": True}),
        # Text is kept as it is.
        ("--out None", {"out": "None"}),
        ("--out true --data 12", {"out": "true", "data": "12"}),
        ("--out a_b=c,d", {"out": "a_b=c,d"}),
        ("--out=a_b=c", {"out": "a_b=c"}),
        ("--out=--steps", {"out": "--steps"}),
        ("--out=--help", {"out": "--help"}),
        ("--out '[my run] '", {"out": "[my run] "}),
        ("--out '-my run'", {"out": "-my run"}),
        ("--out -", {"out": "-"}),
        ("--out sweep", {"out": "sweep"}),
        # Switches.
        ("--scan-layers", {"scan_layers": True}),
        ("--scan_layers --split-heads", {"scan_layers": True, "split_heads": True}),
        ("--scan-layers --steps=5", {"scan_layers": True, "steps": 5}),
        ("c.toml --scan-layers", {"scan_layers": True, "steps": 7}),
        ("--scan-layers -- c.toml", {"scan_layers": True, "steps": 7}),
        ("--scan-layers true c.toml", {"scan_layers": True, "steps": 7}),
        ("--scan-layers=false on.toml", {"scan_layers": False}),
        ("--scan-layers --scan-layers false", {"scan_layers": False}),
        *((f"--scan-layers {word}", {"scan_layers": True}) for word in TRUE),
        *((f"on.toml --scan-layers {word}", {"scan_layers": False}) for word in FALSE),
        ("--scan-layers c.toml", {"scan_layers": True, "steps": 7}),
        ("--layer-multipliers 1 0.5", {"layer_multipliers": [1, 0.5]}),
        ("c.toml --out new --resume", {"resume": True, "out": "new", "steps": 7}),
    ],
)
def test_train(parse, line, expected):
    assert parse(f"train {line}") == expected


@pytest.mark.parametrize(
    "line",
    ["--resume old", "--resume=old", "--resume --out old", "--resume old same.toml"],
)
def test_resume(parse, line):
    found = parse(f"train {line}")
    assert (found["resume"], found["out"], found["steps"]) == (True, "old", 9)
    assert found.get("log_every") == (3 if "same.toml" in line else None)


@pytest.mark.parametrize(
    "flags",
    [
        "c.toml --seeds 1 2",
        "c.toml --seeds 1,2",
        "c.toml --seeds [1,2]",
        "c.toml --seeds [1, 2]",
        "c.toml --seeds '[1, 2]'",
        "c.toml --seeds '1 2'",
        "c.toml --seeds 2,1 2",
        "c.toml --seeds=1,2",
        "c.toml --seeds 7 8 --seeds 1 2",
        "--seeds=1,2 c.toml",
        "--seeds 1 2 -- c.toml",
        "--seeds 1 2 --steps 7 c.toml",
    ],
)
def test_lists(parse, flags):
    expected = {"c": {"steps": 7, "seed": 1, "seeds": [1, 2]}}
    assert parse(f"compare {flags}") == ("runs/compare-c", expected)


@pytest.mark.parametrize(
    ("line", "out", "variants"),
    [
        ("sweep", "runs/sweep-recipe", {"recipe": {"width": 64, "widths": [64, 128, 256]}}),
        (
            "sweep --width 32 --rule muon",
            "runs/sweep-muon",
            {"muon": {"width": 32, "rule": "muon"}},
        ),
        (
            "sweep --depths 2 1 --out o",
            "o",
            {"recipe": {"layers": 1, "depths": [1, 2], "out": "o"}},
        ),
        (
            "sweep --head-size 48",
            "runs/sweep-recipe",
            {"recipe": {"head_size": 48, "width": 96, "widths": [96, 192, 384]}},
        ),
        (
            "sweep grid.toml --width 96 --learning_rates 1e-2 1",
            "runs/sweep-grid",
            {
                "grid": {"width": 96, "seed": 4, "seeds": [4, 5]}
                | {"learning_rate": 0.01, "learning_rates": [0.01, 1.0]}
            },
        ),
        ("compare d.toml c.toml", "runs/compare-c+d", {"d": {"steps": 8}, "c": {"steps": 7}}),
        (
            "compare --steps 3 c.toml d.toml --scan-layers",
            "runs/compare-c+d",
            {name: {"steps": 3, "scan_layers": True} for name in "cd"},
        ),
        (
            "compare --remat d.toml --steps 3 c.toml",
            "runs/compare-c+d",
            {name: {"steps": 3, "remat": True} for name in "cd"},
        ),
        ("compare old/config.toml", "runs/compare-old", {"old": {"steps": 9}}),
    ],
)
def test_sweep_and_compare(parse, line, out, variants):
    assert parse(line) == (out, variants)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ("runs/coord-check-sso", [64, 128, 256, 512], None)),
        ("c.toml --width 32", ("runs/coord-check-c", [64, 128, 256, 512], None)),
        ("c.toml --widths 32 96 --steps 600", ("runs/coord-check-c", [32, 96], 600)),
    ],
)
def test_coord_check(parse, line, expected):
    assert parse(f"coord-check {line}") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "See `optax-mup --help`."),
        ("trian", "See `optax-mup --help`."),
        ("coord_check", "See `optax-mup --help`."),
        ("--steps 5 train", "See `optax-mup --help`."),
        ("compare", "`compare` needs one or more TOML files"),
        ("train --steps", "See `optax-mup train --help`."),
        ("train --out --steps 5", "See `optax-mup train --help`."),
        ("train --out --stpes", "See `optax-mup train --help`."),
        ("sweep --seeds", "See `optax-mup sweep --help`."),
        # No abbreviations.
        ("train --step 5", "unknown argument '--step'. Did you mean `steps`?"),
        ("train --learning 0.1", "unknown argument '--learning'. Did you mean `learning_rate`?"),
        ("train c.toml --stpes=5", "unknown argument '--stpes'. Did you mean `steps`?"),
        ("train --resum", "Did you mean `resume`?"),
        ("train --no-scan-layers", "Did you mean `scan_layers`?"),
        ("train --widths 32", "Did you mean `width`?"),
        ("train -x", "unknown argument '-x'. The command's `--help` lists them."),
        ("sweep --resume", "unknown argument '--resume'"),
        ("train c.toml d.toml", "unknown argument 'd.toml'"),
        ("train c.toml --steps 5 6", "unknown argument '6'"),
        ("train --steps x", "`--steps` is 'x', but it should be a valid integer"),
        ("train --steps=", "`--steps` is ''"),
        ("train --vocabulary None", "`--vocabulary` is 'None'"),
        ("train --rule adam", "`--rule` is 'adam', but it should be 'recipe', 'sso'"),
        ("train --scan-layers maybe", "`--scan-layers` is 'maybe'"),
        ("train --radius nan", "`radius` is nan"),
        ("train --solver subspace --rule muon", "`solver` has no effect on the rule muon"),
        ("sweep --seeds 1 c.toml", "`--seeds` is 'c.toml', but it should be a valid integer"),
        ("sweep --seeds 1 -1", "`--seeds` is '-1'"),
        ("sweep --seeds []", "should have at least 1 item"),
    ],
)
def test_a_mistake_gets_one_line(parse, capsys, line, message):
    assert parse(line, status=1) is None
    printed = capsys.readouterr()
    (error,) = printed.err.splitlines()
    assert error.startswith("optax-mup: ")
    assert message in error
    assert not printed.out


@pytest.mark.parametrize(
    ("line", "shown", "absent"),
    [
        ("--help", "coord-check", "--seeds"),
        ("-h train", "coord-check", "--seeds"),
        ("train -h", "--resume", "--seeds"),
        ("train c.toml --steps x --help --out", "--resume", "--seeds"),
        ("sweep --help", "--depths", "--resume"),
        ("compare --help", "--learning-rates", "--widths"),
        ("coord-check --help", "--widths", "--seeds"),
    ],
)
def test_help(parse, capsys, line, shown, absent):
    with pytest.raises(SystemExit) as stop:
        parse(line)
    printed = capsys.readouterr().out
    assert stop.value.code == 0
    assert shown in printed
    assert absent not in printed
