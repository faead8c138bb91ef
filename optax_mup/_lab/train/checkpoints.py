"""Saves and restores a run's weights and optimizer state, with Orbax."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from optax_mup._lab.errors import UserError
from optax_mup._lab.train.paths import by_path


class Checkpoints:
    """Keeps one checkpoint. Orbax deletes the old one only once the new one is complete."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._folder = folder.absolute() / "checkpoints"
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def latest(self) -> int:
        return self._manager.latest_step() or 0

    def save(self, step: int, trees: dict[str, Any]) -> None:
        named = {name: by_path(tree) for name, tree in trees.items()}
        self._manager.save(step, args=ocp.args.StandardSave(named), force=True)

    def restore(self, like: dict[str, Any]) -> dict[str, Any]:
        """The latest, with the structure and shardings of `like`."""
        step, named = self.latest(), {name: by_path(tree) for name, tree in like.items()}
        try:
            saved: Any = self._manager.restore(step, args=ocp.args.StandardRestore(named))
        except Exception as error:  # Orbax raises a bare `Exception` for an array it cannot read.
            raise UserError(
                f"cannot read the checkpoint {self._folder / str(step)} ({type(error).__name__}). "
                "Copy it again whole, or move it away to start from the first step."
            ) from error
        return {
            name: jax.tree.structure(tree).unflatten(saved[name][path] for path in named[name])
            for name, tree in like.items()
        }
