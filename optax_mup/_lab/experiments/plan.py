"""What an experiment runs: variants of a config, each over a grid of a few of its keys."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from optax_mup._lab import settings, storage
from optax_mup._lab.commands import LISTS, CoordCheck, Grid
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError

_G = TypeVar("_G", bound=Grid)


class Variant(NamedTuple, Generic[_G]):
    name: str
    config: Config
    grid: _G

    @property
    def slug(self) -> str:
        """A name for its folder."""
        return re.sub(r"\W+", "-", self.name.lower()).strip("-")[:80] or "variant"

    def at(self, **changes: Any) -> Config:
        return Config.model_validate(self.config.model_dump(exclude_unset=True) | changes)


def _override(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A single value such as `width` also replaces the base's list, `widths`."""
    return {k: v for k, v in base.items() if LISTS.get(k) not in overrides} | dict(overrides)


def _default_widths(command: type[Grid], values: Mapping[str, Any]) -> dict[str, Any]:
    size, counts = values.get("head_size", Config().head_size), command.default_heads(values)
    if not (counts and isinstance(size, int) and size > 0):
        return {}
    return {"widths": [heads * size for heads in counts]}


def _variant(
    command: type[_G], name: str, path: Path | None, values: Any, flags: Any
) -> Variant[_G]:
    values = _override(values, flags)
    values = _default_widths(command, values) | values

    def part(kind: Any, chosen: Mapping[str, Any]) -> Any:
        own = {key: value for key, value in chosen.items() if key in kind.model_fields}
        return settings.validate(kind, path, own, {k: own[k] for k in own.keys() & flags.keys()})

    grid = part(command, values)
    # Validate the config at each list's first value, since its own value may never be run.
    firsts = {LISTS[key]: chosen[0] for key, chosen in grid if chosen}
    config = part(Config, values | firsts)
    if config.distributed or config.coordinator:
        raise UserError(
            "experiments run in one process, on any number of its devices. Give "
            "`--distributed false`, and no `--coordinator`."
        )
    return Variant(name, config, grid)


def load(command: type[_G], paths: Sequence[Path], flags: Mapping[str, Any]) -> list[Variant[_G]]:
    """One variant for each file, or for each of its [variants.NAME]."""
    known, variants = command.file_keys(), []
    for key, single in LISTS.items():
        if key in flags and single in flags:
            raise UserError(f"the flags set both `{key}` and `{single}`. Remove one.")
    for path in paths or [None]:
        values = settings.read(path)
        settings.check_keys(path, values, known)
        if not values.keys() & {*command.model_fields, "variants"}:
            # This is a training config, whose `out` is for its training run.
            values.pop("out", None)
        # A run's `config.toml` is named after its folder.
        stem = path and (Path(path).absolute().parent.name if path.stem == "config" else path.stem)
        if command is CoordCheck:
            # The recipe's first steps grow with the width, up to a cap, so it fails a short check.
            values.setdefault("rule", "sso")
        rule = flags.get("rule", values.get("rule", Config().rule))
        tables = values.pop("variants", {stem or rule: {}})
        if not (isinstance(tables, dict) and {*map(type, tables.values())} == {dict}):
            raise UserError(f"`variants` in {path} must be sections, each as [variants.NAME].")
        for name, own in tables.items():
            if key := next((key for key in own if isinstance(own[key], dict)), None):
                raise UserError(
                    f'a name with a dot needs quotes. In {path}, write [variants."{name}.{key}"].'
                )
            settings.check_keys(path, own, {*known} - {"variants"})
            try:
                merged = _override(values, own)
                variants.append(_variant(command, name, path, merged, flags))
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


def folder_of(paths: Sequence[Path], variants: Sequence[Variant[Any]]) -> Path:
    """The same command always gets the same folder, so that it can be restarted."""
    first = variants[0]
    name = paths[0].stem if len(paths) == 1 else "+".join(sorted(v.slug for v in variants))
    name = first.slug if name == "config" else name[:100]
    return storage.locate(first.config.out or f"runs/{first.grid.name}-{name}")
