// Looks values up in JSON that a program wrote: a model's configuration and a bundle's manifest.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The text of one value. It is empty for a value that is not there, and so is everything looked up in that.
struct json {
  const char *start, *end;
};

struct json json_member(struct json object, const char* key);
struct json json_item(struct json array, size_t position);

// Whether the value is spelled exactly so.
bool json_is(struct json value, const char* text);

// Zero if it is missing.
int64_t json_integer(struct json value);

// A string without its quotes and escapes, or a number as it is spelled. False if it is missing or does not fit.
bool json_text(struct json value, char* text, size_t capacity);
