// Windows that keep channels apart: depthwise convolution, pooling, and their transposes.
// On each axis, tap t of result i reads at (i * stride + first + t * apart) / phases, where that is a whole number.

// The rows of results, each cut into strips.
INLINE Int KERNEL_lines(const Call *call) { return (Int)$batch * ceil_div($result_width, $strip) * $result_height; }
INLINE Int KERNEL_row_parts(const Call *call) {
  return least(MOST_PARTS, block_count(KERNEL_lines(call), $task_lines));
}
INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($channels, PANEL));
}

static const float KERNEL_outside[PANEL] = {[0 ... PANEL - 1] = $outside};

// The `$group` results from `x` on, side by side so that they share the pixels that they load. The first `count` are
// kept. A row of a ring has its padding; one of a stored operand has none, so a pixel outside it is read elsewhere.
INLINE void KERNEL_windows(const Call *call, const float *const *rows, Int at, Int x, const float *filter, float *to,
                           Int pixel, Int column, Int count, int lanes) {
  const Int last_x = (ceil_div($result_width, $group) - 1) * $group;
  vec result[$group], best[$group];
  UNROLLED for (int i = 0; i < $group; i++) result[i] = number($start), best[i] = number(-INFINITE);
  for (Int y_tap = 0; y_tap < $y_taps; y_tap++) {
    if (!rows[y_tap]) continue;
    UNROLLED for (int x_tap = 0; x_tap < $x_taps; x_tap++)
      UNROLLED for (int i = 0; i < $group; i++) {
        const Int reach = i * $x_stride + $x_first + x_tap * $x_apart, tap = y_tap * $x_taps + x_tap;
        if (reach % $x_phases) continue;
        const float *place = rows[y_tap] + at + (reach / $x_phases - $x_lowest) * $pixel_step;
        if ($is_stored && (reach < 0 || last_x * $x_stride + reach >= $width))
          place = (unsigned long long)(x * $x_stride + reach) < $width ? place : KERNEL_outside;
        const vec value = load(place, $is_stored ? lanes : WIDTH);
        $combine
      }
  }
  UNROLLED for (int i = 0; i < $group; i++) {
    if (!$finishes) store(to + i * $block_channels, WIDTH, result[i]);
    else if ($result_width % $group == 0 || i < count) $write_vector;
  }
}

static void KERNEL_task(const Call *call, Int task, float *results) {
  const Int across = KERNEL_column_parts(call), part = task / across, strips = ceil_div($result_width, $strip);
  const Range lines = part_of(KERNEL_lines(call), 1, KERNEL_row_parts(call), part);
  const Range own = part_of($channels, PANEL, across, task % across);
  const Image images[] = {$images};
  Int *held = (Int *)(results + $strip * $block_channels + $operands * $ring_floats);
  const float **rows = (const float **)(held + $operands * $slots);
  Ring rings[$operands];
  for (int i = 0; i < $operands; i++)
    rings[i] = (Ring){results + $strip * $block_channels + i * $ring_floats, held + i * $slots, $slots, $ring_pixels,
                      $block_channels};
  const float *stored = $stored;
  const Call own_call = *call;  // which no store can change
  if (!$is_stored && $channels % WIDTH) fill(rings[0].rows, 0, 1, $operands * $ring_floats, 0);
  for (Int first = own.start; first < own.start + own.count; first += $block_channels) {
    const Range channels = clipped(first, $block_channels, own.start + own.count);
    for (Int line = lines.start; line < lines.start + lines.count; line++) {
      const Int y = line % $result_height, n = line / $result_height / strips;
      const Range xs = clipped(line / $result_height % strips * $strip, $strip, $result_width);
      UNROLLED for (int i = $operands - 1; i >= 0; i--) {
        if (!$is_stored && (line == lines.start || !y)) empty_ring(rings[i]);
        ROLLED for (Int tap = 0; tap < $y_taps; tap++) {
          const Int reach = y * $y_stride + $y_first + tap * $y_apart, x = xs.start * $x_stride / $x_phases + $x_lowest;
          if (!$is_stored)
            rows[tap] = reach % $y_phases ? 0 : ring_row(call, images[i], rings[i], n, reach / $y_phases, x, channels);
          else if (reach < 0 || reach >= $height) rows[tap] = 0;
          else rows[tap] = stored + ((n * $height + reach) * $width + x) * $channels + first;
        }
      }
      const Int pixel = (n * $result_height + y) * $result_width + xs.start;
      Prefetches ahead;
      start_prefetches(&ahead, 0);
      if ($prefetches) {
        const Range next = {((y + 1) * $y_stride + $y_highest) / $y_phases - $y_stride + 1, $y_stride};
        KERNEL_write_ahead(call, &ahead, pixel, 1, xs.count, channels.start, channels.count);
        note_pixels(call, &ahead, KERNEL_read0_ahead, images[0], n, next, 1,
                    (Range){xs.start * $x_stride / $x_phases + $x_lowest, $ring_pixels}, 1, channels);
      }
      const Int lines_at_once = ceil_div(ahead.lines, ceil_div(xs.count, $group) * ceil_div(channels.count, WIDTH));
      for (Int x = 0; x < xs.count; x += $group)
        ROLLED for (Int j = 0; j < channels.count; j += WIDTH) {
          if ($prefetches) prefetch(&ahead, lines_at_once);
          const float *filter = $filter + (first + j) / PANEL * $y_taps * $x_taps * PANEL + j % PANEL;
#define KERNEL_VECTOR(lanes)                                                                               \
  KERNEL_windows(&own_call, rows, x * $x_stride / $x_phases * $pixel_step + j, xs.start + x, filter,       \
                 results + x * $block_channels + j, pixel + x, first + j, xs.count - x, lanes)
          if (!($is_stored || $finishes) || $channels % WIDTH == 0 || j + WIDTH <= channels.count) KERNEL_VECTOR(WIDTH);
          else KERNEL_VECTOR($channels % WIDTH);
        }
      if (!$finishes)
        KERNEL_write(call, part, results, $block_channels, pixel, 1, xs.count, channels.start, channels.count);
    }
  }
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
