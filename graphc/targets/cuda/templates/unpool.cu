// A pixel collects the gradients of the windows that it won, so no two threads write one element.
INLINE void anchor(const Call *call, int i, float (&y)[LANES]) {
  const Pixel to = pixel_at(i, $result_height, $result_width, $channels);
  EACH_LANE y[lane] = 0;
  // With no dilation, only every stride-th tap can reach this pixel.
  const int y_step = $y_dilation == 1 ? $y_stride : 1, x_step = $x_dilation == 1 ? $x_stride : 1;
  ROLLED for (int ty = (to.y + $y_pad) % y_step; ty < $y_taps; ty += y_step)
    ROLLED for (int tx = (to.x + $x_pad) % x_step; tx < $x_taps; tx += x_step) {
      const int down = to.y + $y_pad - ty * $y_dilation, across = to.x + $x_pad - tx * $x_dilation;
      const Pixel window = {to.n, down / $y_stride, across / $x_stride, to.channel};
      if (down < 0 || down % $y_stride || window.y >= $height) continue;
      if (across < 0 || across % $x_stride || window.x >= $width) continue;
      float dy[LANES], winners[LANES];
      read0(call, index_of(window, $height, $width, $channels), dy);
      read1(call, index_of(window, $height, $width, $channels), winners);
      EACH_LANE if (winners[lane] == ty * $x_taps + tx) y[lane] += dy[lane];
    }
}
