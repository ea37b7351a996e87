// What the parts of the emulator share: the cluster that is running, its blocks and their threads.
#pragma once
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "fiber.h"
#include "machine.h"

namespace emulator {

// A barrier. The threads that wait at it watch `generation`.
struct Barrier {
  int arrived = 0;
  uint32_t generation = 0;
};

struct PendingWgmma {
  Wgmma wgmma;
  int group;
};

struct PendingCopy {
  uint8_t* to;
  const void* from;  // null for zeros
  int group;
};

struct Block;

struct Thread {
  Fiber fiber;
  Block* block;
  int index;
  bool finished, is_polling, waited_for_earlier_kernels, fenced;
  // It cannot run while `(*watched & mask) == value`.
  const uint32_t* watched;
  uint32_t mask, value;
  const char* waiting_for;
  uint32_t cluster_generation;
  std::vector<PendingWgmma> wgmmas;
  std::vector<PendingCopy> copies;
  std::vector<std::function<void()>> stores;
  int wgmma_groups, copy_groups;
};

struct Warp {
  Barrier barrier;
  Slot slots[2][32];  // one set is read while the next is filled
};

struct Block {
  int index, running;
  std::vector<Bytes<16>> shared;
  uint32_t shared_size;
  Thread* threads;
  int thread_count;
  Warp warps[32];
  Barrier named[16], warpgroups[8];
};

// Bytes on their way into a block's shared memory. They land only when no thread can go on without them.
struct Transfer {
  Block* block;
  uint32_t barrier;
  int bytes;
  std::function<void()> land;
};

struct Cluster {
  Block blocks[8];
  int resident;
  Barrier barrier;
  std::deque<Transfer> transfers;
};

extern Cluster cluster;
extern Thread* current;

void sleep_while(const uint32_t* word, uint32_t mask, uint32_t value, const char* what);
// Counts this thread in; the last of `threads` runs `action` and lets the others go.
template <class Action> void join(Barrier& barrier, int threads, bool wait, const char* what, Action action) {
  if (++barrier.arrived == threads) {
    action();
    barrier.arrived = 0;
    ++barrier.generation;
  } else if (wait) {
    sleep_while(&barrier.generation, ~0u, barrier.generation, what);
  }
}

Block& block_of(int rank);
uint8_t* bytes_in(Block& block, uint32_t address, int count, int alignment);
void count_landed(const Transfer& transfer);

// Where TMA and the tensor cores put a byte: its 16-byte unit is permuted by the row of 128 bytes it is in.
inline uint32_t swizzled(uint32_t address, int span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }

// What the stand-in driver keeps in a tensor map. Strides are in bytes.
struct MapContents {
  const char* base;
  uint64_t strides[5];
  uint32_t extents[5];
  uint16_t box[5];
  uint8_t steps[5], rank, element_bytes, swizzle, is_im2col;
  int16_t lower[3], upper[3];
};
static_assert(sizeof(MapContents) <= sizeof(TensorMap));

struct Launch {
  const Entry* entry;
  int blocks, members, threads, cluster, shared_size;
  void* const* arguments;
};
// Returns what went wrong, or nothing.
std::string run(const Launch& launch);

}  // namespace emulator
