// A few rows times a transposed matrix, as when a language model makes one token. The time goes into reading that
// matrix, so it is read once and in order, and never turned.

static void KERNEL_few_rows(const Call *call, Int task, float *a) {
  enum { TOGETHER = 4 };
  float *b = a + $most_rows * $step, *sums = b + TOGETHER * $step;
  const Range columns = clipped(task * $block_columns, $block_columns, $columns);
  if ($depth % PANEL) fill(a, 0, 1, sums - a, 0);
  KERNEL_read0(call, a, $step, 0, 1, $rows, 0, $depth);
  for (Int first = 0; first < columns.count; first += TOGETHER) {
    KERNEL_read1(call, b, $step, columns.start + first, 1, least(TOGETHER, columns.count - first), 0, $depth);
    EACH_ROW(i, $rows) {
      vec dots[TOGETHER] = {{0}};
      EACH_WHOLE_VECTOR($depth,
        UNROLLED for (int n = 0; n < TOGETHER; n++)
          dots[n] = multiply_add(load(a + i * $step + j, WIDTH), load(b + n * $step + j, WIDTH), dots[n]);
      )
      UNROLLED for (int n = 0; n < TOGETHER; n++) {
        FOLD(dots[n], add)
        sums[i * $block_columns + first + n] = dots[n][0];
      }
    }
  }
  KERNEL_write(call, 0, sums, $block_columns, 0, 1, $rows, columns.start, columns.count);
}

void KERNEL(const Call *call) {
  if ($rows <= $most_rows) KERNEL_run(call, KERNEL_few_rows, 1, ceil_div($columns, $block_columns));
  else $otherwise;
}
