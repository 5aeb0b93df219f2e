// The tiles of one strip, in vector registers. The depth is in runs: the lines of a window, or blocks with their scales.

#define KERNEL_begin()
#define KERNEL_end()

// Adds one run of the depth. Its first tiles each fetch a panel of the next strip, and a tile of one row all of them.
INLINE void KERNEL_add_run(ints sums[][$widest], const KERNEL_Strip *strip, const KERNEL_Operand *const *a, Int at, Int run,
                           Int next, const int fetched, const int rows, const int vectors) {
  const I8 *b = strip->filters + run * $run_words * LINE;
  ${microkernel}_add_tile(sums, a, at, b, $panel_bytes, $run_words, b + next, $streams * fetched, rows, vectors, $has_nibbles);
}

// The zero point's share of the sums is the product of a row that holds nothing else.
INLINE void KERNEL_offsets(const KERNEL_Strip *strip, const KERNEL_Operand *zero_points, const int vectors) {
  const int is_needed = zero_points[0] || $shifts_operand;
  ints sums[1][$widest] = {{{0}}};
  EACH_ROW(run, $runs) {
    if (is_needed) KERNEL_add_run(sums, strip, &zero_points, 0, run, 0, 0, 1, vectors);
    if (!$has_blocks && run < $runs - 1) continue;
    UNROLLED for (int j = 0; j < vectors; j++) {
      *(ints *)(strip->offsets + $has_blocks * run * $strip + j * WIDTH) = -sums[0][j];
      sums[0][j] = (ints){0};
    }
  }
}

// A tile of one row computes its offsets on the way, as a second row, so that it passes over the filters once.
INLINE void KERNEL_tile(const Call *call, const KERNEL_Strip *strip, const KERNEL_Operand *zero_points, Int first,
                        Int count, Int next, const int rows, const int columns) {
  const int vectors = (columns + WIDTH - 1) / WIDTH, is_alone = rows == 1;
  const KERNEL_Operand *a[$tile_rows + 1];
  ints sums[$tile_rows + 1][$widest];
  vec (*scaled)[$strip / WIDTH] = (void *)strip->scaled;  // in memory, since the integers fill the registers
  UNROLLED for (int i = 0; i < rows; i++) {
    a[i] = strip->windows + strip->starts[first + least(i, count - 1)];
    if ($has_blocks) UNROLLED for (int j = 0; j < vectors; j++) scaled[i][j] = number(0);
  }
#define KERNEL_START(run)                                                                                 \
  UNROLLED for (int i = 0; i < rows + is_alone; i++) UNROLLED for (int j = 0; j < vectors; j++)           \
    sums[i][j] = is_alone ? (ints){0} : *(const ints *)(strip->offsets + run * $strip + j * WIDTH);
  KERNEL_START(0)
  EACH_ROW(run, $runs) {
    if ($has_blocks) KERNEL_START(run)
    const KERNEL_Operand *both[] = {a[0] + run * $run_step, zero_points};
    if (is_alone) KERNEL_add_run(sums, strip, both, 0, run, next, ceil_div(columns, PANEL), 2, vectors);
    else KERNEL_add_run(sums, strip, a, run * $run_step, run, next, 1, rows, vectors);
    if (!$has_blocks) continue;
    UNROLLED for (int j = 0; j < vectors; j++) {
      const Int column = strip->column + j * WIDTH, at = (column / PANEL * $runs + run) * PANEL + column % PANEL;
      if (is_alone) __builtin_prefetch($filter_scales + at + ceil_div($strip, PANEL) * $runs * PANEL, 0, 2);
      const vec scales = $load_scales($filter_scales + at, WIDTH);
      UNROLLED for (int i = 0; i < rows; i++) {
        const float scale = $row_scales[(strip->first_row + first + least(i, count - 1)) * $runs + run];
        scaled[i][j] = multiply_add(as_floats(is_alone ? sums[0][j] - sums[1][j] : sums[i][j]), scales * scale, scaled[i][j]);
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    if (i >= count) break;
    UNROLLED for (int j = 0; j < vectors; j++) {
      const int lanes = least(WIDTH, columns - j * WIDTH);
      ints sum = is_alone ? sums[0][j] - sums[1][j] : sums[i][j];
      if ($has_filter_zero_points)
        sum -= (ints)load_words($filter_zero_points + strip->column + j * WIDTH, lanes) * strip->totals[first + i];
      const vec y = !$has_blocks ? as_floats(sum) : $has_nibbles ? scaled[i][j] / 16 : scaled[i][j];
      KERNEL_put(call, strip, first + i, j * WIDTH, lanes, y);
    }
  }
}

INLINE void KERNEL_strip(const Call *shared_call, const KERNEL_Strip *shared_strip, const KERNEL_Operand *zero_points,
                         Int rows, Prefetches *ahead, Int lines_at_once, const int columns) {
  WITH_OWN_ARGUMENTS(call, shared_call, $argument_count)
  const KERNEL_Strip own_strip = *shared_strip, *strip = &own_strip;
  const Int panels = ceil_div($strip, PANEL);
  if ($most_rows == 1 || ($may_have_one_row && rows == 1)) {
    if (rows) KERNEL_tile(call, strip, zero_points, 0, 1, panels * $panel_bytes, 1, columns);
    return;
  }
  KERNEL_offsets(strip, zero_points, (columns + WIDTH - 1) / WIDTH);
  ROLLED for (Int first = 0, tile = 0; first < rows; first += $tile_rows, tile++) {
    if ($prefetches) prefetch(ahead, lines_at_once);
    const Int count = $has_whole_tiles ? $tile_rows : least($tile_rows, rows - first);
    KERNEL_tile(call, strip, zero_points, first, count, tile < panels ? (panels + tile) * $panel_bytes : 0, $tile_rows, columns);
  }
}
