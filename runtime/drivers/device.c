#include "device.h"

#include <dlfcn.h>
#include <string.h>

buildsys_status find_function(void* library, const char* vendor, const char* name, void* pointer) {
  void* symbol = dlsym(library, name);
  memcpy(pointer, &symbol, sizeof symbol);
  return symbol ? BUILDSYS_OK : fail(BUILDSYS_UNAVAILABLE, "%s is too old: it has no %s", vendor, name);
}

buildsys_status upload_weights(buildsys_model* model, void** memory) {
  const struct tables* program = &model->program;
  size_t total = 0;
  FOR_ROWS(buffer, program->buffers) {
    struct bytes weight = {0};
    if (buffer->place == PLACE_WEIGHT) TRY(read_weight(model, buffer, &weight));
    model->weights[buffer - program->buffers.rows] = weight.data;
    total += align_up(weight.count);
  }
  TRY(model->driver->allocate(model, total ? total : 1, memory));
  char* next = *memory;
  FOR_ROWS(buffer, program->buffers) {
    if (buffer->place != PLACE_WEIGHT) continue;
    const void** weight = &model->weights[buffer - program->buffers.rows];
    size_t bytes = (size_t)program->files.rows[buffer->file].bytes;
    if (bytes) TRY(model->driver->copy(model, next, BUILDSYS_DEVICE, *weight, BUILDSYS_HOST, bytes));
    *weight = next;
    next += align_up(bytes);
  }
  return BUILDSYS_OK;
}

buildsys_status stage_ports(buildsys_context* context, const struct ports* ports) {
  const buildsys_model* model = context->model;
  for (size_t i = 0; i < ports->count; i++) {
    const struct buffer_state* state = &context->buffers[ports->buffers[i]];
    const struct binding* caller = &state->binding;
    if (!caller->bound || !state->bytes || caller->data == state->address) continue;
    TRY(ports == &model->inputs
            ? model->driver->copy(model, state->address, BUILDSYS_DEVICE, caller->data, caller->memory, state->bytes)
            : model->driver->copy(model, caller->data, caller->memory, state->address, BUILDSYS_DEVICE, state->bytes));
  }
  return BUILDSYS_OK;
}
