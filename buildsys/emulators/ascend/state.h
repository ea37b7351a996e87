// What the emulator's parts share: the core's memories and pipes, and the device's global memory.
#pragma once
#include <string>

#include "core.h"

namespace emulator {

struct Fault {
  std::string message;
};
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void start_core(Chip chip, bool is_cube, int number);
void finish_core();
Chip current_chip();

// Starts an instruction. The accesses until the next call are that instruction's.
void issue(Pipe pipe, const char* instruction);

// Checks that a view lies, aligned, in `level`, and has something valid in it.
void check_view(const View& view, Level level);

// Checks and records an access to `count` elements of one row, and returns them. Tiles of L0 are held row by row, though
// a chip holds them in fractals; an access to one of these conflicts with any to its bytes.
char* touch(const View& view, int64_t row, int64_t column, int64_t count, bool writes);
// The same in L1, which is held as on the chip. A line is a row, or a column if the tile is transposed. It is cut into
// blocks of 32 bytes, and the first blocks of all lines come first. The access is to `bytes` of one block.
char* touch_block(const View& view, int64_t line, int64_t block, int64_t bytes, bool writes);
// An instruction that has the scalar unit read a tile takes event 0 in both directions itself.
void pass_through_scalar_unit();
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
