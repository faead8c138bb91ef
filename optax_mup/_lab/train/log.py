"""Collects a run's records while it trains, and writes them to its folder."""

import importlib.metadata
from pathlib import Path
from typing import Any

import jax
import tomli_w

from optax_mup._lab.config import Config
from optax_mup._lab.train import plots
from optax_mup._lab.train.folder import (
    FORMAT,
    Record,
    claim,
    read_records,
    resolved,
    to_json,
    write,
)


class Log:
    """A run's records in memory, which is all that the processes after the first keep."""

    def __init__(self) -> None:
        self.path = Path()
        self.records: list[Record] = []

    def rewind(self, step: int) -> None:
        """Loads the saved records up to `step`, and drops any later ones."""
        self.records = [r for r in read_records(self.path) if r["step"] <= step] if step else []

    def append(self, record: Record) -> None:
        self.records.append(record)

    def report(self, **outcome: Any) -> None:
        """Draws the records so far, and notes how the run stands."""

    def close(self) -> None:
        """Unlocks the folder."""


class FolderLog(Log):
    """Also writes the records to the run's folder, which it locks until it is closed."""

    def __init__(self, config: Config, checksum: int, resume: bool) -> None:
        super().__init__()
        self.path, self._lock = claim(config, resume)
        self._title, values = config.rule, resolved(config)
        self._run = {
            "format": FORMAT,
            "versions": {n: importlib.metadata.version(n) for n in ("optax-mup", "jax", "flax")},
            "device": jax.devices()[0].device_kind,
            # A resume is checked against this copy, because users may edit `config.toml`.
            "settings": values,
            "checksum": checksum,
        }
        write(self.path / "config.toml", tomli_w.dumps(values))
        self.report(status="running")

    def rewind(self, step: int) -> None:
        super().rewind(step)
        write(self.path / "metrics.jsonl", "".join(map(to_json, self.records)))

    def append(self, record: Record) -> None:
        super().append(record)
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(to_json(record))

    def report(self, **outcome: Any) -> None:
        if self.records:
            plots.plot_run(self.records, self._title, self.path / "plot.png")
        write(self.path / "run.json", to_json(self._run | outcome, indent=2))

    def close(self) -> None:
        self._lock.release()
