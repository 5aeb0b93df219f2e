// Takes tiles of operand $operand to their points, as [point, tile, channel].

INLINE void KERNEL_transform$operand(const float *from, Int y_step, Int x_step, float *to, Int to_step) {
$transform
}

// With `found`, it also looks for the tiles whose results will need a correction.
OUT_OF_LINE void KERNEL_points$operand(const Call *call, float *points, float *band, Range tiles,
                                       const TileOrder *order, Range channels, TileFindings *found) {
  const Image image = {KERNEL_read$operand, $height, $width, 0};
  const Int band_row = $band_pixels * $band_channels;
  for (Int i = 0; i < tiles.count;) {
    const Segment s =
        segment_at(tiles.start + i, tiles.start + least(tiles.count, i + $band_tiles), $y_tiles, $x_tiles);
    if (channels.count % WIDTH) fill(band, 0, 1, $y_span * band_row, 0);
    for (Int y = 0; y < $y_span; y++)
      fetch(call, image, band + y * band_row, $band_channels, s.n, s.y * $y_step + $y_start + y,
            s.x * $x_step + $x_start, 1, (s.count - 1) * $x_step + $x_span, channels);
    if (found) {
      const Tiling tiling = KERNEL_tiling(call);
      call->runtime->inspect_tiles(&tiling, band, band_row, $band_channels, s, found + i);
    }
    for (Int t = 0; t < s.count; t++, i++)
      ROLLED for (Int j = 0; j < channels.count; j += WIDTH)
        KERNEL_transform$operand(band + t * $x_step * $band_channels + j, band_row, $band_channels,
                                 points + order->place[i] * $tile_step + j, $point_step);
  }
}

OUT_OF_LINE void KERNEL_note_tiles$operand(const Call *call, Prefetches *ahead, Range tiles, Range channels) {
  for (Int i = 0; i < tiles.count;) {
    const Segment s = segment_at(tiles.start + i, tiles.start + tiles.count, $y_tiles, $x_tiles);
    const Int seen = s.y ? most(0, $y_span - $y_step) : 0;  // with the tiles above
    const Range ys = {s.y * $y_step + $y_start + seen, $y_span - seen},
                xs = {s.x * $x_step + $x_start, (s.count - 1) * $x_step + $x_span};
    note_pixels(call, ahead, KERNEL_read${operand}_ahead, (Image){0, $height, $width}, s.n, ys, 1, xs, 1, channels);
    i += s.count;
  }
}
