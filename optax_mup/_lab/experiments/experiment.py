"""A folder of runs, each of which is made once however often the command is restarted."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from optax_mup._lab import storage, terminal
from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.errors import Diverged
from optax_mup._lab.experiments.plan import Variant
from optax_mup._lab.train import folder, loop, plots, sizes, stopping
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.log import FolderLog
from optax_mup._lab.train.mesh import make_mesh
from optax_mup._lab.train.resume import require_unchanged, stored_settings
from optax_mup._migrate import runs

_ENDED = ("finished", "diverged")


class Result(NamedTuple):
    # Infinite if the run diverged.
    loss: float
    records: list[Record]


def _first_run(parent: Path) -> dict[str, Any]:
    """The settings of the first run in a subfolder of `parent`, or nothing if there is none."""
    with storage.reading(parent):
        paths = [path for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []
    return next(filter(None, map(stored_settings, sorted(paths))), {})


def as_begun(variants: Sequence[Variant[Any]], out: Path) -> list[Variant[Any]]:
    """Gives each variant the defaults of its own runs in `out`.

    One that has no runs yet takes those of another variant, so that they compare fairly.
    """

    def first_run(variant: Variant[Any]) -> dict[str, Any]:
        return _first_run(out / variant.slug if variant.grid.has_variants else out)

    def with_its_recipe(variant: Variant[Any]) -> Variant[Any]:
        config = variant.config
        if config.rule != "recipe" or "max_logit" in config.model_fields_set:
            return variant
        own = runs.recipes_defaults(first_run(variant))
        kept = {key: x for key, x in own.items() if key not in config.model_fields_set}
        return variant._replace(config=variant.at(**kept))

    variants = list(map(with_its_recipe, variants))
    for key in runs.KEPT_BY_EXPERIMENTS:
        unset = [variant for variant in variants if key not in variant.config.model_fields_set]
        begun = list(map(first_run, unset))
        if shared := next(filter(None, begun), None):
            kept = {
                x.slug: x._replace(config=x.at(**{key: (own or shared)[key]}))
                for x, own in zip(unset, begun, strict=True)
            }
            variants = [kept.get(variant.slug, variant) for variant in variants]
    return list(variants)


class Experiment:
    def __init__(self, path: Path) -> None:
        self.path, self.console = path, terminal.console()
        self.bars = terminal.bars(self.console)
        self._runs = self.bars.add_task("runs", total=0)
        self._corpora: dict[Any, Corpus] = {}
        self._requests = stopping.Requests()

    def corpus(self, config: Config) -> Corpus:
        """Loads each corpus once for all the runs."""
        key = (config.data, config.tokens, config.vocabulary, config.context)
        if key not in self._corpora:
            self._corpora[key] = load_corpus(config)
        return self._corpora[key]

    def _place(self, variant: Variant[Any], changes: dict[str, Any]) -> tuple[Path, Config]:
        path = self.path / variant.slug / "_".join(f"{k}={v}" for k, v in changes.items())
        return path, variant.at(**changes, out=str(path))

    def check(self, variant: Variant[Any], **changes: Any) -> None:
        """Refuses now what would otherwise fail after hours of other runs."""
        path, config = self._place(variant, changes)
        mesh, corpus = make_mesh(config), self.corpus(config)
        sizes.require_least_room(config, corpus.vocabulary, mesh)
        require_unchanged(path, config, corpus.checksum)

    @contextlib.contextmanager
    def running(self, command: str, count: int) -> Iterator[None]:
        _, lock = folder.claim(Config(out=str(self.path)), resume=True, command=command)
        self.bars.update(self._runs, total=count)
        try:
            with stopping.watched() as self._requests, self.bars:
                yield
        finally:
            lock.release()

    def count(self, line: str) -> None:
        self.console.print(line)
        self.bars.advance(self._runs)
        self._requests.stop_between_runs()

    def _train(self, path: Path, config: Config) -> None:
        corpus = self.corpus(config)
        task = self.bars.add_task("steps", total=config.steps)
        user = loop.User(
            self._requests, self.console.print, lambda i, _: self.bars.update(task, completed=i)
        )
        with (
            contextlib.suppress(Diverged),
            FolderLog(config, corpus.checksum, resume=True) as log,
            self._requests.ctrl_c_as_interrupt(self.console.print),
        ):
            loop.run(config, corpus, make_mesh(config), log, user)
        self.bars.remove_task(task)

    def run(self, variant: Variant[Any], **changes: Any) -> Result:
        path, config = self._place(variant, changes)
        skipped = folder.read_run(path).get("status") in _ENDED
        if not skipped:
            self._train(path, config)
        loss = folder.read_run(path).get("validation_loss", math.inf)
        where = ", ".join(f"{key} {value}" for key, value in changes.items())
        ended = "diverged" if loss == math.inf else f"validation loss {loss:.4f}"
        self.count(f"{variant.name}, {where}: {ended}{' (done before)' if skipped else ''}")
        return Result(loss, folder.read_records(path))

    def publish(self, text: str, results: Any, figure: Figure) -> None:
        storage.write(self.path / "table.txt", f"{text}\n")
        content = {"format": folder.FORMAT, "results": results}
        storage.write(self.path / "results.json", folder.to_json(content, indent=2))
        plots.save(figure, self.path / "plot.png")
        self.console.print(f"\n{text}\n\ntable, plot and runs are in {self.path}")
