// Runs a launch one cluster at a time, with a fiber for each thread. A thread runs until it has to wait. If a block
// polls for others, a few more start beside it, as on a small GPU.
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <map>

#include "state.h"

DEFINE_FIBER_SWITCH

namespace emulator {

Place here;
Cluster cluster;
Thread* current;

namespace {

constexpr int MOST_THREADS = 8 * 1024;
constexpr int MOST_RESIDENT = 3, MOST_POLLS = 32;
constexpr int GUARD_BYTES = 1024;  // after shared memory, where a write through a plain pointer leaves a trace
constexpr uint8_t POISON = 0xFF;   // NaN in every floating type

Fiber scheduler;
const Launch* launch;
std::vector<Thread> threads;
char* stacks;
int next_block;

struct Failure { std::string message; };
std::string failure;

void thread_body() {
  launch->entry->call(launch->arguments);
  if (!current->wgmmas.empty()) fail("it ended with wgmmas in flight");
  if (!current->stores.empty()) fail("it ended with stores in flight");
  current->finished = true;
  --current->block->running;
  current->fiber.switch_to(scheduler);
}

void start_block() {
  const int rank = cluster.resident++;
  Block& block = cluster.blocks[rank];
  block.index = next_block++;
  block.running = block.thread_count = launch->threads;
  block.threads = &threads[rank * launch->threads];
  block.shared_size = launch->shared_size;
  block.shared.resize((launch->shared_size + GUARD_BYTES + 15) / 16);
  memset(block.shared.data(), POISON, block.shared.size() * 16);
  for (Warp& warp : block.warps) warp.barrier = {};
  for (Barrier& barrier : block.named) barrier = {};
  for (Barrier& barrier : block.warpgroups) barrier = {};
  for (int index = 0; index < launch->threads; ++index) {
    Thread& thread = block.threads[index];
    thread.block = &block;
    thread.index = index;
    thread.finished = thread.waited_for_earlier_kernels = thread.fenced = false;
    thread.watched = nullptr;
    thread.waiting_for = "a word from another block";
    thread.wgmmas.clear();
    thread.copies.clear();
    thread.stores.clear();
    thread.wgmma_groups = thread.copy_groups = 0;
    // Stacks that all began at one offset in their pages would share a few cache sets.
    const size_t number = &thread - threads.data();
    thread.fiber.start(stacks + number * STACK_BYTES, STACK_BYTES - number % 128 * 320, thread_body);
  }
}

void start_cluster() {
  cluster.barrier = {};
  cluster.transfers.clear();
  for (cluster.resident = 0; cluster.resident < launch->cluster;) start_block();
}

// Gives a turn to each thread that can run. The order alternates between clusters, so that a race shows either way.
bool run_threads(bool backwards) {
  bool any = false;
  const int count = cluster.resident * launch->threads;
  for (int turn = 0; turn < count; ++turn) {
    Thread& thread = threads[backwards ? count - 1 - turn : turn];
    if (thread.finished || (thread.watched && (*thread.watched & thread.mask) == thread.value)) continue;
    thread.watched = nullptr;
    thread.is_polling = false;
    current = &thread;
    here.thread = thread.index;
    here.block = thread.block->index;
    scheduler.switch_to(thread.fiber);
    current = nullptr;
    if (!failure.empty()) throw Failure{failure};
    any |= !thread.is_polling;
  }
  return any;
}

bool is_awaited(const Transfer& transfer) {
  const Block& block = *transfer.block;
  const void* word = bytes_in(*transfer.block, transfer.barrier, 8, 8);
  return std::any_of(block.threads, block.threads + block.thread_count,
                     [&](const Thread& thread) { return !thread.finished && thread.watched == word; });
}

// Completes the transfers of one mbarrier: the oldest that a thread is waiting for.
bool land_transfers() {
  auto& transfers = cluster.transfers;
  const auto awaited = std::find_if(transfers.begin(), transfers.end(), is_awaited);
  if (awaited == transfers.end()) return false;
  const Block* block = awaited->block;
  const uint32_t barrier = awaited->barrier;
  std::deque<Transfer> later;
  for (Transfer& transfer : transfers) {
    if (transfer.block != block || transfer.barrier != barrier) {
      later.push_back(std::move(transfer));
      continue;
    }
    transfer.land();
    count_landed(transfer);
  }
  transfers.swap(later);
  return true;
}

void check_end() {
  std::map<std::string, int> stuck;
  for (const Thread* thread = &threads[0]; thread < &threads[0] + cluster.resident * launch->threads; ++thread)
    if (!thread->finished) ++stuck["of block " + std::to_string(thread->block->index) + " wait for " + thread->waiting_for];
  std::string list;
  for (const auto& [what, count] : stuck) list += "; " + std::to_string(count) + " threads " + what;
  if (!list.empty()) fail("deadlock%s", list.c_str());
  if (!cluster.transfers.empty()) fail("block %d ended while a copy was on its way to it", cluster.transfers[0].block->index);
  for (int rank = 0; rank < cluster.resident; ++rank) {
    const Block& block = cluster.blocks[rank];
    const uint8_t* guard = (const uint8_t*)block.shared.data() + block.shared_size;
    if (std::count(guard, guard + GUARD_BYTES, POISON) != GUARD_BYTES) fail("block %d wrote past its shared memory", block.index);
    if (std::none_of(block.threads, block.threads + block.thread_count, [](const Thread& t) { return t.waited_for_earlier_kernels; }))
      fail("block %d never waited for earlier kernels", block.index);
  }
}

}  // namespace

std::string run(const Launch& what) {
  launch = &what;
  failure.clear();
  try {
    if (what.cluster * what.threads > MOST_THREADS) fail("a cluster has too many threads");
    if (!stacks) {
      void* mapped = mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (mapped == MAP_FAILED) fail("no memory for the threads' stacks");
      madvise(mapped, MOST_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
      stacks = (char*)mapped;
      threads.resize(MOST_THREADS);
    }
    here.blocks = what.blocks;
    ++here.launch;
    for (here.member = 0; here.member < what.members; ++here.member) {
      for (next_block = 0; next_block < what.blocks;) {
        const bool backwards = next_block / what.cluster % 2;
        start_cluster();
        // A thread that only polls gets no further by itself, once it has read all that it is looking for.
        for (int idle = 0; idle < MOST_POLLS;) idle = run_threads(backwards) || land_transfers() ? 0 : idle + 1;
        check_end();
      }
    }
  } catch (const Failure& failed) {
    return failed.message;
  }
  return {};
}

void fail(const char* format, ...) {
  char text[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  failure = std::string("kernel ") + launch->entry->name;
  if (current) failure += ", block " + std::to_string(here.block) + ", thread " + std::to_string(here.thread);
  failure += std::string(": ") + text;
  // An exception cannot leave a fiber's stack, so the scheduler throws it.
  if (current) current->fiber.switch_to(scheduler);
  throw Failure{failure};
}

void sleep_while(const uint32_t* word, uint32_t mask, uint32_t value, const char* what) {
  if ((*word & mask) != value) return;
  current->watched = word;
  current->mask = mask;
  current->value = value;
  current->waiting_for = what;
  current->fiber.switch_to(scheduler);
}

void let_others_run(bool admits) {
  current->is_polling = !admits;
  if (admits && launch->cluster == 1 && cluster.resident < MOST_RESIDENT && next_block < launch->blocks) start_block();
  current->fiber.switch_to(scheduler);
}

void wait_for_earlier_kernels() { current->waited_for_earlier_kernels = true; }

void require_earlier_kernels() {
  if (!current->waited_for_earlier_kernels) fail("it touched a parameter that is not constant before waiting for earlier kernels");
}

Block& block_of(int rank) {
  if (rank == OWN_BLOCK) return *current->block;
  if (rank < 0 || rank >= launch->cluster) fail("the cluster has no block %d", rank);
  if (!cluster.blocks[rank].running) fail("it reached into block %d of the cluster, which has ended", rank);
  return cluster.blocks[rank];
}

uint8_t* bytes_in(Block& block, uint32_t address, int count, int alignment) {
  if (address < SHARED_BASE || uint64_t(address) - SHARED_BASE + count > block.shared_size)
    fail("%d bytes at shared address %u are out of bounds", count, address);
  if (address % alignment) fail("shared address %u is not aligned to %d", address, alignment);
  return (uint8_t*)block.shared.data() + (address - SHARED_BASE);
}

uint8_t* shared_bytes(uint32_t address, int count) { return bytes_in(*current->block, address, count, count); }
uint8_t* shared_memory() { return (uint8_t*)current->block->shared.data(); }

}  // namespace emulator
