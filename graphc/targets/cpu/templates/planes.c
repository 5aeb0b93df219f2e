// Reads a block of stacked planes, given the functions that read the volumes' pixels.
// With `ahead` it only notes the memory.
INLINE void ${stack}_planes(const Call *call, Prefetches *ahead, float *to, Int to_step, Int row, Int row_step, Int rows,
                           Int column, Int columns) {
  const Int first_tap = column / $channels, taps = ceil_div(column + columns, $channels) - first_tap;
  for (Int i = 0, count; i < rows; i += count) {
    const Int image = (row + i * row_step) / $pixels, pixel = (row + i * row_step) % $pixels;
    const Int volume = image / $count * $depth, start = $first + image % $count * $stride;
    count = least(rows - i, row_step == 1 ? $pixels - pixel : ceil_div($pixels - pixel, row_step));
    if ($pixels == 1 && column % $channels == 0 && columns % $channels == 0) {  // a signal: all taps at once
      if (!ahead)
        fetch(call, (Image){$read, 1, $depth, 0}, to + i * to_step, $channels, image / $count, 0,
              start + first_tap * $apart, $apart, taps, (Range){0, $channels});
      continue;
    }
    ROLLED for (Int tap = first_tap; tap < first_tap + taps; tap++) {
      const Int plane = start + tap * $apart, from = (volume + plane) * $pixels + pixel;
      const Int first = most(column, tap * $channels), width = least(column + columns, (tap + 1) * $channels) - first;
      if (plane < 0 || plane >= $depth) {
        if (!ahead) fill(to + i * to_step + first - column, to_step, count, width, 0);
      } else if (ahead) {
        ${read}_ahead(call, ahead, from, row_step, count, first - tap * $channels, width);
      } else {
        $read(call, to + i * to_step + first - column, to_step, from, row_step, count, first - tap * $channels, width);
      }
    }
  }
}

OUT_OF_LINE void $stack(const Call *call, float *to, Int to_step, Int row, Int row_step, Int rows, Int column, Int columns) {
  ${stack}_planes(call, 0, to, to_step, row, row_step, rows, column, columns);
}

OUT_OF_LINE void ${stack}_ahead(const Call *call, Prefetches *ahead, Int row, Int row_step, Int rows, Int column,
                               Int columns) {
  if (ahead) ${stack}_planes(call, ahead, 0, 0, row, row_step, rows, column, columns);
}
