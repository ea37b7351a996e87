// A model of when each pipe of a launch's first core is busy. The order is what the flags allow; the durations come from
// round figures for each pipe's width, and were never compared with a chip.
#include <algorithm>

#include "state.h"

namespace emulator {
namespace {

constexpr int START_CYCLES = 16, EVENTS = 8;
constexpr double BYTES_A_CYCLE[PIPES] = {4, 768, 1e9, 512, 64, 64, 128}, NANOSECONDS_A_CYCLE = 1 / 1.8;

struct Task { int64_t launch, lane, start, end; };  // as buildsys_task

struct Timeline {
  Task* tasks;
  size_t capacity, *claimed;
  int64_t launch;
  bool is_recording;
  double free_at[PIPES], raised_at[PIPES][PIPES][EVENTS];
  size_t latest[PIPES];  // each pipe's task, counted from 1
} line;

}  // namespace

void spend(Pipe pipe, double cycles) {
  if (!line.is_recording) return;
  const int64_t start = int64_t(line.free_at[pipe]), end = int64_t(line.free_at[pipe] += cycles * NANOSECONDS_A_CYCLE);
  const size_t latest = line.latest[pipe];
  if (latest && latest <= line.capacity && line.tasks[latest - 1].end == start) line.tasks[latest - 1].end = end;
  else if (end > start && (line.latest[pipe] = ++*line.claimed) <= line.capacity) line.tasks[*line.claimed - 1] = {line.launch, pipe, start, end};
}

void spend_on_start(Pipe pipe) { spend(pipe, pipe == S ? 1 : START_CYCLES); }
void spend_on_bytes(Pipe pipe, int64_t bytes) { spend(pipe, bytes / BYTES_A_CYCLE[pipe]); }
void time_set(Pipe source, Pipe destination, int event) { line.raised_at[source][destination][event] = line.free_at[source]; }

void time_wait(Pipe source, Pipe destination, int event) {
  line.free_at[destination] = std::max(line.free_at[destination], line.raised_at[source][destination][event]);
}

void time_barrier() { std::fill_n(line.free_at, int(PIPES), *std::max_element(line.free_at, line.free_at + PIPES)); }
void stop_timeline() { line.is_recording = false; }

}  // namespace emulator

// Records the next launch. `tasks` is the emulated device's memory, which is the host's.
extern "C" __attribute__((visibility("default"))) void buildsys_model_pipes(void* tasks, size_t capacity, size_t* claimed, int64_t launch) {
  using emulator::line;
  if (!*claimed) line = {};
  line.tasks = (emulator::Task*)tasks, line.capacity = capacity, line.claimed = claimed, line.launch = launch;
  std::fill_n(line.latest, int(emulator::PIPES), 0);
  line.is_recording = true;
}
