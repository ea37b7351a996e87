"""A recipe, once it has been read and checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor import Origin

OPTIONAL_PASSES = (
    "common_subexpressions",
    "fold_scales",
    "merge_contractions",
    "fuse_attention",
    "choose_layouts",
    "reuse_memory",
    "parallel_branches",
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    file: str
    revision: str | None = None


@dataclass(frozen=True)
class Dimension:
    """A fixed dimension has `min == max`. Whatever is None is left open."""

    min: int | None = None
    max: int | None = None
    typical: int | None = None


@dataclass(frozen=True)
class TilingRule:
    match: str
    request: TileRequest
    place: str = field(default="", compare=False)  # file:line:column, for messages

    def matches(self, origins: Iterable[Origin], group_id: str = "") -> bool:
        """`match` is a glob over the model's node names, an operator type, or a group's id."""
        return self.match == group_id or any(
            self.match in (origin.operator, origin.name) or fnmatchcase(origin.name, self.match) for origin in origins
        )


@dataclass(frozen=True)
class Fusion:
    depth: bool = True
    breadth: bool = True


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


@dataclass(frozen=True)
class Interface:
    """What the recipe says of the model's inputs, outputs and dimensions."""

    inputs: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    dims: Mapping[str, Dimension] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    path: Path
    model: Path | HubFile
    interface: Interface = Interface()
    samples: tuple[Path, ...] = ()
    targets: tuple[TargetOptions, ...] = (TargetOptions(),)
