// What attention and its gradient share. A block works on tiles of 64 x 64, of which a thread holds 4 x 4 elements.
// No more than one tile of the scores exists.

enum { TILE = 64, SIDE = 16, EACH = TILE / SIDE, CHUNK = 32 };
typedef float Part[EACH][EACH];
struct Tiles { float a[CHUNK][TILE + 1], b[CHUNK][TILE + 1], weights[TILE][TILE + 1]; };

#define EACH_ROW UNROLLED for (int i = 0; i < EACH; i++)
#define EACH_ELEMENT EACH_ROW UNROLLED for (int j = 0; j < EACH; j++)
#define ROW ((int)threadIdx.x / SIDE * EACH + i)
#define COLUMN ((int)threadIdx.x % SIDE + j * SIDE)

INLINE int tiles_of(int count) { return (count + TILE - 1) / TILE; }

// The rows of one head of a tensor [batch, length, heads, width], from some token on. Beyond them are zeros.
template <void READ(const Call *, int, float (&)[LANES])> struct Rows {
  const Call *call;
  int n, first, head, length, heads, width;
  __device__ int index(int row, int column) const { return ((n * length + first + row) * heads + head) * width + column; }
  __device__ bool holds(int row, int column) const { return first + row < length && column < width; }
  __device__ float operator()(int row, int column) const {
    float x[LANES] = {};
    if (holds(row, column)) READ(call, index(row, column), x);
    return x[0];
  }
};

// A tile of the scores: its first query and its first key.
struct Place { int n, head, query, key; };

#define QUERIES(read, at, width) Rows<read>{call, (at).n, (at).query, (at).head, $queries, $heads, width}
#define KEYS(read, at, width) Rows<read>{call, (at).n, (at).key, (at).head / $group, $keys, $key_heads, width}

INLINE int keys_seen(const Call *call, Place at) { return $causal && at.query + TILE < $keys ? at.query + TILE : $keys; }

INLINE void multiply_chunk(Part &sums, const float *a, int a_row, int a_step, const Tiles &tiles) {
  __syncthreads();
  _Pragma("unroll 4") for (int k = 0; k < CHUNK; k++)
    EACH_ELEMENT sums[i][j] = fmaf(a[ROW * a_row + k * a_step], tiles.b[k][COLUMN], sums[i][j]);
  __syncthreads();
}

// The products of the rows of `a` with those of `b`.
template <class A, class B> INLINE void against(Part &sums, A a, B b, Tiles &tiles) {
  EACH_ELEMENT sums[i][j] = 0;
  ROLLED for (int first = 0; first < a.width; first += CHUNK) {
    ROLLED for (int row = threadIdx.x / CHUNK, k = threadIdx.x % CHUNK; row < TILE; row += THREADS / CHUNK)
      tiles.a[k][row] = a(row, first + k), tiles.b[k][row] = b(row, first + k);
    multiply_chunk(sums, tiles.a[0], 1, TILE + 1, tiles);
  }
}

// Adds the rows of `b` from some column on, weighted by each row of `weights`, or if TURNED by each column.
template <bool TURNED, class B> INLINE void mix(Part &sums, const Part &weights, B b, int column, Tiles &tiles) {
  EACH_ELEMENT (TURNED ? tiles.weights[COLUMN][ROW] : tiles.weights[ROW][COLUMN]) = weights[i][j];
  ROLLED for (int first = 0; first < TILE; first += CHUNK) {
    ROLLED for (int k = threadIdx.x / TILE, j = threadIdx.x % TILE; k < CHUNK; k += THREADS / TILE)
      tiles.b[k][j] = b(first + k, column + j);
    multiply_chunk(sums, tiles.weights[0] + first, TILE + 1, 1, tiles);
  }
}

template <class Like> INLINE void write(float *to, Like like, int column, const Part &x) {
  EACH_ELEMENT if (like.holds(ROW, column + COLUMN)) to[like.index(ROW, column + COLUMN)] = x[i][j];
}

INLINE bool is_seen(const Call *call, int query, int key) {
  return query < $queries && key < $keys && (!$causal || key <= query);
}

INLINE int row_of(const Call *call, Place at, int row) { return (at.n * $heads + at.head) * $queries + at.query + row; }

// Returns a bit for each element that a bool mask replaces.
INLINE unsigned scores_at(const Call *call, Part &scores, Place at, Tiles &tiles) {
  against(scores, QUERIES(read0, at, $depth), KEYS(read1, at, $depth), tiles);
  unsigned replaced = 0;
  EACH_ELEMENT {
    const int query = at.query + ROW, key = at.key + COLUMN;
    float mask[LANES] = {};
    if ($has_mask && is_seen(call, query, key))
      $read_mask(call, (at.n * $mask_batch_step + at.head * $mask_head_step + query * $mask_query_step) * $keys + key, mask);
    const float score = scores[i][j] * $scale;
    replaced |= ($mask_is_bool && !mask[0]) << (i * EACH + j);
    scores[i][j] = !is_seen(call, query, key) ? -INFINITE : !$mask_is_bool ? score + mask[0] : mask[0] ? score : $fill;
  }
  return replaced;
}

// Multiplies a tile by what dropout multiplies its weights by.
INLINE void drop(const Call *call, Part &tile, Place at) {
  if ($drops) EACH_ELEMENT {
    unsigned seed = at.query + ROW < $queries ? $seeds[row_of(call, at, ROW)] : 0, x = at.key + COLUMN;
    $draw
    tile[i][j] *= (int)x >= $least_kept_draw ? $kept_factor : 0;
  }
}

// The softmax of a thread's rows over the tiles so far.
struct Running {
  float largest[EACH], total[EACH], rescale[EACH];  // the last is for the sums over earlier tiles

  __device__ Running() { EACH_ROW largest[i] = -INFINITE, total[i] = 0; }
  __device__ float shift(int i) const { return largest[i] == -INFINITE ? 0 : largest[i]; }
  __device__ float factor(int i) const { return $guarded && total[i] == 0 ? 0 : 1 / total[i]; }

  __device__ __forceinline__ void to_powers(Part &scores) {
    EACH_ROW {
      const float before = largest[i];
      UNROLLED for (int j = 0; j < EACH; j++) largest[i] = maximum(largest[i], scores[i][j]);
      largest[i] = fold<SIDE, maximum>(largest[i]);
      rescale[i] = expf(before - shift(i));
      float sum = 0;
      UNROLLED for (int j = 0; j < EACH; j++) sum += scores[i][j] = expf(scores[i][j] - shift(i));
      total[i] = total[i] * rescale[i] + fold<SIDE, add>(sum);
    }
  }
};

// Of the blocks that each take a tile of one head's queries.
INLINE Place query_tile(const Call *call, int block) {
  const int tiles = tiles_of($queries);
  return {block / tiles / $heads, block / tiles % $heads, block % tiles * TILE, 0};
}
