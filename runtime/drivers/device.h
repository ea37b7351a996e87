// What the drivers of devices with their own memory share.
#pragma once

#include "runtime.h"

// Looks up a function of a vendor's library, into the function pointer at `pointer`.
buildsys_status find_function(void* library, const char* vendor, const char* name, void* pointer);

// Copies every weight to the device, and sets the model's `weights`. They take one allocation, which is the caller's to
// free; or as many as the driver's `largest_allocation` asks, of which `memory` is the last.
buildsys_status upload_weights(buildsys_model* model, void** memory);

static inline bool is_staged(const struct buffer_state* state) {
  return state->binding.bound && state->bytes && state->binding.data != state->address;
}

// Copies bound inputs into their room in the workspace, or outputs out of theirs.
buildsys_status stage_port(buildsys_context* context, const struct ports* ports, size_t position);
buildsys_status stage_ports(buildsys_context* context, const struct ports* ports);
