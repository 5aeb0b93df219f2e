// SHA-256, as FIPS 180-4 defines it. Checkpoints carry it.

typedef struct {
  uint32_t state[8];
  unsigned char block[64];
  uint64_t bytes;
} Hash;

static const Hash NEW_HASH = {{$first_words}};
static const uint32_t ROUND_WORDS[64] = {
$round_words};

static uint32_t rotated(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void hash_block(uint32_t *state, const unsigned char *block) {
  uint32_t w[64], v[8];
  for (int i = 0; i < 16; i++, block += 4) w[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
  for (int i = 16; i < 64; i++) {
    const uint32_t far_back = w[i - 15], near_back = w[i - 2];
    w[i] = w[i - 16] + (rotated(far_back, 7) ^ rotated(far_back, 18) ^ far_back >> 3) + w[i - 7] +
           (rotated(near_back, 17) ^ rotated(near_back, 19) ^ near_back >> 10);
  }
  memcpy(v, state, sizeof v);
  for (int i = 0; i < 64; i++) {
    const uint32_t a = v[0], e = v[4];
    const uint32_t first =
        v[7] + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + ((e & v[5]) ^ (~e & v[6])) + ROUND_WORDS[i] + w[i];
    const uint32_t second = (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]));
    v[7] = v[6], v[6] = v[5], v[5] = e, v[4] = v[3] + first, v[3] = v[2], v[2] = v[1], v[1] = a, v[0] = first + second;
  }
  for (int i = 0; i < 8; i++) state[i] += v[i];
}

static void add_to_hash(Hash *hash, const char *from, Int bytes) {
  for (Int count; bytes; from += count, bytes -= count) {
    const Int filled = hash->bytes % 64;
    count = bytes < 64 - filled ? bytes : 64 - filled;
    memcpy(hash->block + filled, from, count);
    if ((hash->bytes += count) % 64 == 0) hash_block(hash->state, hash->block);
  }
}

// Writes the 64 hexadecimal digits, and a zero after them.
static void finish_hash(Hash *hash, char *digits) {
  const uint64_t bits = __builtin_bswap64(8 * hash->bytes);
  add_to_hash(hash, "\200", 1);
  while (hash->bytes % 64 != 56) add_to_hash(hash, "", 1);
  add_to_hash(hash, (const char *)&bits, 8);
  for (int i = 0; i < 64; i++) digits[i] = "0123456789abcdef"[hash->state[i / 8] >> (28 - i % 8 * 4) & 15];
  digits[64] = 0;
}
