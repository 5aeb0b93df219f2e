// The epilogue ends in sums over the rows. A thread keeps its columns, and adds in floats; all later sums are in doubles.
// The scratch is [parts, totals, columns], where moments take two totals: of the terms and of their squares.

ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  enum { DOWN = THREADS / $across };
  const int part = blockIdx.x / $column_blocks;
  const int column = (blockIdx.x % $column_blocks * $across + threadIdx.x % $across) * LANES;
  // Moments are centred on a thread's first term, so that a large mean cancels only in doubles.
  float centres[$sums][LANES] = {}, sums[$sums][LANES] = {}, squares[$sums][LANES] = {};
  int count = 0;
  if (column < $columns)
    _Pragma("unroll $rows_in_flight") for (unsigned row = part * DOWN + threadIdx.x / $across; row < $rows; row += $parts * DOWN, count++) {
      float terms[$sums][LANES];
      elements(call, row * $columns + column, terms);
      UNROLLED for (int s = 0; s < $sums; s++) EACH_LANE {
        float x = terms[s][lane];
        if ($moments >> s & 1) {
          if (!count && fabsf(x) < INFINITE) centres[s][lane] = x;
          x -= centres[s][lane];
          squares[s][lane] = fmaf(x, x, squares[s][lane]);
        }
        sums[s][lane] += x;
      }
    }
  const int first = blockIdx.x % $column_blocks * $across * LANES;  // of the block's columns
  double *to = call->scratch + (Int)part * $totals * $columns + first;
  UNROLLED for (int s = 0; s < $sums; s++) {
    double own[LANES], of_squares[LANES];
    EACH_LANE {
      const double centre = centres[s][lane];
      own[lane] = centre * count + sums[s][lane];
      of_squares[lane] = squares[s][lane] + centre * (own[lane] + sums[s][lane]);
    }
    store_sums<$across>(to, own, $columns - first);
    if ($moments >> s & 1) store_sums<$across>(to += $columns, of_squares, $columns - first);
    to += $columns;
  }
}

ENTRY KERNEL_finish(const Call given) {
  const Call *call = &given;
  enum { ACROSS = 4 };
  const int j = blockIdx.x * ACROSS + threadIdx.x % ACROSS;
  double totals[$totals] = {};
  if (j < $columns)
    _Pragma("unroll 8") for (int part = threadIdx.x / ACROSS; part < $parts; part += THREADS / ACROSS)
      UNROLLED for (int t = 0; t < $totals; t++) totals[t] += call->scratch[((Int)part * $totals + t) * $columns + j];
  sum_down<ACROSS>(totals);
  if (threadIdx.x >= ACROSS || j >= $columns) return;
  const double count = $rows;
$finished
}
