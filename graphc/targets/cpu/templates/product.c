// A result [groups * rows, columns, taps] that sums over a depth: a matrix product, or a filter's gradient.
// A task sums one block over one chunk of the depth, as [row, tap, column].

INLINE void KERNEL_note_results(const Call *call, Prefetches *ahead, Range rows, Range columns) {
  if ($chunks == 1)
    KERNEL_write_ahead(call, ahead, rows.start, 1, rows.count, columns.start * $taps, columns.count * $taps);
}

$accumulate

INLINE Int KERNEL_row_blocks(const Call *call) { return $groups * ceil_div($rows, $block_rows); }
INLINE Int KERNEL_column_blocks(const Call *call) { return ceil_div($columns, $block_columns); }
INLINE Int KERNEL_row_parts(const Call *call) { return least(MOST_PARTS, KERNEL_row_blocks(call)); }

INLINE Range KERNEL_block_rows(const Call *call, Int block) {
  const Int in_group = ceil_div($rows, $block_rows);
  const Range rows = clipped(block % in_group * $block_rows, $block_rows, $rows);
  return (Range){block / in_group * $rows + rows.start, rows.count};
}

OUT_OF_LINE void KERNEL_results(const Call *call, Int part, const float *sums, float *row, Range rows, Range columns) {
  if ($taps == 1) {
    KERNEL_write(call, part, sums, $sums_step, rows.start, 1, rows.count, columns.start, columns.count);
    return;
  }
  for (Int i = 0; i < rows.count; i++) {
    call->runtime->transpose(row, $taps, sums + i * $sums_step, columns.count, $taps, columns.count);
    KERNEL_write(call, part, row, 0, rows.start + i, 1, 1, columns.start * $taps, columns.count * $taps);
  }
}

INLINE float *KERNEL_partial(const Call *call, Int chunk, Int row_block, Int column_block) {
  const Int block = (chunk * KERNEL_row_blocks(call) + row_block) * KERNEL_column_blocks(call) + column_block;
  return call->shared + $partials + block * $block_rows * $sums_step;
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int across = KERNEL_column_blocks(call), parts = KERNEL_row_parts(call);
  const Int part = task / across % parts, chunk = task / across / parts;
  const Range blocks = part_of(KERNEL_row_blocks(call), 1, parts, part);
  const Range depth = part_of($depth, PANEL, $chunks, chunk);
  const Range columns = part_of($columns, $block_columns % PANEL ? 1 : PANEL, across, task % across);
  float *spare = own + $block_rows * $sums_step;
  for (Int block = blocks.start; block < blocks.start + blocks.count; block++) {
    const Range rows = KERNEL_block_rows(call, block);
    float *sums = $chunks > 1 ? KERNEL_partial(call, chunk, block, task % across) : own;
    if (depth.count) KERNEL_accumulate(call, sums, spare, rows, columns, depth);
    else fill(sums, $sums_step, rows.count, $sums_step, 0);
    if ($chunks == 1) KERNEL_results(call, part, sums, spare, rows, columns);
  }
}

// Adds up the chunks of some rows of a block, in their order.
static void KERNEL_join(const Call *call, Int task, float *own) {
  const Int across = KERNEL_column_blocks(call), part = task / across, block = part / $slices;
  const Range rows = KERNEL_block_rows(call, block), slice = part_of(rows.count, 1, $slices, part % $slices);
  const Range columns = part_of($columns, $block_columns % PANEL ? 1 : PANEL, across, task % across);
  for (Int i = slice.start; i < slice.start + slice.count; i++)
    for (Int j = 0; j < columns.count * $taps; j += WIDTH) {
      vec sum = number(0);
      EACH_ROW(chunk, $chunks)
        sum += load(KERNEL_partial(call, chunk, block, task % across) + i * $sums_step + j, WIDTH);
      store(own + (i - slice.start) * $sums_step + j, WIDTH, sum);
    }
  KERNEL_results(call, part, own, own + $block_rows * $sums_step, (Range){rows.start + slice.start, slice.count},
                 columns);
}

$entry(const Call *call) {
  if ($chunks == 1) {
    KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_blocks(call));
    return;
  }
  call->runtime->run(call, KERNEL_task, $chunks * KERNEL_row_parts(call) * KERNEL_column_blocks(call));
  KERNEL_run(call, KERNEL_join, KERNEL_row_blocks(call) * $slices, KERNEL_column_blocks(call));
}
