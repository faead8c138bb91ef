"""Turns a config's rule into an optimizer, as a user of the library would."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._lab.config import ROLES, Config
from optax_mup._lab.train.paths import module_of

_HIDDEN = "blocks/*/kernel"
# The same as the library's Adam, so that the baselines average over as many steps as it does.
_ADAM_B2 = 0.95
# In and out axes by module, counted from the end so that they hold for stacks too.
_MUON_AXES = {
    **dict.fromkeys(("query", "key", "value"), MuonDimensionNumbers(-3, (-2, -1))),
    **dict.fromkeys(("up", "down", "router"), MuonDimensionNumbers(-2, -1)),
    "out": MuonDimensionNumbers((-3, -2), -1),
}


def layout(config: Config) -> dict[str, mup.Rule]:
    split = ("query", "key", "value") if config.split_heads else ()
    rules = {f"{name}/kernel": mup.Rule(split_out="heads") for name in split}
    for role in ROLES:
        own = {
            key: getattr(config, f"{role}_{key}") for key in ("lr_multiplier", "decay_multiplier")
        }
        if any(value is not None for value in own.values()):
            rules[f"role:{role}"] = mup.Rule(**own)
    if (each := config.layer_multipliers) and config.scan_layers:
        return rules | {"blocks/*": mup.Rule(layer_multiplier=each)}
    return rules | {f"blocks/{i}/*": mup.Rule(layer_multiplier=x) for i, x in enumerate(each or ())}


def first_radius(config: Config) -> float:
    """The recipe's bound leaves the weights room to grow. The others start on theirs."""
    return config.radius / 4 if config.rule == "recipe" else config.radius


def _radius(config: Config) -> Any:
    if config.final_radius is None:
        return config.radius
    return optax.linear_schedule(config.radius, config.final_radius, max(config.steps - 1, 1))


def _momentum(config: Config) -> Any:
    first, middle, last = config.initial_momentum, config.momentum, config.final_momentum
    if first is None and last is None:
        return middle
    values = [middle if value is None else value for value in (first, middle, middle, last)]
    shares = jnp.array([0, config.warmup, 1 - config.cooldown, 1])
    return lambda count: jnp.interp(count / config.steps, shares, jnp.array(values))


def schedule(config: Config) -> Callable[[Any], Array]:
    """A linear rise, a plateau and a linear fall. No step has a rate of 0."""
    rise, fall = (max(share * config.steps, 1) for share in (config.warmup, config.cooldown))

    def rate(count: Any) -> Any:
        share = jnp.minimum((count + 1) / rise, (config.steps - count) / fall)
        return config.learning_rate * jnp.minimum(1, share)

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


def seen(config: Config, params: Any) -> Any:
    """The parameters that the model computes with."""
    if config.rule != "reparametrize":
        return params
    return mup.reparametrize(params, config.radius, norm=config.norm, layout=layout(config))


def _pre_decay(config: Config, rate: optax.Schedule, how: dict[str, Any]) -> list[Any]:
    rules, radius = layout(config), _radius(config)
    decay: Any = 1 / radius if config.final_radius is None else lambda count: 1 / radius(count)
    if config.others == "steepest":
        return [mup.spectral_pre_decay(rate, decay, layout=rules, **how)]
    # A decay bounds a weight only if its steps are bounded, and Adam's are not. So the hidden
    # matrices are decayed, and the parameters that Adam updates are clipped.
    free, held = mup.Rule(constrained=False), mup.Rule(constrained=True)
    return [
        mup.spectral_pre_decay(rate, decay, layout=rules | {"*": free, _HIDDEN: held}, **how),
        mup.spectral_post_clip(radius, layout=rules | {_HIDDEN: free}),
    ]


def muon_routing(params: Any) -> Any:
    """For `optax.contrib.muon`: Muon on every hidden matrix, and Adam on the rest."""
    return jax.tree.map_with_path(lambda keys, _: _MUON_AXES.get(module_of(keys)), params)


def optimizer(config: Config) -> optax.GradientTransformation:
    rate, radius, rules = schedule(config), _radius(config), layout(config)
    ns_dtype = None if config.ns_dtype == "auto" else config.ns_dtype
    decay: Any = {} if config.weight_decay is None else {"weight_decay": config.weight_decay}
    shared: Any = {"momentum": _momentum(config), "ns_dtype": ns_dtype, "layout": rules, **decay}
    common: dict[str, Any] = shared | {"others": config.others}
    k = None if "k" in config.unused_keys() else config.k
    how: dict[str, Any] = {"method": config.method, "k": k, "ns_dtype": ns_dtype}
    match config.rule:
        case "recipe":
            return mup.recipe(config.steps, learning_rate=rate, radius=radius, **shared)
        case "sso":
            return mup.sso(rate, radius=radius, solver=config.solver, **common)
        case "muon_sphere":
            return mup.muon_sphere(rate, radius=radius, **common)
        case "hyperball":
            return mup.hyperball(rate, variant=config.variant, **common)
        case "adamw":
            return mup.adamw(rate, b1=_momentum(config), layout=rules, **decay)
        case "optax_adamw":
            return optax.adamw(rate, b1=config.momentum, b2=_ADAM_B2, **decay)
        case "optax_muon":
            return optax.contrib.muon(
                rate,
                beta=config.momentum,
                adam_b2=_ADAM_B2,
                muon_weight_dimension_numbers=muon_routing,
                adam_weight_decay=config.weight_decay or 0.0,
                **decay,
            )
        case "weight_decay":
            return mup.muon(rate, weight_decay=1 / radius, **common)
        case "muon" | "reparametrize":
            constraints = []
        case "post_clip":
            constraints = [mup.spectral_post_clip(radius, layout=rules, **how)]
        case "pre_decay":
            constraints = _pre_decay(config, rate, how)
        case "renormalize":
            constraints = [
                mup.renormalize(radius, norm=config.norm, ns_dtype=ns_dtype, layout=rules)
            ]
    return optax.chain(mup.muon(rate, **common), *constraints)
