// No anchor: the epilogue alone, over [rows, columns].

INLINE Int KERNEL_row_parts(const Call *call) {
  return least(MOST_PARTS, block_count($rows, ceil_div($task_elements, $columns)));
}

INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($columns, $task_elements / 8));
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int across = KERNEL_column_parts(call), part = task / across;
  Range rows = part_of($rows, 1, KERNEL_row_parts(call), part),
        columns = part_of($columns, PANEL, across, task % across);
  KERNEL_write(call, part, 0, 0, rows.start, 1, rows.count, columns.start, columns.count);
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
