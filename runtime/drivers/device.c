#include "device.h"

#include <dlfcn.h>
#include <string.h>

buildsys_status find_function(void* library, const char* vendor, const char* name, void* pointer) {
  void* symbol = dlsym(library, name);
  memcpy(pointer, &symbol, sizeof symbol);
  return symbol ? BUILDSYS_OK : fail(BUILDSYS_UNAVAILABLE, "%s is too old: it has no %s", vendor, name);
}

static const void* uploaded_before(const buildsys_model* model, struct listed_file file) {
  const void* found = NULL;
  for (const buildsys_model* other = model->first; other && !found; other = other->first)
    if (model->driver->shares_addresses && other->device_number == model->device_number) found = find_weight(other, file);
  return found;
}

struct upload {
  const buildsys_model* model;
  char* next;
};

static buildsys_status upload_piece(void* state, struct bytes piece) {
  struct upload* upload = state;
  TRY(upload->model->driver->copy(upload->model, upload->next, BUILDSYS_DEVICE, piece.data, BUILDSYS_HOST, piece.count));
  upload->next += piece.count;
  return BUILDSYS_OK;
}

buildsys_status upload_weights(buildsys_model* model, void** memory) {
  const struct tables* program = &model->program;
  size_t total = 0;
  FOR_ROWS(buffer, program->buffers) {
    if (buffer->place != PLACE_WEIGHT) continue;
    struct listed_file file = tables_file(program, buffer->file);
    if ((model->weights[buffer - program->buffers.rows] = uploaded_before(model, file))) continue;
    if (__builtin_add_overflow(total, align_up(file.bytes), &total)) return fail_damaged("its weights are too large");
  }
  TRY(model->driver->allocate(model, total ? total : 1, memory));
  char* next = *memory;
  FOR_ROWS(buffer, program->buffers) {
    const void** weight = &model->weights[buffer - program->buffers.rows];
    if (buffer->place != PLACE_WEIGHT || *weight) continue;
    struct listed_file file = tables_file(program, buffer->file);
    TRY(archive_stream(model->archive, file, upload_piece, &(struct upload){model, next}));
    *weight = next;
    next += align_up(file.bytes);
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
