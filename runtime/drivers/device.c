#include "device.h"

#include <dlfcn.h>
#include <string.h>

buildsys_status find_function(void* library, const char* vendor, const char* name, void* pointer) {
  void* symbol = dlsym(library, name);
  memcpy(pointer, &symbol, sizeof symbol);
  return symbol ? BUILDSYS_OK : fail(BUILDSYS_UNAVAILABLE, "%s is too old: it has no %s", vendor, name);
}

// A weight's file is named by its content.
static const void* uploaded_before(const buildsys_model* model, const struct buffer_record* buffer) {
  const struct file_record* file = &model->program.files.rows[buffer->file];
  for (const buildsys_model* other = model->first; other && model->driver->shares_addresses; other = other->first) {
    FOR_ROWS(theirs, other->program.buffers) {
      if (theirs->place != PLACE_WEIGHT || other->device_number != model->device_number) continue;
      const struct file_record* their_file = &other->program.files.rows[theirs->file];
      if (their_file->bytes == file->bytes &&
          !strcmp(text_at(&other->program, their_file->name), text_at(&model->program, file->name)))
        return other->weights[theirs - other->program.buffers.rows];
    }
  }
  return NULL;
}

buildsys_status upload_weights(buildsys_model* model, void** memory) {
  const struct tables* program = &model->program;
  size_t total = 0;
  FOR_ROWS(buffer, program->buffers) {
    struct bytes weight = {0};
    if (buffer->place == PLACE_WEIGHT && !uploaded_before(model, buffer)) TRY(read_weight(model, buffer, &weight));
    model->weights[buffer - program->buffers.rows] = weight.data;
    total += align_up(weight.count);
  }
  TRY(model->driver->allocate(model, total ? total : 1, memory));
  char* next = *memory;
  FOR_ROWS(buffer, program->buffers) {
    if (buffer->place != PLACE_WEIGHT) continue;
    const void **weight = &model->weights[buffer - program->buffers.rows], *on_host = *weight;
    if ((*weight = uploaded_before(model, buffer))) continue;
    size_t bytes = (size_t)program->files.rows[buffer->file].bytes;
    if (bytes) TRY(model->driver->copy(model, next, BUILDSYS_DEVICE, on_host, BUILDSYS_HOST, bytes));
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
