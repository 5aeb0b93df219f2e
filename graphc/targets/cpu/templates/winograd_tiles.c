// Takes tiles of operand $operand to their points, as [point, tile, channel].

INLINE void KERNEL_transform$operand(const float *from, Int y_step, Int x_step, float *to, Int to_step) {
$transform
}

OUT_OF_LINE void KERNEL_points$operand(const Call *call, float *points, float *band, Range tiles, Range channels) {
  const Image image = {KERNEL_read$operand, $height, $width, 0};
  const Int band_row = $band_pixels * $band_channels;
  for (Int i = 0; i < tiles.count;) {
    const Segment s = segment_at(tiles.start + i, tiles.start + least(tiles.count, i + $band_tiles), $y_tiles, $x_tiles);
    if (channels.count % WIDTH) fill(band, 0, 1, $y_span * band_row, 0);
    for (Int y = 0; y < $y_span; y++)
      fetch(call, image, band + y * band_row, $band_channels, s.n, s.y * $y_step + $y_start + y, s.x * $x_step + $x_start, 1,
            (s.count - 1) * $x_step + $x_span, channels);
    for (Int t = 0; t < s.count; t++, i++)
      _Pragma("GCC unroll 1") for (Int j = 0; j < channels.count; j += WIDTH)
        KERNEL_transform$operand(band + t * $x_step * $band_channels + j, band_row, $band_channels, points + i * $tile_step + j, $point_step);
  }
}
