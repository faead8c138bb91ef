"""A run's folder. Later releases must open what this writes, so its format is numbered."""

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

from optax_mup._lab import storage
from optax_mup._lab.config import LAUNCH_KEYS, OWNER_FILE, SOURCE_KEYS, Config
from optax_mup._lab.data import files
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import locks

FORMAT = 1
# Holds the runs that have no `out`.
RUNS = "runs"
Record = dict[str, Any]


def to_json(value: Any, indent: int | None = None) -> str:
    """Writes NaN and infinity as `null`, since strict readers refuse Python's spelling."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent) + "\n"


def from_json(text: str) -> Any:
    """Reads `null` as NaN, which undoes `to_json`."""
    return json.loads(
        text, object_hook=lambda row: {k: math.nan if v is None else v for k, v in row.items()}
    )


def resolved(config: Config) -> dict[str, Any]:
    """The settings to save. They omit the launch keys, so that the folder can be moved or rerun."""
    values = config.model_dump(exclude={*LAUNCH_KEYS, *config.unused_keys()}, exclude_none=True)
    return values | {
        key: files.absolute(storage.on_disk(values[key], key))
        for key in SOURCE_KEYS
        if key in values
    }


def read_run(path: Path) -> Record:
    """The contents of a folder's `run.json`, or nothing if no run has started there."""
    file = path / "run.json"
    with storage.reading(file):
        if not file.exists():
            return {}
        content = file.read_bytes()
    try:
        run = from_json(content.decode())
        newer = run["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is damaged, or not a run's. Give another `--out`.") from None
    if newer:
        raise UserError(
            f"the run in {path} has format {run['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade optax-mup."
        )
    return run


def _record(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        if (record := from_json(line.decode())).keys() >= {"step", "loss", "norms"}:
            return record
    return None


def salvage_records(path: Path) -> tuple[list[Record], bool]:
    """The sound records in `metrics.jsonl`, and whether those are all that it has."""
    file = path / "metrics.jsonl"
    with storage.reading(file):
        # What follows the last line end is a record that a kill cut short.
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    found = [_record(line) for line in lines if line.strip()]
    return [record for record in found if record], all(found)


def read_records(path: Path) -> list[Record]:
    """The records in `metrics.jsonl`, which must hold at least one."""
    records, sound = salvage_records(path)
    if not (records and sound):
        file = path / "metrics.jsonl"
        raise UserError(f"{file} is missing or damaged. Restore it, or move its folder away.")
    return records


def _take(path: Path, resume: bool, command: str) -> bool:
    """Marks the folder as the command's, and returns whether it may be used."""
    mark = path / OWNER_FILE
    if resume and (mark.exists() or read_run(path)):
        # A kill can leave the mark empty.
        owner = (mark.read_bytes().decode() or command) if mark.exists() else "train"
        if owner != command:
            raise UserError(f"{path} belongs to `optax-mup {owner}`. Give another `--out`.")
        return True
    if storage.in_bucket(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            return False
        mark.write_bytes(command.encode())
        return True
    try:
        path.mkdir(exist_ok=True)
        if any(path.iterdir()):
            return False
        # Creating the file claims the folder, even against a run that starts with this one.
        with mark.open("x", encoding="utf-8") as file:
            file.write(command)
    except FileExistsError:
        return False
    return True


def claim(config: Config, resume: bool, command: str = "train") -> tuple[Path, locks.Lock]:
    """Locks a folder for the run. It must be empty or, with `resume`, belong to `command`."""
    if config.out is None:
        names = (Path(RUNS, f"{config.rule}-{number}") for number in itertools.count(1))
    else:
        names = [storage.locate(config.out)]
    hint = ""
    for path in names:
        with storage.explained("write the run folder", path, "Give another `--out`."):
            storage.make_folder(path.parent)
            if _take(path, resume, command):
                return path, locks.acquire(path)
            hint = ", or add `--resume`" if (path / "run.json").exists() and not resume else ""
    raise UserError(
        f"{config.out} already exists and is never overwritten. Give another `--out`{hint}."
    )
