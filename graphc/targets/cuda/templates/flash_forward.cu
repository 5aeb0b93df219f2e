INLINE float larger(float a, float b) { return fmaxf(a, b); }  // a NaN among the scores reaches the total anyway
INLINE float shift_for(float largest) { return largest == -INFINITE ? 0 : largest; }

FLASH_ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  const QueryBlock block(call, blockIdx.x);
  const Owned<$depth> queries(queries_of(call, block.head), block.first);
  Sums<$value_depth> y;
  // The softmax of the thread's two rows over the tiles so far. The totals are those of its own columns.
  float largest[2] = {-INFINITE, -INFINITE}, totals[2] = {};
  unsigned seeds[2] = {};
  UNROLLED for (int r = 0; r < 2; r++)
    if ($drops && block.first + ROW(2 * r) < $queries) seeds[r] = *seed_of(call, block.head, block.first + ROW(2 * r));
  block.each_tile_of_keys(call, tiles, [&](int at, int side) {
    Products weights;
    against(weights, queries, tiles.narrow[side]);
    float rescale[2] = {largest[0], largest[1]};
    EACH_OF(TILE) {
      to_score(call, weights[j][i], block.head, block.first + ROW(i), at + COLUMN(j, i));
      largest[i / 2] = larger(largest[i / 2], weights[j][i]);
    }
    UNROLLED for (int r = 0; r < 2; r++) {
      largest[r] = fold<4, larger>(largest[r]);
      totals[r] *= rescale[r] = power_of_e(rescale[r] - shift_for(largest[r]));
    }
    EACH_OF(TILE) {
      totals[i / 2] += weights[j][i] = power_of_e(weights[j][i] - shift_for(largest[i / 2]));
      weights[j][i] *= kept(seeds[i / 2], at + COLUMN(j, i));
    }
    EACH_OF($value_depth) y.values[j][i] *= rescale[i / 2];
    y.add(weights, tiles.valued[side]);
  });
  float factors[2];
  UNROLLED for (int r = 0; r < 2; r++) {
    const float total = fold<4, add>(totals[r]);
    factors[r] = $guarded && total == 0 ? 0 : 1 / total;
    if (const int query = block.first + ROW(2 * r); QUAD == 0 && query < $queries) {
      if ($result1) ($result1)[statistic_of(call, block.head, query)] = shift_for(largest[r]);
      if ($result2) ($result2)[statistic_of(call, block.head, query)] = factors[r];
    }
  }
  if ($result0)
    y.write(result_of<$value_depth>($result0, block.head.n, $queries, block.head.number, $heads), block.first, factors[0], factors[1]);
}
