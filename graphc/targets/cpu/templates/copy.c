// The result is the operand, which joins several along the last axis.

INLINE Int KERNEL_parts(const Call *call) {
  return least(MOST_PARTS, block_count($rows, 8 * $block_rows));
}

static void KERNEL_task(const Call *call, Int task, float *block) {
  const Range rows = part_of($rows, 1, KERNEL_parts(call), task);
  for (Int i = 0; i < rows.count; i += $block_rows)
    for (Int j = 0; j < $columns; j += $block_columns) {
      const Int count = least($block_rows, rows.count - i), columns = least($block_columns, $columns - j);
      KERNEL_read0(call, block, $block_columns, rows.start + i, 1, count, j, columns);
      KERNEL_write(call, task, block, $block_columns, rows.start + i, 1, count, j, columns);
    }
}

void KERNEL(const Call *call) { KERNEL_run(call, KERNEL_task, KERNEL_parts(call), 1); }
