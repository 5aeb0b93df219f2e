// Of the result's gradient and the windows of the image. The depth is the positions, and a row is a filter.
INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  const Image image = {KERNEL_read0, $height, $width, 0};
  const Range channels = {rows.start / $rows * $columns + columns.start, columns.count};
  const Int window = $y_taps * $x_taps * columns.count;
  float *b = a + $block_depth * $a_step;
  if (window % WIDTH) fill(b + window / WIDTH * WIDTH, $b_step, $block_depth, WIDTH, 0);
  for (Int done = 0; done < depth.count; done += $block_depth) {
    const Range k = clipped(depth.start + done, $block_depth, depth.start + depth.count);
    KERNEL_read1(call, a, $a_step, k.start, 1, k.count, rows.start, rows.count);
    for (Int i = 0; i < k.count;) {
      const Segment s = segment_at(k.start + i, k.start + k.count, $result_height, $result_width);
      _Pragma("GCC unroll 1") for (Int tap = 0; tap < $y_taps * $x_taps; tap++) {
        const Int y = s.y * $y_stride - $y_pad + tap / $x_taps * $y_dilation;
        const Int x = s.x * $x_stride - $x_pad + tap % $x_taps * $x_dilation;
        fetch(call, image, b + i * $b_step + tap * columns.count, $b_step, s.n, y, x, $x_stride, s.count, channels);
      }
      i += s.count;
    }
    call->runtime->multiply(&(Product){
      .rows = rows.count, .columns = window, .depth = k.count, .a = a, .a_row = 1, .a_step = $a_step,
      .b = b, .b_panel = PANEL, .b_step = $b_step, .c = sums, .c_row = $sums_step, .adds = done > 0,
    });
  }
}
