// Products of bfloat16 take words of two numbers that follow each other in the depth, the first in the low half.
// These routines round floats to such words. Each may write over the floats that it reads.

#define PAIRED_ROWS 8  // that are read as floats at a time

#if WIDTH == 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif WIDTH == 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

// Returns a word for each lane, of that lane of both vectors.
INLINE vec paired_lanes(vec first, vec second) {
#ifdef __AVX512BF16__
#define BOTH(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19
  const word_halves order = {BOTH(0), BOTH(4), BOTH(8), BOTH(12)};
#undef BOTH
  __asm__("vcvtne2ps2bf16 %0, %1, %0\n vpermw %0, %2, %0" : "+&v"(first) : "v"(second), "v"(order));
  return first;
#else
  return (vec)((bits)round_to_bf16(first) >> 16 | (bits)round_to_bf16(second));
#endif
}

// Returns a word for each two neighbouring lanes of both vectors.
INLINE vec paired_neighbours(vec first, vec second) {
#ifdef __AVX512BF16__
  __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
#else
  return paired_lanes(SHUFFLE(first, second, EVEN_LANES), SHUFFLE(first, second, ODD_LANES));
#endif
}

// Pairs the neighbouring columns of each row. A last column that is alone gets a zero.
OUT_OF_LINE void pair_columns(float *to, Int to_step, const float *from, Int from_step, Int rows, Int columns) {
  EACH_ROW(i, rows) {
    const float *row = from + i * from_step;
    Int j = 0;
    ROLLED for (; j + 2 * WIDTH <= columns; j += 2 * WIDTH)
      store(to + i * to_step + j / 2, WIDTH, paired_neighbours(load(row + j, WIDTH), load(row + j + WIDTH, WIDTH)));
    if (j == columns) continue;
    const vec first = load(row + j, least(WIDTH, columns - j)), second = load(row + j + WIDTH, most(0, columns - j - WIDTH));
    store(to + i * to_step + j / 2, ceil_div(columns - j, 2), paired_neighbours(first, second));
  }
}

// Pairs each two neighbouring rows, up to a whole vector of columns. A last row that is alone gets zeros.
OUT_OF_LINE void pair_rows(float *to, Int to_step, const float *from, Int from_step, Int rows, Int columns) {
  ROLLED for (Int i = 0; i < rows; i += 2, to += to_step, from += 2 * from_step) {
    if (i + 1 < rows)
      EACH_WHOLE_VECTOR(columns, store(to + j, WIDTH, paired_lanes(load(from + j, WIDTH), load(from + from_step + j, WIDTH)));)
    else EACH_WHOLE_VECTOR(columns, store(to + j, WIDTH, paired_lanes(load(from + j, WIDTH), number(0)));)
  }
}

// Pairs the rows of a matrix that is stored in bfloat16, as `pair_rows` does those of floats.
OUT_OF_LINE void pair_stored_rows(float *to, Int to_step, const Half *from, Int from_step, Int rows, Int columns) {
  ROLLED for (Int i = 0; i < rows; i += 2, to += to_step, from += 2 * from_step)
    EACH_VECTOR(columns,
      const bits second = i + 1 < rows ? load_bits(from + from_step + j, lanes) << 16 : (bits){0};
      store(to + j, WIDTH, (vec)(load_bits(from + j, lanes) | second));
    )
}

// Rounds a product's `a` into `room`, which has its rows' distance, and makes the product read that.
INLINE void pair_a(Product *p, float *room) {
  if (p->a_step == 1) pair_columns(room, p->a_row, p->a, p->a_row, p->rows, p->depth);
  else pair_rows(room, p->a_step, p->a, p->a_step, p->depth, p->rows);
  p->a = room;
}

// Does the same with a `b` whose rows are whole.
INLINE void pair_b(Product *p, float *room) {
  pair_rows(room, p->b_step, p->b, p->b_step, p->depth, p->columns);
  p->b = room;
}

// Computes a product whose depth is counted in floats. If it `has_pairs`, both operands have been rounded to those.
INLINE void multiply(const Call *call, Product *p, const int has_pairs) {
  if (has_pairs) p->depth = ceil_div(p->depth, 2);
  (has_pairs ? call->runtime->multiply_pairs : call->runtime->multiply)(p);
}
