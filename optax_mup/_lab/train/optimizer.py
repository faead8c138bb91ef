"""The trainer's use of the library: read the model's layout, and build the config's optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._lab.config import ROLES, Config
from optax_mup._lab.train.model import Transformer
from optax_mup._lab.train.paths import from_paths
from optax_mup._recipe import defaults

# The same as the library's Adam, so that the baselines average over as many steps as it does.
_ADAM_B2 = 0.95


def rules(config: Config) -> dict[str, mup.Rule]:
    """What the config's keys change about single parameters."""
    split = ("query", "key", "value") if config.split_heads else ()
    found = {f"{name}/kernel": mup.Rule(split_out=config.heads) for name in split}
    for role in ROLES:
        found[f"role:{role}"] = mup.Rule(
            lr_multiplier=getattr(config, f"{role}_lr_multiplier"),
            decay_multiplier=getattr(config, f"{role}_decay_multiplier"),
        )
    if (each := config.layer_multipliers) and config.scan_layers:
        return found | {"blocks/*": mup.Rule(layer_multiplier=each)}
    return found | {f"blocks/{i}/*": mup.Rule(layer_multiplier=x) for i, x in enumerate(each or ())}


def read_layout(config: Config, vocabulary: int) -> mup.Layout:
    """Traces the model, from its shapes alone. The layout is the same on any mesh."""
    model = nnx.eval_shape(lambda: Transformer(config, vocabulary, nnx.Rngs(0)))
    return mup.infer_layout(
        lambda model, tokens: model.logits(model.features(tokens)[0]),
        model,
        jax.ShapeDtypeStruct((2, 8), jnp.int32),
        rules=rules(config) | _axes_of_one_scanned_block(config),
        # This model scales its attention and its branches itself. For one that does not, leave
        # this out, and the parameters take those factors.
        scales=False,
    )


def _axes_of_one_scanned_block(config: Config) -> dict[str, mup.Rule]:
    """The tracer cannot tell that an axis of length 1 is a stack, so these rules say so."""
    if not (config.scan_layers and config.layers == 1):
        return {}
    return {
        "blocks/*/scale": mup.Rule(out_axes=-1),
        "blocks/mlp/*": mup.Rule(in_axes=-2, out_axes=-1),
        "blocks/attention/*": mup.Rule(in_axes=-3, out_axes=(-2, -1)),
        "blocks/attention/out/*": mup.Rule(in_axes=(-3, -2), out_axes=-1),
    }


def first_radii(config: Config) -> dict[str, float]:
    """The recipe starts well inside its bound, and the other optimizers on theirs."""
    if config.rule == "recipe":
        return {"radius": config.radius / 4, "head_radius": config.radius / 40}
    return {"radius": config.radius}


def _planned(config: Config, count: Any, each: Sequence[float]) -> Any:
    """Of a number for each of the run's `ends`, that of the end which was planned at this step."""
    if not config.extends:
        return each[0]
    return jnp.array(each)[jnp.sum(count >= jnp.array(config.extends))]


def _carried(config: Config, value: float, count: Any) -> Any:
    """The recipe's rate and decay fall with the run's length, as much as their defaults do."""
    if config.rule != "recipe":
        return value
    rates = [defaults(end, config.batch_tokens)["learning_rate"] for end in config.ends]
    factors = [rate / rates[0] for rate in rates]
    return value * _planned(config, count, factors)


def _radius(config: Config) -> Any:
    if config.final_radius is None:
        return config.radius
    return optax.linear_schedule(config.radius, config.final_radius, max(config.ends[0] - 1, 1))


def _momentum(config: Config) -> Any:
    first, middle, last = config.initial_momentum, config.momentum, config.final_momentum
    if first is None and last is None:
        return middle
    values = [middle if value is None else value for value in (first, middle, middle, last)]
    shares = jnp.array([0, config.warmup, 1 - config.cooldown, 1])
    return lambda count: jnp.interp(
        count / _planned(config, count, config.ends), shares, jnp.array(values)
    )


def schedule(config: Config) -> Callable[[Any], jax.Array]:
    """A linear rise, a plateau and a linear fall. No step has a rate of 0.

    Optax's linear schedules take whole numbers of steps, and these shares need not give any. An
    extended run goes on as if it had been planned so long.
    """
    rises, falls = (
        [max(x * end, 1) for end in config.ends] for x in (config.warmup, config.cooldown)
    )

    def rate(count: Any) -> jax.Array:
        rise, fall, steps = (_planned(config, count, each) for each in (rises, falls, config.ends))
        share = jnp.minimum((count + 1) / rise, (steps - count) / fall)
        return _carried(config, config.learning_rate, count) * jnp.minimum(1, share)

    return rate


def promises_bound(config: Config) -> bool:
    """Whether the rule keeps every norm that the trainer measures within its bound."""
    if config.rule in ("post_clip", "pre_decay"):
        return config.method in ("matmul", "svd", "rms")
    if config.rule == "reparametrize":
        return config.norm == "spectral"
    if config.rule == "hyperball":
        return config.variant == "mup"
    if config.rule == "weight_decay":
        return config.others == "steepest"
    return config.rule not in ("muon", "adamw") and not config.baseline


def seen(config: Config, layout: mup.Layout, params: Any) -> Any:
    """The parameters that the model computes with."""
    if config.rule != "reparametrize":
        return params
    return mup.reparametrize(params, config.radius, norm=config.norm, layout=layout)


def muon_routing(layout: mup.Layout, params: Any) -> Any:
    """For `optax.contrib.muon`: the axes of each hidden matrix, and None for Adam on the rest."""
    specs = mup.resolve(params, layout=layout)
    axes = {
        path: MuonDimensionNumbers(spec.in_axes, spec.out_axes) if spec.role == "hidden" else None
        for path, spec in specs.items()
    }
    return from_paths(params, axes)


def build(config: Config, layout: mup.Layout) -> optax.GradientTransformation:
    tx = _rule(config, layout)
    if config.max_logit and config.rule != "recipe":
        return optax.chain(tx, mup.logit_ceiling(config.max_logit, layout=layout))
    return tx


def _rule(config: Config, layout: mup.Layout) -> optax.GradientTransformation:
    rate, radius = schedule(config), _radius(config)
    ns_dtype = None if config.ns_dtype == "auto" else config.ns_dtype
    decay: Any = {} if config.weight_decay is None else {"weight_decay": config.weight_decay}
    shared: Any = {"momentum": _momentum(config), "ns_dtype": ns_dtype, "layout": layout, **decay}
    common: dict[str, Any] = shared | {"others": config.others}
    k = None if "k" in config.unused_keys() else config.k
    shrink: dict[str, Any] = {"method": config.method, "k": k}
    match config.rule:
        case "recipe":
            shared["batch_tokens"] = config.batch_tokens
            shared["max_logit"] = config.max_logit or None
            if config.extends and config.weight_decay:
                shared["weight_decay"] = functools.partial(_carried, config, config.weight_decay)
            # The recipe's own 4 is tighter on the embedding.
            radius = None if radius == Config().radius else radius
            return mup.recipe(config.ends[0], learning_rate=rate, radius=radius, **shared)
        case "sso":
            return mup.sso(rate, radius=radius, solver=config.solver, **common)
        case "muon_sphere":
            return mup.muon_sphere(rate, radius=radius, **common)
        case "hyperball":
            return mup.hyperball(rate, variant=config.variant, **common)
        case "adamw":
            return mup.adamw(rate, b1=_momentum(config), layout=layout, **decay)
        case "optax_adamw":
            return optax.adamw(rate, b1=config.momentum, b2=_ADAM_B2, **decay)
        case "optax_muon":
            return optax.contrib.muon(
                rate,
                beta=config.momentum,
                adam_b2=_ADAM_B2,
                muon_weight_dimension_numbers=functools.partial(muon_routing, layout),
                adam_weight_decay=config.weight_decay or 0.0,
                **decay,
            )
        case "weight_decay":
            return mup.muon(rate, weight_decay=1 / radius, **common)
        case "muon" | "reparametrize":
            return mup.muon(rate, **common)
        case "pre_decay" | "post_clip":
            return mup.muon(rate, constraint=config.rule, radius=radius, **shrink, **common)
        case "renormalize":
            rescale = mup.renormalize(radius, norm=config.norm, ns_dtype=ns_dtype, layout=layout)
            return optax.chain(mup.muon(rate, **common), rescale)
