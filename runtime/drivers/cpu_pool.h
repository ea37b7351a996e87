// The threads of one CPU context.
#pragma once

#include "support.h"

// The pointer just before a thread's scratch is to as many bytes that all threads share. The first 4096 start as zeros.
typedef void cpu_kernel(const void* arguments, int64_t task, void* scratch);

struct pool;

// `threads` counts the caller. `*pool` is set, and must be freed, even after a failure.
buildsys_status pool_create(int threads, size_t scratch_bytes, struct pool** pool);
void pool_free(struct pool* pool);

// Which thread, counting the caller as 0, has this scratch memory.
int pool_thread_of(const struct pool* pool, const void* scratch);
int64_t pool_nanoseconds(void);

// Returns when every task is done. The caller works too. Each thread has the same share of the tasks in either order.
void pool_run(struct pool* pool, cpu_kernel* kernel, const void* arguments, int64_t tasks, bool backwards);
