"""A recipe, once it has been read and checked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeAlias

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor import Origin, UserTemplate

Task: TypeAlias = Literal["generate", "embed", "rerank"]
Pooling: TypeAlias = Literal["mean", "cls", "last"]

# What exporters call the inputs that a tokenizer fills, by their role.
USUAL_INPUTS = {
    "ids": ("input_ids", "ids", "tokens"),
    "mask": ("attention_mask", "input_mask", "mask"),
    "positions": ("position_ids", "positions"),
    "token_types": ("token_type_ids", "segment_ids"),
}
EIGHT_BITS = (DType.FLOAT8, DType.INT8)
COARSEST_FIRST = (*EIGHT_BITS, DType.BFLOAT16, DType.FLOAT16, DType.TFLOAT32)
OPTIONAL_PASSES = (
    "keep_quantised_weights",
    "common_subexpressions",
    "fold_scales",
    "merge_contractions",
    "fuse_attention",
    "pack_tokens",
    "split_gated",
    "interleave_gated",
    "find_key_ranges",
    "choose_layouts",
    "split_operands",
    "scatter_in_place",
    "split_reductions",
    "chain_launches",
    "post_results",
    "reuse_memory",
    "parallel_branches",
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    file: str
    revision: str | None = None


@dataclass(frozen=True)
class HubFolder:
    repository: str
    revision: str | None = None


@dataclass(frozen=True)
class Dimension:
    """A fixed dimension has `min == max`. Whatever is None is left open."""

    min: int | None = None
    max: int | None = None
    typical: int | None = None


@dataclass(frozen=True)
class Rule:
    """`match` is a glob over the model's node names, an operator type, or a group's id.

    Once a build has worked out which `nodes` a rule means, it matches just those.
    """

    match: str
    place: str = field(default="", compare=False, kw_only=True)  # file:line:column, for messages
    nodes: frozenset[Origin] | None = field(default=None, compare=False, kw_only=True)

    def matches(self, origins: Iterable[Origin], group_id: str = "") -> bool:
        if self.nodes is not None:
            return not self.nodes.isdisjoint(origins)
        return self.match == group_id or any(
            self.match in (origin.operator, origin.name) or fnmatchcase(origin.name, self.match) for origin in origins
        )


@dataclass(frozen=True)
class TilingRule(Rule):
    """For attention, the request's `m` counts queries and its `k` keys."""

    request: TileRequest
    section: Literal["conv", "attention"] | None = None  # if the rule is for those alone
    algorithm: str | None = None  # of a convolution


@dataclass(frozen=True)
class FusionRule(Rule):
    depth: bool | None = None
    breadth: bool | None = None


@dataclass(frozen=True)
class PrecisionRule(Rule):
    precision: DType | None


@dataclass(frozen=True)
class Fusion:
    depth: bool = True
    breadth: bool = True
    rules: tuple[FusionRule, ...] = ()
    boundaries: tuple[Rule, ...] = ()  # each may also name a tensor

    def allows(self, direction: Literal["depth", "breadth"], origins: Collection[Origin], group_id: str = "") -> bool:
        settings = (getattr(rule, direction) for rule in reversed(self.rules) if rule.matches(origins, group_id))
        return next(bool(each) for each in (*settings, getattr(self, direction)) if each is not None)


@dataclass(frozen=True)
class Calibration:
    """The ranges of tensors, by name, as the lock file writes them. A build adds those that it has to measure."""

    ranges: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class TargetOptions:
    """Everything that may differ between the targets of one recipe."""

    arch: str = "cpu"
    precision: DType | None = None  # None keeps the model's own
    tiling: tuple[TilingRule, ...] = ()
    fusion: Fusion = Fusion()
    stitch: str = "graph"
    disabled_passes: frozenset[str] = frozenset()
    compiler: str | None = None  # a system compiler's command, in place of the pinned one
    tuned: Mapping[str, str] = field(default_factory=dict, compare=False)  # from the lock file, not the recipe
    refused: frozenset[str] = field(default=frozenset(), compare=False)  # as `Executable.refused`
    precision_rules: tuple[PrecisionRule, ...] = ()
    least_cosine: float | None = None  # of each output with fp32's, on the samples
    least_agreement: float | None = None  # the share of rows of logits whose top answer is that of fp32
    weight_format: str | None = None  # a key of `WEIGHT_FORMATS`
    cache_type: DType | None = None  # of a paged KV cache; None follows `precision`
    samples: tuple[Path, ...] = field(default=(), compare=False)
    calibration: Calibration = field(default_factory=Calibration, compare=False)
    forms_released_groups: bool = field(default=False, compare=False)  # see passes/released_ids.py

    @property
    def is_calibrated(self) -> bool:
        return DType.INT8 in (self.precision, *(rule.precision for rule in self.precision_rules))

    @property
    def asks_for_fp8(self) -> bool:
        return DType.FLOAT8 in (self.precision, *(rule.precision for rule in self.precision_rules))

    @property
    def pins_ranges(self) -> bool:
        return self.is_calibrated or ((self.asks_for_fp8 or self.weight_format == "int4") and bool(self.samples))

    @property
    def is_quantised(self) -> bool:
        """Whether the build loses accuracy on purpose, so that its kernels answer to the quantised graph."""
        return self.coarsest_precision in EIGHT_BITS

    @property
    def needs_samples(self) -> bool:
        return self.pins_ranges or self.checks_accuracy

    @property
    def checks_accuracy(self) -> bool:
        return self.least_cosine is not None or self.least_agreement is not None

    def with_state_as_inputs(self) -> TargetOptions:
        """For a graph that NumPy is to evaluate, one run after another."""
        return replace(self, disabled_passes=self.disabled_passes | {"keep_state"})

    stitch_depth: int = 128
    workspace: int = 64 << 20
    stitch_is_open: bool = True  # whether the recipe leaves the mode to `tune`

    def with_tuned(self, tuned: Mapping[str, str]) -> TargetOptions:
        is_faster = self.stitch_is_open and tuned.get("stitch") == "persistent"
        return replace(self, tuned=tuned, stitch="persistent" if is_faster else self.stitch)

    def in_separate_launches(self) -> TargetOptions:
        return replace(self, stitch="graph") if self.stitch == "persistent" else self

    def precision_of(self, origins: Collection[Origin]) -> DType | None:
        pinned = (rule.precision for rule in reversed(self.precision_rules) if rule.matches(origins))
        return next(pinned, self.precision)

    @property
    def coarsest_precision(self) -> DType | None:
        used = {self.precision, self.cache_type, self.weight_format and DType.INT8}
        used |= {rule.precision for rule in self.precision_rules}
        return next(
            (each for each in COARSEST_FIRST if each in used),
            self.precision,
        )


@dataclass(frozen=True)
class OutputRule:
    shape: str | tuple[str, ...] = "inputs[0].shape"  # an expression for the whole shape, or one for each extent
    dtype: DType | None = None  # None is the first input's


@dataclass(frozen=True)
class CustomOperator(Rule):
    templates: Mapping[str, UserTemplate]  # by family of targets
    outputs: tuple[OutputRule, ...] = (OutputRule(),)


@dataclass(frozen=True)
class Interface:
    """What the recipe says of the model's inputs, outputs and dimensions."""

    inputs: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    dims: Mapping[str, Dimension] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)  # a pattern of outputs -> the inputs that they become
    operators: tuple[CustomOperator, ...] = ()
    task: Task | None = None
    pooling: Pooling | None = None  # For `embed`, `LockedEntry` fills in this and the next if the recipe does not.
    normalize: bool | None = None
    skip_padding: str | None = None  # the mask input
    token_inputs: Mapping[str, str] = field(default_factory=dict)  # a role of `USUAL_INPUTS` -> its input
    unsized: frozenset[str] = frozenset()  # names in `inputs` that are only the model's, so that its graph may fix them

    def find_token_inputs(self, inputs: Collection[str]) -> dict[str, str]:
        """The input for each role that has one: as the recipe names it, or else by its usual name."""
        named = ({"mask": self.skip_padding} if self.skip_padding else {}) | dict(self.token_inputs)
        for role, name in named.items():
            if name not in inputs:
                raise BuildError(f"the model has no input {name!r} for the {role}; it has {', '.join(inputs)}")
        free = set(inputs) - set(named.values())
        found = {role: name for role, usual in USUAL_INPUTS.items() for name in usual[::-1] if name in free} | named
        if self.task and "ids" not in found:
            raise BuildError(f"name the input that takes token ids, one of {', '.join(inputs)}, in `token_inputs.ids`")
        return found


@dataclass(frozen=True)
class Recipe:
    """A recipe with `entries` is its first entry point, and has the `others` as recipes of their own."""

    path: Path
    model: Path | HubFile
    interface: Interface = Interface()
    samples: tuple[Path, ...] = ()
    targets: tuple[TargetOptions, ...] = (TargetOptions(),)
    name: str = ""
    others: tuple[Recipe, ...] = ()
    files: tuple[Path, ...] = field(default=(), compare=False)  # its own, those that it extends, and its templates
    tokenizer: Path | HubFolder | None = None

    @property
    def entries(self) -> tuple[Recipe, ...]:
        return (self, *self.others)
