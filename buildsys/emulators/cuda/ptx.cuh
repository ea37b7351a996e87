// include/ptx.cuh for the host: the same names, each with a model of its instruction.
#pragma once
#include "machine.h"

#define MEMBER inline
#define DEVICE static MEMBER
#define KERNEL(threads, blocks_per_sm) static void
#define GRID_CONSTANT const

// A pointer that fails on an access outside its allocation, and on one made while earlier kernels may be running.
template <class T, bool CONSTANT> struct Checked {
  T* pointer;

  T& operator[](int64_t index) const {
    static emulator::Span span;
    const char* base = (const char*)pointer;
    if (!CONSTANT) emulator::require_earlier_kernels();
    if (launch_changed() || base < span.begin || base >= span.end) span = emulator::allocation_of(base);
    const char* element = (const char*)(pointer + index);
    if (element < base || element + sizeof(T) > span.end) emulator::fail("element %ld of a parameter is out of bounds", index);
    return pointer[index];
  }

  // Allocations come and go between launches, so what is remembered holds for one.
  static bool launch_changed() {
    static uint64_t launch;
    const bool changed = launch != emulator::here.launch;
    launch = emulator::here.launch;
    return changed;
  }
};
template <class T> using Global = Checked<T, false>;
template <class T> using Constant = Checked<const T, true>;

template <int BYTES> DEVICE void copy_vector(void* to, const void* from) {
  if ((uint64_t(to) | uint64_t(from)) % BYTES) emulator::fail("a vector of %d bytes is misaligned", BYTES);
  __builtin_memcpy(to, from, BYTES);
}
DEVICE void copy_constant(void* to, const void* from) { copy_vector<16>(to, from); }
template <class T, bool CONSTANT> DEVICE T* address_of(Checked<T, CONSTANT> parameter) { return parameter.pointer; }
DEVICE void prefetch_line(const void*) {}

DEVICE int thread_index() { return emulator::here.thread; }
DEVICE int block_index() { return emulator::here.block; }
DEVICE int block_count() { return emulator::here.blocks; }
DEVICE int member_index() { return emulator::here.member; }
DEVICE int core_index() { return 0; }  // Blocks run one cluster after another.
DEVICE int64_t nanoseconds() { return ++emulator::here.ticks; }
DEVICE void pause(int nanoseconds) { emulator::here.ticks += nanoseconds; }
DEVICE void raise_to(int64_t* place, int64_t value) { *place = *place < value ? value : *place; }
using emulator::shared_memory;
DEVICE uint32_t shared_base() { return emulator::SHARED_BASE; }

#define MATH(name) __builtin_##name

DEVICE float widen(Half x) { return emulator::widen_half(x.bits); }
DEVICE float widen(BFloat x) { return __builtin_bit_cast(float, uint32_t(x.bits) << 16); }
constexpr bool is_bfloat(Half) { return false; }
constexpr bool is_bfloat(BFloat) { return true; }
template <class T> DEVICE T narrow(float x) { return {is_bfloat(T{}) ? emulator::narrow_bfloat(x) : emulator::narrow_half(x)}; }
template <class T> DEVICE uint32_t narrow_pair(float low, float high) { return narrow<T>(low).bits | uint32_t(narrow<T>(high).bits) << 16; }
template <class T> DEVICE float half_of(uint32_t pair, int which) { return widen(T{uint16_t(pair >> 16 * which)}); }
template <class T> DEVICE uint32_t subtract_pairs(T, uint32_t a, uint32_t b) {
  return narrow_pair<T>(half_of<T>(a, 0) - half_of<T>(b, 0), half_of<T>(a, 1) - half_of<T>(b, 1));
}
template <class T> DEVICE uint32_t multiply_pairs(T, uint32_t a, uint32_t b) {
  return narrow_pair<T>(half_of<T>(a, 0) * half_of<T>(b, 0), half_of<T>(a, 1) * half_of<T>(b, 1));
}

DEVICE uint32_t repeat_half(uint32_t x, bool upper) { return (upper ? x >> 16 : x & 0xFFFF) * 0x10001; }
DEVICE uint32_t mask_and_set(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t((uint64_t(high) << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
DEVICE uint8_t saturate(float x) { return x >= 255 ? 255 : x > 0 ? uint8_t(x) : 0; }
DEVICE uint32_t saturate_four(const float* x) { return saturate(x[0]) | saturate(x[1]) << 8 | saturate(x[2]) << 16 | uint32_t(saturate(x[3])) << 24; }
DEVICE uint32_t to_fp8_four(const float* x) {
  return emulator::narrow_fp8(x[0]) | emulator::narrow_fp8(x[1]) << 8 | emulator::narrow_fp8(x[2]) << 16 | emulator::narrow_fp8(x[3]) << 24;
}
template <class T> DEVICE uint32_t widen_fp8_pair(T, uint16_t codes) { return narrow_pair<T>(emulator::widen_fp8(codes), emulator::widen_fp8(codes >> 8)); }

DEVICE float flush_tiny(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
DEVICE float quick_exp2(float x) { return flush_tiny(__builtin_exp2f(x)); }
DEVICE float quick_reciprocal(float x) { return flush_tiny(1 / flush_tiny(x)); }
DEVICE float quick_sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE float quick_divide(float a, float b) { return a / b; }
DEVICE float quick_tanh(float x) { return __builtin_tanhf(x); }
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }

DEVICE uint32_t shuffle_xor(uint32_t value, int distance) {
  return emulator::gather_warp({{value}})[(thread_index() ^ distance) % 32].words[0];
}
DEVICE uint32_t shuffle_from(uint32_t value, int lane) { return emulator::gather_warp({{value}})[lane % 32].words[0]; }
DEVICE bool elect_one() { return emulator::gather_warp({}), thread_index() % 32 == 0; }
DEVICE void sync_warp() { emulator::gather_warp({}); }
#define TABLE static const
DEVICE int32_t take_ticket(int32_t* counter) { return (*counter)++; }
DEVICE int32_t read_count(const int32_t* counter) { return emulator::let_others_run(true), *counter; }
DEVICE void replace_if(int32_t* counter, int32_t old, int32_t count) { *counter = *counter == old ? count : *counter; }
template <int BYTES> DEVICE void post_word(Bytes<BYTES>* to, Bytes<BYTES> word) { copy_vector<BYTES>(to, &word); }
DEVICE Bytes<16> read_word(const Bytes<16>* from) { return emulator::let_others_run(false), *from; }
DEVICE void count_one(int32_t* counter) { ++*counter; }
DEVICE void publish_writes() {}
using emulator::await_count;

DEVICE void sync_block() { emulator::named_barrier(0, 0, true); }
DEVICE void sync_threads(int name, int threads) { emulator::named_barrier(name, threads, true); }
DEVICE void arrive_threads(int name, int threads) { emulator::named_barrier(name, threads, false); }
DEVICE void store_shared(uint32_t to, Bytes<16> value) { __builtin_memcpy(emulator::shared_bytes(to, 16), &value, 16); }

using emulator::wait_for_earlier_kernels;
DEVICE void start_later_kernels() {}
DEVICE void set_condition(uint64_t handle, bool value) { *(bool*)handle = value; }

using emulator::copy_async;
template <class Tensor> DEVICE void copy_async(uint32_t to, Tensor tensor, int64_t index, bool valid) {
  copy_async(to, valid ? &tensor[index] : nullptr, valid);
}
using emulator::copy_commit;
template <int PENDING> DEVICE void copy_wait() { emulator::copy_wait(PENDING); }
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) { emulator::load_matrices(to, row, false); }
DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) { emulator::load_matrices(to, row, true); }
template <class T> DEVICE void warp_multiply(T type, float* d, const uint32_t (&a)[4], const uint32_t* b) {
  emulator::warp_multiply(is_bfloat(type), d, a, b);
}
DEVICE void warp_multiply(float, float* d, const uint32_t (&a)[4], const uint32_t* b) { emulator::warp_multiply_tf32(d, a, b); }
DEVICE void warp_multiply(Float8, float* d, const uint32_t (&a)[4], const uint32_t* b) { emulator::warp_multiply_fp8(d, a, b); }
DEVICE void warp_multiply(int8_t, int32_t* d, const uint32_t (&a)[4], const uint32_t* b) { emulator::warp_multiply_int8(d, a, b); }

using emulator::barrier_init;
using emulator::barrier_test;
using emulator::barrier_wait;
using emulator::cluster_arrive;
using emulator::cluster_wait;
DEVICE void publish_barriers() {}
DEVICE void barrier_arrive(uint32_t barrier) { emulator::barrier_arrive(emulator::OWN_BLOCK, barrier, 0); }
DEVICE void barrier_arrive_in(int rank, uint32_t barrier) { emulator::barrier_arrive(rank, barrier, 0); }
DEVICE void barrier_expect(uint32_t barrier, int bytes) { emulator::barrier_arrive(emulator::OWN_BLOCK, barrier, bytes); }
DEVICE void send_two(int rank, uint32_t to, uint32_t barrier, const void* values) { emulator::send(rank, to, barrier, values, 8); }
DEVICE void send_four(int rank, uint32_t to, uint32_t barrier, const void* values) { emulator::send(rank, to, barrier, values, 16); }

DEVICE void publish_shared() {}
using emulator::stream_bytes;
DEVICE void prefetch_bytes(const void*, int) {}
DEVICE void prefetch_tensor_map(const TensorMap&) {}
DEVICE const TensorMap& readable(const TensorMap& map) { return emulator::require_earlier_kernels(), map; }
DEVICE const TensorMap& readable(const ConstantTensorMap& map) { return map; }
template <class Map, int RANK> DEVICE void tma_load(uint32_t to, uint32_t barrier, const Map& map, const int (&at)[RANK]) {
  emulator::load_tensor(to, barrier, readable(map), RANK, at, nullptr, 0);
}
template <class Map, int RANK> DEVICE void tma_stream(uint32_t to, uint32_t barrier, const Map& map, const int (&at)[RANK]) {
  tma_load(to, barrier, map, at);
}
template <class Map, int RANK>
DEVICE void tma_load_multicast(uint32_t to, uint32_t barrier, const Map& map, const int (&at)[RANK], uint16_t blocks) {
  emulator::load_tensor(to, barrier, readable(map), RANK, at, nullptr, blocks);
}
template <int RANK> DEVICE void tma_store(const TensorMap& map, const int (&at)[RANK], uint32_t from) {
  emulator::store_tensor(from, readable(map), RANK, at);
}
template <int PENDING> DEVICE void tma_store_wait() { emulator::tma_store_wait(PENDING); }
template <int RANK> DEVICE void tma_prefetch(const TensorMap&, const int (&)[RANK]) {}
template <class Map, int RANK>
DEVICE void tma_load_im2col(uint32_t to, uint32_t barrier, const Map& map, const int (&at)[RANK], const int (&tap)[RANK - 2]) {
  emulator::load_tensor(to, barrier, readable(map), RANK, at, tap, 0);
}

template <int COUNT> DEVICE void grow_registers() {}
template <int COUNT> DEVICE void shrink_registers() {}
using emulator::multiply_begin;
using emulator::multiply_commit;
template <int PENDING> DEVICE void multiply_wait() { emulator::multiply_wait(PENDING); }
DEVICE void pin(float&) {}
DEVICE void pin(int32_t&) {}
DEVICE void pin(uint32_t&) {}
constexpr emulator::Operands floats(Float8) { return emulator::Operands::FP8; }
constexpr emulator::Operands floats(float) { return emulator::Operands::TF32; }
template <class T> constexpr emulator::Operands floats(T type) { return is_bfloat(type) ? emulator::Operands::BF16 : emulator::Operands::FP16; }
template <int COUNT> DEVICE void multiply(int8_t, int32_t (&d)[COUNT], uint64_t a, uint64_t b) {
  emulator::multiply({emulator::Operands::INT8, true, 2 * COUNT, d, nullptr, a, b});
}
template <class T, int COUNT> DEVICE void multiply(T type, float (&d)[COUNT], uint64_t a, uint64_t b) {
  emulator::multiply({floats(type), true, 2 * COUNT, d, nullptr, a, b});
}
template <class T, int COUNT> DEVICE void multiply(T type, float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b) {
  emulator::multiply({floats(type), true, 2 * COUNT, d, a, 0, b, true});
}
template <class T, int COUNT> DEVICE void multiply_k_major(T type, float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b) {
  emulator::multiply({floats(type), true, 2 * COUNT, d, a, 0, b});
}
template <class T, int COUNT> DEVICE void multiply_afresh(T type, float (&d)[COUNT], uint64_t a, uint64_t b) {
  emulator::multiply({floats(type), false, 2 * COUNT, d, nullptr, a, b});
}

// Makes a kernel known to the stand-in driver.
template <auto FUNCTION, class... Parameters> DEVICE const emulator::Entry* export_kernel(const char* name, void (*)(Parameters...)) {
  static const int sizes[] = {sizeof(Parameters)...};
  static emulator::Entry entry = {name, [](void* const* arguments) {
    // Braces evaluate in order, which a call's arguments need not.
    struct Call { Call(const Parameters&... values) { FUNCTION(values...); } };
    Call{*(const Parameters*)*arguments++...};
  }, sizeof...(Parameters), sizes, nullptr};
  return emulator::enrol(&entry);
}
#define EXPORT_KERNEL(name) static const emulator::Entry* const exported = export_kernel<name>(#name, name);
