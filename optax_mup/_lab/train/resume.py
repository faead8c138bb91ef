"""Resumes a run with the settings that it began with, and refuses any others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optax_mup._lab import settings, storage
from optax_mup._lab.config import CHANGEABLE_KEYS, Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import checkpoints
from optax_mup._lab.train.folder import read_run
from optax_mup._migrate import runs


def stored_settings(path: Path) -> dict[str, Any]:
    """The settings that the run in `path` began with, or nothing if there is no run."""
    if not (run := read_run(path)):
        return {}
    values = runs.settings(run, lambda: settings.read(path / "config.toml"))
    unused = Config.model_construct(**values).unused_keys()
    return {key: value for key, value in values.items() if key not in unused}


def _extension(path: Path, steps: Any) -> dict[str, Any]:
    """The settings that change if `steps` asks for more than the run in `path` has."""
    own = stored_settings(path)
    if not (own and type(steps) is int and steps > own["steps"]):
        return {}
    if read_run(path).get("status") != "finished":
        raise UserError(
            f"`steps` is {steps}, but the run in {path} has not finished its {own['steps']}. "
            f"Resume it with `--steps {own['steps']}` first, and then extend it."
        )
    if own["steps"] not in checkpoints.steps_in(path)[0]:
        raise UserError(
            f"the run in {path} has no checkpoint of its last step, so it cannot be extended. "
            "Train it again in another `--out`, with `checkpoint_every` above 0."
        )
    return {"steps": steps, "extends": [*(own["extends"] or ()), own["steps"]]}


def _fixed_settings(
    path: Path, given: Mapping[str, Any], extension: dict[str, Any]
) -> dict[str, Any]:
    """The run's settings that may not change. It raises if one of the `given` differs."""
    fixed = {key: x for key, x in stored_settings(path).items() if key not in CHANGEABLE_KEYS}
    fixed |= extension
    for key, value in given.items():
        if value != fixed.get(key, value):
            raise UserError(
                f"`{key}` is {value!r}, but the run in {path} has {fixed[key]!r}. Keep it as it "
                "was, or give another `--out`."
            )
    return fixed


def require_unchanged(path: Path, config: Config, checksum: int) -> None:
    """Refuses settings or a corpus other than those of the run in `path`, if there is one."""
    extension = _extension(path, config.steps) if config.extends else {}
    _fixed_settings(path, config.model_dump(exclude=config.unused_keys()), extension)
    if checksum != read_run(path).get("checksum", checksum):
        raise UserError(
            f"`{'tokens' if config.tokens else 'data'}` holds another corpus than the run in "
            f"{path} started on, or an earlier release read its files differently. Give the run's "
            "own files, or another `--out`. The run is untouched, and `optax-mup sample` opens it."
        )


def config_of(named: str, file: Path | None, flags: Mapping[str, Any]) -> Config:
    """The config of the run in the folder `named`, or else in `out`, which may still be empty.

    A setting that neither `file` nor `flags` names is the run's own, and not today's default.
    """
    out = named or flags.get("out") or settings.load_values(file).get("out")
    if not (out and isinstance(out, str)):
        raise UserError("`--resume` needs a run. Give it the folder, or set `--out`.")
    path = storage.locate(out)
    if storage.locate(flags.get("out", out)).resolve() != path.resolve():
        raise UserError("`--resume` and `--out` name two folders. A run stays in its own.")
    if read_run(path):
        file = file or path / "config.toml"
    elif named:
        raise UserError(f"{named} holds no run to resume. Give `--resume` a run folder.")
    values = settings.load_values(file)
    if extension := _extension(path, {**values, **flags}.get("steps")):
        # The folder's own file lists only the earlier ends.
        values.pop("extends", None)
    fixed = _fixed_settings(path, {**values, **flags}, extension)
    return settings.validate(Config, file, fixed | values, {**flags, "out": out})
