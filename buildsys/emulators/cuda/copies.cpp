// cp.async and TMA. Each copy completes as late as it may, and one into shared memory poisons its destination at once,
// so that both a read that comes too early and a buffer that is refilled too early give wrong results.
#include <array>

#include "state.h"

namespace emulator {

namespace {

using Position = std::array<int, 5>;

int rows_of(const MapContents& map) {
  if (map.is_im2col) return map.box[1];
  int rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
  return rows;
}

// Moves to the next row: through the box, or, for patches, through the pixels between the corners and on to the next image.
void advance(const MapContents& map, const Position& start, Position& at) {
  for (int axis = 1; axis < map.rank; ++axis) {
    at[axis] += map.steps[axis];
    if (axis == map.rank - 1) return;
    if (at[axis] < (map.is_im2col ? int(map.extents[axis]) + map.upper[axis - 1] : start[axis] + map.box[axis])) return;
    at[axis] = map.is_im2col ? map.lower[axis - 1] : start[axis];
  }
}

bool is_ragged(const MapContents& map) { return !map.is_im2col && map.rank > 2 && map.strides[1] == map.strides[2]; }

void copy_box(const MapContents& map, const Position& start, const Position& tap, uint8_t* tile, uint32_t address, bool inward) {
  const int row_bytes = map.box[0] * map.element_bytes;
  const int64_t first = int64_t(start[0]) * map.element_bytes, end = int64_t(map.extents[0]) * map.element_bytes;
  // The map of a ragged axis starts before its tensor, so the first row that is read tells which that is.
  Span allocation = {};
  Position at = start;
  for (int row = 0, rows = rows_of(map); row < rows; ++row, advance(map, start, at)) {
    const char* source = map.base;
    bool inside = true;
    for (int axis = 1; axis < map.rank; ++axis) {
      inside &= uint32_t(at[axis] + tap[axis]) < map.extents[axis];
      source += int64_t(at[axis] + tap[axis]) * int64_t(map.strides[axis]);
    }
    for (int offset = 0; offset < row_bytes; offset += 16) {
      uint8_t* unit = tile + int(swizzled(address + row * row_bytes + offset, map.swizzle) - address);
      const int64_t from = first + offset, valid = inside && from >= 0 ? std::min<int64_t>(16, end - from) : 0;
      if (inward) memset(unit, 0, 16);
      if (valid <= 0) continue;
      if (!allocation.end) allocation = allocation_of(is_ragged(map) ? source + from : map.base);
      if (source + from + valid > allocation.end) fail("a tensor map reaches out of bounds");
      inward ? memcpy(unit, source + from, valid) : memcpy(const_cast<char*>(source) + from, unit, valid);
    }
  }
}

MapContents opened(const TensorMap& opaque, int rank, const int* at, bool is_im2col) {
  MapContents map;
  memcpy(&map, &opaque, sizeof map);
  if (rank != map.rank || is_im2col != bool(map.is_im2col)) fail("a copy does not fit its tensor map");
  if (at[0] * map.element_bytes % 16) fail("a box starts at element %d, which is not on a 16-byte boundary", at[0]);
  return map;
}

int bytes_of(const MapContents& map) { return rows_of(map) * map.box[0] * map.element_bytes; }
uint8_t* box_in(Block& block, uint32_t address, const MapContents& map) {
  return bytes_in(block, address, bytes_of(map), map.swizzle ? 8 * map.swizzle : 128);
}

}  // namespace

void load_tensor(uint32_t to, uint32_t barrier, const TensorMap& opaque, int rank, const int* at, const int* tap, int blocks) {
  const MapContents map = opened(opaque, rank, at, tap);
  Position start{}, shift{};
  std::copy(at, at + rank, start.begin());
  for (int axis = 1; tap && axis < rank - 1; ++axis) {
    shift[axis] = tap[axis - 1];
    if (at[axis] < map.lower[axis - 1] || at[axis] >= int(map.extents[axis]) + map.upper[axis - 1])
      fail("patches start outside the corners of their tensor map");
  }
  const int bytes = bytes_of(map);
  for (int target = blocks ? 0 : OWN_BLOCK; target == OWN_BLOCK || blocks >> target; ++target) {
    if (target != OWN_BLOCK && !(blocks >> target & 1)) continue;
    Block& block = block_of(target);
    uint8_t* destination = box_in(block, to, map);
    memset(destination, 0xFF, bytes);
    cluster.transfers.push_back({&block, barrier, bytes, [=] { copy_box(map, start, shift, destination, to, true); }});
  }
}

void stream_bytes(uint32_t to, uint32_t barrier, const void* from, int bytes) {
  if ((uint64_t(from) | bytes) % 16 || bytes <= 0) fail("a bulk copy of %d bytes is empty or misaligned", bytes);
  if ((const char*)from + bytes > allocation_of(from).end) fail("a bulk copy reaches out of bounds");
  uint8_t* destination = bytes_in(*current->block, to, bytes, 16);
  memset(destination, 0xFF, bytes);
  cluster.transfers.push_back({current->block, barrier, bytes, [=] { memcpy(destination, from, bytes); }});
}

void store_tensor(uint32_t from, const TensorMap& opaque, int rank, const int* at) {
  const MapContents map = opened(opaque, rank, at, false);
  Position start{};
  std::copy(at, at + rank, start.begin());
  uint8_t* source = box_in(*current->block, from, map);
  current->stores.push_back([=] { copy_box(map, start, {}, source, from, false); });
}

void tma_store_wait(int pending) {
  for (auto& stores = current->stores; int(stores.size()) > pending; stores.erase(stores.begin())) stores.front()();
}

void send(int rank, uint32_t to, uint32_t barrier, const void* data, int bytes) {
  Block& block = block_of(rank);
  uint8_t* destination = bytes_in(block, to, bytes, bytes);
  Bytes<16> value;
  memcpy(&value, data, bytes);
  memset(destination, 0xFF, bytes);
  cluster.transfers.push_back({&block, barrier, bytes, [=] { memcpy(destination, &value, bytes); }});
}

void copy_async(uint32_t to, const void* from, bool valid) {
  if (valid && uint64_t(from) % 16) fail("an asynchronous copy's source is misaligned");
  current->copies.push_back({shared_bytes(to, 16), valid ? from : nullptr, current->copy_groups});
  memset(current->copies.back().to, 0xFF, 16);
}

void copy_commit() { ++current->copy_groups; }

void copy_wait(int pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->copy_groups - pending; ++copy)
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
