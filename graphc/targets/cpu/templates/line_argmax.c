// The place of the first largest element, or of the first NaN. Those are rare, and are looked for afterwards.
const $type *x = (const $type *)call->arguments[0] + outer * length * inner + column;
Int *y = (Int *)call->arguments[1] + outer * inner + column, places[$columns];
$type best[$columns];
int has_nan = 0;
for (Int k = 0; k < columns; k++) best[k] = x[k], places[k] = 0;
ROLLED for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) {
    const $type next = x[i * inner + k];
    places[k] = next > best[k] ? i : places[k], best[k] = next > best[k] ? next : best[k], has_nan |= next != next;
  }
ROLLED for (Int i = has_nan ? length : 0; i--;)
  EACH_ROW(k, columns) places[k] = x[i * inner + k] != x[i * inner + k] ? i : places[k];
for (Int k = 0; k < columns; k++) y[k] = places[k];
