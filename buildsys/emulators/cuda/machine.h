// The model of the GPU, as kernels see it. Each call acts for the thread whose fiber is running.
#pragma once
#include "types.cuh"

namespace emulator {

struct Place { int thread, block, blocks, member; uint64_t launch; int64_t ticks; };
extern Place here;

// Ends the launch with a message that names the kernel, the block and the thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

struct Span { const char *begin, *end; };
Span allocation_of(const void* pointer);  // empty if the driver did not hand it out
void wait_for_earlier_kernels();
void require_earlier_kernels();

uint8_t* shared_memory();
constexpr uint32_t SHARED_BASE = 1024;
uint8_t* shared_bytes(uint32_t address, int count);  // checks range and alignment

// Every lane of the warp hands in a value, and sees them all.
struct Slot { uint32_t words[6]; };
const Slot* gather_warp(const Slot& mine);
void named_barrier(int name, int threads, bool wait);  // the whole block if `threads` is 0
void let_others_run(bool admits);  // If it `admits`, another block starts, unless several are resident.
void await_count(const int32_t* counter, int32_t count);
void cluster_arrive();
void cluster_wait();

constexpr int OWN_BLOCK = -1;
void barrier_init(uint32_t barrier, int arrivals);
void barrier_arrive(int rank, uint32_t barrier, int expected_bytes);
void barrier_wait(uint32_t barrier, int parity);
bool barrier_test(uint32_t barrier, int parity);

void send(int rank, uint32_t to, uint32_t barrier, const void* data, int bytes);
void stream_bytes(uint32_t to, uint32_t barrier, const void* from, int bytes);
void load_tensor(uint32_t to, uint32_t barrier, const TensorMap& map, int rank, const int* at, const int* tap, int blocks);
void store_tensor(uint32_t from, const TensorMap& map, int rank, const int* at);
void tma_store_wait(int pending);
void copy_async(uint32_t to, const void* from, bool valid);
void copy_commit();
void copy_wait(int pending);

float widen_half(uint16_t bits);
uint16_t narrow_half(float value);
uint16_t narrow_bfloat(float value);
float widen_fp8(uint8_t bits);
uint32_t narrow_fp8(float value);

enum class Operands { FP16, BF16, TF32, INT8, FP8 };

struct Wgmma {
  Operands operands;
  bool accumulate;
  int columns;
  void* acc;  // int32_t for int8, else float
  const uint32_t* a_registers;  // null if `a` is a descriptor
  uint64_t a, b;
  bool b_is_n_major = false;
};
void load_matrices(uint32_t* to, uint32_t row, bool transposed);
void warp_multiply(bool is_bfloat, float* d, const uint32_t* a, const uint32_t* b);
void warp_multiply_tf32(float* d, const uint32_t* a, const uint32_t* b);
void warp_multiply_fp8(float* d, const uint32_t* a, const uint32_t* b);
void warp_multiply_int8(int32_t* d, const uint32_t* a, const uint32_t* b);
void multiply_begin();
void multiply(const Wgmma& wgmma);
void multiply_commit();
void multiply_wait(int pending);

// A kernel, as the driver calls it: with the address of each argument.
struct Entry {
  const char* name;
  void (*call)(void* const* arguments);
  int count;
  const int* sizes;
  const Entry* next;
};
const Entry* enrol(Entry* entry);

}  // namespace emulator
