"""A layout: the user's rules, and more for inference to go by."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, get_args

from optax_mup import _checks
from optax_mup._spec import layout_json
from optax_mup._spec.outline import Outline, outline
from optax_mup._spec.param import StepScaling
from optax_mup._spec.patterns import Patterns, read_patterns
from optax_mup._spec.rules import Rule
from optax_mup._trees import Flat, flatten, is_function


@dataclass(frozen=True)
class Layout:
    """Everything beyond the parameters' names and shapes that decides how they are treated.

    Wherever `layout=` is taken, a plain dict of rules stands for `Layout(rules)`. A layout keeps
    shapes and never weights. It can be compared, hashed and pickled.

    Args:
      rules: `{pattern: rule}`, where a rule is a `Rule` or a dict of its fields. A pattern is a
        glob for a whole path, or for its end from any "/", or it is a role, as "role:embedding".
        Where several match, later ones override the fields that they set. Also accepted: what
        `optax.contrib.muon` takes as `muon_weight_dimension_numbers`.
      model: the whole model, of which only shapes and module types are read. It tells an NNX
        optimizer the module types, and an optimizer under `optax.partition` what is masked.
      other_width: the same model or parameters at another width. `jax.eval_shape` is enough.
      step_scaling: the size of a hidden matrix's step. "mup" is `sqrt(out / in)`, "optax" is
        `sqrt(max(1, out / in))` and "adam_rms" is `0.2 sqrt(max(in, out))`. Radii are unaffected.

    Example:
      >>> import optax_mup as mup
      >>> layout = mup.Layout({"role:embedding": {"lr_multiplier": 2}, "out/*": mup.Rule("head")})
      >>> mup.Layout.from_json(layout.to_json()) == layout
      True
    """

    rules: Any = field(default=None, compare=False)
    _: KW_ONLY
    model: Any = field(default=None, repr=False)
    other_width: Any = field(default=None, repr=False)
    step_scaling: StepScaling = "mup"
    # `rules` as `Patterns`, or the function that has yet to be given the parameters.
    _patterns: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        _checks.choice("step_scaling", self.step_scaling, get_args(StepScaling))
        rules, kept = self.rules, {}
        for name in ("model", "other_width"):
            if not isinstance(given := getattr(self, name), Outline | None):
                flat = flatten(given)
                kept[name] = outline(flat, given)
                if name == "model" and is_function(rules):
                    kept["rules"] = rules = rules(flat.mirror(flat.arrays))
        kept["_patterns"] = rules if is_function(rules) else read_patterns(rules)
        for name, value in kept.items():
            object.__setattr__(self, name, value)

    def to_json(self) -> str:
        """The whole layout as JSON text, with the shapes of `model` and `other_width`."""
        if is_function(self._patterns):
            raise ValueError(
                "This layout's rules are a function, which JSON cannot hold. Pass `model=params` "
                "to `mup.Layout` too, so that it is called at once."
            )
        return layout_json.write(self._patterns, self.model, self.other_width, self.step_scaling)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Layout":
        """Reads what `to_json` wrote or a person typed. A `ValueError` names any wrong key."""
        try:
            return cls(**layout_json.read(text))
        except TypeError as error:
            raise ValueError(str(error)) from None


LayoutLike: TypeAlias = Layout | Mapping[str, Rule | Mapping[str, Any]] | Any


def as_layout(layout: LayoutLike) -> Layout:
    if is_function(layout):
        raise TypeError(
            "`layout` cannot be a bare function, because `optax.inject_hyperparams` would take it "
            "for a schedule. Pass `mup.Layout(function)`."
        )
    return layout if isinstance(layout, Layout) else Layout(layout)


def patterns_for(layout: Layout, flat: Flat) -> Patterns:
    given = layout._patterns
    return read_patterns(given(flat.mirror(flat.arrays))) if is_function(given) else given
