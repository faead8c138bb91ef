"""A run's folder. Later releases must open what this writes, so its format is numbered."""

import importlib.metadata
import itertools
import json
import math
from pathlib import Path
from typing import Any

import jax
import tomli_w

from optax_mup._lab import plots
from optax_mup._lab.config import LAUNCH_KEYS, Config
from optax_mup._lab.errors import UserError

FORMAT = 1
Record = dict[str, Any]


def _new_folder(config: Config) -> Path:
    if config.out is None:
        names = (Path("runs", f"{config.rule}-{number}") for number in itertools.count(1))
    else:
        names = [Path(config.out).expanduser()]
    for path in names:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not any(path.iterdir()):
                # Creating the file claims the folder, even against a run that starts with this one.
                (path / "config.toml").touch(exist_ok=False)
                return path
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(
                f"cannot create the run folder {path}: {error.strerror}. Give another `--out`."
            ) from None
    raise UserError(f"{config.out} already exists and is never overwritten. Give another `--out`.")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict readers refuse Python's spelling of them."""
    return jax.tree.map(
        lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value
    )


class Log:
    """A run's records in memory, which is all that the processes after the first keep."""

    def __init__(self) -> None:
        self.place = "the run folder of process 0"
        self.records: list[Record] = []

    def append(self, record: Record) -> None:
        self.records.append(record)

    def report(self, **outcome: Any) -> None:
        """Notes how the run stands."""

    def plot(self, title: str) -> None:
        """Draws the records so far."""


class RunFolder(Log):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.path = _new_folder(config)
        self.place = str(self.path)
        # Without the launch's keys, the folder can be moved and its config run again.
        resolved = config.model_dump(exclude={*LAUNCH_KEYS, *config.idle_keys()}, exclude_none=True)
        if config.data is not None:
            resolved["data"] = str(Path(config.data).expanduser().absolute())
        (self.path / "config.toml").write_text(tomli_w.dumps(resolved), encoding="utf-8")
        self.report(status="running")

    def append(self, record: Record) -> None:
        super().append(record)
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(_finite(record)), file=file)

    def report(self, **outcome: Any) -> None:
        versions = {name: importlib.metadata.version(name) for name in ("optax-mup", "jax", "flax")}
        run = {"format": FORMAT, "versions": versions, "device": jax.devices()[0].device_kind}
        text = json.dumps(_finite(run | outcome), indent=2)
        (self.path / "run.json").write_text(f"{text}\n", encoding="utf-8")

    def plot(self, title: str) -> None:
        if self.records:
            plots.plot_run(self.records, title, self.path / "plot.png")
