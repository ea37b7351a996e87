// Loading: opens the bundle, picks a target and describes its inputs and outputs.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static const struct driver* const drivers[] = {&cuda_driver, &ascend_driver, &vulkan_driver, &cpu_driver};

const char* buildsys_backend(size_t position) {
  return position < COUNT_OF(drivers) ? drivers[position]->family : NULL;
}

buildsys_status buildsys_describe_device(const char* backend, int32_t device, char* text, size_t capacity) {
  if (!backend || !text) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_describe_device was given NULL");
  for (size_t i = 0; i < COUNT_OF(drivers); i++)
    if (!strcmp(drivers[i]->family, backend)) return drivers[i]->describe(device, text, capacity);
  return fail(BUILDSYS_UNAVAILABLE, "this runtime has no back end '%s'", backend);
}

static bool is_named(const char* target, const char* name_or_family) {
  size_t length = strlen(name_or_family);
  return !strncmp(target, name_or_family, length) && (!target[length] || target[length] == ':');
}

static buildsys_status read_options(const buildsys_load_options* given, buildsys_load_options* options) {
  *options = (buildsys_load_options){0};
  if (!given) return BUILDSYS_OK;
  if (given->size < sizeof *options) return fail(BUILDSYS_INVALID_ARGUMENT, "the options' `size` is not set");
  for (size_t i = sizeof *options; i < given->size; i++)
    if (((const char*)given)[i]) return fail(BUILDSYS_INVALID_ARGUMENT, "an option needs a newer runtime");
  *options = *given;
  if (options->device < 0)
    return fail(BUILDSYS_INVALID_ARGUMENT, "device is %d, but may not be negative", options->device);
  if (options->threads < 0 || options->threads > 1024)
    return fail(BUILDSYS_INVALID_ARGUMENT, "threads is %d, but must be from 0 to 1024", options->threads);
  if (options->stitch && strcmp(options->stitch, "off") && strcmp(options->stitch, "graph"))
    return fail(BUILDSYS_INVALID_ARGUMENT, "stitch is '%s', but must be off or graph", options->stitch);
  return BUILDSYS_OK;
}

static void close_target(buildsys_model* model) {
  if (model->device) model->driver->close(model);
  free(model->weights);
  tables_free(&model->program);
  model->device = NULL;
  model->weights = NULL;
}

static buildsys_status open_target(buildsys_model* model, const struct target_record* target,
                                   const buildsys_load_options* options) {
  TRY(tables_read_program(&model->index, target, model->archive, &model->program));
  model->stitch = model->program.programs.rows->stitch;
  if (options->stitch) model->stitch = strcmp(options->stitch, "off") ? STITCH_GRAPH : STITCH_OFF;
  ALLOCATE(model->weights, model->program.buffers.count);
  return model->driver->open(model, options);
}

static buildsys_status open_best_target(buildsys_model* model, const buildsys_load_options* options) {
  char reasons[MESSAGE_BYTES] = "", names[MESSAGE_BYTES] = "";
  for (size_t i = 0; i < COUNT_OF(drivers); i++) {
    FOR_ROWS(target, model->index.targets) {
      const char* name = text_at(&model->index, target->name);
      if (target->entry != model->entry) continue;
      if (!is_named(name, drivers[i]->family) || (options->target && !is_named(name, options->target))) continue;
      model->target = name;
      model->driver = drivers[i];
      buildsys_status status = open_target(model, target, options);
      if (status != BUILDSYS_UNAVAILABLE) return status;
      append(reasons, "; ", "%s cannot run here: %s", name, buildsys_error_message());
      close_target(model);
    }
  }
  if (*reasons) return fail(BUILDSYS_UNAVAILABLE, "%s", reasons);
  bool present = !options->target;
  FOR_ROWS(target, model->index.targets) {
    if (target->entry != model->entry) continue;
    append(names, ", ", "%s", text_at(&model->index, target->name));
    present = present || is_named(text_at(&model->index, target->name), options->target);
  }
  if (!present) return fail(BUILDSYS_UNAVAILABLE, "it has no target '%s'; it has %s", options->target, names);
  return fail(BUILDSYS_UNAVAILABLE, "this runtime has no driver for %s", options->target ? options->target : names);
}

static buildsys_status describe_ports(buildsys_model* model, int64_t place, const char* noun, struct ports* ports) {
  const struct tables* program = &model->program;
  ports->noun = noun;
  ALLOCATE(ports->info, program->buffers.count);
  ALLOCATE(ports->buffers, program->buffers.count);
  FOR_ROWS(buffer, program->buffers) {
    if (buffer->place != place) continue;
    ports->buffers[ports->count] = buffer - program->buffers.rows;
    ports->info[ports->count++] = (buildsys_tensor_info){
        .name = text_at(program, buffer->name),
        .dtype = (buildsys_dtype)buffer->dtype,
        .rank = (size_t)buffer->axes.count,
        .shape = model->fixed_extents + buffer->axes.first,
        .labels = model->labels + buffer->axes.first,
    };
  }
  return BUILDSYS_OK;
}

static buildsys_status describe_interface(buildsys_model* model) {
  const struct tables* program = &model->program;
  ALLOCATE(model->fixed_extents, program->axes.count);
  ALLOCATE(model->labels, program->axes.count);
  for (int64_t axis = 0; axis < program->axes.count; axis++) {
    const struct expression_record* extent = &program->expressions.rows[program->axes.rows[axis].extent];
    model->fixed_extents[axis] = extent->operation == OPERATION_CONSTANT ? extent->left : -1;
    model->labels[axis] = text_at(program, program->axes.rows[axis].label);
  }
  TRY(describe_ports(model, PLACE_INPUT, "input", &model->inputs));
  TRY(read_defaults(model));
  return describe_ports(model, PLACE_OUTPUT, "output", &model->outputs);
}

static buildsys_status open_model(buildsys_model* model, const char* path, struct bytes zip,
                                  const buildsys_load_options* given) {
  buildsys_load_options options;
  TRY(read_options(given, &options));
  if (model->first) options.target = model->first->target;
  else TRY(path ? archive_open(path, options.sha256, &model->archive) : archive_copy(zip, options.sha256, &model->archive));
  model->device_number = options.device;
  struct bytes index;
  TRY(archive_read(model->archive, INDEX_FILE, &index));
  TRY(tables_read(index, &model->index));
  if (model->index.bundles.count != 1) return fail(BUILDSYS_INVALID_BUNDLE, "damaged: its index is empty");
  TRY(tables_read_file(&model->index, model->index.bundles.rows->manifest, model->archive, &model->manifest));
  TRY(open_best_target(model, &options));
  if (!model->first) TRY(keep_other_entries(model, options.threads));
  return describe_interface(model);
}

static buildsys_status fail_changed(void) {
  return fail(BUILDSYS_INVALID_BUNDLE, "the file changed while it was being loaded; load it again once it is complete");
}

static buildsys_status load(const char* path, struct bytes zip, const buildsys_load_options* options,
                            buildsys_model** model) {
  if (model) *model = NULL;
  if (!model || (!path && !zip.data)) return fail(BUILDSYS_INVALID_ARGUMENT, "cannot load a bundle from or into NULL");
  ALLOCATE(*model, 1);
  atomic_init(&(*model)->references, 1);
  buildsys_status status = open_model(*model, path, zip, options);
  if (archive_has_changed((*model)->archive)) status = fail_changed();
  if (!status) return BUILDSYS_OK;
  buildsys_model_free(*model);
  *model = NULL;
  return fail(status, "cannot load %s: %s", path ? path : "the bundle", buildsys_error_message());
}

buildsys_status buildsys_load(const char* path, const buildsys_load_options* options, buildsys_model** model) {
  return load(path, (struct bytes){0}, options, model);
}

buildsys_status buildsys_load_memory(const void* data, size_t bytes, const buildsys_load_options* options,
                                     buildsys_model** model) {
  return load(NULL, (struct bytes){data, bytes}, options, model);
}

const char* buildsys_entry_name(const buildsys_model* model, size_t position) {
  if (position < (size_t)model->index.entries.count) return text_at(&model->index, model->index.entries.rows[position].name);
  return position ? NULL : "";
}

buildsys_status buildsys_load_entry(buildsys_model* model, const char* name, const buildsys_load_options* options,
                                    buildsys_model** entry) {
  if (!model || !name || !entry) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_load_entry was given NULL");
  *entry = NULL;
  char names[MESSAGE_BYTES] = "";
  size_t position = 0;
  for (const char* known; (known = buildsys_entry_name(model, position)) && strcmp(known, name); position++)
    append(names, ", ", "'%s'", known);
  if (!buildsys_entry_name(model, position))
    return fail(BUILDSYS_INVALID_ARGUMENT, "the bundle has no entry point '%s'; it has %s", name, names);
  ALLOCATE(*entry, 1);
  atomic_init(&(*entry)->references, 1);
  buildsys_model_retain(model);
  (*entry)->first = model, (*entry)->archive = model->archive, (*entry)->entry = (int64_t)position;
  buildsys_status status = open_model(*entry, NULL, (struct bytes){0}, options);
  if (status == BUILDSYS_INVALID_BUNDLE && archive_has_changed(model->archive)) status = fail_changed();
  if (!status) return BUILDSYS_OK;
  buildsys_model_free(*entry);
  *entry = NULL;
  return fail(status, "cannot load the entry point '%s': %s", name, buildsys_error_message());
}

void buildsys_model_retain(buildsys_model* model) { atomic_fetch_add(&model->references, 1); }

void buildsys_model_free(buildsys_model* model) {
  if (!model || atomic_fetch_sub(&model->references, 1) != 1) return;
  close_target(model);
  free(model->inputs.info);
  free(model->inputs.buffers);
  free(model->outputs.info);
  free(model->outputs.buffers);
  free(model->fixed_extents);
  free(model->labels);
  free(model->defaults);
  tables_free(&model->index);
  if (model->first) buildsys_model_free(model->first);
  else archive_close(model->archive);
  free(model);
}

buildsys_status choose_module(const buildsys_model* model, const struct kernel_record* kernel,
                              bool (*meets)(const void* device, const char* need), int64_t* module) {
  const struct tables* program = &model->program;
  char unmet[MESSAGE_BYTES] = "";
  FOR_SPAN(source, program->sources, kernel->sources) {
    *unmet = '\0';
    bool fits = true;
    FOR_SPAN(need, program->needs, program->modules.rows[source->module].needs) {
      if (meets(model->device, text_at(program, need->name))) continue;
      append(unmet, ", ", "%s", text_at(program, need->name));
      fits = false;
    }
    *module = source->module;
    if (fits) return BUILDSYS_OK;
  }
  if (*unmet) return fail(BUILDSYS_UNAVAILABLE, "it needs %s, and the device is %s", unmet, model->device_name);
  return fail(BUILDSYS_UNAVAILABLE, "the bundle has no compiled code for %s", text_at(program, kernel->name));
}

const char* buildsys_model_target(const buildsys_model* model) { return model->target; }
const char* buildsys_model_device(const buildsys_model* model) { return model->device_name; }
size_t buildsys_input_count(const buildsys_model* model) { return model->inputs.count - (size_t)model->program.defaults.count; }
size_t buildsys_output_count(const buildsys_model* model) { return model->outputs.count; }
size_t buildsys_launch_count(const buildsys_model* model) { return (size_t)model->program.launches.count; }

const char* buildsys_model_manifest(const buildsys_model* model, size_t* bytes) {
  *bytes = model->manifest.count;
  return (const char*)model->manifest.data;
}

const buildsys_tensor_info* buildsys_input_info(const buildsys_model* model, size_t position) {
  return position < buildsys_input_count(model) ? &model->inputs.info[position] : NULL;
}

const buildsys_tensor_info* buildsys_optional_input_info(const buildsys_model* model, size_t number) {
  return number < (size_t)model->program.defaults.count ? &model->inputs.info[buildsys_input_count(model) + number] : NULL;
}

const buildsys_tensor_info* buildsys_output_info(const buildsys_model* model, size_t position) {
  return position < model->outputs.count ? &model->outputs.info[position] : NULL;
}

static buildsys_status find_port(const struct ports* ports, const char* name, size_t* position) {
  if (!name || !position) return fail(BUILDSYS_INVALID_ARGUMENT, "an %s's name or position is NULL", ports->noun);
  for (*position = 0; *position < ports->count; ++*position)
    if (!strcmp(ports->info[*position].name, name)) return BUILDSYS_OK;
  char names[MESSAGE_BYTES] = "";
  for (size_t i = 0; i < ports->count; i++) append(names, ", ", "'%s'", ports->info[i].name);
  return fail(BUILDSYS_INVALID_INPUT, "the model has no %s '%s'; it has %s", ports->noun, name,
              *names ? names : "none");
}

buildsys_status buildsys_find_input(const buildsys_model* model, const char* name, size_t* position) {
  return find_port(&model->inputs, name, position);
}

buildsys_status buildsys_find_output(const buildsys_model* model, const char* name, size_t* position) {
  return find_port(&model->outputs, name, position);
}
