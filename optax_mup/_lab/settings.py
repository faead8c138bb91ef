"""Reads settings from TOML files, and says what is wrong with them."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from optax_mup._lab import storage
from optax_mup._lab.commands import GRIDS
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError

Model = TypeVar("Model", bound=pydantic.BaseModel)


def suggest(key: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(key.lower(), known, n=1)
    return f"Did you mean `{near[0]}`?" if near else "The command's `--help` lists them."


def wrong_value(name: str, error: pydantic.ValidationError) -> UserError:
    first = error.errors()[0]
    demand = first["msg"].partition(" ")[2].replace(" after validation", "")
    return UserError(f"{name} is {first['input']!r}, but it {demand}.")


def read(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with storage.explained("read the config", path, "Check the path."):
        content = path.read_bytes()
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"the config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"the config {path} is not valid TOML: {error}. Write lines such as steps = 100, with "
            "text in straight quotes and Windows paths in single ones."
        ) from None


def check_keys(path: Path | None, values: Mapping[str, Any], known: Collection[str]) -> None:
    for key, value in values.items():
        if key not in known:
            if owners := [grid.name for grid in GRIDS if key in grid.file_keys()]:
                hint = f"It is for `optax-mup {'` and `'.join(owners)}`."
            elif isinstance(value, dict) and "variants" in known:
                hint = "The only sections are [variants.NAME]."
            else:
                hint = "The keys need no [section]." if isinstance(value, dict) else None
            raise UserError(
                f"the config {path} has the unknown key {key!r}. {hint or suggest(key, known)}"
            )


def validate(
    kind: type[Model], path: Path | None, values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Model:
    """The file's `values`, with `overrides` in place of its own."""
    try:
        return kind.model_validate({**values, **overrides})
    except pydantic.ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise wrong_value(f"`{key}`" if key in overrides else f"`{key}` in {path}", error) from None


def load_values(path: Path | None) -> dict[str, Any]:
    """What a training config's file holds, with only its keys checked."""
    values = read(path)
    check_keys(path, values, Config.model_fields)
    return values


def load(path: Path | None, overrides: Mapping[str, Any]) -> Config:
    return validate(Config, path, load_values(path), overrides)
