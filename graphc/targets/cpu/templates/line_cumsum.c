// Running sums.
const Int start = (outer * length + ($reverse ? length - 1 : 0)) * inner + column, step = $reverse ? -inner : inner;
const $type *x = (const $type *)call->arguments[0] + start;
$type *y = ($type *)call->arguments[1] + start;
$total totals[$columns];
for (Int k = 0; k < columns; k++) totals[k] = 0;
for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) {
    const $total before = totals[k];
    COMBINE($total, totals[k], x[i * step + k], $formula);
    y[i * step + k] = $exclusive ? before : totals[k];
  }
