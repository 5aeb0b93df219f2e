// From [filters, channels, taps], or for a transposed convolution [channels, filters, taps], to
// [groups * panels, points, channels, PANEL]. The counts of filters and channels are those of one group.

// From a filter's taps to its points.
INLINE void KERNEL_transform(const float *from, float *to, Int to_step) {
$transform
}

static void KERNEL_task(const Call *call, Int task, float *block) {
  const float *w = (const float *)call->arguments[$filter];
  const Int panels = ceil_div($filters, PANEL), taps = $taps, channels = $channels;
  // A task takes what is contiguous in the filter.
  const Range own = $transposed ? (Range){task / $channel_blocks * panels, panels} : (Range){task, 1};
  const Range all =
      $transposed ? clipped(task % $channel_blocks * $block_channels, $block_channels, channels) : (Range){0, channels};
  for (Int panel = own.start; panel < own.start + own.count; panel++) {
    const Int group = panel / panels;
    const Range filters = clipped(panel % panels * PANEL, PANEL, $filters);
    if (filters.count < PANEL) fill(block, PANEL, $block_channels * taps, PANEL, 0);
    for (Int first = all.start; first < all.start + all.count; first += $block_channels) {
      const Int count = least($block_channels, channels - first);
      if (!$transposed) {
        const float *from = w + ((group * $filters + filters.start) * channels + first) * taps;
        call->runtime->transpose(block, PANEL, from, channels * taps, filters.count, count * taps);
      }
      for (Int c = 0; c < count; c++) {
        float *filter = block + c * taps * PANEL;
        if ($transposed) {
          const float *from = w + ((group * channels + first + c) * $filters + filters.start) * taps;
          if (taps == 1) EACH_VECTOR(filters.count, store(filter + j, lanes, load(from + j, lanes));)
          else call->runtime->transpose(filter, PANEL, from, taps, filters.count, taps);
        }
        if ($has_pairs && c % 2 == 0) continue;
        if ($has_pairs) pair_rows(filter, 0, filter - taps * PANEL, taps * PANEL, 2, taps * PANEL);
        else if ($rounds) EACH_WHOLE_VECTOR(taps * PANEL, store(filter + j, WIDTH, round_to_bf16(load(filter + j, WIDTH)));)
        float *to = (float *)call->arguments[$packed] + ((panel * $points * channels + first + c) >> $has_pairs) * PANEL;
        for (Int j = 0; j < PANEL; j += WIDTH) KERNEL_transform(filter + j, to + j, (channels >> $has_pairs) * PANEL);
      }
    }
  }
}

void KERNEL(const Call *call) {
  call->runtime->run(call, KERNEL_task, $groups * ($transposed ? $channel_blocks : ceil_div($filters, PANEL)));
}
