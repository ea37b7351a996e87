// What the machine and its control group, of either version, let the process use.
#pragma once

#include "support.h"

// How many threads it may keep busy.
int usable_threads(void);
buildsys_status usable_memory(size_t* bytes);
