// What the backend uses of Triton's backend API 1.x. The server provides these when it opens the library, so building
// needs none of its files. Handles are opaque, and a function returns NULL or an error that the caller must delete.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct triton_error triton_error;
typedef struct triton_message triton_message;
typedef struct triton_model triton_model;
typedef struct triton_instance triton_instance;
typedef struct triton_request triton_request;
typedef struct triton_response triton_response;
typedef struct triton_input triton_input;
typedef struct triton_output triton_output;
typedef struct triton_parameter triton_parameter;
typedef struct triton_family triton_family;
typedef struct triton_metric triton_metric;
typedef struct triton_metric_arguments triton_metric_arguments;

enum { TRITON_ERROR_INTERNAL = 1, TRITON_ERROR_INVALID_ARGUMENT = 3, TRITON_ERROR_UNAVAILABLE = 4 };
enum { TRITON_MEMORY_CPU = 0, TRITON_MEMORY_GPU = 2 };
enum { TRITON_KIND_GPU = 2 };
enum { TRITON_COUNTER, TRITON_GAUGE, TRITON_HISTOGRAM };
enum { TRITON_TEXT_PARAMETER };
enum { TRITON_LOG_INFO = 0, TRITON_LOG_ERROR = 2 };
enum { TRITON_CONFIG_VERSION = 1, TRITON_RELEASE_ALL = 1, TRITON_RESPONSE_FINAL = 1, TRITON_SEQUENCE_START = 1 };
enum {
  TRITON_BOOL = 1,
  TRITON_UINT8,
  TRITON_UINT16,
  TRITON_UINT32,
  TRITON_UINT64,
  TRITON_INT8,
  TRITON_INT16,
  TRITON_INT32,
  TRITON_INT64,
  TRITON_FLOAT16,
  TRITON_FLOAT32,
  TRITON_FLOAT64,
  TRITON_BYTES,
  TRITON_BFLOAT16,
};

#pragma GCC visibility push(default)

triton_error* TRITONSERVER_ErrorNew(int code, const char* message);
const char* TRITONSERVER_ErrorMessage(triton_error* error);
void TRITONSERVER_ErrorDelete(triton_error* error);
triton_error* TRITONSERVER_LogMessage(int level, const char* file, int line, const char* message);
triton_error* TRITONSERVER_MessageSerializeToJson(triton_message* message, const char** text, size_t* bytes);
triton_error* TRITONSERVER_MessageDelete(triton_message* message);
triton_parameter* TRITONSERVER_ParameterNew(const char* name, int type, const void* value);
void TRITONSERVER_ParameterDelete(triton_parameter* parameter);

triton_error* TRITONSERVER_MetricFamilyNew(triton_family** family, int kind, const char* name, const char* about);
triton_error* TRITONSERVER_MetricNew(triton_metric** metric, triton_family* family, const triton_parameter** labels,
                                     uint64_t count);
triton_error* TRITONSERVER_MetricIncrement(triton_metric* metric, double value);

// These are NULL in a server that is too old for histograms, or for cancellation.
#define NEWER __attribute__((weak))
NEWER triton_error* TRITONSERVER_MetricArgsNew(triton_metric_arguments** arguments);
NEWER triton_error* TRITONSERVER_MetricArgsSetHistogram(triton_metric_arguments* arguments, const double* buckets,
                                                        uint64_t count);
NEWER triton_error* TRITONSERVER_MetricArgsDelete(triton_metric_arguments* arguments);
NEWER triton_error* TRITONSERVER_MetricNewWithArgs(triton_metric** metric, triton_family* family,
                                                   const triton_parameter** labels, uint64_t count,
                                                   const triton_metric_arguments* arguments);
NEWER triton_error* TRITONSERVER_MetricObserve(triton_metric* metric, double value);
NEWER triton_error* TRITONBACKEND_RequestIsCancelled(triton_request* request, bool* is_cancelled);

triton_error* TRITONBACKEND_ModelName(triton_model* model, const char** name);
triton_error* TRITONBACKEND_ModelRepository(triton_model* model, int* artifact_kind, const char** folder);
triton_error* TRITONBACKEND_ModelVersion(triton_model* model, uint64_t* version);
triton_error* TRITONBACKEND_ModelConfig(triton_model* model, uint32_t config_version, triton_message** config);
triton_error* TRITONBACKEND_ModelState(triton_model* model, void** state);
triton_error* TRITONBACKEND_ModelSetState(triton_model* model, void* state);

triton_error* TRITONBACKEND_ModelInstanceName(triton_instance* instance, const char** name);
triton_error* TRITONBACKEND_ModelInstanceKind(triton_instance* instance, int* kind);
triton_error* TRITONBACKEND_ModelInstanceDeviceId(triton_instance* instance, int32_t* device);
triton_error* TRITONBACKEND_ModelInstanceModel(triton_instance* instance, triton_model** model);
triton_error* TRITONBACKEND_ModelInstanceState(triton_instance* instance, void** state);
triton_error* TRITONBACKEND_ModelInstanceSetState(triton_instance* instance, void* state);
triton_error* TRITONBACKEND_ModelInstanceReportStatistics(triton_instance* instance, triton_request* request,
                                                          bool success, uint64_t start_ns, uint64_t run_start_ns,
                                                          uint64_t run_end_ns, uint64_t end_ns);
triton_error* TRITONBACKEND_ModelInstanceReportBatchStatistics(triton_instance* instance, uint64_t rows,
                                                               uint64_t start_ns, uint64_t run_start_ns,
                                                               uint64_t run_end_ns, uint64_t end_ns);

triton_error* TRITONBACKEND_RequestFlags(triton_request* request, uint32_t* flags);
triton_error* TRITONBACKEND_RequestInput(triton_request* request, const char* name, triton_input** input);
triton_error* TRITONBACKEND_RequestOutputCount(triton_request* request, uint32_t* count);
triton_error* TRITONBACKEND_RequestOutputName(triton_request* request, uint32_t position, const char** name);
triton_error* TRITONBACKEND_RequestRelease(triton_request* request, uint32_t flags);
triton_error* TRITONBACKEND_InputProperties(triton_input* input, const char** name, int* dtype, const int64_t** shape,
                                            uint32_t* rank, uint64_t* bytes, uint32_t* pieces);
triton_error* TRITONBACKEND_InputBuffer(triton_input* input, uint32_t piece, const void** data, uint64_t* bytes,
                                        int* memory, int64_t* device);

triton_error* TRITONBACKEND_ResponseNew(triton_response** response, triton_request* request);
triton_error* TRITONBACKEND_ResponseOutput(triton_response* response, triton_output** output, const char* name,
                                           int dtype, const int64_t* shape, uint32_t rank);
triton_error* TRITONBACKEND_ResponseSend(triton_response* response, uint32_t flags, triton_error* failure);
// `memory` and `device` go in as a wish, and come out as the fact.
triton_error* TRITONBACKEND_OutputBuffer(triton_output* output, void** data, uint64_t bytes, int* memory,
                                         int64_t* device);

// The server calls these.
triton_error* TRITONBACKEND_ModelInitialize(triton_model* model);
triton_error* TRITONBACKEND_ModelFinalize(triton_model* model);
triton_error* TRITONBACKEND_ModelInstanceInitialize(triton_instance* instance);
triton_error* TRITONBACKEND_ModelInstanceFinalize(triton_instance* instance);
triton_error* TRITONBACKEND_ModelInstanceExecute(triton_instance* instance, triton_request** requests, uint32_t count);

#pragma GCC visibility pop
