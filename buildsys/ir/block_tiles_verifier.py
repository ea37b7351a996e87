"""Rejects whole-tile code with an unordered access or an unpaired flag, by simulating it without data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from buildsys.errors import VerifierError
from buildsys.ir import block
from buildsys.ir.block import Statement
from buildsys.ir.block_tiles import ALL_PIPES, Access, Machine, PipeBarrier, Place, SetFlag, WaitFlag, accesses, bodies
from buildsys.ir.symbolic import Symbol, evaluate

_TURNS = 3


def verify_pipes(body: Iterable[Statement], machine: Machine) -> None:
    player = _Player(machine)
    player.play(body)
    if player.flags:
        raise VerifierError(f"internal error: the flag {min(player.flags)} is left set")


class _Player:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.issued: dict[str, int] = defaultdict(int)
        self.finished: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))  # as each pipe knows it
        self.all_finished: dict[str, int] = defaultdict(int)
        self.flags: dict[tuple[str, str, int], dict[str, int]] = {}
        self.turns: dict[Symbol, int] = {}
        self.places: dict[str, tuple[str, int, int]] = {}
        self.latest: dict[tuple[str, int, int, str, bool], tuple[int, object]] = {}

    def play(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, block.For):
                for turn in range(min(_TURNS, statement.symbol.high + 1)):
                    self.turns[statement.symbol] = turn
                    self.play(statement.body)
            elif isinstance(statement, block.If):
                self.play(nested for each in bodies(statement) for nested in each)
            elif isinstance(statement, Place):
                copy = self.turns[statement.counter] % statement.copies if statement.counter else 0
                start = statement.offset + copy * statement.tile.bytes
                self.places[statement.tile.name] = (statement.level, start, start + statement.tile.bytes)
            elif isinstance(statement, SetFlag | WaitFlag):
                self._flag(statement)
            elif isinstance(statement, PipeBarrier):
                if statement.pipe == ALL_PIPES:
                    self.all_finished.update(self.issued)
                else:
                    self.finished[statement.pipe][statement.pipe] = self.issued[statement.pipe]
            else:
                self._run(list(accesses(statement)))

    def _flag(self, statement: SetFlag | WaitFlag) -> None:
        source, destination = statement.source, statement.destination
        key = (source, destination, evaluate(statement.event, self.turns))
        if isinstance(statement, SetFlag) == (key in self.flags) or key[2] >= self.machine.events:
            raise VerifierError(f"internal error: {statement} is unpaired")
        if isinstance(statement, SetFlag):
            self.flags[key] = {**self.finished[source], source: self.issued[source]}
            return
        for pipe, count in self.flags.pop(key).items():
            self.finished[destination][pipe] = max(self.finished[destination][pipe], count)

    def _run(self, uses: list[Access]) -> None:
        for use in uses:
            level, start, end = self.places[use.tile.name]
            for (other_level, other_start, other_end, pipe, wrote), (count, row) in self.latest.items():
                clash = level == other_level and start < other_end and other_start < end and (wrote or use.writes)
                known = max(self.finished[use.pipe][pipe], self.all_finished[pipe])
                in_order = pipe == use.pipe and (
                    pipe in self.machine.ordered_pipes or row == (use.tile, use.row) != (use.tile, None)
                )
                if clash and count > known and not in_order:
                    raise VerifierError(
                        f"internal error: {use.pipe} may reach {use.tile.name} before {pipe} is done with it"
                    )
        for use in uses:
            self.issued[use.pipe] += 1
            self.latest[*self.places[use.tile.name], use.pipe, use.writes] = (
                self.issued[use.pipe],
                (use.tile, use.row),
            )
