"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call
from buildsys.frontend.refusal import expect
from buildsys.ir.symbolic import Index, Shape, ceil_divide, maximum, minimum


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: Index
    stride: int
    dilation: int
    before: Index
    after: Index
    count: Index = 0

    @property
    def span(self) -> Index:
        return (self.size - 1) * self.dilation + 1


def declared_windows(call: Call, kernel: Sequence[Index]) -> list[Window]:
    rank = len(kernel)
    strides, dilations = call.get("strides") or [1] * rank, call.get("dilations") or [1] * rank
    pads = call.get("pads") or [0] * 2 * rank
    expect(
        len(strides) == len(dilations) == rank and len(pads) == 2 * rank, f"it does not describe {rank} spatial axes"
    )
    expect(min(*strides, *dilations, 1) > 0, "strides and dilations must be positive")
    return [Window(*each) for each in zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def padding_mode(call: Call) -> str:
    return call.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"


def sliding_windows(graph: Builder, call: Call, image: Shape, kernel: Sequence[Index]) -> list[Window]:
    expect(len(image) == len(kernel), f"the kernel has {len(kernel)} spatial axes, and the input {len(image)}")
    mode, rounds_up = padding_mode(call), call.get("ceil_mode")
    windows = []
    for extent, window in zip(image, declared_windows(call, kernel), strict=True):
        stride = window.stride
        before, after = (window.before, window.after) if mode == "NOTSET" else (0, 0)
        room = extent + before + after - window.span
        if mode.startswith("SAME"):
            count = ceil_divide(extent, stride)
            padding = maximum((count - 1) * stride - room, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        elif rounds_up and mode == "NOTSET":
            # A window that would start beyond the input, in the padding, is dropped.
            count = ceil_divide(room, stride) + 1
            count = maximum(minimum(count, ceil_divide(extent + before, stride)), count - 1)
        else:
            count = room // stride + 1
        graph.require(count - minimum(extent, 1), f"the padded extent {extent} must hold a window of {window.span}")
        windows.append(Window(window.size, stride, window.dilation, before, after, count))
    return windows


def taps(windows: Sequence[Window], at: Shape, within: Shape) -> Shape:
    """The place in the input of the element `within` the window `at`."""
    return tuple(i * w.stride + k * w.dilation - w.before for w, i, k in zip(windows, at, within, strict=True))
