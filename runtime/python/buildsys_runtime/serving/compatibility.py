"""Tells from two manifests how clients of one bundle would fail with the other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from buildsys_runtime.library import Error, Status
from buildsys_runtime.serving.options import keeps_state

Manifest: TypeAlias = Mapping[str, Any]
Extent: TypeAlias = int | str

_LARGEST_DIMENSION = 2**31 - 1


def check_successor(first: Manifest, live: Manifest, new: Manifest) -> None:
    """For a bundle that is rebuilt in place. It may take back what was allowed only since the server's `first`."""
    if breaks := [*broken_interface(live, new), *narrowed_limits(first, new)]:
        raise Error(f"the new bundle would break its clients: {'; '.join(breaks)}", Status.INVALID_BUNDLE)


def broken_interface(live: Manifest, new: Manifest) -> Iterator[str]:
    """Further outputs, wider limits and other names for dimensions break nobody."""
    if live.get("task") != new.get("task"):
        yield f"its task was {live.get('task') or 'none'}, and would be {new.get('task') or 'none'}"
        return
    texts = live.get("text", {}), new.get("text", {})
    yield from (
        f"it has no {key}" for key in ("tokenizer", "chat_template") if texts[0].get(key) and not texts[1].get(key)
    )
    for key in (each for each in ("pooling", "normalize") if texts[0].get(each) != texts[1].get(each)):
        yield f"its `{key}` differs, so new vectors would not match stored ones"
    if new.get("task") == "generate":  # Only the engine sees its tensors.
        return
    if keeps_state(live) != keeps_state(new):
        yield "it keeps state, so requests need a sequence" if new.get("state") else "it no longer keeps state"
    added = _by_name(new, "input").keys() - _by_name(live, "input").keys()
    yield from (f"it needs the new input {name!r}" for name in sorted(added))
    sizes: dict[Extent, Extent] = {}  # what each new dimension is in the requests that clients send today
    for kind in ("input", "output"):
        for name, old in _by_name(live, kind).items():
            if (now := _by_name(new, kind).get(name)) is None:
                yield f"it has no {kind} {name!r}"
                continue
            axes = zip(old["shape"], now["shape"], strict=False)
            if kind == "input":
                fits = all(_takes(sizes, *pair) for pair in axes)
            else:
                fits = all(_gives(sizes, live, *pair) for pair in axes)
            if not fits or old["dtype"] != now["dtype"] or len(old["shape"]) != len(now["shape"]):
                yield f"the {kind} {name!r} was {_described(old)}, and would be {_described(now)}"


def narrowed_limits(live: Manifest, new: Manifest) -> Iterator[str]:
    longest, new_longest = (each.get("text", {}).get("max_length") for each in (live, new))
    if longest and new_longest and new_longest < longest:
        yield f"it took {longest} tokens, and would take {new_longest}"
    if "generate" in (live.get("task"), new.get("task")):
        return
    for name, now in _by_name(new, "input").items():
        old = _by_name(live, "input").get(name, {"shape": ()})
        for axis, (before, after) in enumerate(zip(old["shape"], now["shape"], strict=False)):
            (low, high), (new_low, new_high) = _limits(live, before), _limits(new, after)
            if isinstance(after, str) and (new_low > low or new_high < high):
                yield f"axis {axis} of {name!r} was from {low} to {high}, and would be from {new_low} to {new_high}"


def _takes(sizes: dict[Extent, Extent], old: Extent, new: Extent) -> bool:
    """Axes that share a new dimension must have been equal already."""
    return old == (new if isinstance(new, int) else sizes.setdefault(new, old))


def _gives(sizes: Mapping[Extent, Extent], live: Manifest, old: Extent, new: Extent) -> bool:
    if isinstance(new, int):
        return old == new
    if new in sizes and (isinstance(old, int) or old in live["dims"]):
        return old == sizes[new]
    # An expression has many spellings. It can stand for a fixed extent only where an input's has been freed.
    return isinstance(old, str) or any(isinstance(each, int) for each in sizes.values())


def _limits(manifest: Manifest, extent: Extent) -> tuple[int, int]:
    """Those that hold on every target."""
    if isinstance(extent, int):
        return extent, extent
    ranges = [target["dims"][extent] for target in manifest["targets"].values() if extent in target["dims"]]
    ranges.append({"min": 0, "max": _LARGEST_DIMENSION})
    return max(each["min"] for each in ranges), min(each["max"] for each in ranges)


def _by_name(manifest: Manifest, kind: str) -> dict[str, Any]:
    return {tensor["name"]: tensor for tensor in manifest[f"{kind}s"]}


def _described(tensor: Manifest) -> str:
    return f"{tensor['dtype']} [{', '.join(map(str, tensor['shape']))}]"
