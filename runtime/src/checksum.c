// CRC-32 as zip uses it, and SHA-256.
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "support.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// crc_table[n][b] is the remainder of the byte b followed by n zero bytes.
static uint32_t crc_table[8][256];

static void fill_crc_table(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int zeros = 0; zeros < 8; zeros++) {
      for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
      crc_table[zeros][byte] = crc;
    }
  }
}

static uint32_t crc_by_table(uint32_t crc, const uint8_t* data, size_t bytes) {
  for (; bytes >= 8; data += 8, bytes -= 8) {
    uint64_t word;
    memcpy(&word, data, 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) crc ^= crc_table[7 - i][word >> 8 * i & 0xff];
  }
  for (; bytes; bytes--) crc = crc >> 8 ^ crc_table[0][(crc ^ *data++) & 0xff];
  return crc;
}

#ifdef __x86_64__
// Checking the weights is much of a load. Carry-less multiplies fold each 64 bytes onto the next 64 and keep the
// remainder, so the table sees only the last ones.
#define FOLDING_POWERS _mm_set_epi64x(0x1c6e41596, 0x154442bd4)  // x^(512-32) and x^(512+32), reduced and reflected

__attribute__((target("pclmul"))) static uint32_t crc_by_folding(uint32_t crc, const uint8_t* data, size_t blocks) {
  const __m128i powers = FOLDING_POWERS;
  __m128i lanes[4];
  memcpy(lanes, data, sizeof lanes);
  lanes[0] ^= _mm_cvtsi32_si128((int)crc);
  for (size_t block = 1; block < blocks; block++) {
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++) {
      __m128i next = _mm_loadu_si128((const __m128i_u*)(data + 64 * block + 16 * i));
      lanes[i] = _mm_clmulepi64_si128(lanes[i], powers, 0x00) ^ _mm_clmulepi64_si128(lanes[i], powers, 0x11) ^ next;
    }
  }
  return crc_by_table(0, (const uint8_t*)lanes, sizeof lanes);
}

__attribute__((target("avx2,vpclmulqdq"))) static uint32_t crc_by_wide_folding(uint32_t crc, const uint8_t* data,
                                                                               size_t blocks) {
  const __m256i powers = _mm256_broadcastsi128_si256(FOLDING_POWERS);
  const __m256i_u* at = (const __m256i_u*)data;
  __m256i low = at[0] ^ _mm256_set_epi64x(0, 0, 0, crc), high = at[1];
  for (size_t i = 2; i < 2 * blocks; i += 2) {
    low = _mm256_clmulepi64_epi128(low, powers, 0x00) ^ _mm256_clmulepi64_epi128(low, powers, 0x11) ^ at[i];
    high = _mm256_clmulepi64_epi128(high, powers, 0x00) ^ _mm256_clmulepi64_epi128(high, powers, 0x11) ^ at[i + 1];
  }
  const __m256i lanes[] = {low, high};
  return crc_by_table(0, (const uint8_t*)lanes, sizeof lanes);
}
#endif

uint32_t crc32_extend(uint32_t crc, const uint8_t* data, size_t bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, fill_crc_table);
#ifdef __x86_64__
  if (bytes >= 64 && __builtin_cpu_supports("pclmul")) {
    bool is_wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
    crc = ~(is_wide ? crc_by_wide_folding : crc_by_folding)(~crc, data, bytes / 64);
    data += bytes / 64 * 64, bytes %= 64;
  }
#endif
  return ~crc_by_table(~crc, data, bytes);
}

// The fractions of the square roots of the first 8 primes, and of the cube roots of the first 64.
static const uint32_t sha256_first_state[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t sha256_rounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void sha256_block(uint32_t state[8], const uint8_t* block) {
  uint32_t w[64];
  memcpy(w, block, 64);
  for (int i = 0; i < 16; i++) w[i] = __builtin_bswap32(w[i]);
  for (int i = 16; i < 64; i++) {
    uint32_t early = w[i - 15], late = w[i - 2];
    w[i] = w[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + w[i - 7] +
           (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 64; i++) {
    uint32_t first =
        h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + sha256_rounds[i] + w[i];
    uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t result[8] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; i++) state[i] += result[i];
}

struct sha256 sha256_start(void) {
  struct sha256 hash = {0};
  memcpy(hash.state, sha256_first_state, sizeof hash.state);
  return hash;
}

void sha256_add(struct sha256* hash, struct bytes piece) {
  size_t rest = piece.count % 64;
  for (size_t at = 0; at < piece.count - rest; at += 64) sha256_block(hash->state, piece.data + at);
  memcpy(hash->tail, piece.data + piece.count - rest, rest);
  hash->bytes += piece.count;
}

void sha256_finish(struct sha256* hash, char hexadecimal[65]) {
  size_t rest = hash->bytes % 64, tail_bytes = rest < 56 ? 64 : 128;
  hash->tail[rest] = 0x80;
  uint64_t bits = __builtin_bswap64(hash->bytes * 8);
  memcpy(hash->tail + tail_bytes - 8, &bits, 8);
  for (size_t at = 0; at < tail_bytes; at += 64) sha256_block(hash->state, hash->tail + at);
  for (int i = 0; i < 8; i++) snprintf(hexadecimal + 8 * i, 9, "%08x", hash->state[i]);
}
