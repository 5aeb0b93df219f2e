// Of two stacks of matrices whose numbers are bfloat16. Each block is paired along the depth a few rows at a time,
// so that its floats never leave the level 1 cache. An operand that is stored in bfloat16 needs no floats at all.

// Reads a block whose rows run along the depth, as a row of words for each.
INLINE void KERNEL_along(const Call *call, Read *read, const Half *stored, float *to, Int to_step, float *floats,
                         Range rows, Range k) {
  if (stored && k.count % 2 == 0) {
    EACH_ROW(i, rows.count) {
      const float *words = (const float *)(stored + (rows.start + i) * $depth + k.start);
      EACH_VECTOR(k.count / 2, store(to + i * to_step + j, WIDTH, load(words + j, lanes));)
    }
    return;
  }
  ROLLED for (Int i = 0; i < rows.count; i += PAIRED_ROWS) {
    const Int count = least(PAIRED_ROWS, rows.count - i);
    read(call, floats, $floats_step, rows.start + i, 1, count, k.start, k.count);
    pair_columns(to + i * to_step, to_step, floats, $floats_step, count, k.count);
  }
}

// Reads a block whose rows are steps of the depth, as a row of words for each two.
INLINE void KERNEL_across(const Call *call, Read *read, const Half *stored, Int stored_step, float *to, Int to_step,
                          float *floats, Range k, Range columns) {
  if (stored) pair_stored_rows(to, to_step, stored + k.start * stored_step + columns.start, stored_step, k.count, columns.count);
  else ROLLED for (Int i = 0; i < k.count; i += PAIRED_ROWS) {
    const Int count = least(PAIRED_ROWS, k.count - i);
    read(call, floats, $floats_step, k.start + i, 1, count, columns.start, columns.count);
    pair_rows(to + i / 2 * to_step, to_step, floats, $floats_step, count, columns.count);
  }
}

INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  float *b = a + $a_floats, *unturned = b + $block_depth / 2 * $b_step, *floats = unturned + PANEL * $block_depth / 2;
  const Int stack = $stacks == 1 ? 0 : rows.start / $rows, own_row = rows.start - stack * $rows;
  const Int a_first = ($a_stack) * ($a_transposed ? $depth : $rows);
  const Int b_first = ($b_stack) * ($b_transposed ? $columns : $depth);
  if (columns.count % WIDTH) fill(b + columns.count / WIDTH * WIDTH, $b_step, $block_depth / 2, WIDTH, 0);
  for (Int done = 0; done < depth.count; done += $block_depth) {
    const Range k = clipped(depth.start + done, $block_depth, depth.start + depth.count);
    const Int words = ceil_div(k.count, 2);
    if ($a_transposed)
      KERNEL_across(call, KERNEL_read0, $stored_a, $rows, a, $a_step, floats, (Range){a_first + k.start, k.count},
                    (Range){own_row, rows.count});
    else KERNEL_along(call, KERNEL_read0, $stored_a, a, $a_step, floats, (Range){a_first + own_row, rows.count}, k);
    if (!$b_transposed)
      KERNEL_across(call, KERNEL_read1, $stored_b, $columns, b, $b_step, floats, (Range){b_first + k.start, k.count}, columns);
    else
      for (Int j = 0; j < columns.count; j += PANEL) {
        const Range panel = {b_first + columns.start + j, least(PANEL, columns.count - j)};
        KERNEL_along(call, KERNEL_read1, $stored_b, unturned, $block_depth / 2, floats, panel, k);
        call->runtime->transpose(b + j, $b_step, unturned, $block_depth / 2, panel.count, words);
      }
    Prefetches ahead;
    start_prefetches(&ahead, rows.count * columns.count * words);
    KERNEL_note_next(call, &ahead, rows, columns, a_first, own_row, b_first,
                     clipped(k.start + k.count, $block_depth, depth.start + depth.count));
    call->runtime->multiply_pairs(&(Product){
      .rows = rows.count, .columns = columns.count, .depth = words,
      .a = a, .a_row = $a_transposed ? 1 : $a_step, .a_step = $a_transposed ? $a_step : 1,
      .b = b, .b_panel = PANEL, .b_step = $b_step, .c = sums, .c_row = $sums_step, .adds = done > 0, .ahead = &ahead,
    });
  }
}
