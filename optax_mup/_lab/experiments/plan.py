"""What an experiment runs: variants of a config, each over a grid of a few of its keys."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import pydantic
from pydantic import Field

from optax_mup._lab import settings
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError

_T = TypeVar("_T")
_Values = Annotated[list[_T], Field(min_length=1, max_length=100)] | None


class Grid(pydantic.BaseModel):
    """Every field is both a key of an experiment's TOML file and a flag."""

    model_config = Config.model_config

    learning_rates: _Values[Annotated[float, Field(gt=0)]] = None
    widths: _Values[Annotated[int, Field(ge=2)]] = None
    depths: _Values[Annotated[int, Field(ge=1)]] = None
    seeds: _Values[Annotated[int, Field(ge=0, lt=2**31)]] = None

    @pydantic.field_validator("*")
    @classmethod
    def _distinct(cls, values: list[Any] | None) -> list[Any] | None:
        return values and sorted(set(values))


# The config's key that each of the grid's varies.
VARIED = {"learning_rates": "learning_rate", "widths": "width", "depths": "layers", "seeds": "seed"}
_HEADS = {"sweep": (2, 4, 8), "coord-check": (2, 4, 8, 16)}


class Variant(NamedTuple):
    name: str
    config: Config
    grid: Grid

    @property
    def slug(self) -> str:
        """A name for its folder."""
        return re.sub(r"\W+", "-", self.name.lower()).strip("-")[:80] or "variant"

    def at(self, **changes: Any) -> Config:
        return Config.model_validate(self.config.model_dump(exclude_unset=True) | changes)


def _layer(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """A single `width` above also replaces the `widths` below."""
    return {k: v for k, v in below.items() if VARIED.get(k) not in above} | dict(above)


def _default_widths(command: str, values: Mapping[str, Any]) -> dict[str, Any]:
    size = values.get("head_size", Config().head_size)
    has_size = command == "sweep" and values.keys() & {"width", "depths"}
    if command not in _HEADS or has_size or not (isinstance(size, int) and size > 0):
        return {}
    return {"widths": [heads * size for heads in _HEADS[command]]}


def _variant(command: str, name: str, path: Path | None, values: Any, flags: Any) -> Variant:
    values = _layer(values, flags)
    values = _default_widths(command, values) | values

    def part(kind: Any, chosen: Mapping[str, Any]) -> Any:
        own = {key: value for key, value in chosen.items() if key in kind.model_fields}
        return settings.validate(kind, path, own, {k: own[k] for k in own.keys() & flags.keys()})

    grid = part(Grid, values)
    # The config's own checks should see sizes that will be run.
    firsts = {VARIED[key]: chosen[0] for key, chosen in grid if chosen}
    config = part(Config, values | firsts)
    if config.distributed or config.coordinator:
        raise UserError(
            "experiments run in one process, on any number of its devices. Give "
            "`--distributed false`, and no `--coordinator`."
        )
    return Variant(name, config, grid)


def load(
    command: str, paths: Sequence[Path], flags: Mapping[str, Any], keys: Sequence[str]
) -> list[Variant]:
    """One variant for each file, or for each of its [variants.NAME]. `keys` are the grid's."""
    known, variants = [*Config.model_fields, *keys], []
    for key in keys:
        if key in flags and VARIED[key] in flags:
            raise UserError(f"the flags set both `{key}` and `{VARIED[key]}`. Remove one.")
    for path in paths or [None]:
        values = settings.read(path)
        settings.check_keys(path, values, known + ["variants"] * (command != "coord-check"))
        if not values.keys() & {*keys, "variants"}:
            # In a training config, this is where the training run goes.
            values.pop("out", None)
        # A run folder's config is better known by the folder's name.
        stem = path and (path.absolute().parent.name if path.stem == "config" else path.stem)
        tables = values.pop("variants", {stem or flags.get("rule", Config().rule): {}})
        if not (isinstance(tables, dict) and {*map(type, tables.values())} == {dict}):
            raise UserError(f"`variants` in {path} must be sections, each as [variants.NAME].")
        for name, own in tables.items():
            if key := next((key for key in own if isinstance(own[key], dict)), None):
                raise UserError(
                    f'a name with a dot needs quotes. In {path}, write [variants."{name}.{key}"].'
                )
            settings.check_keys(path, own, known)
            try:
                variants.append(_variant(command, name, path, _layer(values, own), flags))
            except UserError as error:
                raise UserError(f"in {name!r}, {error}") if own or paths[1:] else error from None
    seen: dict[str, str] = {}
    for variant in variants:
        if variant.slug in seen:
            raise UserError(
                f"{seen[variant.slug]!r} and {variant.name!r} would share the folder "
                f"{variant.slug}. Rename one."
            )
        seen[variant.slug] = variant.name
    if len({variant.config.out for variant in variants}) > 1:
        raise UserError("the configs differ in `out`, but an experiment has one. Give `--out`.")
    return variants
