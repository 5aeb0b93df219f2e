// The layer norm of a row of doubles. The variance is taken about the mean, so that a large mean is harmless.
const double *x = (const double *)call->arguments[0] + outer * length;
const double *scale = (const double *)call->arguments[1], *shift = (const double *)call->arguments[2];
double *y = (double *)call->arguments[3] + outer * length, mean = 0, variance = 0;
for (Int i = 0; i < length; i++) mean += x[i];
mean /= length;
for (Int i = 0; i < length; i++) variance += (x[i] - mean) * (x[i] - mean);
const double factor = 1 / square_root_f64(variance / length + $eps);
for (Int i = 0; i < length; i++) y[i] = (x[i] - mean) * factor * scale[i] + shift[i];
