"""What users say about their parameters, where inference cannot tell or should be overruled."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import jax
from optax.contrib import MuonDimensionNumbers

from optax_mup import _checks
from optax_mup._spec.param import Role, StepScaling
from optax_mup._trees import Flat, path_of

Split: TypeAlias = int | Sequence[int] | Literal["heads"]


@dataclass(frozen=True)
class Rule:
    """Overrides inference for the parameters that a pattern matches. None leaves a field alone.

    Args:
      role: "hidden", "embedding", "head", "gain" or "bias".
      in_axes: the axes that are summed over, or an embedding's vocabulary axes.
      out_axes: the feature axes of the output. Axes in neither group are stack axes.
      split_in: cuts the flattened in axes of a hidden matrix, as `split_out` does the out axes.
      split_out: cuts the flattened out axes into separate parameters: a number of equal pieces,
        their sizes, or "heads" for pieces as long as the last out axis.
      scale: multiplies the step and the radius alike.
      radius: replaces the optimizer's radius. Under decay it is 1 / weight decay.
      lr_multiplier: multiplies the learning rate and leaves the radius alone.
      frozen: True for no update at all.
      constrained: False for steps with no clip, decay or sphere.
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
    frozen: bool | None = None
    constrained: bool | None = None

    def __post_init__(self) -> None:
        _checks.choice("role", self.role, (*get_args(Role), None))
        if self.scale is not None:
            _checks.positive("scale", self.scale)
        if self.radius is not None:
            _checks.radius(self.radius)
        if self.lr_multiplier is not None:
            _checks.positive("lr_multiplier", self.lr_multiplier)
        for name, split in (("split_in", self.split_in), ("split_out", self.split_out)):
            if isinstance(split, str):
                _checks.choice(name, split, ["heads"])
            elif split is not None:
                for size in split if isinstance(split, Sequence) else [split]:
                    _checks.count(name, size)

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"


def given(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in vars(rule).items() if value is not None}


def merge(base: Rule, override: Rule) -> Rule:
    return dataclasses.replace(base, **given(override))


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything beyond the parameters' names and shapes that decides how they are treated.

    Wherever `layout=` is taken, a plain dict of rules stands for `Layout(rules)`.

    Args:
      rules: `{pattern: Rule}`. A pattern is a glob for a whole path, or for its end from any "/".
        Where several match, later ones override the fields that they set. Also accepted: what
        `optax.contrib.muon` takes as `muon_weight_dimension_numbers`.
      model: the whole model, of which only shapes and module types are read. It tells an NNX
        optimizer the module types, and an optimizer under `optax.partition` what is masked.
      other_width: the same model or parameters at another width. `jax.eval_shape` is enough.
      step_scaling: the size of a hidden matrix's step. "mup" is `sqrt(out / in)`, "optax" is
        `sqrt(max(1, out / in))` and "adam_rms" is `0.2 sqrt(max(in, out))`. Radii are unaffected.
    """

    rules: Any = None
    _: KW_ONLY
    model: Any = dataclasses.field(default=None, repr=False)
    other_width: Any = dataclasses.field(default=None, repr=False)
    step_scaling: StepScaling = "mup"

    def __post_init__(self) -> None:
        _checks.choice("step_scaling", self.step_scaling, get_args(StepScaling))
        if not (is_function(self.rules) or _is_patterns(self.rules)):
            _dimension_rules(self.rules)


LayoutLike: TypeAlias = Layout | Mapping[str, Rule] | Any


def as_layout(layout: LayoutLike) -> Layout:
    if is_function(layout):
        raise TypeError(
            "`layout` cannot be a bare function, because `optax.inject_hyperparams` would take it "
            "for a schedule. Pass `mup.Layout(function)`."
        )
    return layout if isinstance(layout, Layout) else Layout(layout)


def is_function(rules: Any) -> bool:
    """An Equinox module is callable too, but unlike a function it is not a leaf."""
    return callable(rules) and jax.tree_util.all_leaves([rules])


def _is_patterns(rules: Any) -> bool:
    return isinstance(rules, Mapping) and all(
        isinstance(pattern, str) and isinstance(rule, Rule) for pattern, rule in rules.items()
    )


def _dimension_rules(tree: Any) -> dict[str, Rule]:
    """A tree of `MuonDimensionNumbers` as rules by path prefix. None is left to inference."""
    rules = {}
    for keys, spec in jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: isinstance(node, MuonDimensionNumbers)
    ):
        if not isinstance(spec, MuonDimensionNumbers):
            raise TypeError(
                "`layout` must be a `mup.Layout`, a dict such as "
                "`{'head/kernel': mup.Rule(role='head')}`, or a tree of "
                f"`optax.contrib.MuonDimensionNumbers`, but it holds {spec!r}."
            )
        rules[path_of(keys)] = Rule(
            "hidden", in_axes=spec.reduction_axis, out_axes=spec.output_axis
        )
    return rules


def _matches(pattern: str, path: str) -> bool:
    return path == pattern or any(fnmatch.fnmatchcase(path, p) for p in (pattern, f"*/{pattern}"))


def is_under(prefix: str, path: str) -> bool:
    # The second form is a prefix that was mapped over a Flax box.
    return not prefix or f"{path}/".startswith(f"{prefix}/") or prefix == f"{path}/value"


def _no_match(pattern: str, paths: Sequence[str]) -> ValueError:
    depth = pattern.count("/") + 1

    def likeness(path: str) -> float:
        parts = path.split("/")
        windows = ("/".join(parts[i : i + depth]) for i in range(len(parts)))
        return max(difflib.SequenceMatcher(None, pattern, w).ratio() for w in windows)

    near = ", ".join(map(repr, sorted(paths, key=likeness, reverse=True)[:3]))
    return ValueError(
        f"The layout's pattern {pattern!r} matches no parameter. The nearest paths are {near}; "
        "`mup.describe(params)` lists them all."
    )


def match_rules(layout: Layout, flat: Flat) -> dict[str, Rule]:
    """The merged rule of each path that has one."""
    rules, matches = layout.rules, _matches
    if is_function(rules):
        rules = rules(flat.mirror(flat.arrays))
    if not _is_patterns(rules):
        rules, matches = _dimension_rules(rules), is_under
    paths = [*flat.arrays, *flat.masked]
    matched: dict[str, Rule] = {}
    for pattern, rule in rules.items():
        hits = [path for path in paths if matches(pattern, path)]
        if not hits:
            raise _no_match(pattern, paths)
        matched |= {path: merge(matched.get(path, Rule()), rule) for path in hits}
    return matched
