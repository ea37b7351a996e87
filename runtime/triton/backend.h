// A Triton backend for bundles. It is linked with a runtime of its own, so each model version brings the one it needs.
#pragma once

#include "support.h"
#include "triton_api.h"

#define TRITON(call) TRY(from_triton(call))

// Room in which the pieces of one input are joined. It grows to fit the largest batch.
struct staging {
  void* data;
  size_t bytes;
};

struct instance {
  triton_instance* handle;
  buildsys_model* model;
  buildsys_context* context;
  int32_t gpu;  // the CUDA device that it runs on, or -1
  bool independent_rows;
  uint64_t most_request_bytes;  // 0 for no limit
  struct staging (*staging)[2];  // by input, then by buildsys_memory
};

// Each consumes what it is given: the error, or this thread's message.
buildsys_status from_triton(triton_error* error);
triton_error* to_triton(buildsys_status status);

// For a failure that no caller can be told of.
void log_failure(triton_error* error);
