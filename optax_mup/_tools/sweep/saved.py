"""The file of a sweep's finished runs, in which those of different settings are kept apart."""

import hashlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FORMAT = 1
_KEY = "optax_mup_sweep"

# By rate and seed. A run that diverged has an infinite loss.
Losses = dict[tuple[float, int], float]


def checksum(trees: Iterable[Any]) -> str:
    """Of the shapes, types and values of every leaf."""
    digest = hashlib.sha256()
    for leaf in (leaf for tree in trees for leaf in jax.tree.leaves(tree)):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


class Saved:
    """The file holds a group of runs for each `settings`, a dict that includes the model's size."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"`path` must be on a disk, got {path}. Mount that storage as one.")
        self.path = Path(path).expanduser()
        if self.path.is_dir():
            raise ValueError(f"`path` is a folder. Name a file, as in {self.path / 'sweep.json'}.")
        # A place that cannot be written should fail now, and not after the first run.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write(self._read())

    def _read(self) -> list[tuple[dict[str, Any], Losses]]:
        if not (self.path.exists() and (text := self.path.read_bytes())):
            return []
        try:
            content = json.loads(text)
            if content[_KEY] == FORMAT:
                return [(dict(x["settings"]), _losses(x["runs"])) for x in content["groups"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.path} is damaged, or is not a sweep's file. It is left as it is. Pass "
                "another `path`."
            ) from error
        raise ValueError(
            f"{self.path} has format {content[_KEY]}, and this version reads {FORMAT}. Upgrade "
            "optax-mup, or pass another `path`."
        )

    def _write(self, groups: list[tuple[dict[str, Any], Losses]]) -> None:
        """Atomically: a kill at any moment leaves either the old file or the new one."""
        listed = [{"settings": settings, "runs": _runs(losses)} for settings, losses in groups]
        draft = self.path.with_name(f".{self.path.name}.{os.getpid()}.draft")
        try:
            draft.write_text(json.dumps({_KEY: FORMAT, "groups": listed}, indent=1), "utf-8")
            os.replace(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)

    def losses(self, settings: dict[str, Any]) -> Losses:
        return next((losses for own, losses in self._read() if own == settings), {})

    def differences(self, settings: dict[str, Any]) -> list[str]:
        """If this size was run only under other settings, the keys in which the last differed."""
        others = [own for own, _ in self._read() if own.get("size") == settings["size"]]
        if not others or settings in others:
            return []
        return [key for key in settings | others[-1] if settings.get(key) != others[-1].get(key)]

    def add(self, settings: dict[str, Any], new: Losses) -> None:
        # The file is read again, so that runs which another sweep has added since are kept.
        others = [group for group in self._read() if group[0] != settings]
        self._write([*others, (settings, self.losses(settings) | new)])


def _losses(runs: list[dict[str, Any]]) -> Losses:
    return {
        (x["learning_rate"], x["seed"]): math.inf if x["loss"] is None else float(x["loss"])
        for x in runs
    }


def _runs(losses: Losses) -> list[dict[str, Any]]:
    return [
        {"learning_rate": rate, "seed": seed, "loss": None if loss == math.inf else loss}
        for (rate, seed), loss in losses.items()
    ]
