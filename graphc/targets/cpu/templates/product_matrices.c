// Of two stacks of matrices, either of them transposed. The rows of each operand are counted through all its matrices.
INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  float *b = a + $a_floats, *unturned = b + $block_depth * $b_step;
  const Int stack = $stacks == 1 ? 0 : rows.start / $rows, own_row = rows.start - stack * $rows;
  const Int a_first = ($a_stack) * ($a_transposed ? $depth : $rows);
  const Int b_first = ($b_stack) * ($b_transposed ? $columns : $depth);
  if (columns.count % WIDTH) fill(b + columns.count / WIDTH * WIDTH, $b_step, $block_depth, WIDTH, 0);
  for (Int done = 0; done < depth.count; done += $block_depth) {
    const Range k = clipped(depth.start + done, $block_depth, depth.start + depth.count);
    if ($a_transposed) KERNEL_read0(call, a, $a_step, a_first + k.start, 1, k.count, own_row, rows.count);
    else KERNEL_read0(call, a, $a_step, a_first + own_row, 1, rows.count, k.start, k.count);
    if (!$b_transposed) KERNEL_read1(call, b, $b_step, b_first + k.start, 1, k.count, columns.start, columns.count);
    else
      for (Int j = 0; j < columns.count; j += PANEL) {
        const Int count = least(PANEL, columns.count - j);
        KERNEL_read1(call, unturned, $block_depth, b_first + columns.start + j, 1, count, k.start, k.count);
        call->runtime->transpose(b + j, $b_step, unturned, $block_depth, count, k.count);
      }
    Prefetches ahead;
    start_prefetches(&ahead, rows.count * columns.count * k.count);
    KERNEL_note_next(call, &ahead, rows, columns, a_first, own_row, b_first,
                     clipped(k.start + k.count, $block_depth, depth.start + depth.count));
    call->runtime->multiply(&(Product){
      .rows = rows.count, .columns = columns.count, .depth = k.count,
      .a = a, .a_row = $a_transposed ? 1 : $a_step, .a_step = $a_transposed ? $a_step : 1,
      .b = b, .b_panel = PANEL, .b_step = $b_step, .c = sums, .c_row = $sums_step, .adds = done > 0, .ahead = &ahead,
    });
  }
}
