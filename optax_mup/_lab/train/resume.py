"""Resumes a run with the settings that it began with, and refuses any others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optax_mup._lab import settings, storage
from optax_mup._lab.config import CHANGEABLE_KEYS, Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train.folder import read_run
from optax_mup._migrate import runs


def stored_settings(path: Path) -> dict[str, Any]:
    """The settings that the run in `path` began with, or nothing if there is no run."""
    if not (run := read_run(path)):
        return {}
    values = runs.settings(run, lambda: settings.read(path / "config.toml"))
    unused = Config.model_construct(**values).unused_keys()
    return {key: value for key, value in values.items() if key not in unused}


def _fixed_settings(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's settings that may not change. It raises if one of the `given` differs."""
    fixed = {key: x for key, x in stored_settings(path).items() if key not in CHANGEABLE_KEYS}
    for key, value in given.items():
        if value != fixed.get(key, value):
            raise UserError(
                f"`{key}` is {value!r}, but the run in {path} has {fixed[key]!r}. Keep it as it "
                "was, or give another `--out`."
            )
    return fixed


def require_unchanged(path: Path, config: Config, checksum: int) -> None:
    """Refuses settings or a corpus other than those of the run in `path`, if there is one."""
    _fixed_settings(path, config.model_dump(exclude=config.unused_keys()))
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
    fixed = _fixed_settings(path, {**values, **flags})
    return settings.validate(Config, file, fixed | values, {**flags, "out": out})
