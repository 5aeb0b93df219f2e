// From [outer, length, columns] to [outer, columns].

INLINE Int KERNEL_row_parts(const Call *call) { return least(MOST_PARTS, $outer); }

INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($columns, 4 * PANEL));
}

static void KERNEL_task(const Call *call, Int task, float *block) {
  const Int across = KERNEL_column_parts(call), part = task / across, length = $length;
  const Range outer = part_of($outer, 1, KERNEL_row_parts(call), part);
  const Range own = part_of($columns, PANEL, across, task % across);
  double *totals = (double *)(block + $block_rows * $block_columns);
  for (Int n = outer.start; n < outer.start + outer.count; n++)
    for (Int column = own.start; column < own.start + own.count; column += $block_columns) {
      const Int columns = least($block_columns, own.start + own.count - column);
      for (Int j = 0; j < columns; j++) totals[j] = $start;
      for (Int i = 0; i < length; i += $block_rows) {
        const Int rows = least($block_rows, length - i);
        KERNEL_read0(call, block, $block_columns, n * length + i, 1, rows, column, columns);
        call->runtime->$reduce(block, $block_columns, rows, columns, totals, 0);
      }
      for (Int j = 0; j < columns; j++) block[j] = totals[j] / $divisor;
      KERNEL_write(call, part, block, 0, n, 1, 1, column, columns);
    }
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
