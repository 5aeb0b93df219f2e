// Of Winograd's points: those of the result's gradient and those of the image. The depth is the tiles.

$image_tiles
$gradient_tiles

INLINE void KERNEL_to_taps(const float *from, Int from_step, float *to, Int to_step, int lanes) {
$to_taps
}

INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  float *b = a + $points * $a_point, *c = b + $points * $b_point, *band = c + $points * $c_point;
  const Int blocks = ceil_div(depth.count, $block_depth);
  for (Int block = 0; block < blocks; block++) {
    Range tiles = part_of(depth.count, 1, blocks, block);
    tiles.start += depth.start;
    KERNEL_points1(call, a, band, tiles, rows);
    KERNEL_points0(call, b, band, tiles, columns);
    for (Int point = 0; point < $points; point++)
      call->runtime->multiply(&(Product){
        .rows = rows.count, .columns = columns.count, .depth = tiles.count,
        .a = a + point * $a_point, .a_row = 1, .a_step = $a_step,
        .b = b + point * $b_point, .b_panel = PANEL, .b_step = $b_step,
        .c = c + point * $c_point, .c_row = $block_columns, .adds = block > 0,
      });
  }
  for (Int i = 0; i < rows.count; i++)
    _Pragma("GCC unroll 1") for (Int j = 0; j < columns.count; j += WIDTH)
      KERNEL_to_taps(c + i * $block_columns + j, $c_point, sums + i * $sums_step + j, columns.count, least(WIDTH, columns.count - j));
}
