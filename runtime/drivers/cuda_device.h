// What the CUDA driver's files share: cuda.c has the device, its code and its memory; cuda_queue.c has the runs.
#pragma once

#include "cuda_api.h"
#include "runtime.h"

#define MOST_TENSOR_MAPS 64  // of all the members of a call
#define MOST_MAP_AXES 5

struct cuda_device {
  struct archive* other_modules;  // in place of the bundle's, or NULL
  void* library;
  struct cuda_api api;
  int handle, major, minor;
  void* context;  // the primary one, which PyTorch and the CUDA runtime use too
  void* copy_stream;
  void** modules;
  void** kernels;
  void* weights;
};

buildsys_status cuda_check(const struct cuda_device* device, int result, const char* function);

#define CUDA(device, function, ...) cuda_check(device, (device)->api.function(__VA_ARGS__), #function)

// Brackets every use of the device, so that the caller's current context is left as it was.
buildsys_status cuda_enter(const struct cuda_device* device);
buildsys_status cuda_leave(const struct cuda_device* device, buildsys_status status);

// All but `executable` are kept only for a graph that is to be updated.
struct cuda_graph {
  void *executable, *source, *updated_node;
  struct cuda_node* nodes;  // by launch
  uint64_t* arguments;      // `words` for each launch
  size_t words;
};

// When capturing, it launches the call on the stream. When updating, it makes it that of the graph's `updated_node`.
typedef buildsys_status cuda_launcher(buildsys_context* context, const struct call_record* call);

bool cuda_updates_graphs(const buildsys_model* model);
buildsys_status cuda_capture(buildsys_context* context, struct cuda_graph* graph, void* stream, cuda_launcher* launch);
bool cuda_graph_fits(const buildsys_context* context, const struct cuda_graph* graph);
buildsys_status cuda_update(buildsys_context* context, struct cuda_graph* graph, cuda_launcher* launch);
void cuda_drop_graph(const struct cuda_device* device, struct cuda_graph* graph);

buildsys_status cuda_create(buildsys_context* context);
void cuda_destroy(buildsys_context* context);
buildsys_status cuda_submit(buildsys_context* context, const struct call_record* call);
buildsys_status cuda_wait(buildsys_context* context);
