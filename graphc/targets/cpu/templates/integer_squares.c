// The tiles of one strip, in the matrix unit. The windows lie evenly apart, with room for a whole last square.

#define KERNEL_begin() configure_matrix_unit()
#define KERNEL_end() MATRIX_RELEASE()

INLINE void KERNEL_strip(const Call *shared_call, const KERNEL_Strip *strip, const U8 *zero_points, Int rows,
                         Prefetches *ahead, Int lines_at_once, const int columns) {
  WITH_OWN_ARGUMENTS(call, shared_call, $argument_count)
  ints sums[SQUARE][2] __attribute__((aligned(64))), offsets[2] = {{0}};
  Panels filters = {(const char *)strip->filters, LINE, $panel_bytes, 0, ceil_div(columns, PANEL)};
  if (zero_points[0]) {  // its share of the sums is the product of rows that hold nothing else
    multiply_square(sums, (const char *)zero_points, 0, filters, $runs * $run_words, 0);
    offsets[0] = sums[0][0], offsets[1] = sums[0][1];
  }
  ROLLED for (Int first = 0, tile = 0; first < rows; first += SQUARE, tile++) {
    if ($prefetches) prefetch(ahead, lines_at_once);
    filters.next = $streams && tile < 2 ? (2 + tile) * $panel_bytes : 0;
    multiply_square(sums, (const char *)strip->windows + first * $window_step, $window_step, filters, $runs * $run_words, 0);
    EACH_ROW(i, least(SQUARE, rows - first)) UNROLLED for (int j = 0; j * WIDTH < columns; j++) {
      const int lanes = least(WIDTH, columns - j * WIDTH);
      ints sum = sums[i][j] - offsets[j];
      if ($has_filter_zero_points)
        sum -= (ints)load_words($filter_zero_points + strip->column + j * WIDTH, lanes) * strip->totals[first + i];
      KERNEL_put(call, strip, first + i, j * WIDTH, lanes, as_floats(sum));
    }
  }
}
