// A sum, a mean, a maximum or a minimum. Each result takes several lines if the reduced axes are not adjacent.
// A long line of adjacent elements has LINE_LANES totals, which are combined at the end.
const $type *first = (const $type *)call->arguments[0] + $outer_offset + column;
$type *y = ($type *)call->arguments[1] + outer * inner + column;
const Int lines = $lines, whole = $is_row ? length / LINE_LANES * LINE_LANES : 0;
$total totals[$columns], lanes[LINE_LANES];
for (Int k = 0; k < columns; k++) totals[k] = $identity;
ROLLED for (Int line = 0; line < lines; line++) {
  const $type *x = first + $line_offset;
  if (whole) {
    for (int k = 0; k < LINE_LANES; k++) lanes[k] = x[k];
    for (Int i = LINE_LANES; i < whole; i += LINE_LANES)
      for (int k = 0; k < LINE_LANES; k++) COMBINE($total, lanes[k], x[i + k], $formula);
    for (int k = 0; k < LINE_LANES; k++) COMBINE($total, totals[0], lanes[k], $formula);
  }
  ROLLED for (Int i = whole; i < length; i++)
    for (Int k = 0; k < columns; k++) COMBINE($total, totals[k], x[i * inner + k], $formula);
}
for (Int k = 0; k < columns; k++) y[k] = $is_mean ? totals[k] / (lines * length) : totals[k];
