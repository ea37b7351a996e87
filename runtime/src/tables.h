// The binary tables of a bundle. Once they are read, every row that a field refers to exists, and every string ends.
#pragma once

#include "archive.h"
#include "format.h"

struct tables {
#define DECLARE_TABLE(name, record, rules) \
  struct { \
    record* rows; \
    int64_t count; \
  } name;
  FOR_EACH_TABLE(DECLARE_TABLE)
#undef DECLARE_TABLE
};

// Runs the next statement with `row` pointing at each row of `table`, or of the part that `span` names.
#define FOR_SPAN(row, table, span) \
  for (const __typeof__(*(table).rows)* row = (table).rows + (span).first; \
       row < (table).rows + (span).first + (span).count; row++)
#define FOR_ROWS(row, table) FOR_SPAN(row, table, ((struct span){0, (table).count}))

static inline const char* text_at(const struct tables* tables, int64_t offset) { return tables->text.rows + offset; }

// `tables` starts zeroed, and must be freed even after a failure.
buildsys_status tables_read(struct bytes content, struct tables* tables);
void tables_free(struct tables* tables);

struct listed_file tables_file(const struct tables* tables, int64_t file);

// Reads and checks a target's program. `tables_free` must follow, even after a failure.
buildsys_status tables_read_program(const struct tables* index, const struct target_record* target,
                                    struct archive* archive, struct tables* program);

// Reads the file in row `file`, and checks its size and checksum.
buildsys_status tables_read_file(const struct tables* tables, int64_t file, struct archive* archive,
                                 struct bytes* content);

// Whether a dimension is read from data during the run, and not from an input's shape.
bool is_measured(const struct tables* tables, int64_t dimension);

// Whether the host must wait for the device at this step, and lay memory out anew after it.
bool ends_segment(const struct tables* tables, const struct step_record* step);
