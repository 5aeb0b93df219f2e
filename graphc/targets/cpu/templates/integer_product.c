// A convolution or a matrix product of bytes. A task takes blocks of positions, and for each block strips of filters.
// A window has a line for each row of its taps, in which the taps and their channels lie side by side.

#define KERNEL_Operand ${microkernel}_Operand

// What the tiles of one block and one strip share.
typedef struct {
  const KERNEL_Operand *windows;
  const Int *starts;  // of each position's window
  const int *totals;  // of each position's integers, less their zero points
  const I8 *filters;
  int *offsets;  // what the zero point adds to each sum
  float *results, *scaled;  // of a block of positions; of a tile, over the blocks of the depth so far
  Int first_row, column;
} KERNEL_Strip;

INLINE int KERNEL_zero_point(const Call *call) { return *(const U8 *)call->arguments[$zero_point]; }

// Takes a vector of results to the epilogue, or to the block that waits for it.
INLINE void KERNEL_put(const Call *call, const KERNEL_Strip *strip, Int row, Int j, int lanes, vec y) {
  if ($finishes) $write_vector;
  else store(strip->results + row * $results_step + j, WIDTH, y);
}

$tiles

// Reads `count` pixels of one row of the image, which lie `x_step` apart. Outside the image lies the zero point.
INLINE void KERNEL_fetch(const Call *call, KERNEL_Operand *restrict to, const Int to_step, Int n, Int y, Int x,
                         const Int x_step, Int count, Int group) {
  const Range inside = pixels_inside((Image){0, $height, $width}, y, x, x_step, count);
  const Int first = inside.start, end = first + inside.count, from_step = x_step * $groups * $channels;
  const KERNEL_Operand zero_point = KERNEL_zero_point(call);
  EACH_ROW(i, count - inside.count)
    for (Int c = 0; c < $channels; c++) to[(i < first ? i : i + inside.count) * to_step + c] = zero_point;
  if (!inside.count) return;
  const Int pixel = (n * $height + y) * $width + x + first * x_step;
  const U8 *restrict from = (const U8 *)call->arguments[$image] + (pixel * $groups + group) * $channels;
  if (from_step == $channels && to_step == $channels)
    for (Int c = 0; c < inside.count * $channels; c++) to[first * $channels + c] = from[c];
  else
    ROLLED for (Int i = first; i < end; i++, from += from_step)
      for (Int c = 0; c < $channels; c++) to[i * to_step + c] = from[c];
}

// Copies the windows of a block. Those of neighbouring positions may share their pixels.
INLINE void KERNEL_gather(const Call *call, KERNEL_Operand *band, Int *starts, Range block, Int group) {
  for (Int i = 0, used = 0; i < block.count;) {
    const Segment s = segment_at(block.start + i, block.start + block.count, $result_height, $result_width);
    const Int x = s.x * $x_stride - $x_pad, shared = (s.count - 1) * $x_stride + $x_taps;
    EACH_ROW(line, $y_taps) EACH_ROW(tap, $shares ? 1 : $x_taps)
      KERNEL_fetch(call, band + used + line * $line_step + tap * $channels, $shares ? $channels : $window_step, s.n,
                   s.y * $y_stride - $y_pad + line * $y_dilation, x + tap * $x_dilation, $shares ? 1 : $x_stride,
                   $shares ? shared : s.count, group);
    EACH_ROW(j, s.count) starts[i++] = used + j * $window_step;
    used += $shares ? shared * $channels : s.count * $window_step;
  }
}

INLINE int KERNEL_total(const Call *call, const KERNEL_Operand *window) {
  int total = -KERNEL_zero_point(call) * $y_taps * $x_taps * $channels;
  EACH_ROW(line, $y_taps) for (Int c = 0; c < $x_taps * $channels; c++) total += window[line * $line_step + c];
  return total;
}

// Notes the results of a block, and the pixels that its windows need beside those of the block before.
INLINE void KERNEL_note_block(const Call *call, Prefetches *ahead, Range block, Range columns) {
  const Segment s = segment_at(block.start, block.start + 1, $result_height, $result_width);
  const Int y = s.y * $y_stride - $y_pad + ($y_taps - least($y_taps, $y_stride)) * $y_dilation;
  const Int pixel = most(0, (s.n * $height + y) * $width + s.x * $x_stride);
  const Int count = least(block.count * $y_stride * $x_stride, (Int)$batch * $height * $width - pixel);
  const Range channels = {0, $groups * $channels};
  if (count > 0) note(ahead, (const U8 *)call->arguments[$image], 1, channels, pixel, 1, count, 0, channels.count);
  KERNEL_write_ahead(call, ahead, block.start, 1, block.count, columns.start, columns.count);
}

INLINE Int KERNEL_positions(const Call *call) { return (Int)$batch * $result_height * $result_width; }
INLINE Int KERNEL_blocks(const Call *call) { return block_count(KERNEL_positions(call), $block_rows); }
INLINE Int KERNEL_row_parts(const Call *call) { return least(MOST_PARTS, KERNEL_blocks(call)); }
INLINE Int KERNEL_column_parts(const Call *call) {
  return column_parts(call, KERNEL_row_parts(call), $groups * ceil_div($filters, $strip));
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int across = KERNEL_column_parts(call), part = task / across, strips = ceil_div($filters, $strip);
  const Range blocks = part_of(KERNEL_blocks(call), 1, KERNEL_row_parts(call), part);
  const Range numbers = part_of($groups * strips, 1, across, task % across);
  const Range columns = $groups > 1 ? (Range){0, 0} : clipped(numbers.start * $strip, numbers.count * $strip, $filters);
  KERNEL_Operand *zero_points = (KERNEL_Operand *)(own + $zero_points_at), *band = (KERNEL_Operand *)(own + $band_at);
  Int starts[$block_rows];
  int totals[$block_rows];
  KERNEL_Strip strip = {band, starts, totals, .offsets = (int *)(own + $offsets_at), .results = own, .scaled = own + $scaled_at};
  Prefetches ahead;
  const KERNEL_Operand zero_point = KERNEL_zero_point(call);
  for (Int c = 0; c < $zero_point_count; c++) zero_points[c] = zero_point;
  KERNEL_begin();
  for (Int index = blocks.start; index < blocks.start + blocks.count; index++) {
    const Range block = part_of(KERNEL_positions(call), $tile_rows, KERNEL_blocks(call), index);
    start_prefetches(&ahead, 0);
    if ($prefetches && index + 1 < KERNEL_blocks(call))
      KERNEL_note_block(call, &ahead, part_of(KERNEL_positions(call), $tile_rows, KERNEL_blocks(call), index + 1), columns);
    const Int lines_at_once = ceil_div(ahead.lines, most(1, ceil_div(block.count, $tile_rows) * numbers.count));
    for (Int number = numbers.start; number < numbers.start + numbers.count; number++) {
      const Int group = number / strips;
      const Range filters = clipped(number % strips * $strip, $strip, $filters);
      if (number == numbers.start || !filters.start) {
        if ($reads_in_place) {
          strip.windows = (const KERNEL_Operand *)call->arguments[$image];
          EACH_ROW(i, block.count) starts[i] = ((block.start + i) * $groups + group) * $channels;
        } else KERNEL_gather(call, band, starts, block, group);
        if ($has_filter_zero_points) EACH_ROW(i, block.count) totals[i] = KERNEL_total(call, strip.windows + starts[i]);
      }
      const Int panel = group * ceil_div($filters, PANEL) + filters.start / PANEL;
      strip.filters = (const I8 *)call->arguments[$filter] + panel * $panel_bytes + filters.start % PANEL * 4;
      strip.first_row = block.start, strip.column = group * $filters + filters.start;
#define KERNEL_STRIP(columns) KERNEL_strip(call, &strip, zero_points, block.count, &ahead, lines_at_once, columns)
      if ($filters % $strip == 0 || ($filters > $strip && filters.count == $strip)) KERNEL_STRIP($strip);
      else KERNEL_STRIP($filters % $strip);
      if (!$finishes) KERNEL_write(call, part, own, $results_step, block.start, 1, block.count, strip.column, filters.count);
    }
  }
  KERNEL_end();
}

void KERNEL(const Call *call) {
  KERNEL_run(call, KERNEL_task, KERNEL_row_parts(call), KERNEL_column_parts(call));
}
