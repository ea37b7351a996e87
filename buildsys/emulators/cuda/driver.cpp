// The functions of NVIDIA's driver API that the runtime calls. Work is done when it is submitted, and the
// checks are those that the real driver's documentation states.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "architecture.cuh"
#include "state.h"

#define EXPORT extern "C" __attribute__((visibility("default"))) int

using namespace emulator;

namespace {

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
constexpr int CAPABILITY_MAJOR = 75, CLUSTER_DIMENSION = 4;
constexpr unsigned MOST_SHARED_BYTES = 227 << 10;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct NodeParameters {
  const Entry* entry;
  unsigned grid[3], block[3], shared_bytes;
  void** arguments;
};

struct Call;
using Graph = std::vector<Call>;

// A node of a graph: a launch; or, with a `body`, a loop.
struct Call {
  Launch launch;
  std::vector<std::vector<TensorMap>> arguments;  // copies, in storage aligned for any of them
  std::vector<void*> awaited;                     // nodes of its graph, each a position plus one
  std::shared_ptr<Graph> body;
  const bool* condition;
};

struct ConditionalParameters {
  int type, reserved[3];
  const bool* handle;
  unsigned kind, size;
  Graph** bodies;
};

struct Stream {
  Graph* capturing = nullptr;
  std::vector<void*> awaited;  // by the next launch that it captures
};

const Entry* entries;
std::mutex machine;  // there is one emulated device, and it does one thing at a time
std::map<const char*, size_t> allocations;
thread_local std::string last_error;

int refuse(int result, const std::string& why) {
  last_error = why;
  return result;
}

// Memory starts as NaN, so that a read of what nothing wrote shows in the result.
int allocate(void** address, size_t bytes) {
  if (posix_memalign(address, 256, bytes)) return refuse(OUT_OF_MEMORY, "out of memory");
  memset(*address, 0xFF, bytes);
  const std::lock_guard<std::mutex> lock(machine);
  allocations[(const char*)*address] = bytes;
  return 0;
}

int deallocate(void* address) {
  const std::lock_guard<std::mutex> lock(machine);
  if (!allocations.erase((const char*)address)) return refuse(INVALID_VALUE, "that address was not allocated");
  free(address);
  return 0;
}

int execute(Call& call) {
  std::vector<void*> addresses;
  for (auto& argument : call.arguments) addresses.push_back(argument.data());
  Launch launch = call.launch;
  launch.arguments = addresses.data();
  const std::lock_guard<std::mutex> lock(machine);
  const std::string failure = run(launch);
  return failure.empty() ? 0 : refuse(LAUNCH_FAILED, failure);
}

template <class Config> int fill_call(Call& call, const Entry* entry, const Config& config, unsigned cluster, void** arguments) {
  const unsigned blocks = config.grid[0], threads = config.block[0];
  if (!blocks || cluster - 1 > 7 || blocks % cluster || threads - 1 > 1023 || config.shared_bytes > MOST_SHARED_BYTES)
    return refuse(INVALID_VALUE, "the launch's grid, cluster, threads or shared memory is illegal");
  call.launch = {entry, int(blocks), int(config.grid[1]), int(threads), int(cluster), int(config.shared_bytes), nullptr};
  call.arguments.clear();
  for (int i = 0; i < entry->count; ++i) {
    call.arguments.emplace_back((entry->sizes[i] + sizeof(TensorMap) - 1) / sizeof(TensorMap));
    memcpy(call.arguments.back().data(), arguments[i], entry->sizes[i]);
  }
  return 0;
}

int execute_graph(Graph& graph);

// Runs a node, after those that it waits for and no others.
int execute_node(Graph& graph, std::vector<bool>& done, size_t position) {
  if (done[position]) return 0;
  done[position] = true;
  for (void* node : graph[position].awaited)
    if (const int result = execute_node(graph, done, uint64_t(node) - 1)) return result;
  Call& call = graph[position];
  if (!call.body) return execute(call);
  while (*call.condition)
    if (const int result = execute_graph(*call.body)) return result;
  return 0;
}

// Later nodes run as early as their edges allow, so that a missing edge shows.
int execute_graph(Graph& graph) {
  std::vector<bool> done(graph.size());
  for (size_t position = done.size(); position--;)
    if (const int result = execute_node(graph, done, position)) return result;
  return 0;
}

// The default streams are the handles 0, 1 and 2.
Graph* capture_of(void* stream) { return uint64_t(stream) > 2 ? ((Stream*)stream)->capturing : nullptr; }

int encode(TensorMap* opaque, MapContents map, int dtype, uint32_t rank, const void* address, const uint64_t* extents,
           const uint64_t* strides, const uint32_t* steps, int swizzle) {
  constexpr uint8_t ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  map.base = (const char*)address;
  map.rank = rank;
  map.element_bytes = ELEMENT_BYTES[dtype];
  map.swizzle = swizzle ? 16 << swizzle : 0;
  const int row_bytes = map.box[0] * map.element_bytes;
  if (uint64_t(address) % 16 || row_bytes % 16) return refuse(INVALID_VALUE, "a tensor map's address or box is misaligned");
  if (map.swizzle && row_bytes != map.swizzle) return refuse(INVALID_VALUE, "a tensor map's box is not as wide as its swizzle");
  for (uint32_t axis = 0; axis < rank; ++axis) {
    map.extents[axis] = extents[axis];
    map.strides[axis] = axis ? strides[axis - 1] : 0;
    map.steps[axis] = steps[axis];
    if (!extents[axis] || extents[axis] >> 32 || map.strides[axis] % 16 || map.strides[axis] >> 40 || steps[axis] - 1 > 7)
      return refuse(INVALID_VALUE, "axis " + std::to_string(axis) + " of a tensor map has an illegal extent, stride or step");
  }
  memcpy(opaque, &map, sizeof map);
  return 0;
}

}  // namespace

const Entry* emulator::enrol(Entry* entry) {
  entry->next = entries;
  return entries = entry;
}

Span emulator::allocation_of(const void* pointer) {
  const char* shared = current ? (const char*)shared_memory() : nullptr;
  if (shared && pointer >= shared && pointer < shared + current->block->shared_size) return {shared, shared + current->block->shared_size};
  auto found = allocations.upper_bound((const char*)pointer);
  if (found == allocations.begin() || (--found)->first + found->second <= pointer) return {};
  return {found->first, found->first + found->second};
}

EXPORT cuInit(unsigned) { return 0; }
EXPORT cuGetErrorString(int, const char** text) { return *text = last_error.c_str(), 0; }
EXPORT cuDriverGetVersion(int* version) { return *version = 13000, 0; }
EXPORT cuDeviceGetCount(int* count) { return *count = 1, 0; }
EXPORT cuDeviceGet(int* device, int ordinal) { return *device = 0, ordinal ? INVALID_DEVICE : 0; }
EXPORT cuDeviceGetName(char* name, int capacity, int) { return snprintf(name, capacity, "CUDA emulator"), 0; }
EXPORT cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == CAPABILITY_MAJOR ? CAPABILITY / 10 : CAPABILITY % 10, 0;
}
EXPORT cuDevicePrimaryCtxRetain(void** context, int) { return *context = &machine, 0; }
EXPORT cuDevicePrimaryCtxRelease_v2(int) { return 0; }
EXPORT cuCtxPushCurrent_v2(void*) { return 0; }
EXPORT cuCtxPopCurrent_v2(void**) { return 0; }

EXPORT cuModuleLoadData(void** module, const void*) { return *module = &entries, 0; }
EXPORT cuModuleUnload(void*) { return 0; }
EXPORT cuModuleGetFunction(const Entry** function, void*, const char* name) {
  for (*function = entries; *function; *function = (*function)->next)
    if (!strcmp((*function)->name, name)) return 0;
  return refuse(NOT_FOUND, std::string("the emulator was built without the kernel ") + name);
}
EXPORT cuFuncSetAttribute(void*, int, int) { return 0; }

EXPORT cuMemAlloc_v2(void** address, size_t bytes) { return allocate(address, bytes); }
EXPORT cuMemHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes); }
EXPORT cuMemFree_v2(void* address) { return deallocate(address); }
// Allocations are filled with poison, so little is offered.
EXPORT cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = size_t(256) << 20, 0; }
EXPORT cuMemFreeHost(void* address) { return deallocate(address); }
EXPORT cuMemHostRegister_v2(const char* host, size_t bytes, unsigned) {
  const std::lock_guard<std::mutex> lock(machine);
  return allocations.emplace(host, bytes).second ? 0 : refuse(INVALID_VALUE, "that memory is already registered");
}
EXPORT cuMemHostUnregister(const char* host) {
  const std::lock_guard<std::mutex> lock(machine);
  return allocations.erase(host) ? 0 : refuse(INVALID_VALUE, "that memory is not registered");
}
EXPORT cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) { return *address = host, 0; }
EXPORT cuMemcpyAsync(void* to, const void* from, size_t bytes, void*) { return memmove(to, from, bytes), 0; }

EXPORT cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, 0; }
EXPORT cuStreamDestroy_v2(Stream* stream) { return delete stream, 0; }
EXPORT cuStreamSynchronize(void*) { return 0; }
EXPORT cuStreamWaitEvent(void*, void*, unsigned) { return 0; }
EXPORT cuEventCreate(void** event, unsigned) { return *event = &machine, 0; }
EXPORT cuEventRecord(void*, void*) { return 0; }
EXPORT cuEventSynchronize(void*) { return 0; }
EXPORT cuEventDestroy_v2(void*) { return 0; }

EXPORT cuStreamBeginCapture_v2(Stream* stream, int) { return *stream = {new Graph, {}}, 0; }
EXPORT cuStreamGetCaptureInfo_v3(Stream* stream, int*, uint64_t*, Graph** graph, void* const** nodes, const void**, size_t* count) {
  if (graph) *graph = stream->capturing;
  return *nodes = stream->awaited.data(), *count = stream->awaited.size(), 0;
}
EXPORT cuStreamUpdateCaptureDependencies_v2(Stream* stream, void** nodes, const void*, size_t count, unsigned) {
  return stream->awaited.assign(nodes, nodes + count), 0;
}
EXPORT cuStreamBeginCaptureToGraph(Stream* stream, Graph* graph, void* const*, const void*, size_t, int) { return *stream = {graph, {}}, 0; }
EXPORT cuGraphConditionalHandleCreate(bool** handle, Graph*, void*, unsigned, unsigned) {
  static std::deque<bool> conditions;
  const std::lock_guard<std::mutex> lock(machine);
  return *handle = &conditions.emplace_back(), 0;
}
EXPORT cuGraphAddNode_v2(void** node, Graph* graph, void* const* nodes, const void*, size_t count, ConditionalParameters* given) {
  thread_local Graph* body;
  graph->push_back({{}, {}, {nodes, nodes + count}, std::make_shared<Graph>(), given->handle});
  body = graph->back().body.get();
  return *node = (void*)graph->size(), given->bodies = &body, 0;
}
EXPORT cuStreamEndCapture(Stream* stream, Graph** graph) { return *graph = stream->capturing, stream->capturing = nullptr, 0; }
EXPORT cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return *executable = new Graph(*graph), 0; }
EXPORT cuGraphExecKernelNodeSetParams_v2(Graph* executable, void* node, const NodeParameters* given) {
  Call& call = executable->at(uint64_t(node) - 1);
  return fill_call(call, given->entry, *given, call.launch.cluster, given->arguments);
}
EXPORT cuGraphDestroy(Graph* graph) { return delete graph, 0; }
EXPORT cuGraphExecDestroy(Graph* executable) { return delete executable, 0; }
EXPORT cuGraphLaunch(Graph* executable, void*) { return execute_graph(*executable); }

EXPORT cuLaunchKernelEx(const LaunchConfig* config, const Entry* entry, void** arguments, void**) {
  unsigned cluster = 1;
  for (unsigned i = 0; i < config->attribute_count; ++i)
    if (config->attributes[i].id == CLUSTER_DIMENSION) cluster = config->attributes[i].value[0];
  Call call;
  if (const int result = fill_call(call, entry, *config, cluster, arguments)) return result;
  Graph* graph = capture_of(config->stream);
  if (!graph) return execute(call);
  call.awaited = std::exchange(((Stream*)config->stream)->awaited, {(void*)(graph->size() + 1)});
  graph->push_back(std::move(call));
  return 0;
}

EXPORT cuTensorMapEncodeTiled(TensorMap* opaque, int dtype, uint32_t rank, void* address, const uint64_t* extents,
                              const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int, int swizzle, int, int) {
  MapContents map = {};
  if (rank - 1 > 4) return refuse(INVALID_VALUE, "a tensor map has 1 to 5 axes");
  for (uint32_t axis = 0; axis < rank; ++axis) {
    if (box[axis] - 1 > 255) return refuse(INVALID_VALUE, "a box spans 1 to 256 elements on each axis");
    map.box[axis] = box[axis];
  }
  return encode(opaque, map, dtype, rank, address, extents, strides, steps, swizzle);
}

EXPORT cuTensorMapEncodeIm2col(TensorMap* opaque, int dtype, uint32_t rank, void* address, const uint64_t* extents,
                               const uint64_t* strides, const int* lower, const int* upper, uint32_t channels,
                               uint32_t pixels, const uint32_t* steps, int, int swizzle, int, int) {
  MapContents map = {};
  if (rank - 3 > 2 || channels > 256 || pixels > 1024) return refuse(INVALID_VALUE, "an im2col map's rank or box is illegal");
  const int limit = rank == 3 ? 1 << 15 : rank == 4 ? 1 << 7 : 1 << 4;
  for (uint32_t axis = 0; axis < rank - 2; ++axis) {
    const auto [least, most] = std::minmax(lower[axis], upper[axis]);
    if (least < -limit || most >= limit || int64_t(extents[axis + 1]) + upper[axis] <= lower[axis])
      return refuse(INVALID_VALUE, "an im2col map's corners are out of range or enclose nothing");
    map.lower[axis] = lower[axis];
    map.upper[axis] = upper[axis];
  }
  map.is_im2col = true;
  map.box[0] = channels;
  map.box[1] = pixels;
  return encode(opaque, map, dtype, rank, address, extents, strides, steps, swizzle);
}
