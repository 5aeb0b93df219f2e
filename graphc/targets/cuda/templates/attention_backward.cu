// Four launches, so that no two blocks add to one element. The first leaves this for each query in the scratch.
struct Statistics { float shift, factor, mean_slope; };

// The gradient of the weights, before dropout.
INLINE void slopes_at(const Call *call, Part &slopes, Place at, Tiles &tiles) {
  against(slopes, QUERIES(read3, at, $value_depth), KEYS(read2, at, $value_depth), tiles);
  drop(call, slopes, at);
}

ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  Place at = query_tile(call, blockIdx.x);
  Part powers, slopes;
  Running softmax;
  float sums[EACH] = {};
  ROLLED for (; at.key < keys_seen(call, at); at.key += TILE) {
    scores_at(call, powers, at, tiles);
    softmax.to_powers(powers);
    slopes_at(call, slopes, at, tiles);
    EACH_ROW sums[i] *= softmax.rescale[i];
    EACH_ELEMENT sums[i] += powers[i][j] * slopes[i][j];
  }
  EACH_ROW {
    const Statistics row = {softmax.shift(i), softmax.factor(i), fold<SIDE, add>(sums[i]) * softmax.factor(i)};
    if (threadIdx.x % SIDE == 0 && at.query + ROW < $queries) ((Statistics *)call->scratch)[row_of(call, at, ROW)] = row;
  }
}

// The weights, or if OF_PRODUCTS the gradient of the products of the queries and the keys.
template <bool OF_PRODUCTS> INLINE void tile_at(const Call *call, Part &tile, Place at, Tiles &tiles) {
  const unsigned replaced = scores_at(call, tile, at, tiles);
  Part slopes;
  if (OF_PRODUCTS) slopes_at(call, slopes, at, tiles);
  EACH_ROW {
    const Statistics row = at.query + ROW < $queries ? ((Statistics *)call->scratch)[row_of(call, at, ROW)] : Statistics{};
    UNROLLED for (int j = 0; j < EACH; j++) {
      tile[i][j] = expf(tile[i][j] - row.shift) * row.factor;
      if (OF_PRODUCTS) tile[i][j] = replaced >> (i * EACH + j) & 1 ? 0 : tile[i][j] * (slopes[i][j] - row.mean_slope) * $scale;
    }
  }
  if (!OF_PRODUCTS) drop(call, tile, at);
}

ENTRY KERNEL_queries(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  if (!$result0) return;
  const int column = blockIdx.x % tiles_of($depth) * TILE;
  Place at = query_tile(call, blockIdx.x / tiles_of($depth));
  Part dq = {}, tile;
  ROLLED for (; at.key < keys_seen(call, at); at.key += TILE) {
    tile_at<true>(call, tile, at, tiles);
    mix<false>(dq, tile, KEYS(read1, at, $depth), column, tiles);
  }
  write($result0, QUERIES(read0, at, $depth), column, dq);
}

template <bool OF_KEYS> INLINE void collect(const Call *call, float *to, int width, Tiles &tiles) {
  if (!to) return;
  const int column = blockIdx.x % tiles_of(width) * TILE, block = blockIdx.x / tiles_of(width), across = tiles_of($keys);
  const Place first = {block / across / $key_heads, block / across % $key_heads * $group, 0, block % across * TILE};
  Part sums = {}, tile;
  ROLLED for (Place at = first; at.head < first.head + $group; at.head++)
    ROLLED for (at.query = $causal ? at.key : 0; at.query < $queries; at.query += TILE) {
      tile_at<OF_KEYS>(call, tile, at, tiles);
      if (OF_KEYS) mix<true>(sums, tile, QUERIES(read0, at, width), column, tiles);
      else mix<true>(sums, tile, QUERIES(read3, at, width), column, tiles);
    }
  write(to, KEYS(read1, first, width), column, sums);
}

ENTRY KERNEL_keys(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  collect<true>(call, $result1, $depth, tiles);
}

ENTRY KERNEL_values(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  collect<false>(call, $result2, $value_depth, tiles);
}

#undef QUERIES
#undef KEYS
