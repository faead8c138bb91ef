"""Collects a run's records while it trains, and writes them to its folder."""

import contextlib
import importlib.metadata
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import tomli_w

from optax_mup._lab import storage
from optax_mup._lab.config import Config
from optax_mup._lab.errors import Diverged, Preempted, UserError
from optax_mup._lab.train import events, plots
from optax_mup._lab.train.folder import FORMAT, Record, claim, resolved, salvage_records, to_json

_STATUSES = {Diverged: "diverged", Preempted: "preempted", KeyboardInterrupt: "interrupted"}
# A bucket's files are written whole, and Google Cloud Storage allows one write a second to each.
_FLUSH_SECONDS = 30


class Log:
    """Keeps a run's records in memory, and writes nothing. Every process but the first has one."""

    def __init__(self) -> None:
        self.path = Path()
        self.records: list[Record] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        pass

    def rewind(self, step: int, tell: Callable[[str], None]) -> None:
        """Loads the saved records up to `step`, and drops any later ones."""

    def append(self, record: Record, flush: bool = False) -> None:
        """With `flush`, the records are in the folder when it returns."""
        self.records.append(record)

    def report(self, **outcome: Any) -> None:
        """Draws the records so far, and notes how the run stands."""


class FolderLog(Log):
    """Also writes the records to the run's folder, which it locks.

    Leaving its context releases the lock, and after an error first notes how the run ended.
    """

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
        self._files: list[storage.GrowingFile] = []
        self._flushed = time.monotonic()
        # A `run.json` that says "failed", written in advance. A full disk can still rename it.
        self._spare = None if storage.in_bucket(self.path) else self.path / ".failed.json"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._lock.release)
            storage.write(self.path / "config.toml", tomli_w.dumps(values))
            if self._spare:
                storage.write(self._spare, to_json(self._run | {"status": "failed"}, indent=2))
            self.report(status="running")
            on_failure.pop_all()

    def __exit__(self, kind: Any, *_: Any) -> None:
        # Whatever fails here must not hide why the run ended.
        try:
            if kind is not None:
                self.report(status=_STATUSES.get(kind, "failed"))
        except UserError:
            with contextlib.suppress(OSError):
                if self._spare:
                    os.replace(self._spare, self.path / "run.json")
        finally:
            with contextlib.suppress(OSError):
                if self._spare:
                    self._spare.unlink(missing_ok=True)
            self._lock.release()

    def rewind(self, step: int, tell: Callable[[str], None]) -> None:
        self._lock.confirm()
        file, (records, sound) = self.path / "metrics.jsonl", salvage_records(self.path)
        self.records = [record for record in records if record["step"] <= step]
        if not sound:
            with storage.reading(file):
                storage.write(self.path / "damaged-metrics.jsonl", file.read_bytes())
            tell(f"Passed over: damaged lines of {file}. It is kept as damaged-metrics.jsonl.")
        elif step and step not in (record["step"] for record in self.records):
            tell(f"{file} lacks records up to step {step}. The run goes on without them.")
        board, lines = self.path / "tensorboard", "".join(map(to_json, self.records))
        with storage.writing(board):
            storage.make_folder(board)
        # TensorBoard reads a folder's files in order of name, so each start adds a later one.
        name = f"events.out.tfevents.{time.time():.6f}"
        self._files = [
            storage.GrowingFile(file, lines.encode()),
            storage.GrowingFile(board / name, events.opening(step)),
        ]

    def _flush(self) -> None:
        self._lock.confirm()
        for file in self._files:
            file.flush()
        self._flushed = time.monotonic()

    def append(self, record: Record, flush: bool = False) -> None:
        super().append(record)
        metrics, board = self._files
        metrics.append(to_json(record).encode())
        board.append(events.of_record(record))
        if flush or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()

    def report(self, **outcome: Any) -> None:
        self._flush()
        if self.records:
            plots.plot_run(self.records, self._title, self.path / "plot.png")
        storage.write(self.path / "run.json", to_json(self._run | outcome, indent=2))
