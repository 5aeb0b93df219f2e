// Holds a microkernel against plain arithmetic, on operands of which half are extreme, at odd sizes.
// All sums are whole numbers that a float holds, so each must be exact.

enum { CHECKED_ROWS = 40, CHECKED_COLUMNS = 64, CHECKED_DEPTH = 640 };
static int checked_a[CHECKED_ROWS][CHECKED_DEPTH], checked_b[CHECKED_DEPTH][CHECKED_COLUMNS];

static int drawn(unsigned *state, int low, int high) {
  *state = *state * 1664525 + 1013904223;
  return *state >> 30 == 0 ? low : *state >> 30 == 1 ? high : low + (*state >> 8 & 0xffff) % (high - low + 1);
}

static int plain_sum(Int i, Int j, Int depth) {
  int sum = 0;
  EACH_ROW(k, depth) sum += checked_a[i][k] * checked_b[k][j];
  return sum;
}

#if $is_integer
static int mistakes_at(Int rows, Int columns, Int words, int has_nibbles, unsigned *state) {
  static ${microkernel}_Operand a[CHECKED_ROWS][CHECKED_DEPTH];
  static I8 b[CHECKED_COLUMNS / PANEL][CHECKED_DEPTH / 4][PANEL][4];
  has_nibbles &= !$is_matrix_unit, words = ceil_div(words, 2 << has_nibbles);
  const Int depth = 4 * words << has_nibbles, top = has_nibbles ? 8 : 128;
  EACH_ROW(k, depth) {
    EACH_ROW(i, CHECKED_ROWS) a[i][k] = drawn(state, 0, 255), checked_a[i][k] = a[i][k] - 128 * $shifts_operand;
    EACH_ROW(j, CHECKED_COLUMNS) {
      const int value = drawn(state, -top, top - 1);
      I8 *byte = &b[j / PANEL][k / 4 >> has_nibbles][j % PANEL][k % 4];
      *byte = !has_nibbles ? value : k / 4 % 2 ? *byte | value * 16 : value & 15;
      checked_b[k][j] = has_nibbles ? value * 16 : value;
    }
  }
  ints sums[$rows][$is_matrix_unit ? 2 : $widest] = {{{0}}};
#if $is_matrix_unit
  configure_matrix_unit();
  multiply_square(sums, (const char *)a, sizeof a[0], (Panels){(const char *)b, LINE, sizeof b[0], 0, 2}, words, 0);
  MATRIX_RELEASE();
#else
  const ${microkernel}_Operand *starts[$rows];
  EACH_ROW(i, $rows) starts[i] = a[i];
  if (has_nibbles) ${microkernel}_add_tile(sums, starts, 0, b[0][0][0], sizeof b[0], words, 0, 0, $rows, $vectors, 1);
  else ${microkernel}_add_tile(sums, starts, 0, b[0][0][0], sizeof b[0], words, 0, 0, $rows, $vectors, 0);
#endif
  int mistakes = 0;
  EACH_ROW(i, $rows) EACH_ROW(j, $vectors * WIDTH) mistakes += sums[i][j / WIDTH][j % WIDTH] != plain_sum(i, j, depth);
  return mistakes;
}
#else
// Stores element `k` of a run, which is a float or, in pairs, the upper half of one.
static void put(float *run, Int k, Int word_step, int in_pairs, float value) {
  unsigned word;
  __builtin_memcpy(&word, &value, 4);
  const Half half = word >> 16;
  if (in_pairs) __builtin_memcpy((char *)(run + k / 2 * word_step) + k % 2 * 2, &half, 2);
  else run[k * word_step] = value;
}

static int mistakes_at(Int rows, Int columns, Int words, int adds, unsigned *state) {
  static float a[CHECKED_ROWS][CHECKED_DEPTH], b[CHECKED_COLUMNS / PANEL][CHECKED_DEPTH][PANEL];
  static float c[CHECKED_ROWS][CHECKED_COLUMNS];
  const Int depth = words << $b_has_pairs;
  EACH_ROW(k, depth) {
    EACH_ROW(i, rows) put(a[i], k, 1, $a_has_pairs, checked_a[i][k] = drawn(state, -128, 127));
    EACH_ROW(j, CHECKED_COLUMNS) put(&b[j / PANEL][0][j % PANEL], k, PANEL, $b_has_pairs, checked_b[k][j] = drawn(state, -128, 127));
  }
  EACH_ROW(i, rows) EACH_ROW(j, CHECKED_COLUMNS) c[i][j] = i - j;
  ${microkernel}_multiply(&(Product){
    .rows = rows, .columns = columns, .depth = words, .a = a[0], .a_row = CHECKED_DEPTH,
    .a_step = 1 + $b_has_pairs - $a_has_pairs, .b = b[0][0], .b_panel = CHECKED_DEPTH * PANEL, .b_step = PANEL,
    .c = c[0], .c_row = CHECKED_COLUMNS, .adds = adds,
  });
  int mistakes = 0;
  EACH_ROW(i, rows) EACH_ROW(j, columns) mistakes += c[i][j] != plain_sum(i, j, depth) + adds * (i - j);
  return mistakes;
}
#endif

// Returns how many sums were wrong in this many products.
int KERNEL(int products) {
  static const int words[] = {0, 1, 2, 7, 16, 33, 257, 319};
  unsigned state = 1;
  int mistakes = 0;
  EACH_ROW(n, products)
    mistakes += mistakes_at(1 + n * 7 % CHECKED_ROWS, 1 + n * 29 % CHECKED_COLUMNS, words[n % 8], n / 8 % 2, &state);
  return mistakes;
}
