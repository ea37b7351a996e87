"""Checks the kernels that will be rendered against the plan that launches them, once all stitching is done."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from buildsys.errors import VerifierError
from buildsys.ir.block import Ability, ChainRecord, Kernel, PersistentRecord
from buildsys.ir.block_verifier import verify_kernel
from buildsys.ir.execute import Buffer, Call, Plan


def verify_launches(plan: Plan, kernels: Mapping[str, Kernel], memory: Mapping[str, int]) -> None:
    for kernel in kernels.values():
        verify_kernel(kernel)
    for number, launch in enumerate(plan.launches):
        for call in (each for each in launch.calls if each.buffers):
            buffers = [plan.buffers[each] for each in call.buffers]
            for fault in _call_faults(call, buffers, kernels, max(memory.values())):
                raise VerifierError(f"internal error: {fault}, in launch {number} of {call.kernel}")
        if any(plan.buffers[each].in_place_of is not None for each in launch.writes):
            for call in (each for each in launch.calls if not kernels[each.kernel].can(Ability.STORES_IN_PLACE)):
                raise VerifierError(f"internal error: {call.kernel} cannot store in place, in launch {number}")


def _call_faults(call: Call, buffers: Sequence[Buffer], kernels: Mapping[str, Kernel], room: int) -> Iterator[str]:
    kernel = kernels.get(call.kernel)
    if kernel is None or kernel.is_stitched:
        yield "the kernel has no entry point"
        return
    given, record = call.dispatch, kernel.record
    if given.shared_bytes > room:
        yield f"a block needs {given.shared_bytes} bytes of on-chip memory, and has {room}"
    callees = [link.kernel for link in record.links] if isinstance(record, ChainRecord) else []
    for each in (kernel, *callees, *(record.parts if isinstance(record, PersistentRecord) else ())):
        if each.name not in kernels:
            yield f"{each.name} is called and not rendered"
        if each.sequences and each.can(Ability.SPLITS_AT_WAIT):
            yield f"{each.name} has a ragged axis, and needs its extent before the offsets are written"
        if each.record.shared.bytes > each.needs.shared_bytes:
            yield f"the buffers of {each.name} lie beyond its on-chip memory"
        if each.needs.threads > given.threads or each.needs.shared_bytes > given.shared_bytes:
            yield f"{each.name} needs more threads or shared memory than its block has"
    if isinstance(record, PersistentRecord):
        yield from _table_faults(record, len(buffers), len(call.sizes))
        return
    parameters = kernel.parameters * given.members
    if (len(buffers), len(call.sizes)) != (len(parameters), len(kernel.sizes)):
        yield "the arguments do not match the parameters"
    for buffer, parameter in zip(buffers, parameters, strict=True):
        if parameter.written if buffer.place == "weight" else parameter.constant and buffer.place != "input":
            yield f"{parameter.name} takes {buffer.name}, and only one of them is constant"
    for link in record.links if isinstance(record, ChainRecord) else ():
        types = {each.name: each.dtype for each in parameters}
        pairs = zip(link.kernel.parameters, link.pointers, strict=True)
        if any(isinstance(name, str) and types.get(name) is not each.dtype for each, name in pairs):
            yield f"{link.kernel.name} is given a pointer of another type"


def _table_faults(record: PersistentRecord, pointers: int, sizes: int) -> Iterator[str]:
    """Waits go backwards, so there is no deadlock; and whatever a subgrid reads, it waits for or has posted to it."""
    tables = record.tables
    if tables.words != pointers + sizes or max(tables.argument_words) >= tables.words:
        yield "the tables name an argument that is not given"
    awaited: list[set[int]] = []  # by subgrid, directly or through others
    writers: dict[int, int] = {}  # by word
    for number, subgrid in enumerate(tables.subgrids):
        part = record.parts[subgrid.kernel]
        direct = {wait.subgrid for wait in tables.waits[subgrid.first_wait : subgrid.end_wait]}
        if subgrid.argument_count != len(part.parameters) + len(part.sizes):
            yield f"the arguments of subgrid {number} do not match its parameters"
        if any(each >= number or not tables.subgrids[each].is_awaited for each in direct):
            yield f"subgrid {number} waits for a counter that will not rise before it"
        if any(each.source not in writers for each in tables.posted_copies[subgrid.first_copy : subgrid.end_copy]):
            yield f"subgrid {number} waits for a result that no earlier subgrid posts"
        awaited.append(direct.union(*(awaited[each] for each in direct)))
        for member in range(subgrid.members):
            words = tables.argument_words[subgrid.first_argument + member * subgrid.argument_count :]
            for word, parameter in zip(words, part.parameters, strict=False):
                if parameter.written:
                    writers[word] = number
                elif writers.get(word, number) not in (number, *awaited[number]):
                    yield f"subgrid {number} reads the result of subgrid {writers[word]} without waiting for it"
