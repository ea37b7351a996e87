// Runs the requests that Triton hands to an instance.
//
// A batch that fails is halved until the faulty requests stand alone.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "backend.h"

#define MOST_AXES 32

static const int triton_types[] = {
    [BUILDSYS_BOOL] = TRITON_BOOL,         [BUILDSYS_UINT8] = TRITON_UINT8,     [BUILDSYS_UINT16] = TRITON_UINT16,
    [BUILDSYS_UINT32] = TRITON_UINT32,     [BUILDSYS_UINT64] = TRITON_UINT64,   [BUILDSYS_INT8] = TRITON_INT8,
    [BUILDSYS_INT16] = TRITON_INT16,       [BUILDSYS_INT32] = TRITON_INT32,     [BUILDSYS_INT64] = TRITON_INT64,
    [BUILDSYS_FLOAT16] = TRITON_FLOAT16,   [BUILDSYS_FLOAT32] = TRITON_FLOAT32, [BUILDSYS_FLOAT64] = TRITON_FLOAT64,
    [BUILDSYS_BFLOAT16] = TRITON_BFLOAT16,
};

struct times {
  uint64_t start, run_start, run_end;
};

static struct times starting_now(void) {
  uint64_t start = now();
  return (struct times){start, start, start};
}

static buildsys_memory memory_of(struct piece piece) {
  return piece.memory == TRITON_MEMORY_GPU ? BUILDSYS_DEVICE : BUILDSYS_HOST;
}

static buildsys_status check_reach(const struct instance* instance, struct piece piece, const char* name) {
  if (memory_of(piece) == BUILDSYS_HOST || instance->gpu >= 0) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_INPUT, "'%s' is in CUDA memory, which the target %s cannot use", name,
              buildsys_model_target(instance->model));
}

static bool is_usable_in_place(const struct instance* instance, struct piece piece, buildsys_dtype dtype) {
  return (uintptr_t)piece.data % buildsys_dtype_bytes(dtype) == 0 &&
         (memory_of(piece) == BUILDSYS_HOST || piece.device == instance->gpu);
}

static buildsys_status copy(const struct instance* instance, void* to, buildsys_memory to_memory, const void* from,
                            buildsys_memory from_memory, size_t bytes) {
  if (to_memory != BUILDSYS_HOST || from_memory != BUILDSYS_HOST)
    return buildsys_copy(instance->model, to, to_memory, from, from_memory, bytes);
  if (bytes) memcpy(to, from, bytes);
  return BUILDSYS_OK;
}

// ---- Inputs ----

buildsys_status piece_of(const struct input* input, uint32_t position, struct piece* piece) {
  const void* data = NULL;
  *piece = (struct piece){0};
  TRITON(TRITONBACKEND_InputBuffer(input->handle, position, &data, &piece->bytes, &piece->memory, &piece->device));
  piece->data = (void*)data;
  return BUILDSYS_OK;
}

static buildsys_status read_input(const struct instance* instance, triton_request* request,
                                  const buildsys_tensor_info* info, struct input* input) {
  int dtype;
  TRITON(TRITONBACKEND_RequestInput(request, info->name, &input->handle));
  TRITON(TRITONBACKEND_InputProperties(input->handle, NULL, &dtype, &input->shape, &input->rank, NULL, &input->pieces));
  if (dtype != triton_types[info->dtype])
    return fail(BUILDSYS_INVALID_INPUT, "input '%s' must be %s", info->name, buildsys_dtype_name(info->dtype));
  if (!info->rank && input->rank == 1 && input->shape[0] == 1) input->rank = 0;  // Triton has no scalars.
  for (uint32_t i = 0; i < input->pieces; i++) {
    struct piece piece;
    TRY(piece_of(input, i, &piece));
    TRY(check_reach(instance, piece, info->name));
    input->bytes += piece.bytes;
  }
  uint64_t needed = buildsys_dtype_bytes(info->dtype);
  bool possible = input->rank <= MOST_AXES;
  for (uint32_t axis = 0; axis < input->rank; axis++)
    possible = possible && input->shape[axis] >= 0 && !__builtin_mul_overflow(needed, input->shape[axis], &needed);
  if (possible && needed == input->bytes) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_INPUT, "input '%s' has %" PRIu64 " bytes, which does not fit its shape", info->name,
              input->bytes);
}

buildsys_status check_request_bytes(const struct instance* instance, uint64_t bytes) {
  if (!instance->most_request_bytes || bytes <= instance->most_request_bytes) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_INPUT, "the request has %" PRIu64 " bytes of tensors, and the limit is %" PRIu64, bytes,
              instance->most_request_bytes);
}

static buildsys_status read_request(const struct instance* instance, struct job* job) {
  uint32_t flags;
  TRITON(TRITONBACKEND_RequestFlags(job->request, &flags));
  // Before anything can fail, since the sequence goes on even if its first request does.
  if (flags & TRITON_SEQUENCE_START && buildsys_has_state(instance->model))
    TRY(buildsys_context_reset(instance->context));
  uint64_t bytes = 0;
  for (size_t i = 0; i < buildsys_input_count(instance->model); i++) {
    struct input* input = &job->inputs[i];
    TRY(read_input(instance, job->request, buildsys_input_info(instance->model, i), input));
    bytes += input->bytes;
    int64_t rows = instance->most_rows && input->rank && input->shape[0] <= INT32_MAX ? input->shape[0] : 0;
    job->rows = !i || rows == job->rows ? rows : 0;
  }
  TRY(find_length(instance, job));
  return check_request_bytes(instance, bytes);
}

static int64_t rows_of(const struct job* jobs, size_t count) {
  int64_t rows = 0;
  while (count--) rows += jobs[count].rows;
  return rows;
}

static buildsys_status reserve(const struct instance* instance, struct staging* room, buildsys_memory memory,
                               size_t bytes) {
  if (bytes <= room->bytes) return BUILDSYS_OK;
  if (memory == BUILDSYS_HOST) free(room->data);
  else buildsys_deallocate(instance->model, room->data);
  *room = (struct staging){0};
  if (memory == BUILDSYS_DEVICE) TRY(buildsys_allocate(instance->model, bytes, &room->data));
  else if (!(room->data = aligned_alloc(ALIGNMENT, align_up(bytes)))) return fail_memory();
  room->bytes = bytes;
  return BUILDSYS_OK;
}

// Joins on the device if any piece is there already, so that nothing comes back to the host.
static buildsys_status join_pieces(const struct instance* instance, const struct job* jobs, size_t count,
                                   size_t position, buildsys_tensor* tensor) {
  struct piece piece;
  size_t bytes = 0;
  tensor->memory = BUILDSYS_HOST;
  for (const struct job* job = jobs; job < jobs + count; job++) {
    for (uint32_t i = 0; i < job->inputs[position].pieces; i++, bytes += piece.bytes) {
      TRY(piece_of(&job->inputs[position], i, &piece));
      if (memory_of(piece) == BUILDSYS_DEVICE) tensor->memory = BUILDSYS_DEVICE;
    }
  }
  struct staging* room = &instance->staging[position][tensor->memory];
  TRY(reserve(instance, room, tensor->memory, bytes));
  char* end = tensor->data = room->data;
  for (const struct job* job = jobs; bytes && job < jobs + count; job++) {
    for (uint32_t i = 0; i < job->inputs[position].pieces; i++, end += piece.bytes) {
      TRY(piece_of(&job->inputs[position], i, &piece));
      TRY(copy(instance, end, tensor->memory, piece.data, memory_of(piece), piece.bytes));
    }
  }
  return BUILDSYS_OK;
}

static buildsys_status join_padded(const struct instance* instance, const struct job* jobs, size_t count,
                                   size_t position, int64_t length, buildsys_tensor* tensor) {
  struct staging* room = &instance->staging[position][BUILDSYS_HOST];
  size_t row_bytes = jobs->inputs[position].bytes / (size_t)(jobs->rows * jobs->length) * (size_t)length;
  TRY(reserve(instance, room, BUILDSYS_HOST, row_bytes * (size_t)rows_of(jobs, count)));
  char* end = tensor->data = room->data;
  for (const struct job* job = jobs; row_bytes && job < jobs + count; end += row_bytes * (size_t)job++->rows)
    TRY(copy_padded(instance, job, position, length, end));
  return BUILDSYS_OK;
}

static buildsys_status bind_input(const struct instance* instance, const struct job* jobs, size_t count,
                                  size_t position) {
  const struct input* first = &jobs->inputs[position];
  int64_t shape[MOST_AXES];
  for (uint32_t axis = 0; axis < first->rank; axis++) shape[axis] = first->shape[axis];
  if (count > 1) shape[0] = rows_of(jobs, count);
  buildsys_tensor tensor = {
      .dtype = buildsys_input_info(instance->model, position)->dtype, .rank = first->rank, .shape = shape};
  struct piece piece = {0};
  if (count == 1 && first->pieces == 1) TRY(piece_of(first, 0, &piece));
  tensor.data = piece.data;
  tensor.memory = memory_of(piece);
  int64_t length = padded_length(jobs, count);
  if (length && instance->padding.in_input[position])
    TRY(join_padded(instance, jobs, count, position, shape[1] = length, &tensor));
  else if (!piece.data || !is_usable_in_place(instance, piece, tensor.dtype))
    TRY(join_pieces(instance, jobs, count, position, &tensor));
  return buildsys_set_input(instance->context, position, &tensor);
}

// ---- Outputs ----

buildsys_status asks_for(triton_request* request, const char* output, bool* is_asked) {
  uint32_t count;
  const char* name;
  TRITON(TRITONBACKEND_RequestOutputCount(request, &count));
  for (*is_asked = false; count && !*is_asked; *is_asked = !strcmp(name, output))
    TRITON(TRITONBACKEND_RequestOutputName(request, --count, &name));
  return BUILDSYS_OK;
}

// Adds an output to a response if its request asks for it; otherwise `piece` is empty. `rows` is 0 for all of them.
static buildsys_status add_output(const struct instance* instance, const struct job* job, size_t position, int64_t rows,
                                  struct piece* piece) {
  const char* name = buildsys_output_info(instance->model, position)->name;
  bool is_asked;
  *piece = (struct piece){0};
  TRY(asks_for(job->request, name, &is_asked));
  if (!is_asked) return BUILDSYS_OK;
  buildsys_tensor tensor;
  TRY(buildsys_get_output(instance->context, position, &tensor));
  if (tensor.rank > MOST_AXES) return fail(BUILDSYS_UNAVAILABLE, "output '%s' has over %d axes", name, MOST_AXES);
  int64_t shape[MOST_AXES] = {1};
  piece->bytes = buildsys_dtype_bytes(tensor.dtype);
  for (size_t axis = 0; axis < tensor.rank; axis++) {
    shape[axis] = rows && !axis ? rows : tensor.shape[axis];
    if (axis == 1 && job->length && instance->padding.in_output[position]) shape[axis] = job->length;
    piece->bytes *= (uint64_t)shape[axis];
  }
  triton_output* output;
  uint32_t rank = tensor.rank ? (uint32_t)tensor.rank : 1;
  TRITON(TRITONBACKEND_ResponseOutput(job->response, &output, name, triton_types[tensor.dtype], shape, rank));
  if (instance->gpu >= 0) piece->memory = TRITON_MEMORY_GPU, piece->device = instance->gpu;
  TRITON(TRITONBACKEND_OutputBuffer(output, &piece->data, piece->bytes, &piece->memory, &piece->device));
  return check_reach(instance, *piece, name);
}

// Fills `piece` from the output in the context's own memory.
static buildsys_status copy_output(const struct instance* instance, size_t position, struct piece piece,
                                   size_t offset) {
  buildsys_tensor tensor;
  if (!piece.bytes) return BUILDSYS_OK;
  TRY(buildsys_get_output(instance->context, position, &tensor));
  return copy(instance, piece.data, memory_of(piece), (char*)tensor.data + offset, tensor.memory, piece.bytes);
}

// `length` is what the batch was padded to, or 0.
static buildsys_status copy_share(const struct instance* instance, const struct job* job, int64_t first_row,
                                  int64_t length) {
  for (size_t i = 0; i < buildsys_output_count(instance->model); i++) {
    struct piece piece;
    TRY(add_output(instance, job, i, job->rows, &piece));
    size_t own = job->rows ? piece.bytes / (size_t)job->rows : 0;  // of one row
    if (!length || length == job->length || !instance->padding.in_output[i]) {
      TRY(copy_output(instance, i, piece, own * (size_t)first_row));
      continue;
    }
    for (int64_t row = 0; own && row < job->rows; row++) {
      struct piece part = {(char*)piece.data + own * (size_t)row, own, piece.memory, piece.device};
      TRY(copy_output(instance, i, part, own / (size_t)job->length * (size_t)(length * (first_row + row))));
    }
  }
  return BUILDSYS_OK;
}

// ---- Running ----

static buildsys_status bind_inputs(const struct instance* instance, const struct job* jobs, size_t count) {
  for (size_t i = 0; i < buildsys_output_count(instance->model); i++)
    TRY(buildsys_set_output(instance->context, i, NULL, 0, BUILDSYS_HOST));
  for (size_t i = 0; i < buildsys_input_count(instance->model); i++) TRY(bind_input(instance, jobs, count, i));
  const buildsys_tensor rows = {.data = (void*)&jobs->rows, .memory = BUILDSYS_HOST, .dtype = BUILDSYS_INT64};
  return instance->rows_input ? buildsys_set_input(instance->context, instance->rows_input, &rows) : BUILDSYS_OK;
}

static buildsys_status run(const struct instance* instance, struct times* times) {
  times->run_start = now();
  buildsys_status status = buildsys_run(instance->context);
  times->run_end = now();
  return status;
}

// A request that runs alone has its outputs written straight into its response, where that memory allows.
static buildsys_status run_into_response(const struct instance* instance, const struct job* job, struct times* times) {
  size_t count = buildsys_output_count(instance->model);
  struct piece to_copy[count + 1];
  for (size_t i = 0; i < count; i++) {
    struct piece* piece = &to_copy[i];
    TRY(add_output(instance, job, i, 0, piece));
    if (!piece->bytes || !is_usable_in_place(instance, *piece, buildsys_output_info(instance->model, i)->dtype))
      continue;
    TRY(buildsys_set_output(instance->context, i, piece->data, piece->bytes, memory_of(*piece)));
    piece->bytes = 0;
  }
  TRY(run(instance, times));
  for (size_t i = 0; i < count; i++) TRY(copy_output(instance, i, to_copy[i], 0));
  return BUILDSYS_OK;
}

static void finish(const struct instance* instance, const struct job* job, buildsys_status status, struct times times) {
  triton_error* error = to_triton(status);
  measure_request(instance->metrics, status, job->arrival);
  log_failure(TRITONBACKEND_ModelInstanceReportStatistics(instance->handle, job->request, !error, times.start,
                                                          times.run_start, times.run_end, now()));
  if (job->response) log_failure(TRITONBACKEND_ResponseSend(job->response, TRITON_RESPONSE_FINAL, error));
  if (error) TRITONSERVER_ErrorDelete(error);
  log_failure(TRITONBACKEND_RequestRelease(job->request, TRITON_RELEASE_ALL));
}

static void report_batch(const struct instance* instance, uint64_t rows, struct times times) {
  measure(instance->metrics, BATCH_SIZE, (double)rows);
  measure_time(instance->metrics, RUN_SECONDS, times.run_start, times.run_end);
  log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance->handle, rows, times.start, times.run_start,
                                                               times.run_end, now()));
}

static void run_batch(const struct instance* instance, const struct job* jobs, size_t count) {
  struct times times = starting_now();
  bool direct = count == 1 && !buildsys_shapes_depend_on_data(instance->model);
  buildsys_status status = bind_inputs(instance, jobs, count);
  if (!status) status = direct ? run_into_response(instance, jobs, &times) : run(instance, &times);
  if (status && count > 1) {
    run_batch(instance, jobs, count / 2);
    run_batch(instance, jobs + count / 2, count - count / 2);
    return;
  }
  int64_t rows = rows_of(jobs, count), first_row = 0, length = padded_length(jobs, count);
  if (!status) report_batch(instance, rows ? (uint64_t)rows : 1, times);
  for (const struct job* job = jobs; job < jobs + count; first_row += job++->rows)
    finish(instance, job, status || direct ? status : copy_share(instance, job, first_row, length), times);
}

void refuse_request(const struct instance* instance, struct arrival arrival, buildsys_status status) {
  struct job job = {.request = arrival.request, .arrival = arrival.time};
  log_failure(TRITONBACKEND_ResponseNew(&job.response, job.request));
  finish(instance, &job, status, starting_now());
}

void run_requests(const struct instance* instance, const struct arrival* arrivals, size_t count) {
  size_t input_count = buildsys_input_count(instance->model), accepted = 0;
  struct job* jobs = calloc(count, sizeof *jobs + input_count * sizeof *jobs->inputs);
  for (size_t i = 0; i < count; i++) {
    if (!jobs) {
      refuse_request(instance, arrivals[i], fail_memory());
      continue;
    }
    struct job job = {.request = arrivals[i].request, .arrival = arrivals[i].time};
    job.inputs = (struct input*)(jobs + count) + i * input_count;
    buildsys_status status = from_triton(TRITONBACKEND_ResponseNew(&job.response, job.request));
    if (!status) status = read_request(instance, &job);
    if (status) finish(instance, &job, status, starting_now());
    else jobs[accepted++] = job;
  }
  for (size_t done = 0, size; done < accepted; done += size) {
    size = gather_batch(instance, jobs + done, accepted - done);
    run_batch(instance, jobs + done, size);
  }
  free(jobs);
}

triton_error* TRITONBACKEND_ModelInstanceExecute(triton_instance* handle, triton_request** requests, uint32_t count) {
  void* state;
  triton_error* error = TRITONBACKEND_ModelInstanceState(handle, &state);
  if (error) return error;
  const struct instance* instance = state;
  struct arrival* arrivals = malloc(count * sizeof *arrivals);
  if (!arrivals) return to_triton(fail_memory());
  for (uint32_t i = 0; i < count; i++) arrivals[i] = (struct arrival){requests[i], now()};
  (instance->generator ? generate : instance->queue ? enqueue : run_requests)(instance, arrivals, count);
  free(arrivals);
  return NULL;
}
