// The types that kernels share with both versions of ptx.cuh.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;

// fp16 and bf16 are storage types: `widen` and `narrow` are all that can be done with them.
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
// E4M3 is stored as plain bytes. This only chooses the tensor cores' instruction.
struct Float8 {};

// What one load or store instruction moves.
template <int BYTES> struct alignas(BYTES) Bytes { uint32_t words[BYTES / 4]; };
template <> struct alignas(2) Bytes<2> { uint16_t word; };
template <> struct Bytes<1> { uint8_t word; };

// A TMA descriptor, the driver's CUtensorMap. A constant one describes weights.
struct alignas(64) TensorMap { uint64_t opaque[16]; };
struct ConstantTensorMap : TensorMap {};
