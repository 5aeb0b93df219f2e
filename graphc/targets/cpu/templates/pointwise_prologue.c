// A prologue that starts with a 1x1 convolution. Its sums go where the block is wanted, and are finished in place.
// The block must start at a panel, and have room for whole vectors.

OUT_OF_LINE void ${read}(const Call *call, float *to, Int to_step, Int row, Int row_step, Int rows, Int column,
                         Int columns) {
  call->runtime->multiply(&(Product){
    .rows = rows, .columns = columns, .depth = $channels,
    .a = $stored + row * $channels, .a_row = row_step * $channels, .a_step = 1,
    .b = $filter + column * $channels, .b_panel = $channels * PANEL, .b_step = PANEL, .c = to, .c_row = to_step,
  });
  ${read}_finish(call, to, to_step, row, row_step, rows, column, columns);
}
