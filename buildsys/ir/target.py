"""What passes may know of a target: data, template records, and a back end that renders and compiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, runtime_checkable

from buildsys.errors import BuildError
from buildsys.ir.block import Dispatch, Kernel, Link, Record, TaskTables
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Module
from buildsys.ir.symbolic import Symbol
from buildsys.ir.tile import Kind, Program, Schedule

# A GPU's accumulators hold a part of a wider head, and each part computes Q K^T anew. See passes/tensor/wide_heads.py.
WIDEST_HEAD = 256


@dataclass(frozen=True)
class TileRequest:
    """What a recipe's tiling rule asks for. Whatever is None, the cost model chooses."""

    vec: tuple[int, int] | None = None  # rows and columns
    m: int | None = None
    n: int | None = None
    k: int | None = None
    inner: Mapping[str, int] = field(default_factory=dict)  # for each of m, n and k that was given as [inner, outer]
    split_k: int | None = None
    buffers: int | None = None
    l1_reuse: int | None = None  # as `Schedule.reuse`

    def overridden_by(self, other: TileRequest) -> TileRequest:
        given: dict[str, Any] = {name: value for name, value in vars(other).items() if value}
        given["inner"] = {key: size for key, size in self.inner.items() if key not in given} | dict(other.inner)
        return replace(self, **given)


class TilingError(BuildError):
    """A template cannot meet a request. The message gives the arithmetic and any nearest legal value."""


def choose(key: str, wanted: int | None, legal: Sequence[int], usual: Sequence[int], what: str) -> Sequence[int]:
    """The values to try for one key of a tiling rule: the one asked for, else the usual ones."""
    if wanted is None:
        return usual
    if wanted not in legal:
        nearest = min(legal, key=lambda value: abs(value - wanted))
        raise TilingError(f"{key} is {wanted}, but {what}; the nearest legal value is {nearest}")
    return [wanted]


def require_multiple(key: str, wanted: int | None, unit: int) -> None:
    if wanted and wanted % unit:
        nearest = max(1, round(wanted / unit)) * unit
        raise TilingError(f"{key} is {wanted}, but must be a multiple of {unit}; the nearest is {nearest}")


class Template(Protocol):
    """The Python record of one algorithm. It computes every number that its Jinja file substitutes."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> Kind: ...

    def refusal(self, program: Program) -> str | None:
        """Why it cannot run `program`, if it cannot."""

    def schedules(self, program: Program, request: TileRequest) -> Sequence[Schedule]:
        """The legal schedules that meet `request`. Raises `TilingError` if there is none."""

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        """Modelled microseconds."""

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel: ...


class TakesGates:
    """Marks a GEMM template that can give one thread a run of columns, so that it can run `Program.gates`."""


@runtime_checkable
class TakesWideHeads(Protocol):
    """An attention template that may take heads beyond its target's `widest_head`."""

    def widest_heads(self) -> Mapping[DType, int]:
        """By operand type."""


@dataclass(frozen=True)
class Job:
    """A command that runs in an empty folder holding `files`, and leaves the file `output` there.

    Its result is cached under `toolchain`, `arguments` and `files`; so those hold all that matters, and no host's path.
    """

    toolchain: str
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    files: Mapping[str, str | bytes]
    output: str
    environment: Mapping[str, str] = field(default_factory=dict)
    forbidden: tuple[str, ...] = ()  # regular expressions; a match in what the command prints fails the job


RunJobs: TypeAlias = Callable[[Sequence[Job]], list[bytes]]


@dataclass(frozen=True)
class Compiled:
    toolchain: str
    modules: tuple[Module, ...]


class Backend(Protocol):
    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        """File name -> text, for each kernel and each header that they include."""

    def toolchain(self, compiler: str | None) -> str:
        """The name and version of what `compile` would use."""

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        """`compiler` is the recipe's choice of a system compiler over the pinned one. `Refused` names kernels."""


class Persistence(Protocol):
    """How a target runs many launches' tasks in one kernel, and the `templates` that it can call."""

    @property
    def templates(self) -> tuple[Template, ...]: ...

    @property
    def clearing(self) -> tuple[Record, int]:
        """The generic record and a block's threads, for the kernel that clears the counters."""

    @property
    def takes_winners(self) -> bool:
        """Whether a schedule that was fastest in a launch of its own also suits a task."""

    def may_post(self, dtype: DType, kernels: Sequence[Kernel]) -> bool:
        """Whether the first kernel should post such a result to the others. See passes/execute/posted_results.py."""

    def receive_buffer(self, kernel: Kernel) -> range:
        """The bytes of shared memory into which a task may copy the results that are posted to it."""

    def launch(
        self, tables: TaskTables, parts: Sequence[Kernel], receive_bytes: Sequence[int], table_bytes: int
    ) -> tuple[Dispatch, Record]:
        """`receive_bytes` is the most that a task of each part receives."""


# How a target runs one task of each link in one block, given the bytes of results that stay in shared memory.
Chaining: TypeAlias = Callable[[Sequence[Link], int], tuple[Dispatch, Record]]


@dataclass(frozen=True)
class Rates:
    """What one core does in a microsecond, for passes that choose between algorithms."""

    macs: float  # multiply-accumulates
    bytes: float


@dataclass(frozen=True)
class Peak:
    """What the whole device can do in a microsecond, as its cost models see it. This gives a launch its roofline."""

    cores: int  # a CPU's cores, or a GPU's SMs
    cycles: float
    bytes: float
    operations: Mapping[DType, float]  # by operand type, two for a multiply-add


@dataclass(frozen=True)
class Concurrency:
    """How many tasks, and how many threads in all, it takes to saturate the device's memory."""

    tasks: int
    threads: int

    @property
    def is_gpu(self) -> bool:
        return self.threads > self.tasks


@dataclass(frozen=True)
class Target:
    name: str
    memory: Mapping[str, int]  # bytes that one task may hold at each level
    operand_types: tuple[DType, ...]  # what its templates multiply in
    weight_panel: int  # weights are packed in panels of this many columns
    weight_depth_multiple: int  # and their depth is padded to a multiple of this
    variants: int  # how many schedules a group with dynamic extents may keep
    templates: tuple[Template, ...]
    backend: Backend
    fuses_into_anchors: bool = True  # if not, its matrix unit reads and writes nothing but strided tensors
    persistence: Persistence | None = None
    chaining: Chaining | None = None
    steering: Record | None = None  # of the kernel by which the device drives a loop, if it can
    has_cost_model: bool = True  # if not, its templates' costs only rank schedules
    composed_functions: tuple[str, ...] = ()  # the operations that it lacks, and builds from others
    # For each operand type whose patches are gathered by copying, as TMA does: the alignment needed, in elements.
    copy_alignment: Mapping[DType, int] = field(default_factory=dict)
    unpacks_weights: bool = False  # whether its GEMMs read the formats of ir/weight_formats.py
    tiles_weights_in: tuple[DType, ...] = ()  # the operand types in which its tensor cores read the layout `tiles`
    accumulates_in_int16: bool = (
        False  # whether weights of about 7 bits are faster, as `Contract.int16_terms` describes
    )
    int8_fallback: DType = DType.FLOAT32  # the precision of what `precision: int8` does not quantise
    # If given, weights of 1 or 2 bytes are packed in words of 4, and their depth is padded to this many bytes.
    weight_line_bytes: int = 0
    rates: Rates | None = None  # without them, a convolution's algorithm changes only by a rule
    concurrency: Concurrency | None = None  # without it, no reduction is split
    peak: Peak | None = None  # without it, no kernel is warned of
    # The operand types in which its attention uses a mask's key ranges.
    skips_keys_in: tuple[DType, ...] = ()
    bias_rows: int = 0  # if any, the rows of a score's bias that its 16-bit attention reads together
    many_scores: int = 1 << 22  # from which attention gains by launches that prepare its mask and its bias
    widest_head: int = WIDEST_HEAD  # of fused attention, in any operand type
    aliases_stores: bool = False  # whether its generic template can scatter; if not, a scatter copies its tensor
    has_ragged_axes: bool = False  # whether its shell can find a task's sequence; if not, sequences are padded
    splits_depth: bool = False  # whether K is split across kernels unasked, since none of its templates splits it
    splits_operands: bool = False  # whether three fp16 GEMMs are much faster than one in float32

    @property
    def has_attention(self) -> bool:
        return any(template.kind == "attention" for template in self.templates)

    @property
    def takes_gates(self) -> bool:
        return any(isinstance(template, TakesGates) for template in self.templates)

    @property
    def widest_heads(self) -> dict[DType, int]:
        """Of fused attention, for each operand type."""
        wider = [each.widest_heads() for each in self.templates if isinstance(each, TakesWideHeads)]
        return {dtype: max([self.widest_head, *(each.get(dtype, 0) for each in wider)]) for dtype in self.operand_types}

    def stored_type(self, precision: DType | None) -> DType | None:
        """Of tensors under that precision. tf32 and 8 bits are only for GEMMs' operands, which later passes round."""
        if precision in (DType.INT8, DType.FLOAT8):
            return self.int8_fallback
        return DType.FLOAT32 if precision is DType.TFLOAT32 else precision

    def as_persistent(self) -> Target:
        """What is left of it for the tasks of a persistent kernel."""
        assert self.persistence
        return replace(self, templates=self.persistence.templates, variants=1)

    def takes_winners(self, stitch: str) -> bool:
        """Whether a build in that mode uses the schedules that tuning has chosen."""
        return stitch != "persistent" or self.persistence is None or self.persistence.takes_winners

    def template(self, name: str) -> Template:
        known = (*self.templates, *(self.persistence.templates if self.persistence else ()))
        return next(template for template in known if template.name == name)
