"""Decides whether a run that a folder holds may go on with the settings now given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optax_mup._lab import settings, storage
from optax_mup._lab.config import CHANGEABLE_KEYS, SOURCE_KEYS, Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train.folder import Record, read_run, resolved


def saved_settings(path: Path, run: Record) -> dict[str, Any]:
    """Those with which the run started. Format 1 may have them only in its `config.toml`."""
    # A run that does not name its sampling is from when there was only one.
    return {"sampling": "random"} | (run.get("settings") or settings.read(path / "config.toml"))


def _require_same(path: Path, given: Mapping[str, Any], checksum: int | None = None) -> None:
    """Refuses settings, or a corpus, other than those with which the run in `path` started."""
    if not (run := read_run(path)):
        return
    saved = {key: field.default for key, field in Config.model_fields.items()}
    saved |= saved_settings(path, run)
    remedy = "Keep it as it was, or give another `--out`."
    # The corpus may have moved, if a checksum can show that it is the same.
    changeable = {*CHANGEABLE_KEYS, *(SOURCE_KEYS if "checksum" in run or checksum is None else ())}
    for key, value in given.items():
        if key not in changeable and value != saved[key]:
            raise UserError(
                f"`{key}` is {value!r}, but the run in {path} has {saved[key]!r}. {remedy}"
            )
    if checksum is not None and checksum != run.get("checksum", checksum):
        key = "tokens" if saved["tokens"] else "data"
        raise UserError(f"`{key}` holds another corpus than the run in {path} started on. {remedy}")


def require_unchanged(path: Path, config: Config, checksum: int) -> None:
    given = config.model_dump(exclude=config.unused_keys()) | resolved(config)
    _require_same(path, given, checksum)


def config_of(named: str, file: Path | None, flags: Mapping[str, Any]) -> Config:
    """The config of the run in the folder `named`, or else in `out`, which may still be empty."""
    out = named or flags.get("out") or settings.read(file).get("out")
    if not (out and isinstance(out, str)):
        settings.load(file, flags)
        raise UserError("`--resume` needs a run. Give it the folder, or set `--out`.")
    path = storage.locate(out)
    if storage.locate(flags.get("out", out)).resolve() != path.resolve():
        raise UserError("`--resume` and `--out` name two folders. A run stays in its own.")
    if run := read_run(path):
        _require_same(path, flags)
        file = file or path / "config.toml"
        # These defaults may have changed since the run began. The others follow the rule.
        saved, written = saved_settings(path, run), settings.read(file)
        kept = {"rule", "sampling"} & (saved.keys() - written.keys())
        flags = {**{key: saved[key] for key in kept}, **flags}
    elif named:
        raise UserError(f"{named} holds no run to resume. Give `--resume` a run folder.")
    return settings.load(file, {**flags, "out": out})
