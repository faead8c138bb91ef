"""What users say about their parameters, where inference cannot tell or should be overruled."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from optax_mup import _checks
from optax_mup._spec.reading import Role

Split: TypeAlias = int | Sequence[int] | Literal["heads"]
_SWITCHES = ("frozen", "constrained", "checked")


def _whole_numbers(name: str, value: Any) -> int | tuple[int, ...]:
    several = isinstance(value, Sequence) and not isinstance(value, str)
    each: Any = value if several else [value]
    if name.startswith("split"):
        each = [_checks.count(name, n) for n in each]
    elif not all(isinstance(n, numbers.Integral) for n in each):
        raise TypeError(f"`{name}` must be a whole number or a list of them, got {value!r}.")
    return tuple(map(int, each)) if several else int(each[0])


@dataclass(frozen=True)
class Rule:
    """Overrides inference for the parameters that a pattern matches. None leaves a field alone.

    In a layout, a plain dict of these arguments stands for a `Rule`.

    Args:
      role: "hidden", "embedding", "head", "gain" or "bias".
      in_axes: the axes that are summed over, or an embedding's vocabulary axes.
      out_axes: the feature axes of the output. Axes in neither group are stack axes.
      split_in: cuts the flattened in axes of a hidden matrix, as `split_out` does the out axes.
      split_out: cuts the flattened out axes into separate parameters: a number of equal pieces,
        their sizes, or "heads" for pieces as long as the last out axis.
      scale: multiplies the step and the radius alike. It replaces a head's default of 8, and any
        factors that `infer_layout` found.
      radius: replaces the optimizer's radius. Under decay it is 1 / weight decay.
      lr_multiplier: multiplies the learning rate and leaves the radius alone.
      layer_multiplier: a second factor on the learning rate, which leaves that of a role in force.
        For scanned layers it may be a list, with one number for each slice of the first stack axis.
      decay_multiplier: multiplies a ready optimizer's `weight_decay`. 0 turns that off.
      frozen: True for no update at all.
      constrained: False for steps with no clip, decay or sphere.
      checked: False for `prepare` to accept this reading, whatever it measures.
    """

    role: Role | None = None
    _: KW_ONLY
    in_axes: int | Sequence[int] | None = None
    out_axes: int | Sequence[int] | None = None
    split_in: Split | None = None
    split_out: Split | None = None
    scale: float | None = None
    radius: float | Literal["initial"] | None = None
    lr_multiplier: float | None = None
    layer_multiplier: float | Sequence[float] | None = None
    decay_multiplier: float | None = None
    frozen: bool | None = None
    constrained: bool | None = None
    checked: bool | None = None

    def __post_init__(self) -> None:
        # Fields become plain numbers and tuples, so that a rule can be hashed and written as JSON.
        for name, value in given(self).items():
            # Otherwise "false" in quotes would freeze a parameter.
            if isinstance(value, bool | np.bool_) != (switch := name in _SWITCHES):
                raise TypeError(f"`{name}` must {'' if switch else 'not '}be true or false.")
            if name == "role":
                _checks.choice(name, value, get_args(Role))
            elif switch:
                value = bool(value)
            elif name.startswith("split") and isinstance(value, str):
                _checks.choice(name, value, ["heads"])
            elif name.startswith("split") or name.endswith("axes"):
                value = _whole_numbers(name, value)
            elif name == "radius" and isinstance(value, str):
                _checks.radius(value)
            elif name == "decay_multiplier":
                value = _checks.rate(name, _checks.known(name, value))
            elif name == "layer_multiplier" and np.ndim(value) == 1 and len(value):
                for each in value:
                    _checks.positive(name, each)
                value = tuple(map(float, value))
            else:
                _checks.positive(name, value)
                value = float(value)
            object.__setattr__(self, name, value)

    @property
    def settles(self) -> bool:
        """Whether it says what a parameter is, or freezes it, so that nothing is left to guess."""
        return bool(self.frozen or self.role or self.has_axes)

    @property
    def has_axes(self) -> bool:
        return self.in_axes is not None or self.out_axes is not None

    @property
    def splits(self) -> bool:
        return self.split_in is not None or self.split_out is not None

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"


def given(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in vars(rule).items() if value is not None}


NO_RULE = Rule()


def merge(base: Rule, override: Rule) -> Rule:
    return dataclasses.replace(base, **given(override))


def wrong_layout(key: str, value: Any) -> TypeError:
    return TypeError(
        "`layout` must be a `mup.Layout`, a dict such as `{'head/kernel': {'role': 'head'}}`, or a "
        f"tree of `optax.contrib.MuonDimensionNumbers`, but it holds {value!r}"
        + (f" at {key!r}." if key else ".")
    )


def as_rule(pattern: str, fields: Any) -> Rule:
    """A `Rule`, or a plain dict of its fields as a config file gives them."""
    if isinstance(fields, Rule):
        return fields
    if not isinstance(fields, Mapping):
        raise wrong_layout(pattern, fields)
    _checks.keys(f"The rule for {pattern!r}", fields, list(vars(Rule())))
    try:
        return Rule(**fields)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the rule for {pattern!r}, {error}") from None
