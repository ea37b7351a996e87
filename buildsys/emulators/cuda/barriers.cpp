// Barriers: within a warp, named barriers, cluster barriers and mbarriers.
#include "state.h"

namespace emulator {

namespace {

struct Mbarrier {
  uint32_t parity : 1, mark : 7, pending : 12, arrivals : 12;
  int32_t bytes;
};
constexpr uint32_t INITIALISED = 0x2B;

Mbarrier& barrier_in(Block& block, uint32_t address) {
  Mbarrier& barrier = *(Mbarrier*)bytes_in(block, address, 8, 8);
  if (barrier.mark != INITIALISED) fail("the barrier at shared address %u is not initialised", address);
  return barrier;
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.parity ^= 1;
  barrier.pending = barrier.arrivals;
}

}  // namespace

const Slot* gather_warp(const Slot& mine) {
  Warp& warp = current->block->warps[current->index / 32];
  Slot* slots = warp.slots[warp.barrier.generation % 2];
  slots[current->index % 32] = mine;
  join(warp.barrier, 32, true, "their warp", [] {});
  return slots;
}

void named_barrier(int name, int threads, bool wait) {
  if (name < 0 || name > 15 || threads % 32) fail("there is no barrier %d for %d threads", name, threads);
  join(current->block->named[name], threads ? threads : current->block->thread_count, wait, "a named barrier", [] {});
}

void await_count(const int32_t* counter, int32_t count) {
  while (*counter < count) sleep_while((const uint32_t*)counter, ~0u, *counter, "another task");
  if (*counter > count) fail("a task waits for a count of %d, which is %d", count, *counter);
}

void cluster_arrive() {
  current->cluster_generation = cluster.barrier.generation;
  join(cluster.barrier, cluster.resident * current->block->thread_count, false, "", [] {});
}

void cluster_wait() { sleep_while(&cluster.barrier.generation, ~0u, current->cluster_generation, "the cluster"); }

void barrier_init(uint32_t barrier, int arrivals) {
  *(Mbarrier*)shared_bytes(barrier, 8) = {0, INITIALISED, uint32_t(arrivals), uint32_t(arrivals), 0};
}

void barrier_arrive(int rank, uint32_t address, int expected_bytes) {
  Mbarrier& barrier = barrier_in(block_of(rank), address);
  if (!barrier.pending) fail("too many arrivals at the barrier at shared address %u", address);
  barrier.bytes += expected_bytes;
  --barrier.pending;
  end_phase_if_complete(barrier);
}

void barrier_wait(uint32_t address, int parity) {
  sleep_while((const uint32_t*)&barrier_in(*current->block, address), 1, parity, "a barrier in shared memory");
}

bool barrier_test(uint32_t address, int parity) { return barrier_in(*current->block, address).parity != parity; }

void count_landed(const Transfer& transfer) {
  Mbarrier& barrier = barrier_in(*transfer.block, transfer.barrier);
  barrier.bytes -= transfer.bytes;
  end_phase_if_complete(barrier);
}

}  // namespace emulator
