// The arithmetic of a scan in float64.

#define EACH_ELEMENT(count, ...) for (Int j = 0; j < (count); j++) { __VA_ARGS__ }

INLINE double KERNEL_sigmoid(double x) { return 1 / (1 + exponential_f64(-x)); }

// Each panel meets three rows at a time, or one of those that are left.
INLINE void KERNEL_multiply_rows(double *sums, const double *a, const double *panel, Int depth, const int rows) {
  enum { LANES = WIDTH / 2, VECTORS = PANEL / LANES };
  f64_vec totals[3][VECTORS] = {0};
  EACH_ROW(k, depth) UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < VECTORS; j++) {
    const f64_vec b = *(const f64_vec *)(panel + k * PANEL + j * LANES);
    totals[i][j] = multiply_add_doubles(a[i * $row_length + k] - (f64_vec){0}, b, totals[i][j]);
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < VECTORS; j++) *(f64_vec *)(sums + i * $row_length + j * LANES) = totals[i][j];
}

INLINE void KERNEL_multiply(const Call *call, const KERNEL_Product *p, Int step, Range rows, Range columns, Int next) {
  const Int operand = p->operand + (KERNEL_time(call, step) & 1) * round_up(p->depth, PANEL);
  EACH_ROW(gate, p->gate_count) EACH_ROW(number, ceil_div(columns.count, PANEL)) {
    const Int first = p->gates[gate] * KERNEL_GATE + columns.start + number * PANEL;
    const double *panel = (const double *)call->arguments[p->packed] + first * p->depth;
    for (Int i = 0; i < rows.count; i += i + 3 <= rows.count ? 3 : 1) {
      double *row = (double *)call->shared + (rows.start + i) * $row_length;
      if (i + 3 <= rows.count) KERNEL_multiply_rows(row + p->sums + first, row + operand, panel, p->depth, 3);
      else KERNEL_multiply_rows(row + p->sums + first, row + operand, panel, p->depth, 1);
    }
  }
}
