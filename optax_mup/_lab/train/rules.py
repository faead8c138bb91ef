"""Turns a config's rule into an optimizer, as a user of the library would."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._lab.config import Config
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
    return {f"{name}/kernel": mup.Rule(split_out="heads") for name in split}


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
    if config.rule == "weight_decay":
        return config.others == "steepest"
    return config.rule not in ("muon", "adamw") and not config.baseline


def seen(config: Config, params: Any) -> Any:
    """The parameters that the model computes with."""
    if config.rule != "reparametrize":
        return params
    return mup.reparametrize(params, config.radius, norm=config.norm, layout=layout(config))


def _pre_decay(config: Config, rate: optax.Schedule, how: dict[str, Any]) -> list[Any]:
    rules, decay = layout(config), 1 / config.radius
    if config.others == "steepest":
        return [mup.spectral_pre_decay(rate, decay, layout=rules, **how)]
    # A decay bounds a weight only if its steps are bounded, and Adam's are not. So the hidden
    # matrices are decayed, and the parameters that Adam updates are clipped.
    free, held = mup.Rule(constrained=False), mup.Rule(constrained=True)
    return [
        mup.spectral_pre_decay(rate, decay, layout=rules | {"*": free, _HIDDEN: held}, **how),
        mup.spectral_post_clip(config.radius, layout=rules | {_HIDDEN: free}),
    ]


def muon_routing(params: Any) -> Any:
    """For `optax.contrib.muon`: Muon on every hidden matrix, and Adam on the rest."""
    return jax.tree.map_with_path(lambda keys, _: _MUON_AXES.get(module_of(keys)), params)


def optimizer(config: Config) -> optax.GradientTransformation:
    rate, radius, rules = schedule(config), config.radius, layout(config)
    ns_dtype = None if config.ns_dtype == "auto" else config.ns_dtype
    common: dict[str, Any] = {"momentum": config.momentum, "others": config.others}
    common |= {"ns_dtype": ns_dtype, "layout": rules}
    k = None if "k" in config.unused_keys() else config.k
    how: dict[str, Any] = {"method": config.method, "k": k, "ns_dtype": ns_dtype}
    match config.rule:
        case "sso":
            return mup.sso(rate, radius=radius, solver=config.solver, **common)
        case "muon_sphere":
            return mup.muon_sphere(rate, radius=radius, **common)
        case "hyperball":
            return mup.hyperball(rate, **common)
        case "adamw":
            return mup.adamw(rate, b1=config.momentum, layout=rules)
        case "optax_adamw":
            return optax.adamw(rate, b1=config.momentum, b2=_ADAM_B2)
        case "optax_muon":
            return optax.contrib.muon(
                rate,
                beta=config.momentum,
                adam_b2=_ADAM_B2,
                muon_weight_dimension_numbers=muon_routing,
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
