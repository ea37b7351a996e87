// Each thread is given a contiguous range of tasks. It takes them from the front, and then from the back of the
// others'. The caller waits for tasks, never for threads, so a thread that is asleep or was not scheduled delays
// nothing.
#include "cpu_pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CACHE_LINE 128           // two lines, which prefetchers fetch together
#define SPIN_NANOSECONDS 300000  // bridges the gap between launches, and between runs in a loop
#define SPINS_BETWEEN_CHECKS 256
#define COMMON_ZEROS 4096
#define SHARES 8  // a thread claims this fraction of what is left in a range

struct worker {
  _Alignas(CACHE_LINE) _Atomic uint64_t range;  // the first unclaimed task, and the end in the high half
  struct pool* pool;
  void* scratch;
  pthread_t thread;
};

struct pool {
  struct worker* workers;  // the first is the caller
  int threads, started;
  pid_t process;
  void* common;
  // A thread reads these only while it holds a task, and they change only while none is held.
  cpu_kernel* kernel;
  const void* arguments;
  int64_t first_task;
  atomic_bool backwards;  // A late thread may see that of the launch before, which does no harm.
  _Alignas(CACHE_LINE) _Atomic uint32_t generation;
  atomic_int sleepers;
  atomic_bool stopping;
  _Alignas(CACHE_LINE) _Atomic uint64_t unfinished;
};

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

int64_t pool_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Returns how many tasks it claimed, from `*first` on.
static uint64_t claim(struct worker* owner, bool from_front, uint64_t* first) {
  uint64_t range = atomic_load_explicit(&owner->range, memory_order_relaxed);
  for (;;) {
    uint64_t begin = range & UINT32_MAX, end = range >> 32, count = (end - begin + SHARES - 1) / SHARES;
    if (!count) return 0;
    *first = from_front ? begin : end - count;
    if (atomic_compare_exchange_weak(&owner->range, &range, from_front ? range + count : range - (count << 32)))
      return count;
  }
}

static void run_tasks(const struct pool* pool, int64_t first, int64_t count, bool backwards, void* scratch) {
  for (int64_t i = 0; i < count; i++) pool->kernel(pool->arguments, first + (backwards ? count - 1 - i : i), scratch);
}

static void work(struct worker* self) {
  struct pool* pool = self->pool;
  const bool backwards = atomic_load_explicit(&pool->backwards, memory_order_relaxed);
  uint64_t done = 0;
  for (int i = 0; i < pool->threads; i++) {
    struct worker* owner = &pool->workers[(self - pool->workers + i) % pool->threads];
    for (uint64_t first, count; (count = claim(owner, (owner == self) != backwards, &first)); done += count)
      run_tasks(pool, pool->first_task + (int64_t)first, (int64_t)count, backwards, self->scratch);
  }
  if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static uint32_t await_generation(struct pool* pool, uint32_t seen) {
  int64_t deadline = pool_nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned spins = 1;; spins++) {
    uint32_t generation = atomic_load(&pool->generation);
    if (generation != seen) return generation;
    if (spins % SPINS_BETWEEN_CHECKS) {
      relax();
    } else if (pool_nanoseconds() < deadline) {
      sched_yield();
    } else {
      atomic_fetch_add(&pool->sleepers, 1);
      syscall(SYS_futex, &pool->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
      atomic_fetch_sub(&pool->sleepers, 1);
    }
  }
}

static void announce(struct pool* pool) {
  atomic_fetch_add(&pool->generation, 1);
  if (atomic_load(&pool->sleepers)) syscall(SYS_futex, &pool->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void* serve(void* argument) {
  struct worker* self = argument;
  for (uint32_t seen = 0;;) {
    seen = await_generation(self->pool, seen);
    if (atomic_load(&self->pool->stopping)) return NULL;
    work(self);
  }
}

void pool_run(struct pool* pool, cpu_kernel* kernel, const void* arguments, int64_t tasks, bool backwards) {
  pool->kernel = kernel;
  pool->arguments = arguments;
  if (tasks == 1 || pool->threads == 1) {
    run_tasks(pool, 0, tasks, backwards, pool->workers->scratch);
    return;
  }
  atomic_store_explicit(&pool->backwards, backwards, memory_order_relaxed);
  for (pool->first_task = 0; pool->first_task < tasks;) {
    uint64_t count = (uint64_t)(tasks - pool->first_task), threads = (uint64_t)pool->threads;
    if (count > UINT32_MAX) count = UINT32_MAX;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0; i < threads; i++) {
      uint64_t begin = (count * i + threads - 1) / threads, end = (count * (i + 1) + threads - 1) / threads;
      atomic_store_explicit(&pool->workers[i].range, end << 32 | begin, memory_order_release);
    }
    announce(pool);
    work(pool->workers);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) {
      if (spins % SPINS_BETWEEN_CHECKS) relax();
      else sched_yield();
    }
    pool->first_task += (int64_t)count;
  }
}

int pool_thread_of(const struct pool* pool, const void* scratch) {
  int thread = 0;
  while (pool->workers[thread].scratch != scratch) thread++;
  return thread;
}

static void* zeroed_lines(size_t bytes) {
  void* memory = aligned_alloc(CACHE_LINE, bytes);
  return memory ? memset(memory, 0, bytes) : NULL;
}

buildsys_status pool_create(int threads, size_t scratch_bytes, struct pool** created) {
  struct pool* pool = *created = zeroed_lines(sizeof *pool);
  if (!pool || !(pool->workers = zeroed_lines((size_t)threads * sizeof *pool->workers))) return fail_memory();
  pool->threads = threads;
  pool->process = getpid();
  if (!(pool->common = aligned_alloc(ALIGNMENT, align_up(scratch_bytes + COMMON_ZEROS)))) return fail_memory();
  memset(pool->common, 0, COMMON_ZEROS);
  for (int i = 0; i < threads; i++) {
    char* block = aligned_alloc(ALIGNMENT, ALIGNMENT + align_up(scratch_bytes + 1));
    if (!block) return fail_memory();
    pool->workers[i].pool = pool;
    pool->workers[i].scratch = block + ALIGNMENT;
    ((void**)pool->workers[i].scratch)[-1] = pool->common;
  }
  // Signals are for the program's own threads.
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  sigdelset(&all, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  int error = 0;
  while (!error && pool->started + 1 < threads) {
    struct worker* worker = &pool->workers[pool->started + 1];
    error = pthread_create(&worker->thread, NULL, serve, worker);
    pool->started += !error;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return error ? fail(BUILDSYS_SYSTEM_ERROR, "cannot start %d threads: %s", threads, strerror(error)) : BUILDSYS_OK;
}

void pool_free(struct pool* pool) {
  if (!pool) return;
  atomic_store(&pool->stopping, true);
  announce(pool);
  if (pool->process == getpid())  // A forked child has none of the threads.
    for (int i = 1; i <= pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
  for (int i = 0; i < pool->threads; i++)
    if (pool->workers[i].scratch) free((char*)pool->workers[i].scratch - ALIGNMENT);
  free(pool->common);
  free(pool->workers);
  free(pool);
}
