// The softmax of doubles. A NaN reaches all results through the sum.
const double *x = (const double *)call->arguments[0] + outer * length * inner + column;
double *y = (double *)call->arguments[1] + outer * length * inner + column, largest[$columns], totals[$columns];
for (Int k = 0; k < columns; k++) largest[k] = -INFINITE, totals[k] = 0;
for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) largest[k] = x[i * inner + k] > largest[k] ? x[i * inner + k] : largest[k];
for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) y[i * inner + k] = exponential_f64(x[i * inner + k] - largest[k]);
for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) totals[k] += y[i * inner + k];
for (Int i = 0; i < length; i++)
  for (Int k = 0; k < columns; k++) y[i * inner + k] /= totals[k];
