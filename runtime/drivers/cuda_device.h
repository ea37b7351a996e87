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

// Where `cuda_launch` puts a call.
struct cuda_launching {
  void* stream;
  bool captures;                // whether that stream does
  bool overlaps;                // whether the next kernel may start while the one before it ends
  uint64_t condition;           // if set, the last word of the call's arguments
  struct cuda_graph* updating;  // if set, the call becomes that of its `updated_node` instead
};

struct cuda_launching* cuda_launching_of(const buildsys_context* context);
launcher cuda_launch;
repeater cuda_repeat;
buildsys_status cuda_run_segment(buildsys_context* context);

bool cuda_updates_graphs(const buildsys_model* model);
buildsys_status cuda_capture(buildsys_context* context, struct cuda_graph* graph, void* stream);
bool cuda_graph_fits(const buildsys_context* context, const struct cuda_graph* graph);
buildsys_status cuda_update(buildsys_context* context, struct cuda_graph* graph);
void cuda_drop_graph(const struct cuda_device* device, struct cuda_graph* graph);

buildsys_status cuda_create(buildsys_context* context);
void cuda_destroy(buildsys_context* context);
buildsys_status cuda_submit(buildsys_context* context, const struct call_record* call);
buildsys_status cuda_wait(buildsys_context* context);
buildsys_status cuda_wait_for_stream(buildsys_context* context);
buildsys_status cuda_mark(buildsys_context* context);
buildsys_status cuda_wait_for_mark(buildsys_context* context);
