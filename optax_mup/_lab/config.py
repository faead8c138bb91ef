"""The trainer's settings: what they are, and what makes a set of them valid."""

import inspect
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

import optax_mup as mup
from optax_mup._lab.errors import UserError
from optax_mup._recipe import defaults
from optax_mup._rules.logit_ceiling import default_ceiling

RuleName = Literal[
    "recipe",
    "sso",
    "muon_sphere",
    "post_clip",
    "pre_decay",
    "weight_decay",
    "renormalize",
    "reparametrize",
    "hyperball",
    "muon",
    "adamw",
    "optax_adamw",
    "optax_muon",
]

_LIBRARY = {name: given.default for name, given in inspect.signature(mup.sso).parameters.items()}
# The defaults under `rule = "recipe"`, but for those that follow the run's sizes.
_RECIPE = {"warmup": 0.02, "cooldown": 0.98, "radius": 4.0}
_RECIPE["momentum"] = inspect.signature(mup.recipe).parameters["momentum"].default
ROLES = ("embedding", "head", "gain")
_TOP_K = ("top_k", "top_1_repeated")
_SCHEDULED_RADIUS = ("recipe", "sso", "muon_sphere", "post_clip", "pre_decay", "renormalize")
# Keys that say where a run is launched. They do not affect what it computes.
LAUNCH_KEYS = ("out", "coordinator", "processes", "process_id")
SOURCE_KEYS = ("data", "tokens")
# Keys that may differ when a run resumes. The corpus may move, since its checksum is compared, and
# the rest change a run at most by rounding.
CHANGEABLE_KEYS = (
    *LAUNCH_KEYS,
    *SOURCE_KEYS,
    *("distributed", "mesh_data", "mesh_fsdp", "mesh_tensor"),
    *("accumulation_steps", "remat", "fused_attention", "checkpoint_every", "log_every"),
)
ACTIVE_EXPERTS = 2
BYTES, MAX_VOCABULARY = 256, 2**21
# A file in every `out` folder, which holds the name of the command that writes there.
OWNER_FILE = ".claimed"


# A tuple, so that a config can be hashed. TOML and JSON know it as a list.
_Numbers = Annotated[
    tuple[Annotated[float, Field(gt=0)], ...], Field(strict=False), pydantic.PlainSerializer(list)
]
_Steps = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...], Field(strict=False), pydantic.PlainSerializer(list)
]


def _multiplier(what: str, **limits: Any) -> Any:
    return Field(default=None, description=f"multiplies {what}", **limits)


class Config(pydantic.BaseModel):
    """Every field is both a key of the TOML file and a flag."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

    data: str | None = Field(
        default=None,
        min_length=1,
        description="a file, folder or pattern of text, .gz or .jsonl; without it, Python's source",
    )
    tokens: str | None = Field(
        default=None,
        min_length=1,
        description="in place of data: a file, folder or pattern of .bin or .npy token shards",
    )
    vocabulary: int | None = Field(
        default=None,
        ge=2,
        le=MAX_VOCABULARY,
        description="number of tokens; without it, the largest token plus 1, or 256 for text",
    )
    out: str | None = Field(
        default=None,
        min_length=1,
        description="the run folder, or gs://BUCKET/FOLDER; without it, a new one under runs/",
    )
    steps: int = Field(default=600, ge=1, le=10**9, description="training steps")
    extends: _Steps | None = Field(
        default=None,
        description="steps at which the run had ended before; it is set when a run is extended",
    )
    seed: int = Field(
        default=0, ge=0, lt=2**31, description="seeds the weights and the order of batches"
    )
    batch_size: int = Field(default=16, ge=1, description="sequences in a step")
    accumulation_steps: int = Field(
        default=1, ge=1, description="parts in which a batch is computed, to save memory"
    )
    context: int = Field(default=64, ge=1, description="tokens in a sequence")
    sampling: Literal["epochs", "random"] = Field(
        default="epochs", description="how sequences are drawn; epochs uses each once a pass"
    )
    log_every: int = Field(
        default=20, ge=1, description="steps between two records of loss and norms"
    )
    checkpoint_every: int = Field(
        default=200, ge=0, description="steps between two checkpoints; 0 for one only if stopped"
    )

    width: int = Field(default=128, ge=2, description="features of the residual stream")
    layers: int = Field(default=2, ge=1, description="transformer blocks")
    head_size: int = Field(
        default=32, ge=2, multiple_of=2, description="features of an attention head"
    )
    experts: int = Field(
        default=0, ge=0, description="experts in each MLP, two a token; 0 for a plain MLP"
    )
    scan_layers: bool = Field(default=False, description="stack the blocks, and compile only one")
    remat: bool = Field(
        default=False, description="compute each block again in the backward pass, to save memory"
    )
    fused_attention: bool = Field(
        default=True,
        description="use cuDNN's attention where it fits: in bfloat16, on a recent GPU",
    )
    compute_dtype: Literal["float32", "bfloat16"] = Field(
        default="float32", description="type of the model's products; the weights stay in float32"
    )

    rule: RuleName = Field(
        default="recipe", description="the optimizer, and how it bounds the weights"
    )
    learning_rate: float = Field(
        default=0.05, gt=0, description="the peak of the schedule; the recipe's follows the run"
    )
    warmup: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="share of the steps that raise the rate; the recipe has 0.02",
    )
    cooldown: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="share of the steps that lower it to 0; the recipe has all the rest",
    )
    radius: float = Field(
        default=2.0,
        gt=0,
        description="the first norm and the bound, in units; the recipe has 4, and starts at 1",
    )
    final_radius: float | None = Field(
        default=None, gt=0, description="the bound at the last step, reached in a straight line"
    )
    weight_decay: float | None = Field(
        default=None,
        ge=0,
        description="ordinary decay, beside the rule's own bound; the recipe's follows the run",
    )
    max_logit: float = Field(
        default=0.0,
        ge=0,
        description="ceiling on attention logits, or 0 for none; the recipe's follows the heads",
    )
    embedding_lr_multiplier: float | None = _multiplier("the embedding's rate", gt=0)
    head_lr_multiplier: float | None = _multiplier("the head's rate", gt=0)
    gain_lr_multiplier: float | None = _multiplier("the gains' rate", gt=0)
    embedding_decay_multiplier: float | None = _multiplier("the embedding's weight_decay", ge=0)
    head_decay_multiplier: float | None = _multiplier("the head's weight_decay", ge=0)
    gain_decay_multiplier: float | None = _multiplier("the gains' weight_decay", ge=0)
    layer_multipliers: _Numbers | None = Field(
        default=None, description="multiply the rate, one for each block"
    )
    split_heads: bool = Field(
        default=False, description="treat each head's query, key and value apart"
    )
    momentum: float = Field(
        default=_LIBRARY["momentum"], ge=0, lt=1, description="decay of the gradients' sum"
    )
    initial_momentum: float | None = Field(
        default=None, ge=0, lt=1, description="the momentum at the start of the warm-up"
    )
    final_momentum: float | None = Field(
        default=None, ge=0, lt=1, description="the momentum at the end of the cooldown"
    )
    others: Literal["adam", "steepest"] = Field(
        default=_LIBRARY["others"], description="the step of the embedding, the head and the gains"
    )
    solver: Literal["subspace", "bisection"] = Field(
        default="subspace", description="how sso finds its tangent step"
    )
    variant: Literal["mup", "published"] = Field(default="mup", description="hyperball's form")
    method: Literal["matmul", "svd", "two_msign", "top_k", "top_1_repeated", "rms"] = Field(
        default="matmul", description="how post_clip and pre_decay shrink a matrix"
    )
    k: int = Field(default=1, ge=1, description="singular values that the top-k methods treat")
    norm: Literal["spectral", "rms"] = Field(
        default="spectral", description="the norm that renormalize and reparametrize fix"
    )
    ns_dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="type of the optimizer's iterations; auto is half on a GPU or TPU",
    )

    mesh_data: int = Field(
        default=1, ge=-1, description="devices that split the batch; -1 for all that are left"
    )
    mesh_fsdp: int = Field(
        default=1, ge=-1, description="devices that split the batch and the weights; or -1"
    )
    mesh_tensor: int = Field(
        default=1, ge=-1, description="devices that split the heads and the MLP; or -1"
    )
    distributed: bool = Field(
        default=False, description="join the other processes of a TPU pod, Slurm or MPI job"
    )
    coordinator: str | None = Field(
        default=None, description="host:port of process 0, where `distributed` cannot find it"
    )
    processes: int | None = Field(
        default=None, ge=1, description="how many join the coordinator, if started by hand"
    )
    process_id: int | None = Field(default=None, ge=0, description="which of them this is, from 0")

    def mesh_sizes(self) -> dict[str, int]:
        return {"data": self.mesh_data, "fsdp": self.mesh_fsdp, "tensor": self.mesh_tensor}

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def ends(self) -> tuple[int, ...]:
        """The last step of the run as it was first planned, and of each extension."""
        return (*(self.extends or ()), self.steps)

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.context

    @property
    def part_size(self) -> int:
        """The sequences that are computed at once."""
        return self.batch_size // self.accumulation_steps

    @property
    def baseline(self) -> bool:
        """Whether the rule is Optax's own, on Flax's own initialisation."""
        return self.rule.startswith("optax_")

    def unused_keys(self) -> set[str]:
        """The keys that this rule and method do not read."""
        shrinks = self.rule in ("post_clip", "pre_decay")
        published = self.rule == "hyperball" and self.variant == "published"
        # These two rules take their decay from the radius, as 1 / radius.
        decays = self.rule not in ("weight_decay", "pre_decay")
        by_role = not self.baseline
        read = {
            **{f"{role}_lr_multiplier": by_role for role in ROLES},
            **{f"{role}_decay_multiplier": by_role and decays for role in ROLES},
            "layer_multipliers": by_role,
            # Under this rule the model does not compute with the weights as they are stored.
            "max_logit": self.rule != "reparametrize",
            "weight_decay": decays,
            "final_radius": self.rule in _SCHEDULED_RADIUS,
            "initial_momentum": not self.baseline,
            "final_momentum": not self.baseline,
            "variant": self.rule == "hyperball",
            "others": self.rule not in ("adamw", "recipe") and not (self.baseline or published),
            "ns_dtype": self.rule != "adamw" and not self.baseline,
            "split_heads": not self.baseline,
            "solver": self.rule == "sso",
            "method": shrinks,
            "k": shrinks and self.method in _TOP_K,
            "norm": self.rule in ("renormalize", "reparametrize"),
        }
        return {key for key, used in read.items() if not used}

    @pydantic.model_validator(mode="after")
    def _with_the_recipes_defaults(self) -> Self:
        if self.rule == "recipe":
            cooldown = self.cooldown if "cooldown" in self.model_fields_set else None
            sized = defaults(self.ends[0], self.batch_tokens, cooldown)
            sized["max_logit"] = default_ceiling(self.heads)
            own = _RECIPE | {key: float(f"{x:g}") for key, x in sized.items()}
            if "warmup" in self.model_fields_set:
                own["cooldown"] = 1 - self.warmup
            # Written past Pydantic, which would count them as set by the user. A variant of this
            # config with other `steps` then gets its own default rate.
            vars(self).update({k: x for k, x in own.items() if k not in self.model_fields_set})
        return self

    @pydantic.model_validator(mode="after")
    def _controls_fit(self) -> Self:
        if list(self.ends) != sorted(set(self.ends)):
            raise UserError(
                f"`extends` and then `steps` must rise, but they are {list(self.ends)}. Raise "
                "`steps`, or remove `extends` for a run in one piece."
            )
        if self.layer_multipliers is not None and len(self.layer_multipliers) != self.layers:
            raise UserError(
                f"`layer_multipliers` has {len(self.layer_multipliers)} numbers, and `layers` is "
                f"{self.layers}. Give one for each block."
            )
        for key, share in {"initial_momentum": "warmup", "final_momentum": "cooldown"}.items():
            if getattr(self, key) is not None and not getattr(self, share):
                raise UserError(f"`{key}` acts during the {share}, which is 0. Raise `{share}`.")
        for key in {f"{role}_decay_multiplier" for role in ROLES} - self.unused_keys():
            if getattr(self, key) is not None and not self.weight_decay:
                raise UserError(f"`{key}` multiplies `weight_decay`, which is 0. Set that too.")
        if self.weight_decay and self.learning_rate * self.weight_decay >= 1:
            raise UserError(
                "`learning_rate` × `weight_decay` is at least 1, which erases the weights at "
                "every step. Lower one of them."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _agree(self) -> Self:
        if self.width % self.head_size:
            raise UserError(
                f"`width` ({self.width}) must be a multiple of `head_size` ({self.head_size})."
            )
        if self.batch_size % self.accumulation_steps:
            raise UserError(
                f"`batch_size` ({self.batch_size}) must be a multiple of `accumulation_steps` "
                f"({self.accumulation_steps}), which cuts it into parts."
            )
        if 0 < self.experts <= ACTIVE_EXPERTS:
            raise UserError(
                f"`experts` is {self.experts}, which leaves a token no choice, since it uses "
                f"{ACTIVE_EXPERTS}. Give more, or 0 for a plain MLP."
            )
        if self.data is not None and self.tokens is not None:
            raise UserError("`data` and `tokens` both name the corpus. Remove one.")
        if self.tokens is None and (self.vocabulary or BYTES) < BYTES:
            raise UserError(
                f"`vocabulary` is {self.vocabulary}, but text is read as bytes, of which there are "
                f"{BYTES}. Remove it, or give `tokens`."
            )
        if self.warmup + self.cooldown > 1:
            raise UserError("`warmup` and `cooldown` add up to more than 1. Lower one of them.")
        radius = min(self.radius, self.final_radius or self.radius)
        if self.rule in ("pre_decay", "weight_decay") and self.learning_rate >= radius:
            raise UserError(
                f"under {self.rule}, a `learning_rate` ({self.learning_rate:g}) of at least the "
                f"`radius` ({radius:g}) erases the weights at every step. Lower it."
            )
        for key in sorted(self.unused_keys() & self.model_fields_set):
            method = f" with the method {self.method}" if "method" not in self.unused_keys() else ""
            remedy = (
                "Remove it." if "rule" in self.model_fields_set else "Remove it, or set `rule`."
            )
            raise UserError(f"`{key}` has no effect on the rule {self.rule}{method}. {remedy}")
        return self

    @pydantic.model_validator(mode="after")
    def _can_launch(self) -> Self:
        sizes = list(self.mesh_sizes().values())
        if 0 in sizes or sizes.count(-1) > 1:
            raise UserError(
                f"`mesh_data`, `mesh_fsdp` and `mesh_tensor` are {sizes}. Make each at least 1, "
                "except that one may be -1."
            )
        if self.coordinator is not None:
            address = re.fullmatch(r"[^/\s]+:(\d{1,5})", self.coordinator)
            if not (address and 0 < int(address[1]) < 2**16):
                raise UserError(f"`coordinator` is {self.coordinator!r}. Write it as host:port.")
        if self.processes is None and self.process_id is None:
            return self
        if self.coordinator is None or self.processes is None or self.process_id is None:
            raise UserError("`coordinator`, `processes` and `process_id` go together. Give all.")
        if self.process_id >= self.processes:
            raise UserError(
                f"`process_id` ({self.process_id}) must be less than `processes` "
                f"({self.processes}). Count from 0."
            )
        return self
