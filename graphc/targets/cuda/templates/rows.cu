// Threads past the last row go through the folds too, with no elements.
ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  const Int row = (Int)blockIdx.x * (THREADS / $group) + threadIdx.x / $group;
  const bool has_row = row < $rows;
  const int r = has_row ? row : 0;
  const unsigned first = r * $columns + threadIdx.x % $group * LANES, end = has_row ? (r + 1) * $columns : 0;
#define ALONG_ROW for (int i = first; (unsigned)i < end; i = (unsigned)i + $group * LANES)
$statements
#undef ALONG_ROW
  __syncthreads();  // a row's result may take the place of an operand that others still had to read
  if (has_row && threadIdx.x % $group == 0) {
$row_stores
  }
}
