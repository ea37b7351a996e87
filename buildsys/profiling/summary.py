"""What `explain` starts with: where the modelled time goes, what took a slow path, and what a recipe can change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from buildsys.ir.dtypes import DType
from buildsys.ir.target import Target
from buildsys.recipe.options import Interface, TargetOptions

Launch: TypeAlias = Mapping[str, Any]

_KINDS = {"contract": "GEMMs and convolutions", "attention": "attention"}
_SHOWN_KERNELS = 5
_WORTH_A_LINE = 0.2  # of the run


class Summary(TypedDict):
    time: str
    kernels: list[tuple[str, ...]]  # rows of a table, the slowest first
    slow_paths: list[str]
    advice: list[str]


def summarise(report: Mapping[str, Any], interface: Interface, options: TargetOptions, target: Target) -> Summary:
    launches = [each | {"number": number} for number, each in enumerate(report["launches"])]
    total = _time(launches)
    by_kernel: dict[str, list[Launch]] = {}
    for launch in launches:
        by_kernel.setdefault(launch["kernel"], []).append(launch)
    slowest = sorted(by_kernel.values(), key=_time, reverse=True)
    warned = [each[0] for each in slowest if each[0]["warning"]]
    slow_paths = [
        f"launch {each['number']} takes {each['microseconds'] / each['roofline']:.0f} times its roofline"
        for each in warned
    ]
    advice = [f"for launch {each['number']}: {each['advice']}" for each in warned]
    return Summary(
        time=_shares(launches, total) if total else "this target has no cost model",
        kernels=[_row(each, total) for each in slowest[:_SHOWN_KERNELS] if total],
        slow_paths=[*slow_paths, *_slow_paths(report, launches)],
        advice=[*advice, *_advice(report, launches, interface, options, target)],
    )


def computes_padding(report: Mapping[str, Any]) -> bool:
    return str(report.get("padding")).startswith("padded positions are computed")


def _time(launches: Sequence[Launch]) -> float:
    return float(sum(each["microseconds"] or 0 for each in launches))


def _shares(launches: Sequence[Launch], total: float) -> str:
    kinds = Counter[str]()
    for each in launches:
        kinds[_KINDS.get(each["group"].rpartition("_")[0], "the rest")] += each["microseconds"] or 0
    roofline = sum(each["roofline"] or 0 for each in launches)
    shares = ", ".join(f"{kind} {time / total:.0%}" for kind, time in kinds.most_common())
    return f"{_rounded(total)} us, modelled{f'; the roofline is {_rounded(roofline)} us' * bool(roofline)}; {shares}"


def _rounded(microseconds: float) -> str:
    return f"{float(f'{microseconds:.3g}'):,.10g}"


def _row(launches: Sequence[Launch], total: float) -> tuple[str, ...]:
    first, others = launches[0], f" and {len(launches) - 1} more" * (len(launches) > 1)
    return (
        f"{_time(launches) / total:4.0%}",
        f"launch {first['number']}{others}",
        first["template"],
        "".join(first["nodes"][:1]),
    )


def _slow_paths(report: Mapping[str, Any], launches: Sequence[Launch]) -> Iterator[str]:
    if wide := [each for each in launches if each["kept_wide"]]:
        share = f", with {_time(wide) / _time(launches):.0%} of the time" if _time(launches) else ""
        yield f"{len(wide)} of the launches keep values in fp32{share}; the first is launch {wide[0]['number']}"
    if computes_padding(report):
        yield report["padding"]


def _advice(
    report: Mapping[str, Any], launches: Sequence[Launch], interface: Interface, options: TargetOptions, target: Target
) -> Iterator[str]:
    is_gpu = bool(target.concurrency and target.concurrency.is_gpu)
    gemms = [each for each in launches if each["group"].startswith("contract")]
    is_gemm_bound = gemms and _time(gemms) >= _WORTH_A_LINE * _time(launches)
    is_decoder = interface.state or interface.task == "generate"
    in_fp32 = any(each["precision"].startswith(f"multiplies {DType.FLOAT32}") for each in gemms)
    if is_gpu and in_fp32 and options.precision is None:
        yield "`precision: fp16` puts the GEMMs on the tensor cores, and halves the memory traffic"
    if is_gemm_bound and is_decoder and not options.weight_format:
        yield "`precision: {weights: int8}` shrinks the weights, which a decoder reads again for each token"
    elif is_gemm_bound and DType.INT8 in target.operand_types and options.coarsest_precision is not DType.INT8:
        yield "`precision: {default: int8, cosine: 0.995}`, with `samples`, multiplies in int8"
    named = [name for name in report["dims"] if ":" not in name]  # The compiler's own have a colon.
    guessed = [name for name in named if name not in interface.dims or interface.dims[name].typical is None]
    if guessed and interface.task != "generate":
        lines = ", ".join(f"{name}: {{typical: N}}" for name in guessed)
        yield f"`dims: {{{lines}}}` has tiles chosen for the sizes that you run, in place of a guess"
    if not options.tuned and target.has_cost_model:
        yield "`buildsys tune` replaces the modelled choice of tiles with a measured one"
