// The gradient of a depthwise filter. Each part of the rows has sums of its own, as [tap, channel].

INLINE Int KERNEL_lines(const Call *call) { return (Int)$batch * ceil_div($result_width, $strip) * $result_height; }
INLINE Int KERNEL_row_parts(const Call *call) {
  return least($most_parts, block_count(KERNEL_lines(call), $task_lines));
}
INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), ceil_div($channels, PANEL));
}

INLINE float *KERNEL_sums(const Call *call, Int part, Int tap) {
  return call->shared + $partials + (part * $y_taps * $x_taps + tap) * round_up($channels, PANEL);
}

INLINE void KERNEL_pixels(vec *sums, const float *row, const float *gradients, const int count) {
  UNROLLED for (int i = 0; i < count; i++) {
    const vec dy = load(gradients + i * $block_channels, WIDTH);
    UNROLLED for (int tap = 0; tap < $x_taps; tap++)
      sums[tap] = multiply_add(dy, load(row + (i * $x_stride + tap * $x_apart) * $block_channels, WIDTH), sums[tap]);
  }
}

static void KERNEL_task(const Call *call, Int task, float *gradients) {
  const Int across = KERNEL_column_parts(call), part = task / across, strips = ceil_div($result_width, $strip);
  const Range lines = part_of(KERNEL_lines(call), 1, KERNEL_row_parts(call), part);
  const Range own = part_of($channels, PANEL, across, task % across);
  const Image image = {KERNEL_read0, $height, $width, 0};
  float *kept = gradients + $strip * $block_channels;
  const Ring ring = {kept, (Int *)(kept + $ring_floats), $slots, $ring_pixels, $block_channels};
  if ($channels % WIDTH) fill(gradients, 0, 1, $strip * $block_channels + $ring_floats, 0);
  fill(KERNEL_sums(call, part, 0) + own.start, round_up($channels, PANEL), $y_taps * $x_taps,
       round_up(own.count, PANEL), 0);
  for (Int first = own.start; first < own.start + own.count; first += $block_channels) {
    const Range channels = clipped(first, $block_channels, own.start + own.count);
    for (Int line = lines.start; line < lines.start + lines.count; line++) {
      const Int y = line % $result_height, n = line / $result_height / strips;
      const Range xs = clipped(line / $result_height % strips * $strip, $strip, $result_width);
      const Int pixel = (n * $result_height + y) * $result_width + xs.start;
      KERNEL_read1(call, gradients, $block_channels, pixel, 1, xs.count, channels.start, channels.count);
      Prefetches ahead;
      start_prefetches(&ahead, 0);
      if ($prefetches && y + 1 < $result_height) {
        const Range next = {y * $y_stride + $y_highest + 1, $y_stride};
        KERNEL_read1_ahead(call, &ahead, pixel + $result_width, 1, xs.count, channels.start, channels.count);
        note_pixels(call, &ahead, KERNEL_read0_ahead, image, n, next, 1,
                    (Range){xs.start * $x_stride + $x_first, $ring_pixels}, 1, channels);
      }
      const Int lines_at_once = ceil_div(ahead.lines, $y_taps * ceil_div(channels.count, WIDTH));
      if (line == lines.start || !y) empty_ring(ring);
      ROLLED for (Int y_tap = 0; y_tap < $y_taps; y_tap++) {
        const float *row = ring_row(call, image, ring, n, y * $y_stride + $y_first + y_tap * $y_apart,
                                    xs.start * $x_stride + $x_first, channels);
        if (!row) continue;
        ROLLED for (Int j = 0; j < channels.count; j += WIDTH) {
          if ($prefetches) prefetch(&ahead, lines_at_once);
          vec sums[$x_taps] = {{0}};
          Int x = 0;
          ROLLED for (; x + $group <= xs.count; x += $group)
            KERNEL_pixels(sums, row + x * $x_stride * $block_channels + j, gradients + x * $block_channels + j, $group);
          ROLLED for (; x < xs.count; x++)
            KERNEL_pixels(sums, row + x * $x_stride * $block_channels + j, gradients + x * $block_channels + j, 1);
          UNROLLED for (int tap = 0; tap < $x_taps; tap++) {
            float *total = KERNEL_sums(call, part, y_tap * $x_taps + tap) + first + j;
            store(total, WIDTH, load(total, WIDTH) + sums[tap]);
          }
        }
      }
    }
  }
}

// Adds a panel of one part's sums to another's.
OUT_OF_LINE void KERNEL_add_part(const Call *call, Int to, Int from, Int first) {
  ROLLED for (Int tap = 0; tap < $y_taps * $x_taps; tap++) {
    float *total = KERNEL_sums(call, to, tap) + first;
    EACH_VECTOR(PANEL, store(total + j, lanes,
                             load(total + j, lanes) + load(KERNEL_sums(call, from, tap) + first + j, lanes));)
  }
}

static void KERNEL_join(const Call *call, Int task, float *filters) {
  const Int taps = $y_taps * $x_taps;
  for (Int first = 0; first < $channels; first += PANEL) {
    const Int count = least(PANEL, $channels - first);
    for (Int part = 1; part < KERNEL_row_parts(call); part++) KERNEL_add_part(call, 0, part, first);
    call->runtime->transpose(filters, taps, KERNEL_sums(call, 0, 0) + first, round_up($channels, PANEL), taps, count);
    KERNEL_write(call, 0, filters, taps, first, 1, count, 0, taps);
  }
}

void KERNEL(const Call *call) {
  call->runtime->run(call, KERNEL_task, KERNEL_row_parts(call) * KERNEL_column_parts(call));
  KERNEL_run(call, KERNEL_join, 1, 1);
}
