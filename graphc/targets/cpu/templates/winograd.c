// Winograd's convolution or its transpose. A block of tiles goes to its points, then through one product for each
// point, and back to pixels, without leaving the cache.

$tiles

INLINE void KERNEL_to_pixels(const float *from, Int from_step, float *to, Int y_step, Int x_step) {
$to_pixels
}

INLINE Int KERNEL_tiles(const Call *call) { return (Int)$batch * $y_tiles * $x_tiles; }
INLINE Int KERNEL_blocks(const Call *call) { return block_count(KERNEL_tiles(call), $block_tiles); }
INLINE Int KERNEL_row_parts(const Call *call) { return least(MOST_PARTS, KERNEL_blocks(call)); }

INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($filters, $strip));
}

OUT_OF_LINE void KERNEL_results(const Call *call, Int part, const float *sums, float *pixels, Range tiles, Range filters) {
  const Int pixel_row = $band_tiles * $x_results * $strip;
  for (Int i = 0; i < tiles.count;) {
    const Segment s = segment_at(tiles.start + i, tiles.start + least(tiles.count, i + $band_tiles), $y_tiles, $x_tiles);
    for (Int t = 0; t < s.count; t++, i++)
      _Pragma("GCC unroll 1") for (Int j = 0; j < filters.count; j += WIDTH)
        KERNEL_to_pixels(sums + i * $strip + j, $sums_step, pixels + t * $x_results * $strip + j, pixel_row, $strip);
    const Range ys = clipped(s.y * $y_results, $y_results, $result_height);
    const Range xs = clipped(s.x * $x_results, s.count * $x_results, $result_width);
    for (Int y = 0; y < ys.count; y++) {
      const Int pixel = (s.n * $result_height + ys.start + y) * $result_width + xs.start;
      KERNEL_write(call, part, pixels + y * pixel_row, $strip, pixel, 1, xs.count, filters.start, filters.count);
    }
  }
}

static void KERNEL_task(const Call *call, Int task, float *points) {
  const Int across = KERNEL_column_parts(call), part = task / across, panel = (Int)$points * $channels * PANEL;
  const Range blocks = part_of(KERNEL_blocks(call), 1, KERNEL_row_parts(call), part);
  const Range own = part_of($filters, $strip, across, task % across);
  float *sums = points + $points * $point_step, *band = sums + $points * $sums_step;
  for (Int number = blocks.start; number < blocks.start + blocks.count; number++) {
    const Range tiles = part_of(KERNEL_tiles(call), TILE_ROWS, KERNEL_blocks(call), number);
    KERNEL_points0(call, points, band, tiles, (Range){0, $channels});
    for (Int first = own.start; first < own.start + own.count; first += $strip) {
      const Range filters = clipped(first, $strip, $filters);
      const float *strip = (const float *)call->arguments[$filter] + first / PANEL * panel;
      for (Int point = 0; point < $points; point++) {
        const float *b = strip + point * $channels * PANEL;
        call->runtime->multiply(&(Product){
          .rows = tiles.count, .columns = filters.count, .depth = $channels,
          .a = points + point * $point_step, .a_row = $tile_step, .a_step = 1,
          .b = b, .b_panel = panel, .b_step = PANEL,
          .next_b = point + 1 < $points ? b + $channels * PANEL : strip + $strip / PANEL * panel,
          .c = sums + point * $sums_step, .c_row = $strip,
        });
      }
      KERNEL_results(call, part, sums, band, tiles, filters);
    }
  }
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
