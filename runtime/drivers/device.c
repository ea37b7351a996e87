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

static bool awaits_upload(const buildsys_model* model, int64_t row) {
  return model->program.buffers.rows[row].place == PLACE_WEIGHT && !model->weights[row];
}

buildsys_status upload_weights(buildsys_model* model, void** memory) {
  const struct tables* program = &model->program;
  size_t limit = model->driver->largest_allocation ? model->driver->largest_allocation(model) : SIZE_MAX;
  FOR_ROWS(buffer, program->buffers)
    if (buffer->place == PLACE_WEIGHT)
      model->weights[buffer - program->buffers.rows] = uploaded_before(model, tables_file(program, buffer->file));
  for (int64_t row = 0, end = 0; row < program->buffers.count;) {
    size_t total = 0;
    for (size_t more; end < program->buffers.count; end++) {
      if (!awaits_upload(model, end)) continue;
      if (__builtin_add_overflow(total, align_up(tables_file(program, program->buffers.rows[end].file).bytes), &more))
        return fail_damaged("its weights are too large");
      if (total && more > limit) break;
      total = more;
    }
    TRY(model->driver->allocate(model, total ? total : 1, memory));
    for (char* next = *memory; row < end; row++) {
      if (!awaits_upload(model, row)) continue;
      struct listed_file file = tables_file(program, program->buffers.rows[row].file);
      TRY(archive_stream(model->archive, file, upload_piece, &(struct upload){model, next}));
      model->weights[row] = next;
      next += align_up(file.bytes);
    }
  }
  return BUILDSYS_OK;
}

buildsys_status stage_port(buildsys_context* context, const struct ports* ports, size_t position) {
  const buildsys_model* model = context->model;
  const struct buffer_state* state = &context->buffers[ports->buffers[position]];
  const struct binding* caller = &state->binding;
  if (!is_staged(state)) return BUILDSYS_OK;
  return ports == &model->inputs
             ? model->driver->copy(model, state->address, BUILDSYS_DEVICE, caller->data, caller->memory, state->bytes)
             : model->driver->copy(model, caller->data, caller->memory, state->address, BUILDSYS_DEVICE, state->bytes);
}

buildsys_status stage_ports(buildsys_context* context, const struct ports* ports) {
  for (size_t i = 0; i < ports->count; i++) TRY(stage_port(context, ports, i));
  return BUILDSYS_OK;
}
