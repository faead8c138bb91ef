"""Combines inference with the user's rules into one `ParamSpec` for each parameter."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from optax_mup._spec import messages
from optax_mup._spec.layout import Layout, LayoutLike, as_layout, patterns_for
from optax_mup._spec.names import words
from optax_mup._spec.names.doubts import doubts
from optax_mup._spec.names.evidence import Reading, Shapes, sizes
from optax_mup._spec.names.read import NO_RULE
from optax_mup._spec.names.stacks import with_own_axes
from optax_mup._spec.outline import Outline, outline
from optax_mup._spec.param import DEFAULT_SCALES, ParamSpec, Shape
from optax_mup._spec.patterns import Patterns, require_paths
from optax_mup._spec.readings import FROZEN, read_all, suggestions, unclear_in
from optax_mup._spec.rules import Rule, Split
from optax_mup._spec.traced import BRANCHES, Traced
from optax_mup._trees import Flat, flatten


def resolve(params: Any, *, layout: LayoutLike = None) -> dict[str, ParamSpec]:
    """How every transformation with this layout treats each parameter, by path.

    It reads only shapes, so the result of `jax.eval_shape` will do. `describe` prints the same.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params = {"layers": {"up": {"kernel": jnp.zeros((3, 8, 32))}}}
      >>> spec = mup.resolve(params)["layers/up/kernel"]
      >>> spec.role, spec.stack_axes, spec.in_axes, spec.out_axes
      ('hidden', (0,), (1,), (2,))
    """
    return {spec.path: spec for spec in specs_of(flatten(params), as_layout(layout))}


def specs_of(flat: Flat, layout: Layout) -> tuple[ParamSpec, ...]:
    if not flat.arrays:
        return ()
    require_paths(layout.rules, flat)
    dtypes = tuple(array.dtype for array in flat.arrays.values())
    own = outline(flat)
    # `nnx.Optimizer` hides the module, and all must read alike, so its types only raise doubts.
    unused = outline(flat, flat.module).typed if flat.module is not None else ()
    return _infer(own, dtypes, patterns_for(layout, flat), layout, unused)


@functools.lru_cache(maxsize=64)
def _infer(
    own: Outline,
    dtypes: tuple[Any, ...],
    patterns: Patterns,
    layout: Layout,
    unused: tuple[tuple[str, Reading, int], ...],
) -> tuple[ParamSpec, ...]:
    """Cached, since every transformation of a chain asks at `init` and at every trace."""
    whole = layout.model or own
    shapes = Shapes(dict(whole.shapes), dict.fromkeys(whole.masked), _other_shapes(whole, layout))
    for path, shape in own.shapes:
        if shapes.of.get(path) != shape:
            raise ValueError(
                f"The layout's `model` has no parameter {path!r} of shape {shape}. Pass the model "
                "or tree that these parameters come from. A layout from `mup.infer_layout` fits "
                "only the tree and the size that it was read from, so infer one for each."
            )
    traced = dict(whole.traced)
    if by_names := len(traced) < len(shapes.of):
        shapes = with_own_axes(shapes)
    typed = {path: (known, count) for path, known, count in whole.typed or unused}
    rules, readings, pieces = found = read_all(shapes, whole, patterns, {})
    untrainable = {
        path: dtype
        for (path, _), dtype in zip(own.shapes, dtypes, strict=True)
        if not rules.get(path, NO_RULE).frozen and not jnp.issubdtype(dtype, jnp.floating)
    }
    if unclear_in(own, found).keys() - untrainable.keys():
        fixes = suggestions(shapes, own, whole, patterns, typed, untrainable)
        raise messages.refusal(shapes, layout, fixes)
    if untrainable:
        (path, dtype), others = next(iter(untrainable.items())), len(untrainable) - 1
        freeze = messages.condensed(dict.fromkeys(untrainable, FROZEN), list(shapes.of))
        raise TypeError(
            f"The parameter {path!r} has dtype {dtype}, but only real floating-point parameters "
            f"can be trained. Cast it{f' and {others} more' if others else ''}, or add "
            f"{messages.show(freeze)} to the rules."
        )
    clear = {path: reading for path, reading in readings.items() if isinstance(reading, Reading)}
    doubted = doubts(shapes, clear, rules, typed, pieces, traced) if by_names else {}
    specs = []
    for path, shape in own.shapes:
        rule = rules.get(path, NO_RULE)
        reading = clear.get(path) or Reading("bias", (), tuple(range(len(shape))), "not trained")
        if known := traced.get(path):
            specs.append(_traced_spec(path, shape, reading, rule, known, layout))
        else:
            spec = _spec(path, shape, reading, rule, pieces.get(path, 1), layout)
            specs.append(dataclasses.replace(spec, doubt=doubted.get(path, "")))
    return tuple(specs)


def _other_shapes(whole: Outline, layout: Layout) -> dict[str, Shape]:
    if layout.other_width is None:
        return {}
    own, other = dict(whole.shapes), dict(layout.other_width.shapes)
    for path, shape in own.items():
        if path not in other or len(other[path]) != len(shape):
            raise ValueError(
                f"`other_width` has no parameter {path!r} with {len(shape)} axes. It must be the "
                "same model, with the same depth, at another width."
            )
    if all(other[path] == shape for path, shape in own.items()):
        raise ValueError("`other_width` has the model's own shapes. Build it at another width.")
    return other


def _cut(path: str, name: str, split: Split | None, lengths: Shape) -> tuple[int, ...]:
    """The sizes of the pieces of axes with these lengths."""
    total = math.prod(lengths)
    if split == "heads" and len(lengths) < 2:
        raise ValueError(
            f"`{name}='heads'` needs an axis of heads, which {path!r} lacks. Give their number."
        )
    split = total // lengths[-1] if isinstance(split, str) else split or 1
    pieces = tuple(split) if isinstance(split, Sequence) else (total // split,) * split
    if sum(pieces) != total:
        raise ValueError(
            f"`{name}={split}` does not fit {path!r}, which has {total} features on that side. "
            f"Give a number that divides {total}, or sizes that add up to it."
        )
    return pieces


def _layer_multipliers(path: str, rule: Rule, stack: Shape) -> tuple[float, tuple[float, ...]]:
    """The factor of the whole leaf, and those of its scanned layers."""
    given = rule.layer_multiplier or 1.0
    if not isinstance(given, Sequence):
        return given, ()
    if stack[:1] != (len(given),):
        has = f"stacks {stack[0]} layers" if stack else "has no stack axis"
        raise ValueError(
            f"`layer_multiplier` has {len(given)} numbers, but {path!r} {has}. Give one for each "
            "scanned layer. Separate layers take a rule each, with a single number."
        )
    return 1.0, tuple(given)


def _spec(
    path: str, shape: Shape, reading: Reading, rule: Rule, pieces: int, layout: Layout
) -> ParamSpec:
    role, in_axes, out_axes, reason = reading
    split_out = pieces if rule.split_out is None else rule.split_out
    in_sizes = _cut(path, "split_in", rule.split_in, sizes(shape, in_axes))
    out_sizes = _cut(path, "split_out", split_out, sizes(shape, out_axes))
    if (len(in_sizes) > 1) + (len(out_sizes) > 1) > (role == "hidden"):
        raise ValueError(
            f"{path!r} (role {role!r}) cannot be split so: only a hidden matrix can, and only on "
            "one side. Narrow the pattern, or drop the split."
        )
    stack_axes = tuple(axis for axis in range(len(shape)) if axis not in in_axes + out_axes)
    whole, by_layer = _layer_multipliers(path, rule, sizes(shape, stack_axes))
    return ParamSpec(
        path,
        shape,
        role,
        in_axes,
        out_axes,
        stack_axes,
        in_sizes,
        out_sizes,
        scale=rule.scale or DEFAULT_SCALES.get(role, 1.0),
        radius=rule.radius,
        lr_multiplier=(rule.lr_multiplier or 1.0) * whole,
        layer_multipliers=by_layer,
        decay_multiplier=rule.decay_multiplier,
        frozen=bool(rule.frozen),
        constrained=rule.constrained is not False,
        step_scaling=layout.step_scaling,
        reason=reason,
        sharding_hint=words.sharding_hint(path),
    )


def _traced_spec(
    path: str, shape: Shape, reading: Reading, rule: Rule, known: Traced, layout: Layout
) -> ParamSpec:
    """With the pieces, the offset and the factors of the forward pass, unless a rule sets them."""
    as_read = reading.role == "hidden" and reading.out_axes == known.out_axes
    cut = bool(as_read and known.out_sizes and rule.split_out is None and rule.split_in is None)
    spec = _spec(path, shape, reading, rule, 1, layout)
    out_sizes, interleave = (known.out_sizes, known.interleave) if cut else (spec.out_sizes, 1)
    factors = () if rule.scale else known.factors_for(out_sizes, interleave)
    scales = [math.prod(own[i] for _, own in factors) for i in range(len(out_sizes))]
    # Most pieces of a fused weight have no factor of their own.
    usual = statistics.mode(reversed(scales))
    return dataclasses.replace(
        spec,
        out_sizes=out_sizes,
        interleave=interleave,
        scale=spec.scale * usual,
        piece_scales=tuple(own / usual for own in scales) if len(set(scales)) > 1 else (),
        offset=known.offset if reading.role == "gain" else 0.0,
        traced=True,
        factors=tuple(
            f"x {'/'.join(f'{x:.4g}' for x in (own if len(set(own)) > 1 else own[:1]))} for {name}"
            for name, own in factors
        ),
        depth_factor=math.prod(own[0] for name, own in factors if name.endswith(BRANCHES)),
        preset=known.preset and rule.role is None,
    )
