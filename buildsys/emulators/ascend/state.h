// What the emulator's parts share: the core's memories and pipes, and the device's global memory.
#pragma once
#include <string>

#include "core.h"

namespace emulator {

struct Fault {
  std::string message;
};
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void start_core(Chip chip, int number);
void finish_core();
Chip current_chip();

// Starts an instruction. The accesses until the next call are that instruction's.
void issue(Pipe pipe, const char* instruction);

// Checks that a view lies, aligned, in `level`, and has something valid in it.
void check_view(const View& view, Level level);

// Checks and records an access to `count` elements of one row, and returns them. Tiles are held row by row, even those
// that a chip holds in fractals; an access to one of these conflicts with any to its bytes.
char* touch(const View& view, int64_t row, int64_t column, int64_t count, bool writes);
void scribble(const View& scratch);

// The model of time, for `buildsys profile`.
void spend(Pipe pipe, double cycles);
void spend_on_start(Pipe pipe);
void spend_on_bytes(Pipe pipe, int64_t bytes);
void time_set(Pipe source, Pipe destination, int event);
void time_wait(Pipe source, Pipe destination, int event);
void time_barrier();
void stop_timeline();

// Checks and records an access to global memory.
void touch_global(const void* address, size_t bytes, bool writes);

}  // namespace emulator
