// Of Winograd's points: those of the result's gradient and those of the image. The depth is the tiles.

$tiling
$image_tiles
$gradient_tiles

INLINE void KERNEL_to_taps(const float *from, Int from_step, float *to, Int to_step, int lanes) {
$to_taps
}

INLINE int KERNEL_is_finite(const float *sums, Int rows, Int floats) {
  ints is_finite = ~(ints){0};
  EACH_ROW(i, rows) EACH_VECTOR(floats, is_finite &= absolute(load(sums + i * $sums_step + j, lanes)) < INFINITE;)
  EACH_ROW(lane, WIDTH) if (!is_finite[lane]) return 0;
  return 1;
}

INLINE void KERNEL_accumulate(const Call *call, float *sums, float *a, Range rows, Range columns, Range depth) {
  float *b = a + $points * $a_point, *c = b + $points * $b_point, *band = c + $points * $c_point;
  const Int blocks = ceil_div(depth.count, $block_depth);
  for (Int block = 0; block < blocks; block++) {
    Range tiles = part_of(depth.count, 1, blocks, block);
    tiles.start += depth.start;
    TileOrder order;
    order_tiles(&order, tiles, $y_tiles, $x_tiles, $y_spare, $x_spare);
    KERNEL_points1(call, a, band, tiles, &order, rows, 0);
    KERNEL_points0(call, b, band, tiles, &order, columns, 0);
    Prefetches ahead, soon;
    start_prefetches(&ahead, rows.count * columns.count * tiles.count * $points * 3 / 4);
    if (block + 1 < blocks) {
      Range next = part_of(depth.count, 1, blocks, block + 1);
      next.start += depth.start;
      KERNEL_note_tiles1(call, &ahead, next, rows);
      KERNEL_note_tiles0(call, &ahead, next, columns);
    } else KERNEL_note_results(call, &ahead, rows, columns);
    for (Int point = 0; point < $points; point++) {
      const Range needed = order.needed[$y_spare >> point / $x_points & 1][$x_spare >> point % $x_points & 1];
      start_prefetches(&soon, rows.count * columns.count * needed.count);
      note_floats(&soon, b + (point + 1) * $b_point, tiles.count * $b_step);
      note_floats(&soon, a + (point + 1) * $a_point, tiles.count * $a_step);
      note_floats(&soon, c + (point + 1) * $c_point, rows.count * $block_columns);
      call->runtime->multiply(&(Product){
        .rows = rows.count, .columns = columns.count, .depth = needed.count,
        .a = a + point * $a_point + needed.start * $a_step, .a_row = 1, .a_step = $a_step,
        .b = b + point * $b_point + needed.start * $b_step, .b_panel = PANEL, .b_step = $b_step,
        .c = c + point * $c_point, .c_row = $block_columns, .adds = block > 0, .ahead = &ahead, .soon = &soon,
      });
    }
  }
  for (Int i = 0; i < rows.count; i++)
    ROLLED for (Int j = 0; j < columns.count; j += WIDTH)
        KERNEL_to_taps(c + i * $block_columns + j, $c_point, sums + i * $sums_step + j, columns.count,
                       least(WIDTH, columns.count - j));
  // The transforms spread a NaN or an infinity over all taps, even from a pixel that no window holds.
  if (KERNEL_is_finite(sums, rows.count, $taps * columns.count)) return;
  const Tiling tiling = KERNEL_tiling(call);
  call->runtime->direct_filter_gradient(call, &tiling, KERNEL_read1, depth, rows, columns, c, $c_point, $block_columns);
  EACH_ROW(i, rows.count)
    EACH_ROW(tap, $taps)
      EACH_ROW(j, columns.count)
        sums[i * $sums_step + tap * columns.count + j] = c[tap * $c_point + i * $block_columns + j];
}
