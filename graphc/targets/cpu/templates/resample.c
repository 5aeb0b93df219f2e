// Linear interpolation of an image at given places, or its transpose. The places of an axis never fall.

// The pixels of the operand that may weigh in result `i`. They lie inside it, whatever the places hold.
INLINE Range KERNEL_sources(const float *places, Int i, Int size) {
  if (!$transposed) {
    const Int below = places[i] > 0 ? (places[i] < size - 1 ? (Int)places[i] : size - 1) : 0;
    return clipped(least(below, size - 1), 2, size);
  }
  Int low = 0, high = size;
  while (low < high) {
    const Int middle = (low + high) / 2;
    if (places[middle] > i - 1) high = middle;
    else low = middle + 1;
  }
  while (high < size && places[high] < i + 1) high++;
  return (Range){low, high - low};
}

INLINE float KERNEL_weight(const float *places, Int i, Int source) {
  return 1 - __builtin_fabsf($transposed ? places[source] - i : places[i] - source);
}

INLINE void KERNEL_add(float *to, const float *from, Int count, float weight, int adds) {
  ROLLED for (Int j = 0; j < count; j += WIDTH)
    store(to + j, WIDTH, multiply_add(load(from + j, WIDTH), number(weight), adds ? load(to + j, WIDTH) : number(0)));
}

INLINE Int KERNEL_parts(const Call *call) {
  return least(MOST_PARTS, block_count((Int)$batch * $result_height, 16));
}

static void KERNEL_task(const Call *call, Int task, float *blended) {
  const float *y_places = (const float *)call->arguments[$y_places],
              *x_places = (const float *)call->arguments[$x_places];
  const Range lines = part_of((Int)$batch * $result_height, 1, KERNEL_parts(call), task);
  const Int row_floats = (Int)$width * $block_channels;
  const Image image = {KERNEL_read0, $height, $width, 0};
  float *kept = blended + row_floats, *results = kept + $slots * row_floats;
  Int held[$slots], *x_sources = (Int *)(results + $strip * $block_channels);
  const Ring ring = {kept, held, $slots, $width, $block_channels};
  for (Int x = 0; x < $result_width; x++) ((Range *)x_sources)[x] = KERNEL_sources(x_places, x, $width);
  fill(kept, 0, 1, $slots * row_floats, 0);
  for (Int first = 0; first < $channels; first += $block_channels) {
    const Range channels = clipped(first, $block_channels, $channels);
    for (Int line = lines.start; line < lines.start + lines.count; line++) {
      const Int y = line % $result_height;
      const Range ys = KERNEL_sources(y_places, y, $height);
      if (line == lines.start || !y) empty_ring(ring);
      int has_row = 0;
      for (Int source = ys.start; source < ys.start + ys.count; source++) {
        const float weight = KERNEL_weight(y_places, y, source);
        if (weight > 0)
          KERNEL_add(blended, ring_row(call, image, ring, line / $result_height, source, 0, channels), row_floats,
                     weight, has_row++);
      }
      for (Int start = 0; start < $result_width; start += $strip) {
        const Int count = least($strip, $result_width - start);
        for (Int i = 0; i < count; i++) {
          const Range xs = ((Range *)x_sources)[start + i];
          float *result = results + i * $block_channels;
          int has_pixel = 0;
          for (Int source = xs.start; has_row && source < xs.start + xs.count; source++) {
            const float weight = KERNEL_weight(x_places, start + i, source);
            if (weight > 0)
              KERNEL_add(result, blended + source * $block_channels, $block_channels, weight, has_pixel++);
          }
          if (!has_pixel) fill(result, 0, 1, $block_channels, 0);
        }
        KERNEL_write(call, task, results, $block_channels, line * $result_width + start, 1, count, channels.start,
                     channels.count);
      }
    }
  }
}

void KERNEL(const Call *call) { KERNEL_run(call, KERNEL_task, KERNEL_parts(call), 1); }
