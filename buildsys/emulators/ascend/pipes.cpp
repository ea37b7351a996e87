// On-chip memory, and the ordering between pipes. Each pipe knows how many of every pipe's instructions have finished;
// a flag carries that knowledge over, and an access must know of each earlier one that it conflicts with.
#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <vector>

#include "state.h"

namespace emulator {
namespace {

constexpr int BLOCK = 32, EVENTS = 8, KIB = 1024;
const char* const PIPE_NAMES[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "ALL"};
const char* const LEVEL_NAMES[] = {"UB", "L1", "L0A", "L0B", "L0C"};
constexpr int64_t CAPACITY[2][LEVELS] = {{184 * KIB, 512 * KIB, 64 * KIB, 64 * KIB, 128 * KIB},
                                         {248 * KIB, 512 * KIB, 64 * KIB, 64 * KIB, 256 * KIB}};
constexpr int ALIGNMENT[LEVELS] = {32, 32, 512, 512, 512};

using Counts = std::array<uint64_t, PIPES>;

struct History {
  Counts last_read, last_write;
  uint64_t core;     // `written` is stale unless this is the core that runs now
  uint32_t written;  // a bit for each byte
};

struct Flag {
  bool raised;
  Counts finished;
  uint64_t lowered;  // the count of the destination's last wait for it
};

struct Core {
  Chip chip;
  bool is_cube;
  int number;
  uint64_t generation;
  Counts issued;  // runs on from core to core, so that histories need no clearing
  Counts finished[PIPES];
  Flag flags[PIPES][PIPES][EVENTS];
  Pipe pipe;
  const char* instruction;
  int64_t checked[LEVELS];  // the address of the boxed tile that this instruction has touched already
  std::vector<char> bytes[LEVELS];
  std::vector<History> history[LEVELS];
} core;

bool runs_in_order(Pipe pipe) { return pipe == S || (core.chip == A5 && pipe != MTE2 && pipe != MTE3); }

void order(Level level, int64_t start, int64_t end, bool writes) {
  const Counts& known = core.finished[core.pipe];
  for (int64_t block = start / BLOCK; block * BLOCK < end; ++block) {
    History& history = core.history[level][block];
    for (int pipe = 0; pipe < PIPES; ++pipe) {
      const uint64_t conflict = std::max(history.last_write[pipe], writes ? history.last_read[pipe] : 0);
      if (conflict > known[pipe] && !(pipe == core.pipe && conflict == core.issued[pipe]))
        fault("hazard: %s %s %s at 0x%lx, where %s may not have finished", PIPE_NAMES[core.pipe], writes ? "writes" : "reads",
              LEVEL_NAMES[level], (long)(block * BLOCK), PIPE_NAMES[pipe]);
    }
    (writes ? history.last_write : history.last_read)[core.pipe] = core.issued[core.pipe];
  }
}

// A write makes bytes `defined` or not; a read needs them to be.
void track(Level level, int64_t start, int64_t end, bool writes, bool defined) {
  for (int64_t block = start / BLOCK; block * BLOCK < end; ++block) {
    History& history = core.history[level][block];
    if (history.core != core.generation) history.core = core.generation, history.written = 0;
    const int64_t low = std::max<int64_t>(start - block * BLOCK, 0), high = std::min<int64_t>(end - block * BLOCK, BLOCK);
    const uint32_t bits = (uint32_t)((1ull << high) - (1ull << low));
    if (writes) history.written = defined ? history.written | bits : history.written & ~bits;
    else if ((history.written & bits) != bits) fault("reads unwritten bytes of %s at 0x%lx", LEVEL_NAMES[level], (long)(block * BLOCK + low));
  }
}

int64_t end_of(const View& view) { return view.address + (int64_t)view.height * view.width * view.element_bytes; }

Flag& flag_of(Pipe source, Pipe destination, int event) {
  if (source >= PIPES || destination >= PIPES || source == destination || event < 0 || event >= EVENTS)
    fault("there is no flag from %s to %s with event %d", PIPE_NAMES[source], PIPE_NAMES[destination], event);
  return core.flags[source][destination][event];
}

}  // namespace

void fault(const char* format, ...) {
  char text[300];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  throw Fault{"core " + std::to_string(core.number) + ", " + core.instruction + ": " + text};
}

void start_core(Chip chip, bool is_cube, int number) {
  core.chip = chip, core.is_cube = is_cube, core.number = number, core.instruction = "start";
  ++core.generation;
  for (int level = 0; level < LEVELS; ++level) {
    core.bytes[level].resize(CAPACITY[A5][level]);
    core.history[level].resize(CAPACITY[A5][level] / BLOCK);
  }
  for (auto& from : core.flags)
    for (auto& to : from)
      for (Flag& flag : to) flag.raised = false;
  barrier(ALL);
}

void finish_core() {
  core.instruction = "exit";
  stop_timeline();
  for (int source = 0; source < PIPES; ++source)
    for (int destination = 0; destination < PIPES; ++destination)
      for (int event = 0; event < EVENTS; ++event)
        if (core.flags[source][destination][event].raised)
          fault("the flag %d from %s to %s is left set", event, PIPE_NAMES[source], PIPE_NAMES[destination]);
}

Chip current_chip() { return core.chip; }
int core_number() { return core.number; }

void issue(Pipe pipe, const char* instruction) {
  if (runs_in_order(pipe)) core.finished[pipe][pipe] = core.issued[pipe];
  core.pipe = pipe, core.instruction = instruction;
  if (core.is_cube ? pipe == V : pipe == M) fault("a %s core has no pipe %s", core.is_cube ? "cube" : "vector", PIPE_NAMES[pipe]);
  ++core.issued[pipe];
  spend_on_start(pipe);
  std::fill_n(core.checked, (int)LEVELS, -1);
}

void set_flag(Pipe source, Pipe destination, int event) {
  core.instruction = "set_flag";
  Flag& flag = flag_of(source, destination, event);
  if (flag.raised || flag.lowered > core.finished[source][destination])
    fault("the flag %d from %s to %s may be set twice with no wait between", event, PIPE_NAMES[source], PIPE_NAMES[destination]);
  flag.raised = true;
  time_set(source, destination, event);
  flag.finished = core.finished[source];
  flag.finished[source] = core.issued[source];
}

void wait_flag(Pipe source, Pipe destination, int event) {
  core.instruction = "wait_flag";
  Flag& flag = flag_of(source, destination, event);
  if (!flag.raised) fault("nothing sets the flag %d from %s to %s", event, PIPE_NAMES[source], PIPE_NAMES[destination]);
  flag.raised = false;
  time_wait(source, destination, event);
  flag.lowered = ++core.issued[destination];
  for (int pipe = 0; pipe < PIPES; ++pipe)
    core.finished[destination][pipe] = std::max(core.finished[destination][pipe], flag.finished[pipe]);
}

void barrier(Pipe pipe) {
  if (pipe == ALL) return std::fill_n(core.finished, (int)PIPES, core.issued), time_barrier();
  core.instruction = "pipe_barrier";
  if (runs_in_order(pipe)) fault("this chip has no barrier for %s alone", PIPE_NAMES[pipe]);
  core.finished[pipe][pipe] = core.issued[pipe];
}

void check_view(const View& view, Level level) {
  const char* name = LEVEL_NAMES[level];
  if (view.level != level) fault("an operand is in %s, but must be in %s", LEVEL_NAMES[view.level], name);
  if (view.address < 0 || (level == L1 ? view.address : end_of(view)) > CAPACITY[core.chip][level])
    fault("a tile ends at byte %ld of %s, which has %ld", (long)end_of(view), name, (long)CAPACITY[core.chip][level]);
  if (view.address % ALIGNMENT[level]) fault("a tile of %s is misaligned, at 0x%lx", name, (long)view.address);
  if (view.width * view.element_bytes % BLOCK || (level != UB && (view.height % 16 || view.width % 16)))
    fault("a tile of %s is misaligned: %d x %d is not whole blocks", name, view.height, view.width);
  if (view.rows < 1 || view.columns < 1 || view.rows > view.height || view.columns > view.width)
    fault("%ld x %ld is out of bounds as the valid part of a %d x %d tile", (long)view.rows, (long)view.columns, view.height, view.width);
}

char* touch(const View& view, int64_t row, int64_t column, int64_t count, bool writes) {
  if (row < 0 || column < 0 || row >= view.height || column + count > view.width)
    fault("out of bounds: row %ld, columns %ld to %ld of a %d x %d tile", (long)row, (long)column, (long)(column + count), view.height, view.width);
  const int64_t start = view.address + (row * view.width + column) * view.element_bytes, end = start + count * view.element_bytes;
  if (view.level == UB) {
    order(UB, start, end, writes);
  } else if (core.checked[view.level] != view.address * 2 + writes) {
    core.checked[view.level] = view.address * 2 + writes;
    order(view.level, view.address, end_of(view), writes);
  }
  track(view.level, start, end, writes, true);
  spend_on_bytes(core.pipe, end - start);
  return core.bytes[view.level].data() + start;
}

char* touch_block(const View& view, int64_t line, int64_t block, int64_t bytes, bool writes) {
  const int64_t start = view.address + (block * (view.transposed ? view.width : view.height) + line) * BLOCK;
  if (start + BLOCK > CAPACITY[core.chip][L1]) fault("a tile ends at byte %ld of L1, which has %ld", (long)start + BLOCK, (long)CAPACITY[core.chip][L1]);
  order(L1, start, start + BLOCK, writes);
  track(L1, start, start + bytes, writes, true);
  spend_on_bytes(core.pipe, bytes);
  return core.bytes[L1].data() + start;
}

void pass_through_scalar_unit() {
  if (flag_of(V, S, 0).raised || flag_of(S, V, 0).raised) fault("it uses the flag 0 between V and S itself, which is already set");
}

void scribble(const View& scratch) {
  check_view(scratch, UB);
  order(UB, scratch.address, end_of(scratch), true);
  track(UB, scratch.address, end_of(scratch), true, false);
}

}  // namespace emulator
