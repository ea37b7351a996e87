// What the core and the drivers share. The core checks inputs, evaluates shapes, chooses calls and lays out memory; a
// driver loads code, owns device memory and starts kernels.
#pragma once

#include <stdatomic.h>

#include "tables.h"

struct driver {
  const char* family;
  bool shares_addresses;  // Two models on one device can use each other's memory.
  bool uses_host_memory;  // Kernels are given the caller's host pointers, so inputs need no room in the workspace.
  buildsys_status (*describe)(int32_t device, char* text, size_t capacity);

  // Loads kernels and weights, and sets the model's `device`, `device_name` and `weights`. BUILDSYS_UNAVAILABLE means
  // that this machine cannot run the target. `close` follows whenever `device` was set, even after a failure.
  buildsys_status (*open)(buildsys_model* model, const buildsys_load_options* options);
  void (*close)(buildsys_model* model);

  buildsys_status (*allocate)(const buildsys_model* model, size_t bytes, void** data);
  void (*deallocate)(const buildsys_model* model, void* data);
  size_t (*largest_allocation)(const buildsys_model* model);  // NULL if there is no limit
  buildsys_status (*copy)(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                          buildsys_memory from_memory, size_t bytes);
  buildsys_status (*import)(const buildsys_model* model, void* host, size_t bytes, void** data);  // both may be NULL
  void (*unimport)(const buildsys_model* model, void* host);
  buildsys_status (*free_memory)(const buildsys_model* model, size_t* bytes);  // if the target can generate

  // Sets the context's `queue` and `status`. `destroy` follows whenever `queue` was set, even after a failure.
  buildsys_status (*create)(buildsys_context* context);
  void (*destroy)(buildsys_context* context);

  // Starts a whole run; or, given a `call`, that alone.
  buildsys_status (*submit)(buildsys_context* context, const struct call_record* call);
  buildsys_status (*wait)(buildsys_context* context);  // NULL if `submit` does all the work
  buildsys_status (*wait_for_stream)(buildsys_context* context);  // for the caller's own work there; may be NULL

  // Notes the work submitted so far, and waits for that much alone. Both may be NULL.
  buildsys_status (*mark)(buildsys_context* context);
  buildsys_status (*wait_for_mark)(buildsys_context* context);
};

extern const struct driver cpu_driver, cuda_driver, ascend_driver, vulkan_driver;

// The inputs or the outputs.
struct ports {
  const char* noun;
  size_t count;
  buildsys_tensor_info* info;
  int64_t* buffers;
};

struct buildsys_model {
  atomic_size_t references;
  buildsys_model* first;  // the entry point that this one was loaded from, and shares its archive with; or NULL
  struct archive* archive;
  int64_t entry;
  struct tables index, program;
  struct bytes manifest;
  const char* target;
  int64_t stitch;
  struct ports inputs, outputs;
  struct bytes* defaults;  // of the last inputs
  int64_t* fixed_extents;  // by axis
  const char** labels;     // by axis
  const struct driver* driver;
  void* device;
  int32_t device_number;
  char device_name[256];
  const void** weights;  // by buffer, on the device
};

// Where the caller keeps an input or an output.
struct binding {
  bool bound;
  buildsys_memory memory;
  void* data;
  size_t capacity;
};

struct buffer_state {
  struct binding binding;
  struct binding given;  // of an input; `binding` is a copy of it if it is stretched
  size_t bytes;
  size_t offset;  // of its room in the workspace
  void* address;  // what kernels are given
};

// Device memory that is kept from one iteration of a loop, or from one run, to the next.
struct slot {
  char* data;
  size_t bytes;
};

struct trace {
  buildsys_task* tasks;  // on the device
  size_t capacity, claimed;
};

struct carried_state {
  uint64_t runs, unwaited;  // since the context was reset; and those of them that may yet fail
  bool has_moved;           // whether the shapes are still those of an earlier run
  bool needs_no_zeros;      // It is a paged cache, of which nothing is read before it is written.
  int64_t* dimensions;
};

struct buildsys_context {
  buildsys_model* model;
  bool shapes_ready, bindings_checked, in_last_segment;
  bool in_loop;                      // whether the segment is part of an iteration, and so not worth recording
  bool is_one_off;                   // whether the shapes are unlikely to come again, with the same effect
  // A caller may bind two sets of device memory in turn. Each is then worth recording at once.
  enum turn { NO_TURNS, FIRST_TURN, SECOND_TURN } turn;
  int64_t segment, segment_end;      // the steps that are laid out
  bool is_odd_iteration;             // of the innermost loop that has repeated
  int64_t* dimensions;               // -1 until measured
  bool* unknown;                     // by expression: whether it waits for a dimension to be measured
  int64_t* values;                   // by expression
  int64_t* extents;                  // by axis
  int64_t* given_extents;            // by axis, as the caller sees them
  struct buffer_state* buffers;      // by buffer
  char** stretched;                  // by buffer, on the host
  const struct call_record** calls;  // by launch; NULL where there is nothing to do
  struct slot* slots;
  struct carried_state state;
  struct trace trace;
  uint64_t* arguments;               // room for the longest argument block
  char* workspace;                   // on the device: the arena, then room for inputs and outputs
  size_t workspace_bytes;
  uint64_t workspace_generation;  // changes when the workspace or a slot moves
  void* stream;
  void* queue;               // the driver's own state
  volatile int32_t* status;  // host memory that kernels can write; zero unless one of them failed
  void* device_status;       // given to kernels instead, if set; the driver's `wait` then copies it
};

// The first of a kernel's modules whose every need the device `meets`.
buildsys_status choose_module(const buildsys_model* model, const struct kernel_record* kernel,
                              bool (*meets)(const void* device, const char* need), int64_t* module);

// Puts a program's weights on the host, checked and aligned, and their addresses in `weights`, by buffer, unless that is NULL.
buildsys_status read_weights(const buildsys_model* model, const struct tables* program, int threads,
                             const void** weights);

// Where the model has the weight in that file on its device, or NULL.
const void* find_weight(const buildsys_model* model, struct listed_file file);

// Copies what loading the bundle's other entry points will need, beyond what `model` can share with them.
buildsys_status keep_other_entries(const buildsys_model* model, int threads);

// Checks the bound inputs' shapes, evaluates every expression, chooses calls and makes room in the workspace.
buildsys_status prepare_shapes(buildsys_context* context);

// leeway.c. An `axis` is a row of the program's.
buildsys_status read_defaults(buildsys_model* model);
buildsys_status bind_default(buildsys_context* context, size_t number);
int64_t full_extent(const buildsys_context* context, int64_t axis);
bool may_stretch(const buildsys_context* context, int64_t axis);
buildsys_status stretch_inputs(buildsys_context* context);
void drop_vanished_axes(buildsys_context* context, buildsys_tensor* tensor);

// After a loop's counter has changed: evaluates the expressions, and finds the loops' buffers, anew.
buildsys_status follow_counters(buildsys_context* context);

// Checks the requirements whose dimensions are known.
buildsys_status check_requirements(const buildsys_context* context);

// A program that measures nothing is one segment. `finish_segment` waits, measures, and moves on to the next.
void begin_segment(buildsys_context* context);
void keep_calls_of_segment(buildsys_context* context);
buildsys_status finish_segment(buildsys_context* context);
void rewind_segments(buildsys_context* context);

// A run binds the state's dimensions and zeroes it if it is the first. Submitting it advances the state, and waiting for
// it settles that by its outcome. The next run catches up before it uses any shape.
void bind_carried_dimensions(buildsys_context* context);
buildsys_status zero_first_state(buildsys_context* context);
void advance_state(buildsys_context* context);
buildsys_status settle_state(buildsys_context* context, buildsys_status outcome);
void catch_up_with_state(buildsys_context* context);
void forget_state(buildsys_context* context);

// Room for a record of each of a call's blocks, and the launch's position; or NULL, unless the context is traced.
buildsys_task* claim_tasks(buildsys_context* context, const struct call_record* call, int64_t* launch);
int64_t launch_of(const buildsys_context* context, const struct call_record* call);

// The step at `position`, or NULL past the last.
const struct step_record* step_at(const buildsys_model* model, int64_t position);

// Takes the test or again step at `*position`, and moves that to the step that follows.
buildsys_status take_loop_step(buildsys_context* context, int64_t* position);

// A call runs its kernel for each of its members, which have `blocks` blocks each.
static inline int64_t members_of(const struct call_record* call) { return call->siblings + 1; }
static inline size_t words_of(const struct call_record* call) {
  return (size_t)(call->pointers.count + members_of(call) * call->sizes.count);
}

// Fills the context's argument block, of `words_of(call)` words, from the buffers' addresses.
uint64_t* fill_arguments(buildsys_context* context, const struct call_record* call);

typedef buildsys_status launcher(buildsys_context* context, const struct call_record* call);
typedef buildsys_status repeater(buildsys_context* context, int64_t first, int64_t end);

// Goes through the segment's steps, and hands each call to `launch`.
buildsys_status run_steps(buildsys_context* context, launcher* launch);

// The same for some steps. `repeat` is given those of the body of each loop that the device drives.
buildsys_status run_steps_between(buildsys_context* context, int64_t first, int64_t end, launcher* launch, repeater* repeat);
