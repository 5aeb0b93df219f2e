// Winograd's convolution or its transpose. A block of tiles goes to its points, then through one product for each
// point, and back to pixels, without leaving the cache.

$tiling
$tiles

INLINE void KERNEL_to_pixels(const float *from, Int from_step, float *to, Int y_step, Int x_step) {
$to_pixels
}

INLINE Int KERNEL_tiles(const Call *call) { return (Int)$batch * $y_tiles * $x_tiles; }
INLINE Int KERNEL_row_parts(const Call *call) {
  return least(MOST_PARTS, block_count(KERNEL_tiles(call), $block_tiles));
}

INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($filters, $strip));
}

OUT_OF_LINE void KERNEL_results(const Call *call, Int part, const float *sums, float *pixels, Range tiles,
                                const TileOrder *order, const TileFindings *found, Range filters) {
  const Tiling tiling = KERNEL_tiling(call);
  const Int pixel_row = $band_tiles * $x_results * $pixel_step;
  for (Int i = 0; i < tiles.count;) {
    const Segment s =
        segment_at(tiles.start + i, tiles.start + least(tiles.count, i + $band_tiles), $y_tiles, $x_tiles);
    for (Int t = 0; t < s.count; t++, i++)
      ROLLED for (Int j = 0; j < filters.count; j += WIDTH)
          KERNEL_to_pixels(sums + order->place[i] * $pixel_step + j, $point_step,
                           pixels + t * $x_results * $pixel_step + j, pixel_row, $pixel_step);
    call->runtime->correct_tiles(call, &tiling, (const float *)call->arguments[$filter], s, found + i - s.count,
                                 filters, pixels, pixel_row, $pixel_step);
    const Range ys = clipped(s.y * $y_results, $y_results, $result_height);
    const Range xs = clipped(s.x * $x_results, s.count * $x_results, $result_width);
    for (Int y = 0; y < ys.count; y++) {
      const Int pixel = (s.n * $result_height + ys.start + y) * $result_width + xs.start;
      KERNEL_write(call, part, pixels + y * pixel_row, $pixel_step, pixel, 1, xs.count, filters.start, filters.count);
    }
  }
}

OUT_OF_LINE void KERNEL_note_results(const Call *call, Prefetches *ahead, Range tiles, Range filters) {
  for (Int i = 0; i < tiles.count;) {
    const Segment s = segment_at(tiles.start + i, tiles.start + tiles.count, $y_tiles, $x_tiles);
    const Range ys = {s.y * $y_results, $y_results}, xs = {s.x * $x_results, s.count * $x_results};
    note_pixels(call, ahead, KERNEL_write_ahead, (Image){0, $result_height, $result_width}, s.n, ys, 1, xs, 1, filters);
    i += s.count;
  }
}

// Each point's sums take the place of the point before, which is in the cache and no longer needed.
static void KERNEL_task(const Call *call, Int task, float *sums) {
  const Int across = KERNEL_column_parts(call), part = task / across, panel = (Int)$points * $channels * PANEL;
  const Int all_blocks = block_count(KERNEL_tiles(call), $block_tiles);
  const Range blocks = part_of(all_blocks, 1, KERNEL_row_parts(call), part);
  const Range filters = part_of($filters, $strip, across, task % across);
  const float *packed = (const float *)call->arguments[$filter] + filters.start / PANEL * panel;
  float *points = sums + $point_step, *band = points + $points * $point_step;
  Prefetches ahead, soon;
  for (Int number = blocks.start; number < blocks.start + blocks.count; number++) {
    const Range tiles = part_of(KERNEL_tiles(call), $tile_rows, all_blocks, number);
    const Int work = tiles.count * filters.count * $channels;
    TileOrder order;
    TileFindings found[MOST_TILES];
    order_tiles(&order, tiles, $y_tiles, $x_tiles, $y_spare, $x_spare);
    KERNEL_points0(call, points, band, tiles, &order, (Range){0, $channels}, found);
    start_prefetches(&ahead, work * $prefetching_points / 2);
    KERNEL_note_results(call, &ahead, tiles, filters);
    if (number + 1 < all_blocks)
      KERNEL_note_tiles0(call, &ahead, part_of(KERNEL_tiles(call), $tile_rows, all_blocks, number + 1),
                         (Range){0, $channels});
    for (Int point = 0; point < $points; point++) {
      const Range needed = order.needed[$y_spare >> point / $x_points & 1][$x_spare >> point % $x_points & 1];
      start_prefetches(&soon, needed.count * filters.count * $channels);
      if ($streams) note_floats(&soon, points + (point + 1) * $point_step, tiles.count * $tile_step);
      call->runtime->multiply(&(Product){
        .rows = needed.count, .columns = filters.count, .depth = $channels,
        .a = points + point * $point_step + needed.start * $tile_step, .a_row = $tile_step, .a_step = 1,
        .b = packed + point * $channels * PANEL, .b_panel = panel, .b_step = PANEL,
        .next_b = $streams ? packed + (point + 1) % $points * $channels * PANEL : 0,
        .c = sums + point * $point_step + needed.start * $pixel_step, .c_row = $pixel_step,
        .ahead = point >= $points - $prefetching_points ? &ahead : 0, .soon = &soon,
      });
    }
    KERNEL_results(call, part, sums, band, tiles, &order, found, filters);
  }
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
