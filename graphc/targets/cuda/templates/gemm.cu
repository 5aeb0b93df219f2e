// A float32 product or convolution on tensor cores: result(row, column) is the sum of left(row, k) * right(column, k).
// A block takes one tile of the result and one run of k, and each of its warps a part of that tile.

enum { ROWS = $tile_rows, COLUMNS = $tile_columns, DEPTH = 16, PART_COLUMNS = 32 };
enum { WARPS_ACROSS = COLUMNS / PART_COLUMNS, PART_ROWS = ROWS * WARPS_ACROSS * WARP / THREADS };

// DEPTH terms of COUNT rows in shared memory, in the order in which they lie in the operand: ALONG_K, or across it.
template <int COUNT, bool ALONG_K> struct alignas(16) Panel {
  enum { LINES = ALONG_K ? COUNT : DEPTH, LENGTH = ALONG_K ? DEPTH : COUNT };
  float lines[LINES][LENGTH + (ALONG_K ? 4 : 8)];  // the gap keeps a warp's loads in different banks

  // `place(row, k)` gives an element's index in the operand, or -1 for a zero. RUN elements move at a time.
  template <int RUN, class Place> __device__ __forceinline__ void fetch(const float *operand, Place place) {
    UNROLLED for (int start = 0; start < LINES * LENGTH; start += THREADS * RUN) {
      const unsigned line = start / LENGTH + threadIdx.x * RUN / LENGTH, along = threadIdx.x * RUN % LENGTH;
      const int index = ALONG_K ? place(line, along) : place(along, line);
      start_copy<4 * RUN>(&lines[line][along], operand + (index < 0 ? 0 : index), index >= 0);
    }
  }

  // Loads 16 rows of 8 terms, in the order of `load_squares`.
  __device__ __forceinline__ void load(unsigned (&to)[4], int row, int k) const {
    if (ALONG_K) return load_squares<false>(to, &lines[row][k], sizeof lines[0]);
    UNROLLED for (int w = 0; w < 4; w++)
      to[w] = __float_as_uint(lines[k + threadIdx.x % 4 + w % 2 * 4][row + threadIdx.x % WARP / 4 + w / 2 * 8]);
  }
};

// An infinity has no two parts, and so gives a NaN. This adds up one element's terms as they are.
INLINE float plain_sum(const Call &call, const Matrices &matrices, unsigned row, unsigned column, unsigned begin, unsigned end) {
  float sum = 0;
  ROLLED for (unsigned k = begin; k < end && sum == sum; k++) {
    const int a = matrices.left(row, k), b = matrices.right(column, k);
    sum = fmaf(a < 0 ? 0 : ((const float *)call.arguments[$left])[a], b < 0 ? 0 : ((const float *)call.arguments[$right])[b], sum);
  }
  return sum;
}

extern "C" __global__ __launch_bounds__(THREADS, $resident_blocks) void KERNEL(const Call given) {
  __shared__ Panel<ROWS, $left_along_k> left[2];
  __shared__ Panel<COLUMNS, $right_along_k> right[2];
  const unsigned across = ($columns + COLUMNS - 1) / COLUMNS, down = ($rows + ROWS - 1) / ROWS;
  const unsigned first_column = blockIdx.x % across * COLUMNS, first_row = blockIdx.x / across % down * ROWS;
  const unsigned split = blockIdx.x / across / down % $splits;
  const Matrices matrices(blockIdx.x / across / down / $splits);
  const unsigned begin = split * $run, end = begin + $run < matrices.depth ? begin + $run : matrices.depth;
  const int own_row = threadIdx.x / WARP / WARPS_ACROSS * PART_ROWS, own_column = threadIdx.x / WARP % WARPS_ACROSS * PART_COLUMNS;
  float sums[PART_ROWS / 16][PART_COLUMNS / 8][4] = {};

  const auto fetch = [&](unsigned at, int side) {
    left[side].template fetch<$left_run>((const float *)given.arguments[$left], [&](unsigned row, unsigned k) {
      return first_row + row < $rows && at + k < end ? matrices.left(first_row + row, at + k) : -1;
    });
    right[side].template fetch<$right_run>((const float *)given.arguments[$right], [&](unsigned column, unsigned k) {
      return first_column + column < $columns && at + k < end ? matrices.right(first_column + column, at + k) : -1;
    });
  };
  each_tile<DEPTH>(begin, end, fetch, [&](unsigned at, int side) {
    unsigned a[4], b[DEPTH / 8][PART_COLUMNS / 16][4];
    UNROLLED for (int s = 0; s < DEPTH / 8; s++) UNROLLED for (int j = 0; j < PART_COLUMNS / 16; j++)
      right[side].load(b[s][j], own_column + j * 16, s * 8);
    UNROLLED for (int i = 0; i < PART_ROWS / 16; i++) {
      float parts[PART_COLUMNS / 8][4] = {};  // tensor cores round their sums towards zero, so they take only short ones
      UNROLLED for (int s = 0; s < DEPTH / 8; s++) {
        left[side].load(a, own_row + i * 16, s * 8);
        const unsigned by_columns[4] = {a[0], a[2], a[1], a[3]};
        UNROLLED for (int j = 0; j < PART_COLUMNS / 8; j++)
          multiply(parts[j], by_columns, b[s][j / 2][j % 2 * 2], b[s][j / 2][j % 2 * 2 + 1]);
      }
      UNROLLED for (int j = 0; j < PART_COLUMNS / 8; j++) UNROLLED for (int w = 0; w < 4; w++) sums[i][j][w] += parts[j][w];
    }
  });

  float *to = $splits == 1 ? (float *)given.arguments[2] : (float *)given.scratch + (Int)split * $size;
  const unsigned top = first_row + own_row + threadIdx.x % WARP / 4, leftmost = first_column + own_column + threadIdx.x % 4 * 2;
  bool has_nan = false;
  UNROLLED for (int i = 0; i < PART_ROWS / 8; i++) {
    const int start = top + i * 8 < $rows ? matrices.result(top + i * 8) : -1;
    UNROLLED for (int j = 0; j < PART_COLUMNS / 8; j++) {
      const unsigned column = leftmost + j * 8;
      const float pair[2] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
      if (start < 0 || column >= $columns) continue;
      has_nan |= pair[0] != pair[0] || pair[1] != pair[1];
      if ($columns % 2 == 0) store(to + start + column, pair);
      else UNROLLED for (int w = 0; w < 2; w++) if (column + w < $columns) to[start + column + w] = pair[w];
    }
  }
  if (has_nan) ROLLED for (int element = 0; element < PART_ROWS; element++) {
    const unsigned row = top + element / 8 * 8, column = leftmost + element % 8 / 2 * 8 + element % 2;
    const int start = row < $rows && column < $columns ? matrices.result(row) : -1;
    if (start >= 0 && to[start + column] != to[start + column]) to[start + column] = plain_sum(given, matrices, row, column, begin, end);
  }
}

ENTRY KERNEL_finish(const Call given) {
  const Int i = (Int)blockIdx.x * THREADS + threadIdx.x;
  if (i >= $size) return;
  float sum = 0;
  _Pragma("unroll 8") for (int split = 0; split < $splits; split++) sum += ((const float *)given.scratch)[(Int)split * $size + i];
  ((float *)given.arguments[2])[i] = sum;
}
