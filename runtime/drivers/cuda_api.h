// The part of NVIDIA's driver API that the runtime uses, declared here so that building it needs no CUDA toolkit.
// A stand-in for libcuda must export every function of FOR_EACH_CUDA_FUNCTION.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
  CUDA_OUT_OF_MEMORY = 2,
  CUDA_DEVICE_CAPABILITY_MAJOR = 75,
  CUDA_DEVICE_CAPABILITY_MINOR = 76,
  CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
  CUDA_HOST_ALLOCATION_MAPPED = 2,
  CUDA_HOST_REGISTER_MAPPED = 2,
  CUDA_STREAM_NON_BLOCKING = 1,
  CUDA_EVENT_WITHOUT_TIMING = 2,
  CUDA_CAPTURE_RELAXED = 2,
  CUDA_SET_CAPTURE_DEPENDENCIES = 1,
  CUDA_NODE_CONDITIONAL = 13,
  CUDA_WHILE = 1,
  CUDA_LAUNCH_CLUSTER_DIMENSION = 4,
  CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION = 6,
  CUDA_MAP_UINT8 = 0,
  CUDA_MAP_UINT16 = 1,
  CUDA_MAP_UINT32 = 2,
  CUDA_MAP_UINT64 = 4,
  CUDA_MAP_FLOAT16 = 6,
  CUDA_MAP_FLOAT32 = 7,
  CUDA_MAP_FLOAT64 = 8,
  CUDA_MAP_BFLOAT16 = 9,
  CUDA_MAP_NOT_INTERLEAVED = 0,
  CUDA_MAP_SWIZZLE_NONE = 0,
  CUDA_MAP_SWIZZLE_32 = 1,
  CUDA_MAP_SWIZZLE_64 = 2,
  CUDA_MAP_SWIZZLE_128 = 3,
  CUDA_MAP_PROMOTE_128 = 2,
  CUDA_MAP_FILL_ZERO = 0,
};

struct cuda_launch_attribute {
  int id;
  _Alignas(8) unsigned value[16];
};

struct cuda_launch_config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  struct cuda_launch_attribute* attributes;
  unsigned attribute_count;
};

struct cuda_node_parameters {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra, *kernel, *context;
};

// CUgraphNodeParams, as it is for a conditional node. The driver sets `bodies`.
struct cuda_conditional_node {
  int type, reserved[3];
  uint64_t handle;
  unsigned kind, size;
  void **bodies, *context;
  int64_t unused[26];
};

struct cuda_tensor_map {
  _Alignas(128) uint64_t opaque[16];
};

// FUNCTION(exported name, parameters...). Each returns a CUresult; handles and device addresses are pointers here.
#define FOR_EACH_CUDA_FUNCTION(FUNCTION) \
  FUNCTION(cuInit, unsigned flags) \
  FUNCTION(cuGetErrorString, int result, const char** text) \
  FUNCTION(cuDriverGetVersion, int* version) \
  FUNCTION(cuDeviceGetCount, int* count) \
  FUNCTION(cuDeviceGet, int* device, int ordinal) \
  FUNCTION(cuDeviceGetName, char* name, int capacity, int device) \
  FUNCTION(cuDeviceGetAttribute, int* value, int attribute, int device) \
  FUNCTION(cuDevicePrimaryCtxRetain, void** context, int device) \
  FUNCTION(cuDevicePrimaryCtxRelease_v2, int device) \
  FUNCTION(cuCtxPushCurrent_v2, void* context) \
  FUNCTION(cuCtxPopCurrent_v2, void** context) \
  FUNCTION(cuModuleLoadData, void** module, const void* image) \
  FUNCTION(cuModuleUnload, void* module) \
  FUNCTION(cuModuleGetFunction, void** function, void* module, const char* name) \
  FUNCTION(cuFuncSetAttribute, void* function, int attribute, int value) \
  FUNCTION(cuMemAlloc_v2, void** address, size_t bytes) \
  FUNCTION(cuMemGetInfo_v2, size_t* free, size_t* total) \
  FUNCTION(cuMemFree_v2, void* address) \
  FUNCTION(cuMemHostAlloc, void** address, size_t bytes, unsigned flags) \
  FUNCTION(cuMemFreeHost, void* address) \
  FUNCTION(cuMemHostRegister_v2, void* host, size_t bytes, unsigned flags) \
  FUNCTION(cuMemHostUnregister, void* host) \
  FUNCTION(cuMemHostGetDevicePointer_v2, void** address, void* host, unsigned flags) \
  FUNCTION(cuMemcpyAsync, void* to, const void* from, size_t bytes, void* stream) \
  FUNCTION(cuStreamCreate, void** stream, unsigned flags) \
  FUNCTION(cuStreamDestroy_v2, void* stream) \
  FUNCTION(cuStreamSynchronize, void* stream) \
  FUNCTION(cuStreamWaitEvent, void* stream, void* event, unsigned flags) \
  FUNCTION(cuEventCreate, void** event, unsigned flags) \
  FUNCTION(cuEventRecord, void* event, void* stream) \
  FUNCTION(cuEventSynchronize, void* event) \
  FUNCTION(cuEventDestroy_v2, void* event) \
  FUNCTION(cuStreamBeginCapture_v2, void* stream, int mode) \
  FUNCTION(cuStreamGetCaptureInfo_v3, void* stream, int* status, uint64_t* id, void** graph, void* const** nodes, \
           const void** edges, size_t* count) \
  FUNCTION(cuStreamUpdateCaptureDependencies_v2, void* stream, void** nodes, const void* edges, size_t count, \
           unsigned flags) \
  FUNCTION(cuStreamBeginCaptureToGraph, void* stream, void* graph, void* const* nodes, const void* edges, size_t count, \
           int mode) \
  FUNCTION(cuGraphConditionalHandleCreate, uint64_t* handle, void* graph, void* context, unsigned first, unsigned flags) \
  FUNCTION(cuGraphAddNode_v2, void** node, void* graph, void* const* nodes, const void* edges, size_t count, \
           struct cuda_conditional_node* given) \
  FUNCTION(cuStreamEndCapture, void* stream, void** graph) \
  FUNCTION(cuGraphInstantiateWithFlags, void** executable, void* graph, unsigned long long flags) \
  FUNCTION(cuGraphExecKernelNodeSetParams_v2, void* executable, void* node, const struct cuda_node_parameters* given) \
  FUNCTION(cuGraphLaunch, void* executable, void* stream) \
  FUNCTION(cuGraphExecDestroy, void* executable) \
  FUNCTION(cuGraphDestroy, void* graph) \
  FUNCTION(cuLaunchKernelEx, const struct cuda_launch_config* config, void* function, void** parameters, void** extra) \
  FUNCTION(cuTensorMapEncodeTiled, struct cuda_tensor_map* map, int dtype, uint32_t rank, void* address, \
           const uint64_t* extents, const uint64_t* strides, const uint32_t* box, const uint32_t* steps, \
           int interleave, int swizzle, int promotion, int fill) \
  FUNCTION(cuTensorMapEncodeIm2col, struct cuda_tensor_map* map, int dtype, uint32_t rank, void* address, \
           const uint64_t* extents, const uint64_t* strides, const int* lower_corner, const int* upper_corner, \
           uint32_t channels, uint32_t pixels, const uint32_t* steps, int interleave, int swizzle, int promotion, \
           int fill)

struct cuda_api {
#define DECLARE_CUDA_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
  FOR_EACH_CUDA_FUNCTION(DECLARE_CUDA_FUNCTION)
#undef DECLARE_CUDA_FUNCTION
};
