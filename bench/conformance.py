"""Runs ONNX's numeric node cases from the installed package: `python -m bench.conformance --help`.

Each case is judged by ONNX's own comparison, with the case's tolerances, in a process that may crash without harm.
One that fails it is evaluated in float64, which shows whether our answer or the expected one is the nearer.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import onnx
import yaml
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

from bench.float64_reference import evaluate_in_float64, is_nearer
from buildsys.errors import BuildError
from buildsys.frontend.model_reader import all_nodes
from buildsys.frontend.refusal import UnsupportedModel
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.tensor_verifier import verify_graph
from buildsys.onnx_backend import PreparedModel, as_array

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
PASSING = ("passed", "passed with constants", "nearer to float64")
STATUSES = (*PASSING, "refused", "wrong", "crashed")
FRONT_END = "evaluator"

_RANDOM = re.compile(r"Bernoulli|Multinomial|Random.*")
_CONTAINERS = re.compile(r"(?!Reverse).*Sequence.*|Optional.*")
_BATCH = 8
_left_open: list[PreparedModel] = []


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class _Evaluated(PreparedModel):
    """Checks the front end alone, with no compiler."""

    def execute(self, graph: Graph, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        verify_graph(graph)
        return evaluate_graph(graph, inputs)


@cache
def numeric_cases() -> dict[str, TestCase]:
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases() if _is_numeric(case)}


@cache
def _excuses() -> Any:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def is_excused(name: str, outcome: Outcome, target: str) -> bool:
    """Only a refusal can be excused."""
    patterns = (each for key in ("every target", target.partition(":")[0]) for each in _excuses().get(key, ()))
    return outcome.status == "refused" and any(re.fullmatch(pattern, name) for pattern in patterns)


def unexpected(outcomes: Mapping[str, Outcome], target: str) -> dict[str, Outcome]:
    failed = ((name, each) for name, each in outcomes.items() if each.status not in PASSING)
    return {name: each for name, each in failed if not is_excused(name, each, target)}


def _is_numeric(case: Any) -> bool:
    """Tensors of numbers in and out, in ONNX's own domain, neither random nor training."""
    graph = case.model.graph
    types = [info.type for info in (*graph.input, *graph.output)]
    if any(not each.HasField("tensor_type") or each.tensor_type.elem_type == onnx.TensorProto.STRING for each in types):
        return False
    feeds = dict(zip((info.name for info in graph.input), case.data_sets[0][0], strict=False))
    return not any(
        node.domain not in ("", "ai.onnx")
        or _RANDOM.fullmatch(node.op_type)
        or _CONTAINERS.fullmatch(node.op_type)
        or (node.op_type == "Dropout" and len(node.input) > 2 and feeds.get(node.input[2], False))
        or any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
        for node in all_nodes(graph.node)
    )


def run_case(case: Any, target: str, emulate: bool = False) -> Outcome:
    with closing(_prepare(case, target, emulate)) as prepared:
        return _judge(case, prepared)


def _prepare(case: Any, target: str, emulate: bool) -> PreparedModel:
    return _Evaluated(case.model) if target == FRONT_END else PreparedModel(case.model, target, emulate)


def _judge(case: Any, prepared: PreparedModel) -> Outcome:
    is_corrected = False
    try:
        for inputs, expected in case.data_sets:
            outputs = prepared.run(list(inputs))
            try:
                Runner.assert_similar_outputs(list(map(as_array, expected)), outputs, case.rtol, case.atol)
            except AssertionError as error:
                if not _is_nearer_to_float64(case, inputs, outputs, expected):
                    return Outcome("wrong", str(error))
                is_corrected = True
    except UnsupportedModel as error:
        return Outcome("crashed" if any(reason.__cause__ for reason in error.reasons) else "refused", str(error))
    except Exception as error:
        is_refusal = type(error) is BuildError and "while making" not in str(error)
        return Outcome("refused" if is_refusal else "crashed", f"{type(error).__name__}: {error}")
    return Outcome(PASSING[2 if is_corrected else bool(prepared.bound)])


def _is_nearer_to_float64(case: Any, inputs: Sequence[Any], outputs: Sequence[Array], expected: Sequence[Any]) -> bool:
    try:
        exact = evaluate_in_float64(case.model, list(map(as_array, inputs)))
    except Exception:  # Whatever stops ONNX's evaluator leaves the case wrong.
        return False
    triples = zip(outputs, map(as_array, expected), map(np.asarray, exact), strict=True)
    return all(is_nearer(*triple, case.rtol, case.atol) for triple in triples)


def _run_batch(names: Sequence[str], target: str, emulate: bool) -> list[Outcome]:
    """A GPU's context takes longer to make than a case to run, so one model is left open. A crash may spoil it."""
    outcomes = []
    for case in map(numeric_cases().__getitem__, names):
        _left_open.append(_prepare(case, target, emulate))
        outcomes.append(_judge(case, _left_open[-1]))
        if outcomes[-1].status == "refused":
            _left_open.pop().close()
        while len(_left_open) > (outcomes[-1].status != "crashed"):
            _left_open.pop(0).close()
    return outcomes


def run_cases(names: Sequence[str], target: str, emulate: bool, jobs: int) -> Iterator[tuple[str, Outcome]]:
    """When a worker dies, the batches that were in flight are run again one case at a time."""
    waiting = deque(names[start : start + _BATCH] for start in range(0, len(names), _BATCH))
    suspects: list[str] = []
    while waiting or suspects:
        alone = bool(suspects)
        batches = [[suspects.pop()]] if alone else list(waiting)
        with ProcessPoolExecutor(1 if alone else jobs, multiprocessing.get_context("fork")) as pool:
            for batch, future in [(batch, pool.submit(_run_batch, batch, target, emulate)) for batch in batches]:
                if not alone:
                    waiting.popleft()
                try:
                    yield from zip(batch, future.result(), strict=True)
                except BrokenProcessPool:
                    if alone:
                        yield batch[0], Outcome("crashed", "the process died")
                    else:
                        suspects += batch
                    break


def support_table(outcomes: Mapping[str, Outcome], target: str) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    totals = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
    lines = [f"On `{target}`, of the {len(outcomes)} cases of onnx {onnx.__version__}: {totals}.", ""]
    lines += ["| operator | cases | " + " | ".join(STATUSES) + " |", "|---" * (2 + len(STATUSES)) + "|"]
    by_operator: dict[str, Counter[str]] = {}
    for name, outcome in outcomes.items():
        # An expanded case is its operator's function body.
        model = numeric_cases().get(name.partition("_expanded")[0], numeric_cases()[name]).model
        assert model is not None
        by_operator.setdefault(model.graph.node[-1].op_type, Counter())[outcome.status] += 1
    complete = []
    for operator, found in sorted(by_operator.items()):
        if set(found) <= set(PASSING[:2]):
            complete.append(operator + "*" * (PASSING[1] in found))
        else:
            lines.append(f"| {operator} | {found.total()} | " + " | ".join(str(found[s]) for s in STATUSES) + " |")
    if target != "cpu":
        return "\n".join(lines)
    listed = ", ".join(complete).replace("*", "\\*")
    return "\n".join(
        [*lines, "", "Every case of these operators passes; a star marks those where some need constants:", "", listed]
    )


def write_table(table: str, target: str) -> None:
    start, end = f"<!-- results: {target} -->", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    after = rest.partition(end)[2] if found else "\n"
    PAGE.write_text(f"{before}{'' if found else os.linesep}{start}\n{table}\n{end}{after}")


@click.command(help=__doc__)
@click.option("--target", default="cpu", help=f"A recipe's target, or `{FRONT_END}` to check the front end alone.")
@click.option("--emulate", is_flag=True, help="Run accelerator kernels on the host.")
@click.option("--only", default="", metavar="REGEX", help="Run the cases whose names match, even if they are logged.")
@click.option("--jobs", default=len(os.sched_getaffinity(0)), help="Processes to run cases in.")
@click.option("--log", type=Path, metavar="FILE", help="Record each outcome here, and skip the cases that it has.")
@click.option("--write", is_flag=True, help="Put the results in docs/operators.md.")
def main(target: str, emulate: bool, only: str, jobs: int, log: Path | None, write: bool) -> None:
    if write and only:
        raise click.UsageError("--write needs every case; leave out --only")
    logged = map(json.loads, log.read_text().splitlines() if log and log.exists() else ())
    outcomes = {name: Outcome(*outcome) for name, *outcome in logged}
    names = [name for name in numeric_cases() if (re.search(only, name) if only else name not in outcomes)]
    for name, outcome in run_cases(names, target, emulate, jobs):
        outcomes[name] = outcome
        with open(log or os.devnull, "a") as file:
            print(json.dumps([name, *outcome]), file=file)
        if outcome.status not in PASSING:
            detail = "as expected" if is_excused(name, outcome, target) else " ".join(outcome.detail.split())[:400]
            click.echo(f"{outcome.status}: {name}: {detail}")
    label = f"{target} (emulated)" if emulate else target
    table = support_table(outcomes, label)
    click.echo(table.partition("\n")[0])
    if write:
        write_table(table, label)
    raise SystemExit(bool(unexpected(outcomes, target)))


if __name__ == "__main__":
    main()
