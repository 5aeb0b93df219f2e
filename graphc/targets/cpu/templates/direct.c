// A convolution as a product of windows and packed filters. A transposed one is a convolution for each phase: the
// results whose coordinates leave the same remainders. Channels and filters are counted in one group.
// The filter may hold pairs of bfloat16, and the windows may be paired for it too.

// For each phase: how many taps it has, where the first one reads, and how far apart they read.
static const Int KERNEL_y_phases[$y_phases][3] = {$y_taps}, KERNEL_x_phases[$x_phases][3] = {$x_taps};

INLINE Int KERNEL_positions(const Call *call) {
  return (Int)$batch * ceil_div($result_height, $y_phases) * ceil_div($result_width, $x_phases);
}

INLINE Int KERNEL_row_parts(const Call *call) {
  return least(MOST_PARTS, block_count(KERNEL_positions(call), $block_rows));
}

INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), $groups * ceil_div($filters, PANEL));
}

// Reads the windows as [x, y, channel]. Each is then contiguous, and those that overlap share their columns.
INLINE void KERNEL_gather(const Call *call, float *band, Int *starts, Range block, const Int *ys, const Int *xs,
                          Int group) {
  const Image image = {KERNEL_read0, $height, $width, 0};
  const Range channels = {group * $channels, $channels};
  const Int column = ys[0] * $channels, shares = xs[2] == 1 && xs[0] > $x_stride;
  const Int window_step = shares ? $x_stride * column : xs[0] * column + $window_gap;
  for (Int i = 0, used = 0; i < block.count;) {
    Segment s = segment_at(block.start + i, block.start + block.count, ceil_div($result_height, $y_phases),
                           ceil_div($result_width, $x_phases));
    const Int x = s.x * $x_stride + xs[1], shared_columns = (s.count - 1) * $x_stride + xs[0];
    for (Int ty = 0; ty < ys[0]; ty++)
      for (Int tx = 0; tx < (shares ? 1 : xs[0]); tx++)
        fetch(call, image, band + used + tx * column + ty * $channels, shares ? column : window_step, s.n,
              s.y * $y_stride + ys[1] + ty * ys[2], x + tx * xs[2], shares ? 1 : $x_stride,
              shares ? shared_columns : s.count, channels);
    for (Int j = 0; j < s.count; j++) starts[i++] = used + (j * window_step >> $in_pairs);
    const Int floats = shares ? shared_columns * column : s.count * window_step;
    if ($in_pairs) pair_columns(band + used, 0, band + used, 0, 1, floats);
    used += floats >> $in_pairs;
  }
}

INLINE void KERNEL_note_windows(const Call *call, Prefetches *ahead, Range block) {
  const Image image = {0, $height, $width};
  const Int *ys = KERNEL_y_phases[0], *xs = KERNEL_x_phases[0], x_step = xs[0] == 1 ? $x_stride : 1;
  for (Int i = 0; i < block.count;) {
    Segment s = segment_at(block.start + i, block.start + block.count, ceil_div($result_height, $y_phases),
                           ceil_div($result_width, $x_phases));
    const Int fresh = least(ys[0], $y_stride), columns = ((s.count - 1) * $x_stride + (xs[0] - 1) * xs[2]) / x_step + 1;
    const Range rows = {s.y * $y_stride + ys[1] + (ys[0] - fresh) * ys[2], fresh};  // the others have just been read
    note_pixels(call, ahead, KERNEL_read0_ahead, image, s.n, rows, ys[2], (Range){s.x * $x_stride + xs[1], columns},
                x_step, (Range){0, $groups * $channels});
    i += s.count;
  }
}

INLINE void KERNEL_scatter(const Call *call, Int part, const float *sums, Range block, Int y_phase, Int x_phase,
                           Range filters) {
  if ($y_phases * $x_phases == 1) {
    KERNEL_write(call, part, sums, $sums_step, block.start, 1, block.count, filters.start, filters.count);
    return;
  }
  for (Int i = 0; i < block.count;) {
    Segment s = segment_at(block.start + i, block.start + block.count, ceil_div($result_height, $y_phases),
                           ceil_div($result_width, $x_phases));
    const Int y = s.y * $y_phases + y_phase, x = s.x * $x_phases + x_phase;
    const Int pixel = (s.n * $result_height + y) * $result_width + x,
              count = least(s.count, ceil_div($result_width - x, $x_phases));
    if (y < $result_height && count > 0)
      KERNEL_write(call, part, sums + i * $sums_step, $sums_step, pixel, $x_phases, count, filters.start, filters.count);
    i += s.count;
  }
}

static void KERNEL_finish(const Product *p, const Tile *tile) {
  enum { VECTORS = $strip / WIDTH < ${microkernel}_VECTORS ? $strip / WIDTH : ${microkernel}_VECTORS };
  vec sums[${microkernel}_ROWS][${microkernel}_WIDEST];
  ${microkernel}_sum_tile(sums, p, tile, ${microkernel}_ROWS, VECTORS);
  WITH_OWN_ARGUMENTS(call, p->call, $argument_count)
  const Int row = tile->row, column = tile->column;
  UNROLLED for (int i = 0; i < ${microkernel}_ROWS; i++)
    UNROLLED for (int j = 0; j < VECTORS; j++) $write_vector;
}

static void KERNEL_task(const Call *call, Int task, float *sums) {
  const Int across = KERNEL_column_parts(call), part = task / across, panels = ceil_div($filters, PANEL);
  const Int panel = (Int)$taps * ($channels >> $has_pairs) * PANEL;
  const Int all_blocks = block_count(KERNEL_positions(call), $block_rows);
  const Range blocks = part_of(all_blocks, 1, KERNEL_row_parts(call), part);
  const Int may_finish = $finishes && KERNEL_positions(call) >= 2 * $block_rows;
  const Range own = part_of($groups * panels, may_finish ? $strip / PANEL : 1, across, task % across);
  float *band = sums + $block_rows * $sums_step;
  Int starts[$block_rows];
  Prefetches ahead;
  for (Int number = blocks.start; number < blocks.start + blocks.count; number++) {
    const Range block = part_of(KERNEL_positions(call), $tile_rows, all_blocks, number);
    const float *phase_filters = (const float *)call->arguments[$filter];
    for (Int y_phase = 0; y_phase < $y_phases; y_phase++)
      for (Int x_phase = 0; x_phase < $x_phases; x_phase++) {
        const Int *ys = KERNEL_y_phases[y_phase], *xs = KERNEL_x_phases[x_phase];
        const Int depth = ys[0] * xs[0] * ($channels >> $has_pairs), a_words = $channels >> $in_pairs;
        Int held = 0;  // columns of sums that wait for the epilogue, so that it takes narrow groups together
        for (Int first = own.start, end = own.start + own.count, next; first < end; first = next) {
          const Int group = first / panels;
          Range filters = clipped(first % panels * PANEL, (end - first) * PANEL, $filters);
          if (filters.count > $widest_strip) filters.count = $strip;
          next = first + ceil_div(filters.count, PANEL);
          const Range results = {group * $filters + filters.start, filters.count};
          start_prefetches(&ahead, block.count * filters.count * depth);
          if ($prefetches && $y_phases * $x_phases == 1)
            KERNEL_write_ahead(call, &ahead, block.start, 1, block.count, results.start, results.count);
          if ($prefetches && !y_phase && !x_phase && next == end && number + 1 < all_blocks)
            KERNEL_note_windows(call, &ahead, part_of(KERNEL_positions(call), $tile_rows, all_blocks, number + 1));
          const float *stored = (const float *)$stored;  // an operand that is a matrix of windows as it is
          if (!stored && (first == own.start || !filters.start))
            KERNEL_gather(call, band, starts, block, ys, xs, group);
          const float *b = phase_filters + first * panel;
          const int finishes = may_finish && block.count % ${microkernel}_ROWS == 0;
          call->runtime->$multiply(&(Product){
            .rows = block.count, .columns = filters.count, .depth = depth, .a_step = 1 + $has_pairs - $in_pairs,
            .ahead = &ahead,
            .a = stored ? stored + (block.start * $groups + group) * a_words : band,
            .a_rows = stored ? 0 : starts, .a_row = $groups * a_words,
            .b = b, .b_panel = panel, .b_step = PANEL, .next_b = $streams ? b + $strip / PANEL * panel : 0,
            .c = sums + held, .c_row = $sums_step,
            .finish = finishes ? KERNEL_finish : 0, .call = call, .row = block.start, .column = results.start,
          });
          held += finishes ? 0 : results.count;
          if (held && (next == end || held + $widest_strip > $sums_step)) {
            KERNEL_scatter(call, part, sums, block, y_phase, x_phase, (Range){results.start + results.count - held, held});
            held = 0;
          }
        }
        phase_filters += depth * PANEL;
      }
  }
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
