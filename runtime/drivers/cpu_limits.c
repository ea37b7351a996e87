#include "cpu_limits.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CGROUP "/sys/fs/cgroup/"

// What `format` reads from the first line of the file that it fits, or -1.
static int64_t number_in(const char* path, const char* format) {
  char line[256];
  long long number = -1;
  FILE* file = fopen(path, "re");
  while (file && fgets(line, sizeof line, file) && sscanf(line, format, &number) != 1) continue;
  if (file) fclose(file);
  return number;
}

int usable_threads(void) {
  cpu_set_t allowed;
  int64_t threads = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  int64_t quota = number_in(CGROUP "cpu.max", "%lld"), period = number_in(CGROUP "cpu.max", "%*s %lld");
  if (period < 0) quota = number_in(CGROUP "cpu/cpu.cfs_quota_us", "%lld"), period = number_in(CGROUP "cpu/cpu.cfs_period_us", "%lld");
  if (quota > 0 && period > 0 && quota / period < threads) threads = (quota + period - 1) / period;
  return threads < 1 ? 1 : (int)threads;
}

buildsys_status usable_memory(size_t* bytes) {
  int64_t usable = number_in("/proc/meminfo", "MemAvailable: %lld") * 1024;
  if (usable < 0) return fail(BUILDSYS_SYSTEM_ERROR, "cannot read the free memory from /proc/meminfo");
  // A container's limit, less what its processes hold. The page cache would give way.
  int64_t limit = number_in(CGROUP "memory.max", "%lld"), held = number_in(CGROUP "memory.stat", "anon %lld");
  if (held < 0) limit = number_in(CGROUP "memory/memory.limit_in_bytes", "%lld"), held = number_in(CGROUP "memory/memory.stat", "total_rss %lld");
  *bytes = (size_t)(0 <= held && held < limit && limit - held < usable ? limit - held : usable);
  return BUILDSYS_OK;
}
