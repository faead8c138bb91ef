"""A layout: the table of what each parameter is, and the user's rules over it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, get_args

from optax_mup import _checks
from optax_mup._migrate import layouts as old_formats
from optax_mup._spec import heads_json, layout_json
from optax_mup._spec.amend import amend
from optax_mup._spec.heads import Heads
from optax_mup._spec.names.read import outline, read_names
from optax_mup._spec.param import ParamSpec, StepScaling
from optax_mup._spec.patterns import Patterns, read_patterns, require_paths
from optax_mup._spec.reading import Shape, Table
from optax_mup._trees import Flat, flatten, is_function


class Layout:
    """What each parameter is, and so how large its steps and its bound are.

    `infer_layout` makes one from the forward pass. One that is made here goes by names and shapes:
    those of `model`, or else those of the parameters that it is used with. Wherever `layout=` is
    taken, a plain dict of rules stands for `Layout(rules)`. A layout keeps no weights. It can be
    compared, hashed and pickled.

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

    rules: Any
    step_scaling: StepScaling
    # `rules` in the form that is matched. None for a function, which has yet to see the parameters.
    patterns: Patterns | None
    # Without a model there is no table yet. `specs_of` then fills one for the parameters at hand,
    # with the help of their shapes at the other width.
    table: Table | None
    other_shapes: dict[str, Shape]
    # The table as the rules amend it.
    specs: dict[str, ParamSpec] | None
    # What each attention's logits are made from. None if no forward pass has shown that.
    attention: tuple[Heads, ...] | None
    # How many positions an update learns from, by the batch that was traced.
    batch_tokens: int | None

    def __init__(
        self,
        rules: Any = None,
        *,
        model: Any = None,
        other_width: Any = None,
        step_scaling: StepScaling = "mup",
    ) -> None:
        other = {} if other_width is None else dict(outline(flatten(other_width)).shapes)
        if model is None:
            self._set(rules, None, other, step_scaling)
            return
        flat = flatten(model)
        rules = rules_for(rules, flat)
        table = read_names(outline(flat, model), read_patterns(rules), other)
        self._set(rules, table, {}, step_scaling)

    def _set(
        self,
        rules: Any,
        table: Table | None,
        other: dict[str, Shape],
        step_scaling: StepScaling,
        attention: tuple[Heads, ...] | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        _checks.choice("step_scaling", step_scaling, get_args(StepScaling))
        patterns = None if is_function(rules) else read_patterns(rules)
        specs = None if table is None or patterns is None else amend(table, patterns, step_scaling)
        vars(self).update(
            rules=rules,
            step_scaling=step_scaling,
            patterns=patterns,
            table=table,
            other_shapes=other,
            specs=specs,
            attention=attention,
            batch_tokens=batch_tokens,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A layout cannot be changed. Make a new one with another `{name}`.")

    def _key(self) -> tuple[Any, ...]:
        table = None if self.table is None else frozenset(self.table.items())
        rules = self.rules if self.patterns is None else self.patterns
        traced = self.attention, self.batch_tokens
        return rules, table, frozenset(self.other_shapes.items()), self.step_scaling, *traced

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        table = "" if self.table is None else f", a table of {len(self.table)} parameters"
        return f"Layout(rules={self.rules!r}, step_scaling={self.step_scaling!r}{table})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the JSON where it can, so that there is one stored format to maintain."""
        if self.patterns is None:
            return from_table, (self.rules, None, self.other_shapes, self.step_scaling)
        return Layout.from_json, (self.to_json(),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a pickle of an earlier release comes with a state."""
        self._set(*old_formats.from_pickle(state))

    def to_json(self) -> str:
        """The whole layout as JSON text: its rules, and its table if it has a model."""
        if self.patterns is None:
            raise ValueError(
                "This layout's rules are a function, which JSON cannot hold. Pass `model=params` "
                "to `mup.Layout` too, so that it is called at once."
            )
        parts = self.table, self.other_shapes, self.step_scaling
        traced = {"attention": heads_json.write(self.attention), "batch_tokens": self.batch_tokens}
        return layout_json.write(self.patterns, *parts, traced)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Layout":
        """Reads what `to_json` wrote or a person typed. A `ValueError` names any wrong key."""
        data = layout_json.parse(text)
        read = old_formats.from_json if old_formats.is_old(data) else layout_json.read
        try:
            rules, table, other, scaling = read(data)
            attention, tokens = (
                heads_json.read(data.get("attention"), table),
                data.get("batch_tokens"),
            )
            tokens = None if tokens is None else _checks.count("batch_tokens", tokens)
            return from_table(rules, table, other, scaling, attention, tokens)
        except TypeError as error:
            raise ValueError(str(error)) from None


def from_table(
    rules: Any,
    table: Table | None,
    other: dict[str, Shape],
    step_scaling: StepScaling,
    attention: tuple[Heads, ...] | None = None,
    batch_tokens: int | None = None,
) -> Layout:
    layout = Layout.__new__(Layout)
    layout._set(rules, table, other, step_scaling, attention, batch_tokens)
    return layout


def rules_for(rules: Any, flat: Flat) -> Any:
    """Rules may be a function of the parameters, as Optax's dimension numbers may."""
    require_paths(rules, flat)
    return rules(flat.mirror(flat.arrays)) if is_function(rules) else rules


# The containers hold rules by pattern, or are a tree of `MuonDimensionNumbers`.
LayoutLike: TypeAlias = Layout | Mapping[str, Any] | Sequence[Any] | None


def as_layout(layout: LayoutLike) -> Layout:
    if is_function(layout):
        raise TypeError(
            "`layout` cannot be a bare function, because `optax.inject_hyperparams` would take it "
            "for a schedule. Pass `mup.Layout(function)`."
        )
    return layout if isinstance(layout, Layout) else Layout(layout)
