"""The commands, and the keys that each takes besides the config's.

The flags, the help, the keys that a TOML file may hold and the hints all come from these models.
"""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
from pydantic import Field

from optax_mup._lab.config import Config

# The config's key for which each list of an experiment gives the values.
LISTS = {"learning_rates": "learning_rate", "widths": "width", "depths": "layers", "seeds": "seed"}

_T = TypeVar("_T")
_Values = Annotated[list[_T], Field(min_length=1, max_length=100)] | None
_LearningRates = _Values[Annotated[float, Field(gt=0)]]
_Widths = _Values[Annotated[int, Field(ge=2)]]
_Depths = _Values[Annotated[int, Field(ge=1)]]
_Seeds = _Values[Annotated[int, Field(ge=0, lt=2**31)]]


class Command(pydantic.BaseModel):
    """A subclass's docstring is its help, and each of its fields is a flag."""

    model_config = Config.model_config

    name: ClassVar[str]
    # What the words that are not flags stand for.
    takes: ClassVar[str] = "one TOML file"


class Train(Command):
    """Train a muP transformer on text, with its weights bounded. Flags override the file."""

    name = "train"

    resume: str | None = Field(
        default=None,
        description="go on with the run in FOLDER; without one, with any that is in --out",
    )
    dry_run: bool = Field(
        default=False, description="print the parameters, memory and FLOPs, and allocate nothing"
    )
    devices: int | None = Field(
        default=None, ge=1, le=1024, description="how many devices --dry-run should plan for"
    )


class Sample(Command):
    """Continue a prompt with a run's latest checkpoint."""

    name = "sample"
    takes = "a run folder"

    prompt: str = Field(
        default="", description="text, or token numbers for a run on tokens with no --tokenizer"
    )
    length: int = Field(default=200, ge=1, le=10**5, description="tokens to add")
    temperature: float = Field(
        default=0.8, ge=0, le=1000, description="divides the logits; 0 takes the likeliest token"
    )
    seed: int = Field(default=0, ge=0, lt=2**31, description="seeds the draws")
    tokenizer: str | None = Field(
        default=None,
        min_length=1,
        description="for a run on tokens: a tokenizer.json, or a Hugging Face model's name",
    )


class Grid(Command):
    """A command that makes a run for each value in its lists, which are keys of the file too."""

    # Whether a file may hold [variants.NAME] sections.
    has_variants: ClassVar[bool] = True

    @classmethod
    def file_keys(cls) -> list[str]:
        """The keys that its TOML files may hold."""
        return [*Config.model_fields, *cls.model_fields, *["variants"] * cls.has_variants]

    @classmethod
    def default_heads(cls, given: Collection[str]) -> tuple[int, ...]:
        """The default `widths` as numbers of heads, when the keys `given` are set."""
        return ()

    @pydantic.field_validator("*")
    @classmethod
    def _distinct(cls, values: list[Any] | None) -> list[Any] | None:
        return values and sorted(set(values))


class Sweep(Grid):
    """Find the best learning rate at each width or depth."""

    name = "sweep"

    learning_rates: _LearningRates = Field(
        default=None,
        description="rates to try (default: from a quarter of learning_rate to 4 times it)",
    )
    widths: _Widths = Field(
        default=None,
        description="widths to try (default: width if it is set, or else 2, 4 and 8 heads)",
    )
    depths: _Depths = Field(
        default=None, description="numbers of layers to try, in place of widths"
    )
    seeds: _Seeds = Field(default=None, description="seeds to average over (default: seed)")

    @classmethod
    def default_heads(cls, given: Collection[str]) -> tuple[int, ...]:
        return () if "width" in given or "depths" in given else (2, 4, 8)


class Compare(Grid):
    """Train several configs with several seeds."""

    name = "compare"
    takes = "one or more TOML files"

    learning_rates: _LearningRates = Field(
        default=None, description="rates to tune on the first seed (default: learning_rate)"
    )
    seeds: _Seeds = Field(
        default=None, description="seeds to run (default: seed if it is set, or else 0, 1 and 2)"
    )


class CoordCheck(Grid):
    """Check that no layer's activations, or their changes, depend on the width. It trains for 5
    steps, unless the flag --steps says otherwise."""

    name = "coord-check"
    has_variants = False

    widths: _Widths = Field(
        default=None, description="widths to compare (default: 2, 4, 8 and 16 heads)"
    )

    @classmethod
    def default_heads(cls, given: Collection[str]) -> tuple[int, ...]:
        return (2, 4, 8, 16)


GRIDS = (Sweep, Compare, CoordCheck)
COMMANDS: dict[str, type[Command]] = {command.name: command for command in (Train, Sample, *GRIDS)}
