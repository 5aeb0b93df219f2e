// What attention on tensor cores and its gradient share. No more than one tile of the scores exists.

#define FLASH_ENTRY extern "C" __global__ __launch_bounds__(THREADS, 1) void  // a thread may take all 255 registers

struct Head { int n, number; };

// What the gradient needs to know of a query.
struct alignas(16) Statistics { float shift, factor, mean_slope; unsigned seed; };

// Two tiles each of keys and values, or of queries and their results' gradients.
struct Tiles { Tile<$depth> narrow[2]; Tile<$value_depth> valued[2]; Statistics statistics[2][TILE]; };

INLINE float power_of_e(float x) { return power_of_two(x * 1.44269504f); }
INLINE int owners_of(int rows) { return (rows + OWNED - 1) / OWNED; }

INLINE Matrix<$depth> queries_of(const Call *call, Head head) { return {$q, $queries}; }
INLINE Matrix<$depth> keys_of(const Call *call, Head head) { return head.number /= $group, Matrix<$depth>{$k, $keys}; }
INLINE Matrix<$value_depth> values_of(const Call *call, Head head) { return head.number /= $group, Matrix<$value_depth>{$v, $keys}; }

// One head of a result, which lies as [batch, rows, heads, WIDTH].
template <int WIDTH> INLINE Matrix<WIDTH> result_of(const void *all, int n, int rows, int head, int heads) {
  return {(const Element *)all + (n * rows * heads + head) * WIDTH, heads * WIDTH, rows};
}

INLINE int statistic_of(const Call *call, Head head, int query) { return (head.n * $queries + query) * $heads + head.number; }
INLINE const int *seed_of(const Call *call, Head head, int query) { return $seeds + (head.n * $heads + head.number) * $queries + query; }

INLINE void read_no_mask(const Call *call, int i, float (&mask)[LANES]) {}

// Turns the product of a query and a key into their score. It returns false where a bool mask has replaced that.
INLINE bool to_score(const Call *call, float &x, Head head, int query, int key) {
  float mask[LANES] = {};
  if ($has_mask && query < $queries && key < $keys)
    $read_mask(call, (head.n * $mask_batch_step + head.number * $mask_head_step + query * $mask_query_step) * $keys + key, mask);
  x = $mask_is_bool ? (mask[0] ? x * $scale : $fill) : $has_mask ? x * $scale + mask[0] : x * $scale;
  if (($keys % TILE && key >= $keys) || ($causal && key > query)) x = -INFINITE;
  return !$mask_is_bool || mask[0];
}

// What dropout multiplies a weight by.
INLINE float kept(unsigned seed, unsigned x) {
  if (!$drops) return 1;
  $draw
  return (int)x >= $least_kept_draw ? $kept_factor : 0;
}

// A block that owns queries. Under a causal mask the last ones see most keys, so they start first.
struct QueryBlock {
  Head head;
  int first;

  __device__ QueryBlock(const Call *call, int block)
      : head{block / $heads % $batch, block % $heads}, first((owners_of($queries) - 1 - block / $heads / $batch) * OWNED) {}

  template <class Work> __device__ __forceinline__ void each_tile_of_keys(const Call *call, Tiles &tiles, Work work) const {
    const auto fetch = [&](int at, int side) {
      tiles.narrow[side].fetch(keys_of(call, head), at);
      tiles.valued[side].fetch(values_of(call, head), at);
    };
    each_tile<TILE>(0, $causal && first + OWNED < $keys ? first + OWNED : $keys, fetch, work);
  }
};
