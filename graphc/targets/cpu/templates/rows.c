// Each row by itself: reductions along it, and what comes before and after them.

INLINE Int KERNEL_parts(const Call *call) {
  return least(MOST_PARTS, block_count($rows, ceil_div($task_elements, $columns)));
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Range rows = part_of($rows, 1, KERNEL_parts(call), task);
  KERNEL_rows(call, own, rows.start, rows.count);
}

void KERNEL(const Call *call) { call->runtime->run(call, KERNEL_task, KERNEL_parts(call)); }
