// What the drivers of devices with their own memory share.
#pragma once

#include "runtime.h"

// Looks up a function of a vendor's library, into the function pointer at `pointer`.
buildsys_status find_function(void* library, const char* vendor, const char* name, void* pointer);

// Copies every weight into one allocation, which is the caller's to free, and sets the model's `weights`.
buildsys_status upload_weights(buildsys_model* model, void** memory);

// Copies bound inputs into their room in the workspace, or outputs out of theirs.
buildsys_status stage_ports(buildsys_context* context, const struct ports* ports);
