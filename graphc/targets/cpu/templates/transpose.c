// From [outer, rows, columns] to [outer, columns, rows], a block at a time.

INLINE Int KERNEL_blocks(const Call *call) {
  return (Int)$outer * ceil_div($rows, $block_rows) * ceil_div($columns, $block_columns);
}

INLINE Int KERNEL_parts(const Call *call) { return least(MOST_PARTS, block_count(KERNEL_blocks(call), 8)); }

static void KERNEL_task(const Call *call, Int task, float *before) {
  const Int down = ceil_div($rows, $block_rows), across = ceil_div($columns, $block_columns);
  const Range blocks = part_of(KERNEL_blocks(call), 1, KERNEL_parts(call), task);
  float *after = before + $block_rows * $block_columns;
  for (Int block = blocks.start; block < blocks.start + blocks.count; block++) {
    const Int n = block / across / down;
    const Range rows = clipped(block / across % down * $block_rows, $block_rows, $rows);
    const Range columns = clipped(block % across * $block_columns, $block_columns, $columns);
    KERNEL_read0(call, before, $block_columns, n * $rows + rows.start, 1, rows.count, columns.start, columns.count);
    call->runtime->transpose(after, $block_rows, before, $block_columns, rows.count, columns.count);
    KERNEL_write(call, task, after, $block_rows, n * $columns + columns.start, 1, columns.count, rows.start,
                 rows.count);
  }
}

void KERNEL(const Call *call) { KERNEL_run(call, KERNEL_task, KERNEL_parts(call), 1); }
