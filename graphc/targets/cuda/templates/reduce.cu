// Reduces the middle axis of [outer, length, columns]. A sum goes in floats over a run, and in doubles from there.
INLINE void anchor(const Call *call, int i, float (&y)[LANES]) {
  enum { RUN = 256 };
  const int first = i / $columns * $length * $columns + i % $columns;
  double totals[LANES];
  EACH_LANE totals[lane] = $start;
  ROLLED for (unsigned start = 0; start < $length; start += RUN) {
    EACH_LANE y[lane] = $start;
    for (unsigned k = start; k < start + RUN && k < $length; k++) {
      float x[LANES];
      read0(call, first + k * $columns, x);
      EACH_LANE y[lane] = $reduce(y[lane], x[lane]);
    }
    EACH_LANE totals[lane] = $reduce(totals[lane], y[lane]);
  }
  EACH_LANE y[lane] = totals[lane] / $divisor;
}
