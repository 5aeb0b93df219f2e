// A whole product of bfloat16 pairs in the matrix unit, a square of sums at a time.

static void ${microkernel}_multiply(const Product *p) {
  enum { ROW = DEPTH_BLOCK + PANEL };
  float a[SQUARE * ROW] __attribute__((aligned(64)));
  vec sums[SQUARE][2] __attribute__((aligned(64)));
  if (!p->depth && !p->adds) fill(p->c, p->c_row, p->rows, p->columns, 0);
  configure_matrix_unit();
  const Int squares = ceil_div(p->rows, SQUARE) * ceil_div(p->columns, SQUARE) * ceil_div(p->depth, DEPTH_BLOCK);
  const Int lines_at_once = p->ahead && squares ? ceil_div(p->ahead->lines, squares) : 0;
  for (Int first = 0; first < p->rows; first += SQUARE)
    for (Int k = 0; k < p->depth; k += DEPTH_BLOCK) {
      const Int rows = least(SQUARE, p->rows - first), words = least(DEPTH_BLOCK, p->depth - k);
      const float *from = p->a + first * p->a_row + k * p->a_step;
      Int a_row = p->a_row;
      // The unit loads whole registers of evenly spaced rows, so any other operand is copied first.
      if (p->a_rows || p->a_step != 1 || rows < SQUARE || words % MATRIX_ROWS) {
        if (words % MATRIX_ROWS) fill(a + words / MATRIX_ROWS * MATRIX_ROWS, ROW, rows, MATRIX_ROWS, 0);
        if (p->a_step != 1) transpose(a, ROW, from, p->a_step, words, rows);
        else EACH_ROW(i, rows) {
          const float *row = p->a_rows ? p->a + p->a_rows[first + i] + k : from + i * a_row;
          EACH_VECTOR(words, store(a + i * ROW + j, WIDTH, load(row + j, lanes));)
        }
        from = a, a_row = ROW;
      }
      for (Int j = 0; j < p->columns; j += SQUARE) {
        const Panels b = {(const char *)(p->b + j / PANEL * p->b_panel + k * p->b_step), 4 * p->b_step, 4 * p->b_panel,
                          p->next_b && !first ? 8 * p->b_panel : 0, least(2, ceil_div(p->columns - j, PANEL))};
        if (lines_at_once) prefetch(p->ahead, lines_at_once);
        multiply_square(sums, (const char *)from, 4 * a_row, b, words, 1);
        EACH_ROW(i, rows) EACH_ROW(panel, b.count) {
          float *c = p->c + (first + i) * p->c_row + j + panel * PANEL;
          store(c, WIDTH, p->adds || k ? load(c, WIDTH) + sums[i][panel] : sums[i][panel]);
        }
      }
    }
  MATRIX_RELEASE();
}
