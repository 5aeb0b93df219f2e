// Notes what follows a block of a matrix product: the operands' next block of the depth, or else the results.
INLINE void KERNEL_note_next(const Call *call, Prefetches *ahead, Range rows, Range columns, Int a_first, Int own_row,
                             Int b_first, Range next) {
  if (!next.count) KERNEL_note_results(call, ahead, rows, columns);
  if (!next.count || !$prefetches) return;
  if ($a_transposed) KERNEL_read0_ahead(call, ahead, a_first + next.start, 1, next.count, own_row, rows.count);
  else KERNEL_read0_ahead(call, ahead, a_first + own_row, 1, rows.count, next.start, next.count);
  if ($b_transposed) KERNEL_read1_ahead(call, ahead, b_first + columns.start, 1, columns.count, next.start, next.count);
  else KERNEL_read1_ahead(call, ahead, b_first + next.start, 1, next.count, columns.start, columns.count);
}
