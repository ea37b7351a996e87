"""Prints the Execute plan."""

from __future__ import annotations

from buildsys.ir.execute import IN_SLOTS, Plan


def format_plan(plan: Plan) -> str:
    lines = [f"dimension {symbol}: {symbol.low}..{symbol.high}" for symbol in plan.dimensions]
    lines += [f"require {each.condition} >= 0  # {each.message}" for each in plan.requirements]
    lines += [f"next run's {symbol}: {following}" for symbol, following in plan.carried.items()]
    lines.append(f"arena: {plan.arena_bytes} bytes")
    for number, buffer in enumerate(plan.buffers):
        place = f"arena + {buffer.offset}" if buffer.place == "arena" else buffer.place
        place += f" slot {buffer.slot} + {buffer.offset}" if buffer.place in IN_SLOTS else ""
        place += f", in place of buffer {buffer.in_place_of}" if buffer.in_place_of is not None else ""
        lines.append(f"buffer {number}: {buffer.dtype}{list(buffer.shape)} in {place}  # {buffer.name}")
    for number, launch in enumerate(plan.launches):
        lines.append(f"launch {number}: {list(launch.reads)} -> {list(launch.writes)}, after {list(launch.after)}")
        for call in launch.calls:
            condition = f"if {call.guard} >= 0: " if call.guard != 0 else ""
            lines.append(f"    {condition}{call.kernel} x {call.dispatch.blocks}")
        lines += [f"measure {each.symbol} = buffer {each.buffer}" for each in plan.measures if each.launch == number]
    for loop in plan.loops:
        heads = "".join(f", measuring {symbol} = buffer {buffer}" for symbol, buffer in loop.measured.items())
        span = f"{loop.launches.start}..{loop.launches[-1]}"
        condition = f"buffer {loop.copies[0][1]}, on the device" if loop.copies else f"{loop.condition} >= 0{heads}"
        lines.append(f"repeat launches {span} over {loop.counter} while {condition}")
    return "\n".join(lines) + "\n"
