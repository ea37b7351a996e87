// Generated from buildsys/bundle/schema.py by `make format-header`. Do not edit.
#pragma once

#include <stdint.h>

#define FORMAT_VERSION 1
#define FORMAT_MAGIC "BUILDSYS"
#define INDEX_FILE "index.bin"
#define NO_ROW (-1)

enum {
  OPERATION_CONSTANT,
  OPERATION_DIMENSION,
  OPERATION_ADD,
  OPERATION_MULTIPLY,
  OPERATION_DIVIDE,
  OPERATION_REMAINDER,
  OPERATION_MINIMUM,
  OPERATION_MAXIMUM,
};

enum {
  PLACE_INPUT,
  PLACE_OUTPUT,
  PLACE_WEIGHT,
  PLACE_ARENA,
  PLACE_STATUS,
  PLACE_LOOP,
  PLACE_PAST,
  PLACE_PRESENT,
};

enum {
  STEP_LAUNCH,
  STEP_MEASURE,
  STEP_TEST,
  STEP_AGAIN,
};

enum {
  STITCH_OFF,
  STITCH_GRAPH,
  STITCH_PERSISTENT,
};

enum {
  MAP_TILED,
  MAP_IM2COL,
};

enum {
  ROLE_NONE,
  ROLE_IDS,
  ROLE_MASK,
  ROLE_POSITIONS,
  ROLE_TOKEN_TYPES,
  ROLE_FALLBACK,
};

struct span {
  int64_t first, count;
};

// An entry of the bundle, with its CRC-32.
struct file_record {
  int64_t name;  // text
  int64_t bytes;
  int64_t checksum;
};

// The index has one row of this.
struct bundle_record {
  int64_t manifest;  // files
};

// The index has a row for each target of each entry point.
struct target_record {
  int64_t name;  // text
  int64_t program;  // files
  int64_t entry;
};

// A target's program has one row of this. If it `measures_internally`, no output has a measured extent.
struct program_record {
  int64_t stitch;  // STITCH_*
  int64_t arena_bytes;  // expressions
  struct span steps;  // steps
  int64_t slots;
  int64_t measures_internally;
};

// `left` is a constant's value or a dimension's row; otherwise both operands are earlier expressions.
struct expression_record {
  int64_t operation;  // OPERATION_*
  int64_t left;
  int64_t right;
};

// Is axis `axis` of the input `buffer`; or is measured from the int64 in `buffer`; or counts; or is carried.
struct dimension_record {
  int64_t name;  // text
  int64_t low;
  int64_t high;
  int64_t typical;
  int64_t buffer;  // buffers
  int64_t axis;
};

// Shapes are refused where `condition` is negative.
struct requirement_record {
  int64_t condition;  // expressions
  int64_t message;  // text
};

// `offset` is in bytes, into the arena or a `slot`; `file` holds a weight; inputs and weights have a `role`.
struct buffer_record {
  int64_t name;  // text
  int64_t dtype;
  int64_t place;  // PLACE_*
  struct span axes;  // axes
  int64_t offset;  // expressions
  int64_t file;  // files
  int64_t slot;  // expressions
  int64_t role;  // ROLE_*
};

// `label` spells the extent for people.
struct axis_record {
  int64_t extent;  // expressions
  int64_t label;  // text
};

// Compiled code, and what it needs of a device.
struct module_record {
  int64_t file;  // files
  struct span needs;  // needs
};

// A feature, named as its driver knows it.
struct need_record {
  int64_t name;  // text
};

// Is taken from the first source that fits.
struct kernel_record {
  int64_t name;  // text
  struct span sources;  // sources
};

// A module that has a kernel.
struct source_record {
  int64_t module;  // modules
};

// `row` is a launch, a dimension to measure, or a loop.
struct step_record {
  int64_t kind;  // STEP_*
  int64_t row;
};

// Makes the first call whose guard is at least zero.
struct launch_record {
  int64_t name;  // text
  struct span calls;  // calls
  struct span after;  // edges
};

// An earlier launch that must have finished.
struct edge_record {
  int64_t launch;  // launches
};

// A member's argument block is the addresses of its share of `pointers`, then each of `sizes`.
struct call_record {
  int64_t guard;  // expressions
  int64_t kernel;  // kernels
  struct span pointers;  // pointers
  struct span sizes;  // sizes
  int64_t blocks;  // expressions
  int64_t threads;
  int64_t shared_bytes;
  int64_t cluster;
  struct span tensor_maps;  // tensor_maps
  int64_t siblings;
};

// A buffer that a call is given.
struct pointer_record {
  int64_t buffer;  // buffers
};

// An integer that a call is given.
struct size_record {
  int64_t value;  // expressions
};

// A bulk copy descriptor that starts `base` elements into `buffer`. Only im2col uses `pixels`.
struct tensor_map_record {
  int64_t kind;  // MAP_*
  int64_t buffer;  // buffers
  int64_t base;  // expressions
  struct span axes;  // map_axes
  int64_t swizzle_bytes;
  int64_t pixels;
};

// Innermost first, in elements. Only im2col's spatial axes use the corners.
struct map_axis_record {
  int64_t extent;  // expressions
  int64_t stride;  // expressions
  int64_t box;
  int64_t step;
  int64_t lower_corner;
  int64_t upper_corner;
};

// Its test step goes past `end` if `condition` is negative. The again step there counts, and goes to `head`.
struct loop_record {
  int64_t counter;  // dimensions
  int64_t condition;  // expressions
  int64_t head;  // steps
  int64_t end;  // steps
  int64_t ends_segments;
  int64_t on_device;
};

// A dimension of the state. It starts at its lowest value, and after each run takes that of `next`.
struct carry_record {
  int64_t dimension;  // dimensions
  int64_t next;  // expressions
};

// For profilers: the least that each launch computes and moves.
struct work_record {
  int64_t operations;  // expressions
  int64_t bytes;  // expressions
};

// The index has a row for each entry point, if they have names.
struct entry_record {
  int64_t name;  // text
};

// What a kernel means by each status code, from 2 on.
struct failure_record {
  int64_t message;  // text
};

// Is for one of the last inputs, in order.
struct fallback_record {
  int64_t file;  // files
  struct span shape;  // extents
};

// Of a default.
struct extent_record {
  int64_t value;
};

// An input's axis that may be 1, if its `group` is 0 or some axis of that group is not.
struct stretch_record {
  int64_t axis;  // axes
  int64_t group;
};

// An output's axis that is left out when it is 1.
struct squeeze_record {
  int64_t axis;  // axes
};

// TABLE(name, record type, the rule of each field)
#define FOR_EACH_TABLE(TABLE) \
  TABLE(text, char,) \
  TABLE(files, struct file_record, \
    REFERENCE(name, text, 0) \
    INTEGER(bytes, 0, INT64_MAX) \
    INTEGER(checksum, 0, INT64_MAX)) \
  TABLE(bundles, struct bundle_record, \
    REFERENCE(manifest, files, 0)) \
  TABLE(targets, struct target_record, \
    REFERENCE(name, text, 0) \
    REFERENCE(program, files, 0) \
    INTEGER(entry, 0, INT64_MAX)) \
  TABLE(programs, struct program_record, \
    INTEGER(stitch, 0, 2) \
    REFERENCE(arena_bytes, expressions, 0) \
    SPAN(steps, steps) \
    INTEGER(slots, 0, 2147483647) \
    INTEGER(measures_internally, 0, 1)) \
  TABLE(expressions, struct expression_record, \
    INTEGER(operation, 0, 7) \
    INTEGER(left, INT64_MIN, INT64_MAX) \
    INTEGER(right, 0, INT64_MAX)) \
  TABLE(dimensions, struct dimension_record, \
    REFERENCE(name, text, 0) \
    INTEGER(low, 0, INT64_MAX) \
    INTEGER(high, 0, INT64_MAX) \
    INTEGER(typical, 0, INT64_MAX) \
    REFERENCE(buffer, buffers, -1) \
    INTEGER(axis, 0, INT64_MAX)) \
  TABLE(requirements, struct requirement_record, \
    REFERENCE(condition, expressions, 0) \
    REFERENCE(message, text, 0)) \
  TABLE(buffers, struct buffer_record, \
    REFERENCE(name, text, 0) \
    INTEGER(dtype, 1, 16) \
    INTEGER(place, 0, 7) \
    SPAN(axes, axes) \
    REFERENCE(offset, expressions, 0) \
    REFERENCE(file, files, -1) \
    REFERENCE(slot, expressions, 0) \
    INTEGER(role, 0, 5)) \
  TABLE(axes, struct axis_record, \
    REFERENCE(extent, expressions, 0) \
    REFERENCE(label, text, 0)) \
  TABLE(modules, struct module_record, \
    REFERENCE(file, files, 0) \
    SPAN(needs, needs)) \
  TABLE(needs, struct need_record, \
    REFERENCE(name, text, 0)) \
  TABLE(kernels, struct kernel_record, \
    REFERENCE(name, text, 0) \
    SPAN(sources, sources)) \
  TABLE(sources, struct source_record, \
    REFERENCE(module, modules, 0)) \
  TABLE(steps, struct step_record, \
    INTEGER(kind, 0, 3) \
    INTEGER(row, 0, INT64_MAX)) \
  TABLE(launches, struct launch_record, \
    REFERENCE(name, text, 0) \
    SPAN(calls, calls) \
    SPAN(after, edges)) \
  TABLE(edges, struct edge_record, \
    REFERENCE(launch, launches, 0)) \
  TABLE(calls, struct call_record, \
    REFERENCE(guard, expressions, 0) \
    REFERENCE(kernel, kernels, 0) \
    SPAN(pointers, pointers) \
    SPAN(sizes, sizes) \
    REFERENCE(blocks, expressions, 0) \
    INTEGER(threads, 1, 2147483647) \
    INTEGER(shared_bytes, 0, 2147483647) \
    INTEGER(cluster, 1, 2147483647) \
    SPAN(tensor_maps, tensor_maps) \
    INTEGER(siblings, 0, 63)) \
  TABLE(pointers, struct pointer_record, \
    REFERENCE(buffer, buffers, 0)) \
  TABLE(sizes, struct size_record, \
    REFERENCE(value, expressions, 0)) \
  TABLE(tensor_maps, struct tensor_map_record, \
    INTEGER(kind, 0, 1) \
    REFERENCE(buffer, buffers, 0) \
    REFERENCE(base, expressions, 0) \
    SPAN(axes, map_axes) \
    INTEGER(swizzle_bytes, 0, 128) \
    INTEGER(pixels, 0, 2147483647)) \
  TABLE(map_axes, struct map_axis_record, \
    REFERENCE(extent, expressions, 0) \
    REFERENCE(stride, expressions, 0) \
    INTEGER(box, 0, 2147483647) \
    INTEGER(step, 1, 2147483647) \
    INTEGER(lower_corner, -2147483647, 2147483647) \
    INTEGER(upper_corner, -2147483647, 2147483647)) \
  TABLE(loops, struct loop_record, \
    REFERENCE(counter, dimensions, 0) \
    REFERENCE(condition, expressions, 0) \
    REFERENCE(head, steps, 0) \
    REFERENCE(end, steps, 0) \
    INTEGER(ends_segments, 0, 1) \
    INTEGER(on_device, 0, 1)) \
  TABLE(carries, struct carry_record, \
    REFERENCE(dimension, dimensions, 0) \
    REFERENCE(next, expressions, 0)) \
  TABLE(works, struct work_record, \
    REFERENCE(operations, expressions, 0) \
    REFERENCE(bytes, expressions, 0)) \
  TABLE(entries, struct entry_record, \
    REFERENCE(name, text, 0)) \
  TABLE(failures, struct failure_record, \
    REFERENCE(message, text, 0)) \
  TABLE(defaults, struct fallback_record, \
    REFERENCE(file, files, 0) \
    SPAN(shape, extents)) \
  TABLE(extents, struct extent_record, \
    INTEGER(value, 0, INT64_MAX)) \
  TABLE(stretches, struct stretch_record, \
    REFERENCE(axis, axes, 0) \
    INTEGER(group, 0, INT64_MAX)) \
  TABLE(squeezes, struct squeeze_record, \
    REFERENCE(axis, axes, 0))
