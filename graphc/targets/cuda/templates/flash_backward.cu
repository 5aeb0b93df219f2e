// Some blocks own keys and the others queries, so that no two add to one element.

INLINE Matrix<$value_depth> gradients_of(const Call *call, Head head) { return {$dy, $queries}; }

// The address of one of the four words of a query's statistics.
INLINE const void *statistic_at(const Call *call, Head head, int query, int word) {
  if ($drops && word == 3) return seed_of(call, head, query);
  return (word == 0 ? $shifts : word == 1 ? $factors : $mean_slopes) + statistic_of(call, head, query);
}

// Turns the product of a query and a key into their weight after dropout, and its slope into that of their score.
INLINE void differentiate(const Call *call, float &product, float &slope, Statistics row, Head head, int query, int key) {
  const bool counts = to_score(call, product, head, query, key);
  const float weight = power_of_e(at_most(product - row.shift, 0)) * row.factor, factor = kept(row.seed, key);
  product = weight * factor;
  slope = counts ? weight * (slope * factor - row.mean_slope) : 0;
}

INLINE void of_queries(const Call *call, int number, Tiles &tiles) {
  const QueryBlock block(call, number);
  const Owned<$depth> queries(queries_of(call, block.head), block.first);
  const Owned<$value_depth> gradients(gradients_of(call, block.head), block.first);
  Statistics rows[2] = {};
  UNROLLED for (int r = 0; r < 2; r++)
    if (const int query = block.first + ROW(2 * r); query < $queries) {
      const auto word = [&](int index) { return *(const float *)statistic_at(call, block.head, query, index); };
      rows[r] = {word(0), word(1), word(2), $drops ? (unsigned)*seed_of(call, block.head, query) : 0};
    }
  Sums<$depth> dq;
  block.each_tile_of_keys(call, tiles, [&](int at, int side) {
    Products products, slopes;
    against(products, queries, tiles.narrow[side]);
    against(slopes, gradients, tiles.valued[side]);
    EACH_OF(TILE) differentiate(call, products[j][i], slopes[j][i], rows[i / 2], block.head, block.first + ROW(i), at + COLUMN(j, i));
    dq.add(slopes, tiles.narrow[side]);
  });
  dq.write(result_of<$depth>($result0, block.head.n, $queries, block.head.number, $heads), block.first, $scale, $scale);
}

template <bool OF_KEYS, bool OF_VALUES> INLINE void of_keys(const Call *call, int number, Tiles &tiles) {
  const int n = number / $key_heads % $batch, key_head = number % $key_heads, first = number / $key_heads / $batch * OWNED;
  Head head = {n, key_head * $group};
  const Owned<$depth> keys(keys_of(call, head), first);
  const Owned<$value_depth> values(values_of(call, head), first);
  Sums<$depth> dk;
  Sums<$value_depth> dv;
  const auto fetch = [&](int at, int side) {
    tiles.narrow[side].fetch(queries_of(call, head), at);
    tiles.valued[side].fetch(gradients_of(call, head), at);
    if (const int query = at + threadIdx.x / 4; threadIdx.x < 4 * TILE)
      start_copy<4>((unsigned *)tiles.statistics[side] + threadIdx.x, statistic_at(call, head, query < $queries ? query : 0, QUAD), query < $queries);
  };
  ROLLED for (; head.number < (key_head + 1) * $group; head.number++)
    each_tile<TILE>($causal ? first : 0, $queries, fetch, [&](int at, int side) {
      Products weights, slopes = {};
      against(weights, keys, tiles.narrow[side]);
      if (OF_KEYS) against(slopes, values, tiles.valued[side]);
      EACH_OF(TILE) differentiate(call, weights[j][i], slopes[j][i], tiles.statistics[side][COLUMN(j, i)], head, at + COLUMN(j, i), first + ROW(i));
      if (OF_KEYS) dk.add(slopes, tiles.narrow[side]);
      if (OF_VALUES) dv.add(weights, tiles.valued[side]);
    });
  if (OF_KEYS) dk.write(result_of<$depth>($result1, n, $keys, key_head, $key_heads), first, $scale, $scale);
  if (OF_VALUES) dv.write(result_of<$value_depth>($result2, n, $keys, key_head, $key_heads), first, 1, 1);
}

// Where registers hold the gradients of both the keys and the values, one block computes both.
FLASH_ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  const int block = blockIdx.x, key_blocks = $batch * $key_heads * owners_of($keys);
  const int for_keys = $wants_keys * key_blocks, for_values = ($wants_values && !$takes_both) * key_blocks;
  if (block < for_keys) of_keys<true, $takes_both>(call, block, tiles);
  else if (block < for_keys + for_values) of_keys<false, true>(call, block - for_keys, tiles);
  else if ($wants_queries) of_queries(call, block - for_keys - for_values, tiles);
}
