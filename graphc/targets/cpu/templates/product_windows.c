// Of the result's gradient and the windows of the image. The depth is the positions, and a row is a filter.
INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  const Image image = {KERNEL_read0, $height, $width, 0};
  const Range channels = {rows.start / $rows * $columns + columns.start, columns.count};
  const Int window = $y_taps * $x_taps * columns.count;
  float *b = a + $block_depth * $a_step, *row = b + $block_depth * $b_step;
  fill(row, 0, 1, $row_floats, 0);
  if (window % WIDTH) fill(b + window / WIDTH * WIDTH, $b_step, $block_depth, WIDTH, 0);
  for (Int done = 0; done < depth.count; done += $block_depth) {
    const Range k = clipped(depth.start + done, $block_depth, depth.start + depth.count);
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
    const Range next = clipped(k.start + k.count, $block_depth, depth.start + depth.count);
    Prefetches ahead;
    start_prefetches(&ahead, rows.count * window * k.count);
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
    call->runtime->multiply(&(Product){
      .rows = rows.count, .columns = window, .depth = k.count, .a = a, .a_row = 1, .a_step = $a_step,
      .b = b, .b_panel = PANEL, .b_step = $b_step, .c = sums, .c_row = $sums_step, .adds = done > 0, .ahead = &ahead,
    });
  }
}
