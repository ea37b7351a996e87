#include "json.h"

#include <stdlib.h>
#include <string.h>

static bool separates(char character) { return strchr(" \t\r\n,:", character); }

// Takes the next key or value off the front of a container's content.
static struct json take(struct json* rest) {
  while (rest->start < rest->end && separates(*rest->start)) rest->start++;
  const char *start = rest->start, *at = start;
  bool quoted = false;
  for (size_t depth = 0; at < rest->end && (quoted || depth || !separates(*at)); at++) {
    if (*at == '\\' && at + 1 < rest->end) at++;
    else if (*at == '"') quoted = !quoted;
    else if (!quoted && (*at == '{' || *at == '[')) depth++;
    else if (!quoted && (*at == '}' || *at == ']') && !depth--) break;
  }
  rest->start = at;
  return (struct json){start, at};
}

static struct json content_of(struct json value, char opening) {
  return value.start != value.end && *value.start == opening ? (struct json){value.start + 1, value.end}
                                                             : (struct json){value.end, value.end};
}

struct json json_member(struct json object, const char* key) {
  for (struct json rest = content_of(object, '{');;) {
    struct json name = take(&rest), value = take(&rest);
    size_t length = (size_t)(name.end - name.start);
    if (!length || (length == strlen(key) + 2 && !memcmp(name.start + 1, key, length - 2))) return value;
  }
}

struct json json_item(struct json array, size_t position) {
  struct json rest = content_of(array, '[');
  while (position--) take(&rest);
  return take(&rest);
}

bool json_is(struct json value, const char* text) {
  return (size_t)(value.end - value.start) == strlen(text) && !memcmp(value.start, text, strlen(text));
}

// Triton writes characters beyond ASCII as they are, so \u only ever stands for a control character.
static char unescape(const char** at, const char* end) {
  static const char letters[] = "bfnrt";
  char letter = *++*at;
  const char* known = strchr(letters, letter);
  if (known) return "\b\f\n\r\t"[known - letters];
  if (letter != 'u' || end - *at < 5) return letter;
  *at += 4;
  return (char)strtol((char[]){(*at)[-1], **at, '\0'}, NULL, 16);
}

bool json_text(struct json value, char* text, size_t capacity) {
  if (value.start == value.end) return false;
  if (*value.start == '"') value.start++, value.end--;
  for (const char* at = value.start; at < value.end; at++) {
    if (!--capacity) return false;
    *text++ = *at == '\\' ? unescape(&at, value.end) : *at;
  }
  *text = '\0';
  return true;
}

int64_t json_integer(struct json value) {
  char text[24];
  return json_text(value, text, sizeof text) ? strtoll(text, NULL, 10) : 0;
}
