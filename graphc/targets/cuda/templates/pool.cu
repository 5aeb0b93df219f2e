// Each window's maximum, its sum, or the number of its first tap that holds the maximum.
INLINE void anchor(const Call *call, int i, float (&y)[LANES]) {
  const Pixel to = pixel_at(i, $result_height, $result_width, $channels);
  float best[LANES], winners[LANES] = {};
  EACH_LANE best[lane] = $sums ? 0 : -INFINITE;
  ROLLED for (int ty = 0; ty < $y_taps; ty++)
    for (int tx = 0; tx < $x_taps; tx++) {
      Pixel from = to;
      from.y = to.y * $y_stride + ty * $y_dilation - $y_pad, from.x = to.x * $x_stride + tx * $x_dilation - $x_pad;
      if (from.y < 0 || from.y >= $height || from.x < 0 || from.x >= $width) continue;
      float x[LANES];
      read0(call, index_of(from, $height, $width, $channels), x);
      EACH_LANE {
        if ($sums) best[lane] += x[lane];
        else if (best[lane] == best[lane] && !(x[lane] <= best[lane]))  // the first NaN wins
          best[lane] = x[lane], winners[lane] = ty * $x_taps + tx;
      }
    }
  EACH_LANE y[lane] = $wins ? winners[lane] : best[lane];
}
