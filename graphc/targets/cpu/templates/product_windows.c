// Of the result's gradient and the windows of the image. The depth is the positions, and a row is a filter.

// Reads the gradient and the windows of these positions, a row for each.
INLINE void KERNEL_read_both(const Call *call, float *a, float *b, float *row, Range k, Range rows, Range columns) {
  const Image image = {KERNEL_read0, $height, $width, 0};
  const Range channels = {rows.start / $rows * $columns + columns.start, columns.count};
  KERNEL_read1(call, a, $a_step, k.start, 1, k.count, rows.start, rows.count);
  for (Int i = 0; i < k.count;) {
    const Segment s = segment_at(k.start + i, k.start + k.count, $result_height, $result_width);
    // With few channels, a row of the image is read once, and each window takes a run of it.
    ROLLED for (Int tap = 0; $by_runs && tap < $y_taps; tap++) {
      const Int y = s.y * $y_stride - $y_pad + tap * $y_dilation, run = $x_taps * $columns;
      fetch(call, image, row, $columns, s.n, y, s.x * $x_stride - $x_pad, 1, (s.count - 1) * $x_stride + $x_taps,
            channels);
      EACH_ROW(x, s.count)
        for (Int j = 0; j < run; j += WIDTH)  // the next run overwrites what is too much
          store(b + (i + x) * $b_step + tap * run + j, WIDTH, load(row + x * $x_stride * $columns + j, WIDTH));
    }
    ROLLED for (Int tap = 0; !$by_runs && tap < $y_taps * $x_taps; tap++) {
      const Int y = s.y * $y_stride - $y_pad + tap / $x_taps * $y_dilation;
      const Int x = s.x * $x_stride - $x_pad + tap % $x_taps * $x_dilation;
      fetch(call, image, b + i * $b_step + tap * columns.count, $b_step, s.n, y, x, $x_stride, s.count, channels);
    }
    i += s.count;
  }
}

INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  const Image image = {KERNEL_read0, $height, $width, 0};
  const Range channels = {rows.start / $rows * $columns + columns.start, columns.count};
  const Int window = $y_taps * $x_taps * columns.count;
  float *b = a + $held_depth * $a_step, *row = b + $held_depth * $b_step;
  fill(row, 0, 1, $row_floats, 0);
  if (window % WIDTH) fill(b + window / WIDTH * WIDTH, $b_step, $held_depth, WIDTH, 0);
  for (Int done = 0; done < depth.count; done += $block_depth) {
    const Range k = clipped(depth.start + done, $block_depth, depth.start + depth.count);
    for (Int i = 0; i < k.count; i += $read_depth) {
      const Range part = clipped(k.start + i, $read_depth, k.start + k.count);
      float *to_a = a + i / 2 * $a_step, *to_b = b + i / 2 * $b_step;  // only pairs are read in several parts
      KERNEL_read_both(call, to_a, to_b, row, part, rows, columns);
      if ($has_pairs) pair_rows(to_a, $a_step, to_a, $a_step, part.count, rows.count);
      if ($has_pairs) pair_rows(to_b, $b_step, to_b, $b_step, part.count, window);
    }
    const Range next = clipped(k.start + k.count, $block_depth, depth.start + depth.count);
    Prefetches ahead;
    start_prefetches(&ahead, rows.count * window * k.count >> $has_pairs);
    if (next.count) KERNEL_read1_ahead(call, &ahead, next.start, 1, next.count, rows.start, rows.count);
    else KERNEL_note_results(call, &ahead, rows, columns);
    for (Int i = 0; i < next.count;) {
      const Segment s = segment_at(next.start + i, next.start + next.count, $result_height, $result_width);
      const Int fresh = least($y_taps, $y_stride), x_step = $x_taps == 1 ? $x_stride : 1;
      const Range ys = {s.y * $y_stride - $y_pad + ($y_taps - fresh) * $y_dilation, fresh};
      const Range xs = {s.x * $x_stride - $x_pad,
                        ((s.count - 1) * $x_stride + ($x_taps - 1) * $x_dilation) / x_step + 1};
      note_pixels(call, &ahead, KERNEL_read0_ahead, image, s.n, ys, $y_dilation, xs, x_step, channels);
      i += s.count;
    }
    multiply(call, &(Product){
      .rows = rows.count, .columns = window, .depth = k.count, .a = a, .a_row = 1, .a_step = $a_step,
      .b = b, .b_panel = PANEL, .b_step = $b_step, .c = sums, .c_row = $sums_step, .adds = done > 0, .ahead = &ahead,
    }, $has_pairs);
  }
}
