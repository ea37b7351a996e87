#include "tables.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void*) == 8, "needs a 64-bit little-endian host");

enum {
#define NUMBER_TABLE(name, record, rules) TABLE_##name,
  FOR_EACH_TABLE(NUMBER_TABLE) TABLE_COUNT
};

struct rule {
  const char* field;  // NULL after the last
  enum { RULE_INTEGER, RULE_REFERENCE, RULE_SPAN } kind;
  int table;
  int64_t low, high;
};

#define INTEGER(field, low, high) {#field, RULE_INTEGER, 0, low, high},
#define REFERENCE(field, table, low) {#field, RULE_REFERENCE, TABLE_##table, low, 0},
#define SPAN(field, table) {#field, RULE_SPAN, TABLE_##table, 0, 0},
#define DESCRIBE_TABLE(name, record, rules) {#name, sizeof(record), (const struct rule[]){rules{0}}},

static const struct schema {
  const char* name;
  size_t record_bytes;
  const struct rule* rules;
} schemas[] = {FOR_EACH_TABLE(DESCRIBE_TABLE)};

struct raw_table {
  void* rows;
  int64_t count;
};

static buildsys_status invalid(const char* why) { return fail(BUILDSYS_INVALID_BUNDLE, "damaged: %s", why); }

static buildsys_status too_new(void) {
  return fail(BUILDSYS_INVALID_BUNDLE, "it needs a newer runtime than this one, which is " BUILDSYS_VERSION);
}

static uint64_t word_at(struct bytes content, size_t offset) {
  uint64_t word;
  memcpy(&word, content.data + offset, 8);
  return word;
}

// Rows are copied, so that those of an older, shorter layout end in zeros.
static buildsys_status copy_tables(struct bytes content, struct raw_table raw[TABLE_COUNT]) {
  if (content.count < 32 || content.count % 8 || memcmp(content.data, FORMAT_MAGIC, 8))
    return invalid("its tables do not start as they should");
  size_t end = content.count - 8;
  if (word_at(content, end) != crc32_of(content.data, end)) return invalid("the checksum of its tables is wrong");
  uint64_t table_count = word_at(content, 16);
  if (word_at(content, 8) != FORMAT_VERSION) return too_new();
  if (table_count > (end - 24) / 16) return invalid("its tables are cut short");
  size_t offset = 24 + 16 * table_count;
  for (size_t table = 0; table < table_count; table++) {
    uint64_t stored_bytes = word_at(content, 24 + 16 * table), count = word_at(content, 32 + 16 * table);
    if (!count) continue;
    if (table >= TABLE_COUNT || stored_bytes > schemas[table].record_bytes) return too_new();
    if (!stored_bytes || count > (end - offset) / stored_bytes) return invalid("its tables are cut short");
    char* rows = calloc(count, schemas[table].record_bytes);
    if (!rows) return fail_memory();
    raw[table] = (struct raw_table){rows, (int64_t)count};
    for (size_t row = 0; row < count; row++)
      memcpy(rows + row * schemas[table].record_bytes, content.data + offset + row * stored_bytes, stored_bytes);
    offset += (count * stored_bytes + 7) / 8 * 8;
  }
  for (size_t table = 0; table < TABLE_COUNT; table++)
    if (!raw[table].rows && !(raw[table].rows = calloc(1, schemas[table].record_bytes))) return fail_memory();
  return BUILDSYS_OK;
}

static buildsys_status check_fields(const struct raw_table raw[TABLE_COUNT]) {
  const struct raw_table* text = &raw[TABLE_text];
  if (text->count && ((const char*)text->rows)[text->count - 1]) return invalid("a string has no end");
  for (size_t table = 0; table < TABLE_COUNT; table++) {
    const int64_t* word = raw[table].rows;
    for (int64_t row = 0; row < raw[table].count; row++) {
      for (const struct rule* rule = schemas[table].rules; rule->field; rule++) {
        int64_t value = *word++, rows = raw[rule->table].count;
        int64_t high = rule->kind == RULE_INTEGER ? rule->high : rule->kind == RULE_SPAN ? rows : rows - 1;
        bool valid = rule->low <= value && value <= high;
        if (valid && rule->kind == RULE_SPAN) valid = 0 <= *word && *word++ <= rows - value;
        if (!valid)
          return fail(BUILDSYS_INVALID_BUNDLE, "damaged, or for a newer runtime: %s[%" PRId64 "].%s is out of range",
                      schemas[table].name, row, rule->field);
      }
    }
  }
  return BUILDSYS_OK;
}

buildsys_status tables_read(struct bytes content, struct tables* tables) {
  struct raw_table raw[TABLE_COUNT] = {0};
  buildsys_status status = copy_tables(content, raw);
#define KEEP_TABLE(name, record, rules) \
  tables->name.rows = raw[TABLE_##name].rows, tables->name.count = raw[TABLE_##name].count;
  FOR_EACH_TABLE(KEEP_TABLE)
  return status ? status : check_fields(raw);
}

void tables_free(struct tables* tables) {
#define FREE_TABLE(name, record, rules) free(tables->name.rows);
  FOR_EACH_TABLE(FREE_TABLE)
  *tables = (struct tables){0};
}

static bool operands_exist(const struct tables* tables, const struct expression_record* expression) {
  int64_t row = expression - tables->expressions.rows, left = expression->left;
  if (expression->operation == OPERATION_CONSTANT) return true;
  if (expression->operation == OPERATION_DIMENSION) return 0 <= left && left < tables->dimensions.count;
  return 0 <= left && left < row && expression->right < row;
}

bool is_measured(const struct tables* tables, int64_t dimension) {
  int64_t buffer = tables->dimensions.rows[dimension].buffer;
  return buffer != NO_ROW && tables->buffers.rows[buffer].place != PLACE_INPUT;
}

// A loop is its measure steps, its test, its body and its again step. Only one that ends segments may measure.
static bool is_whole(const struct tables* tables, const struct loop_record* loop) {
  const struct step_record *step = tables->steps.rows + loop->head, *end = tables->steps.rows + loop->end;
  int64_t row = loop - tables->loops.rows;
  while (step < end && step->kind == STEP_MEASURE && loop->ends_segments) step++;
  if (step >= end || step->kind != STEP_TEST || step->row != row || end->kind != STEP_AGAIN || end->row != row)
    return false;
  if (loop->on_device && (loop->ends_segments || end - step < 3 || step[1].kind != STEP_LAUNCH || end[-1].kind != STEP_LAUNCH))
    return false;
  for (; step < end && !loop->ends_segments; step++)
    if (ends_segment(tables, step)) return false;
  return tables->dimensions.rows[loop->counter].buffer == NO_ROW;
}

bool ends_segment(const struct tables* tables, const struct step_record* step) {
  return step->kind == STEP_MEASURE || (step->kind != STEP_LAUNCH && tables->loops.rows[step->row].ends_segments);
}

// What a target's program must satisfy beyond the schema.
static buildsys_status check_program(const struct tables* tables) {
  if (tables->programs.count != 1) return invalid("a target has no program");
  FOR_ROWS(expression, tables->expressions)
    if (!operands_exist(tables, expression)) return invalid("an expression has no operand");
  FOR_ROWS(dimension, tables->dimensions) {
    if (dimension->buffer == NO_ROW) continue;
    const struct buffer_record* input = &tables->buffers.rows[dimension->buffer];
    bool is_computed = input->place == PLACE_ARENA || input->place == PLACE_LOOP;
    if (is_computed && !input->axes.count && input->dtype == BUILDSYS_INT64) continue;
    if (input->place != PLACE_INPUT || dimension->axis >= input->axes.count) return invalid("a dimension has no axis");
  }
  int64_t next_axis = 0;
  FOR_ROWS(buffer, tables->buffers) {
    if (!buildsys_dtype_bytes((buildsys_dtype)buffer->dtype)) return too_new();
    if ((buffer->place == PLACE_WEIGHT) != (buffer->file != NO_ROW)) return invalid("a weight has no file");
    if (buffer->axes.first != next_axis) return invalid("buffers share their axes");
    next_axis += buffer->axes.count;
  }
  FOR_ROWS(step, tables->steps) {
    if (step->kind == STEP_LAUNCH && step->row >= tables->launches.count) return invalid("a step has no launch");
    if (step->kind == STEP_MEASURE && (step->row >= tables->dimensions.count || !is_measured(tables, step->row)))
      return invalid("a step has nothing to measure");
    if ((step->kind == STEP_TEST || step->kind == STEP_AGAIN) && step->row >= tables->loops.count)
      return invalid("a step has no loop");
  }
  struct span steps = tables->programs.rows->steps;
  FOR_ROWS(loop, tables->loops)
    if (loop->head < steps.first || loop->end >= steps.first + steps.count || !is_whole(tables, loop))
      return invalid("a loop lacks a step");
  FOR_ROWS(carry, tables->carries)
    if (tables->dimensions.rows[carry->dimension].buffer != NO_ROW) return invalid("a carried dimension has an axis");
  FOR_ROWS(call, tables->calls)
    if (call->pointers.count % (call->siblings + 1) || call->tensor_maps.count % (call->siblings + 1))
      return invalid("a call's members differ");
  FOR_ROWS(launch, tables->launches)
    FOR_SPAN(edge, tables->edges, launch->after)
      if (edge->launch >= launch - tables->launches.rows) return invalid("a launch waits for a later one");
  return BUILDSYS_OK;
}

struct listed_file tables_file(const struct tables* tables, int64_t file) {
  const struct file_record* record = &tables->files.rows[file];
  return (struct listed_file){text_at(tables, record->name), (size_t)record->bytes, (uint32_t)record->checksum};
}

buildsys_status tables_read_file(const struct tables* tables, int64_t file, struct archive* archive,
                                 struct bytes* content) {
  return archive_read_checked(archive, tables_file(tables, file), IN_MEMORY, content);
}

buildsys_status tables_read_program(const struct tables* index, const struct target_record* target,
                                    struct archive* archive, struct tables* program) {
  struct bytes content;
  TRY(tables_read_file(index, target->program, archive, &content));
  TRY(tables_read(content, program));
  return check_program(program);
}
