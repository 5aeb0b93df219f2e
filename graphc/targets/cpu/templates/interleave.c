// From [outer, rows, columns] to [outer, columns, rows], where each matrix is small, as in a shuffle of channels.

INLINE Int KERNEL_parts(const Call *call) { return least(MOST_PARTS, block_count($outer, 8 * $block_matrices)); }

// With these sizes known, the compiler moves whole vectors.
INLINE void KERNEL_interleave(float *restrict to, const float *restrict from) {
  if ($rows <= $columns)
    for (int j = 0; j < $columns; j++) UNROLLED for (int i = 0; i < $rows; i++) to[j * $rows + i] = from[i * $columns + j];
  else
    for (int i = 0; i < $rows; i++) UNROLLED for (int j = 0; j < $columns; j++) to[j * $rows + i] = from[i * $columns + j];
}

static void KERNEL_task(const Call *call, Int task, float *before) {
  enum { FLOATS = $rows * $columns };
  const Range own = part_of($outer, 1, KERNEL_parts(call), task);
  const float *stored = $stored;  // the operand and the result, if they need no prologue and no epilogue
  float *result = $result, *after = before + $block_matrices * FLOATS;
  for (Int first = own.start; first < own.start + own.count; first += $block_matrices) {
    const Int count = least($block_matrices, own.start + own.count - first);
    if (!stored) KERNEL_read0(call, before, $columns, first * $rows, 1, count * $rows, 0, $columns);
    const float *from = stored ? stored + first * FLOATS : before;
    float *to = result ? result + first * FLOATS : after;
    EACH_ROW(n, count) KERNEL_interleave(to + n * FLOATS, from + n * FLOATS);
    if (!result) KERNEL_write(call, task, after, $rows, first * $columns, 1, count * $columns, 0, $rows);
  }
}

void KERNEL(const Call *call) { KERNEL_run(call, KERNEL_task, KERNEL_parts(call), 1); }
