// Loads and runs buildsys bundles.
//
// A model is immutable and may be used from any thread. A context holds the memory and bindings of one run at a time,
// and must be used by one thread at a time; make one for each thread that runs.
//
// A function that can fail returns a status, and leaves a message for buildsys_error_message(). After a failure, the
// context can be used again, unless the status is BUILDSYS_DEVICE_ERROR.
//
// A bundle holds native code, which loading it runs. Load only bundles that you would trust as a shared library.
//
// Later versions add functions, enumerators and fields at the end of the structs marked as growing; nothing else
// changes.

#ifndef BUILDSYS_RUNTIME_H
#define BUILDSYS_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define BUILDSYS_VERSION "0.1.0"

typedef struct buildsys_model buildsys_model;
typedef struct buildsys_context buildsys_context;

typedef enum buildsys_status {
  BUILDSYS_OK = 0,
  BUILDSYS_INVALID_ARGUMENT = 1,  // a wrong option, position or pointer
  BUILDSYS_INVALID_INPUT = 2,     // an input's name, type, shape or data is not what the model accepts
  BUILDSYS_INVALID_BUNDLE = 3,    // damaged, too new, or not the bundle that `sha256` names
  BUILDSYS_UNAVAILABLE = 4,       // no such target in the bundle, or no device for it on this machine
  BUILDSYS_OUT_OF_MEMORY = 5,
  BUILDSYS_SYSTEM_ERROR = 6,  // a file could not be read, a thread could not be started
  BUILDSYS_DEVICE_ERROR = 7,
  BUILDSYS_BUSY = 8,  // an engine's queue is full
} buildsys_status;

// Numbered as ONNX numbers them. A Boolean is one byte, 0 or 1.
typedef enum buildsys_dtype {
  BUILDSYS_FLOAT32 = 1,
  BUILDSYS_UINT8 = 2,
  BUILDSYS_INT8 = 3,
  BUILDSYS_UINT16 = 4,
  BUILDSYS_INT16 = 5,
  BUILDSYS_INT32 = 6,
  BUILDSYS_INT64 = 7,
  BUILDSYS_BOOL = 9,
  BUILDSYS_FLOAT16 = 10,
  BUILDSYS_FLOAT64 = 11,
  BUILDSYS_UINT32 = 12,
  BUILDSYS_UINT64 = 13,
  BUILDSYS_BFLOAT16 = 16,
} buildsys_dtype;

// Device memory is that of the model's device, whoever allocated it. A CPU model takes host memory only.
typedef enum buildsys_memory { BUILDSYS_HOST = 0, BUILDSYS_DEVICE = 1 } buildsys_memory;

// ---- The library ----

const char* buildsys_version(void);

// Why this thread's latest failed call failed. Valid until its next call.
const char* buildsys_error_message(void);

// NumPy's name for the type, and the size of one element. NULL and 0 for a number that is no type.
const char* buildsys_dtype_name(buildsys_dtype dtype);
size_t buildsys_dtype_bytes(buildsys_dtype dtype);

// The families of targets that this library can run, such as "cuda", most preferred first. NULL past the last.
const char* buildsys_backend(size_t position);

// Writes a device's name and capabilities into `text`. BUILDSYS_UNAVAILABLE, with the reason, if there is no such
// device.
buildsys_status buildsys_describe_device(const char* backend, int32_t device, char* text, size_t capacity);

// ---- Models ----

// Growing. Zero is the default of every field: `buildsys_load_options options = {.size = sizeof options};`
typedef struct buildsys_load_options {
  size_t size;
  const char* target;          // "cuda:sm_90a" or "cuda", with no fallback. NULL: the best one that fits the machine
  int32_t device;              // which device of the target's family
  int32_t threads;             // of each CPU context, the caller included. 0: as many as the process may use
  const char* sha256;          // in hexadecimal; any other bundle is refused before anything in it is read
  const char* cpu_level;       // the best code that may be used: "avx512", "avx2" and so on; see docs/cpu.md
  const char* stitch;          // "off" launches one kernel at a time, "graph" all at once. NULL: as the recipe said
  const char* driver_library;  // opened in place of the vendor's library; for emulators
  const char* module_folder;   // CUDA modules are read from here, unchecked, in place of the bundle's; for profilers
} buildsys_load_options;

// `path` is a bundle or a folder that one was unpacked into; `options` may be NULL. What the model needs is
// copied, so once this returns the files may be overwritten or removed. If they are written to meanwhile, it fails.
buildsys_status buildsys_load(const char* path, const buildsys_load_options* options, buildsys_model** model);

// Copies the bytes, so the caller may free them at once.
buildsys_status buildsys_load_memory(const void* data, size_t bytes, const buildsys_load_options* options,
                                     buildsys_model** model);

// A bundle may have several entry points, such as an encoder and a decoder. Loading gives the first; its name is "" if
// the recipe gave none. NULL past the last.
const char* buildsys_entry_name(const buildsys_model* model, size_t position);

// Loads another entry point, for the same target, as a model of its own. Pass the options that `model` was loaded with.
// Weights that both use are in memory once, except on Vulkan. Two such calls on one bundle may not overlap.
buildsys_status buildsys_load_entry(buildsys_model* model, const char* name, const buildsys_load_options* options,
                                    buildsys_model** entry);

// A model is counted: it lives until it has been freed once for its load and once for each retain, and its contexts
// have been freed too. Freeing NULL is allowed.
void buildsys_model_retain(buildsys_model* model);
void buildsys_model_free(buildsys_model* model);

// Whatever a model returns by pointer lives as long as the model.
const char* buildsys_model_target(const buildsys_model* model);
const char* buildsys_model_device(const buildsys_model* model);
const char* buildsys_model_manifest(const buildsys_model* model, size_t* bytes);  // JSON, with no zero byte after it

// Growing.
typedef struct buildsys_tensor_info {
  const char* name;
  buildsys_dtype dtype;
  size_t rank;
  const int64_t* shape;       // -1 where the extent depends on the inputs
  const char* const* labels;  // each extent in words: "batch", "past + seq", "768"
} buildsys_tensor_info;

size_t buildsys_input_count(const buildsys_model* model);
size_t buildsys_output_count(const buildsys_model* model);
const buildsys_tensor_info* buildsys_input_info(const buildsys_model* model, size_t position);  // NULL past the last
const buildsys_tensor_info* buildsys_output_info(const buildsys_model* model, size_t position);
buildsys_status buildsys_find_input(const buildsys_model* model, const char* name, size_t* position);
buildsys_status buildsys_find_output(const buildsys_model* model, const char* name, size_t* position);

// An input with a default is not counted above. Its position is `buildsys_input_count` plus its `number`. It has the
// default until it is set, and again once it is set to NULL. NULL past the last.
const buildsys_tensor_info* buildsys_optional_input_info(const buildsys_model* model, size_t number);

// ---- Device memory ----

// Memory on the model's device, aligned to 256 bytes. Free it before the model.
buildsys_status buildsys_allocate(const buildsys_model* model, size_t bytes, void** data);
void buildsys_deallocate(const buildsys_model* model, void* data);

// Copies within or between the host's and the device's memory, and waits. It is not ordered with any context's work.
buildsys_status buildsys_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                              buildsys_memory from_memory, size_t bytes);

typedef enum buildsys_access { BUILDSYS_READ = 1, BUILDSYS_WRITE = 2, BUILDSYS_READ_WRITE = 3 } buildsys_access;

// Lets the host use device memory that no run is using, until `buildsys_unmap`. For a CPU model `host` is `data`.
// Otherwise it is a copy, which is filled here if `access` reads, and written back whole by the unmap if it writes.
buildsys_status buildsys_map(const buildsys_model* model, void* data, size_t bytes, buildsys_access access, void** host);

// `host` is gone afterwards, even after a failure. NULL is allowed.
buildsys_status buildsys_unmap(const buildsys_model* model, void* host);

// Lets the device use the caller's host memory in place: `data` is its address there, to be bound as BUILDSYS_DEVICE,
// or for a CPU model as BUILDSYS_HOST. CUDA pins it, which also lets `buildsys_submit` return before `host` is copied.
// BUILDSYS_UNAVAILABLE on other targets. Imports may not overlap; end each before its memory or the model is freed.
// Device memory from another library needs no import: bind it as it is.
buildsys_status buildsys_import(const buildsys_model* model, void* host, size_t bytes, void** data);
void buildsys_unimport(const buildsys_model* model, void* host);

// ---- Running ----

// A dense array in row-major order, aligned to the size of its elements.
typedef struct buildsys_tensor {
  void* data;
  buildsys_memory memory;
  buildsys_dtype dtype;
  size_t rank;
  const int64_t* shape;
} buildsys_tensor;

buildsys_status buildsys_context_create(buildsys_model* model, buildsys_context** context);

// Waits for submitted work first. NULL is allowed.
void buildsys_context_free(buildsys_context* context);

// Waits for submitted work, then forgets every binding and whatever earlier runs left behind.
buildsys_status buildsys_context_reset(buildsys_context* context);

// A binding lasts until it is replaced. The shape is copied; the data is read by each run, and is never written.
// After a failure the input is unbound. An axis may be 1 where the model broadcasts it; such a run waits for earlier work.
buildsys_status buildsys_set_input(buildsys_context* context, size_t position, const buildsys_tensor* tensor);

// Gives an output `capacity` bytes of the caller's memory, which may overlap no input and no other output. With NULL,
// as at first, the output stays in the context's own memory on the device, valid until the next run or shape.
buildsys_status buildsys_set_output(buildsys_context* context, size_t position, void* data, size_t capacity,
                                    buildsys_memory memory);

// An output's type and place, and its shape for the inputs now bound; so it may be asked before the run. `shape` is
// valid until an input is next set. The rank is lower than declared where the model squeezes a dynamic axis of 1.
buildsys_status buildsys_get_output(buildsys_context* context, size_t position, buildsys_tensor* tensor);

// Nonzero if outputs' extents may be computed from the inputs' values, as by NonZero. Then `buildsys_get_output` works
// only after a run, and an output is best left unbound: a run fails if the caller's memory turns out to be too small.
int buildsys_shapes_depend_on_data(const buildsys_model* model);

// Nonzero if the recipe has `state`. Those tensors are neither inputs nor outputs: each context keeps its own on the
// device, starting empty or zero, and each submitted run moves them on. A run that fails leaves them as they were, unless
// several were submitted without a wait; then they are reset, as by `buildsys_context_reset`.
int buildsys_has_state(const buildsys_model* model);

// Later work goes to this stream of the caller's, which must live until that work has been waited for. NULL, as at
// first, is the context's own stream, which is ordered with no other. For CUDA it is a CUstream; the default stream is
// CU_STREAM_LEGACY. A CPU context has no stream and ignores it.
buildsys_status buildsys_set_stream(buildsys_context* context, void* stream);

// Submits and waits. With the shapes of the run before, it allocates nothing and evaluates no shape.
buildsys_status buildsys_run(buildsys_context* context);

// Starts a run, which is ordered after the context's earlier ones. Bound memory is in use until it ends. A CPU context
// does all the work here. It waits wherever it reads an extent from data, such as the number of tokens in a mask.
buildsys_status buildsys_submit(buildsys_context* context);

// Waits for every submitted run, and reports what went wrong in any of them, such as an index out of range.
buildsys_status buildsys_wait(buildsys_context* context);

// Runs a bundle with `task: embed` or `task: rerank` on a packed batch in host memory, and waits. Text `i` is the tokens
// of `ids` from `offsets[i]` up to `offsets[i + 1]`. `token_types` goes with `ids`, or is NULL for zeros. `results` has
// room for `capacity` floats, and gets a vector or a logit for each text. The context's bindings are gone afterwards.
buildsys_status buildsys_encode(buildsys_context* context, const int32_t* ids, const int32_t* token_types,
                                const int64_t* offsets, size_t texts, float* results, size_t capacity);

// For profilers: the launches of a run, in order. A launch reads what the latest run left in the context's memory, and
// spoils that run's outputs and perhaps its own operands. `kernel` is the one chosen for the bound shapes, or NULL if
// there is nothing to do.
size_t buildsys_launch_count(const buildsys_model* model);
buildsys_status buildsys_launch_kernel(buildsys_context* context, size_t position, const char** kernel);
buildsys_status buildsys_submit_launch(buildsys_context* context, size_t position);

// The first launch that runs the kernel of that name at the bound shapes. Layers of one structure share a kernel.
buildsys_status buildsys_find_launch(buildsys_context* context, const char* kernel, size_t* position);

// The least that a launch must do at the bound shapes: the operations of its GEMMs, and the bytes it moves.
buildsys_status buildsys_launch_work(buildsys_context* context, size_t position, int64_t* operations, int64_t* bytes);

// One task of a launch, in nanoseconds of the device's clock. `lane` is a CPU thread, a CUDA multiprocessor, or a pipe of
// the Ascend emulator, whose times are modelled. On Vulkan a task is a whole launch, from the end of the one before it.
typedef struct buildsys_task {
  int64_t launch, lane, start, end;
} buildsys_task;

// Runs, and records every task. A `count` above `capacity` is the room that it would need. CUDA kernels record only if
// they were compiled with TRACED, and Ascend devices and Vulkan queues without timestamps record nothing. The context
// stays slower afterwards.
buildsys_status buildsys_trace(buildsys_context* context, buildsys_task* tasks, size_t capacity, size_t* count);

// ---- Generating ----

// An engine generates for many sequences at once, from a bundle with `task: generate`. It owns a paged KV cache, and
// knows token ids but no text. One thread at a time may step it; the other calls are safe from any thread, at any time.
typedef struct buildsys_engine buildsys_engine;

// Growing. Zero is the default of every field.
typedef struct buildsys_engine_options {
  size_t size;
  int64_t cache_tokens;   // the KV cache's size. 0: by the device's free memory
  int32_t max_running;    // sequences that generate at once
  int32_t max_waiting;    // requests that wait for their turn
  int32_t step_tokens;    // the most that one step computes; a longer prompt goes in chunks
  int32_t no_prefix_sharing;
  buildsys_model* encoder;  // for an encoder-decoder model: its entry point "encoder", which the engine retains
} buildsys_engine_options;

#define BUILDSYS_MOST_LOGPROBS 20

// Growing. Zero is the default of every field, which decodes greedily until the sequence is as long as it can be.
typedef struct buildsys_request {
  size_t size;
  const int32_t* prompt;  // With an encoder, these are the decoder's first tokens.
  size_t prompt_count;
  const int32_t* end_tokens;  // Each of them ends the sequence, and is the token of its last event.
  size_t end_count;
  int64_t max_tokens;
  uint64_t seed;
  float temperature, top_p;
  int32_t top_k;
  float presence_penalty, frequency_penalty;  // as OpenAI defines them, over the generated tokens
  float repetition_penalty;                   // as transformers does, over the prompt too
  int32_t top_logprobs;                       // how many of the likeliest tokens each event lists
  const buildsys_tensor* source;              // the encoder's input, on the host, as a batch of one
} buildsys_request;

typedef enum buildsys_finish {
  BUILDSYS_GOES_ON = 0,
  BUILDSYS_ENDED = 1,        // by one of `end_tokens`
  BUILDSYS_AT_LENGTH = 2,    // by `max_tokens`, or by the longest sequence that the engine can hold
  BUILDSYS_CANCELLED = 3,    // This and the next come with the token -1.
  BUILDSYS_FAILED = 4,       // `status` and `message` say why
} buildsys_finish;

// One token of one request. Log-probabilities are after penalties, and before temperature.
typedef struct buildsys_event {
  uint64_t request;
  buildsys_finish finish;
  int32_t token;
  float logprob;
  int32_t top_count, top_tokens[BUILDSYS_MOST_LOGPROBS];
  float top_logprobs[BUILDSYS_MOST_LOGPROBS];
  buildsys_status status;
  const char* message;
} buildsys_event;

// Growing. The last four count from the engine's start.
typedef struct buildsys_engine_statistics {
  size_t size;
  int64_t waiting, running;
  int64_t blocks, free_blocks, block_tokens;  // A block that only keeps a prefix for later is free.
  int64_t max_length;                         // of a prompt and its answer together
  int64_t steps, computed_tokens, shared_tokens, preemptions;
} buildsys_engine_statistics;

// `options` may be NULL. The engine retains the model. Freeing it drops its requests, with no events.
buildsys_status buildsys_engine_create(buildsys_model* model, const buildsys_engine_options* options,
                                       buildsys_engine** engine);
void buildsys_engine_free(buildsys_engine* engine);

// Queues a copy of the request, and gives its number. BUILDSYS_INVALID_INPUT for a prompt that is empty, too long or
// not of the vocabulary, and BUILDSYS_BUSY if the queue is full.
buildsys_status buildsys_engine_add(buildsys_engine* engine, const buildsys_request* request, uint64_t* number);

// The next step ends the request and frees its blocks. One that has ended already is ignored.
buildsys_status buildsys_engine_cancel(buildsys_engine* engine, uint64_t number);

// Takes one step, which may give no event. Each request gets exactly one event with a `finish`, its last. The events
// are valid until the next step. A failure of the model is given as events too, to the requests that cause it.
// On a GPU it returns while the next step runs.
buildsys_status buildsys_engine_step(buildsys_engine* engine, const buildsys_event** events, size_t* count);

void buildsys_engine_measure(buildsys_engine* engine, buildsys_engine_statistics* statistics);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
