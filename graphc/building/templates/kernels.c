// What the library's core takes from the kernels of one set of instructions.

typedef uint64_t longs __attribute__((vector_size(4 * WIDTH), aligned(8)));

// Sums a part of the weights, in words of 8 bytes that are mixed with their places. `weights_file.py` does the same.
static uint64_t checksum(const char *weights, Int start, Int end) {
  longs total = {0}, key;
  for (int lane = 0; lane < WIDTH / 2; lane++) key[lane] = (start / 8 + lane) * ${key_step}ULL;
  for (Int at = start; at < end; at += sizeof total, key += WIDTH / 2 * ${key_step}ULL) {
    const longs x = *(const longs *)(weights + at) ^ key;
    total += (x & 0xffffffff) * (x >> 32) + (x << 32 | x >> 32);
  }
  uint64_t sum = 0;
  for (int lane = 0; lane < WIDTH / 2; lane++) sum += total[lane];
  return sum;
}

static void (*const functions[])(void) = {$functions};
HIDDEN const Kernels $symbol = {run_team, checksum, functions};
