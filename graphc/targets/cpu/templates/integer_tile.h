// A microkernel for integers. It adds the products of unsigned bytes `a` and signed bytes `b` to sums in registers.

typedef $first_type ${microkernel}_Operand;  // an element of `a`, as this microkernel reads it

// A word of `b` holds four steps of the depth for one column, or eight as nibbles. A nibble counts 16 times its value.
// With each word, it prefetches a line from each of the first `fetched` panels at `next_b`.
INLINE void ${microkernel}_add_tile(ints sums[][$widest], const ${microkernel}_Operand *const *a_rows, Int at,
                                    const I8 *b_words, const Int b_panel, const Int words, const I8 *next_b,
                                    const int fetched, const int rows, const int vectors, const int has_nibbles) {
  enum { PARTS = $part_count };
  _Pragma("GCC unroll 2") for (Int k = 0; k < words; k++) {
    UNROLLED for (int panel = 0; panel < fetched; panel++) __builtin_prefetch(next_b + panel * b_panel + k * LINE, 0, 2);
    UNROLLED for (int piece = 0; piece < (1 + has_nibbles) * PARTS; piece++) {
      const int part = piece % PARTS;
      ints row[$widest];
      UNROLLED for (int j = 0; j < vectors; j++) {
        ints b = (ints)(*(const word_bytes *)(b_words + j * WIDTH / PANEL * b_panel + k * LINE + j * WIDTH % PANEL * 4));
        if (has_nibbles) b = (ints)((bits)b << (piece < PARTS ? 4 : 0) & 0xf0f0f0f0);
        row[j] = $part;
      }
      UNROLLED for (int i = 0; i < rows; i++) {
        int word;
        __builtin_memcpy(&word, a_rows[i] + at + k * 4 * (1 + has_nibbles) + piece * 4 / PARTS, 4);
        const ints a = (ints){0} + word;
        UNROLLED for (int j = 0; j < vectors; j++) {
          const ints b = row[j];
          ints sum = sums[i][j];
          $step
          sums[i][j] = sum;
        }
      }
    }
  }
}
