"""The warnings of `infer_layout`: what the trace could not settle."""

from collections.abc import Mapping

from optax_mup._spec.rules import NO_RULE, Rule
from optax_mup._spec.trace import ops, unscaled
from optax_mup._spec.trace.factors import Factors
from optax_mup._spec.trace.roles import Roles
from optax_mup._tables import some


def doubts(roles: Roles, factors: Factors | None, rules: Mapping[str, Rule]) -> list[str]:
    def unsettled(paths: list[str]) -> list[str]:
        return [repr(path) for path in paths if not rules.get(path, NO_RULE).settles]

    unused, opaque = unsettled(roles.unused), unsettled(roles.opaque)
    kernels = {x.op for x in roles.structure.nodes if ops.may_hide_attention(x)}
    missed = list(dict.fromkeys(factors.missed if factors else ()))
    plain = "Trace the model with plain JAX in its place: the layout fits both."
    other, unknown = (
        [repr(path) for path in find(roles, factors) if not rules.get(path, NO_RULE).scale]
        if factors
        else []
        for find in (unscaled.other_attention, unscaled.unknown_constants)
    )
    notes = {
        f"The outputs do not depend on {some(unused)}, which will not be trained. Return all "
        "that the loss uses, or confirm it with `mup.Rule(frozen=True)`.": unused,
        f"A kernel hides the use of {some(opaque)}, so names decide. {plain}": opaque,
        f"If `{min(kernels, default='')}` computes attention, its logits get no muP factor, since "
        f"the kernel cannot be read. {plain}": factors and kernels,
        f"No parameter was found to hold a muP factor, as after a norm with no gain. So the "
        f"model itself must {', and '.join(missed)}.": missed,
        f"The attention of {some(other)} has no plain softmax, so it gets no muP factor. The "
        "product of query and key should be divided by the head size. Give the query a "
        "`mup.Rule(scale=...)` that does so, or `scale=1` if the model does.": other,
        f"A number among the arguments multiplies {some(unknown)}, and no muP factor allows for "
        "it. If it is a constant, pass a Python number. If it changes, confirm or correct the "
        "scale with `mup.Rule(scale=...)`.": unknown,
    }
    return [note for note, holds in notes.items() if holds]
