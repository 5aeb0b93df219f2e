ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  __shared__ Tiles tiles;
  const int column = blockIdx.x % tiles_of($value_depth) * TILE;
  Place at = query_tile(call, blockIdx.x / tiles_of($value_depth));
  Part y = {}, weights;
  Running softmax;
  ROLLED for (; at.key < keys_seen(call, at); at.key += TILE) {
    scores_at(call, weights, at, tiles);
    softmax.to_powers(weights);
    drop(call, weights, at);
    EACH_ELEMENT y[i][j] *= softmax.rescale[i];
    mix<false>(y, weights, KEYS(read2, at, $value_depth), column, tiles);
  }
  EACH_ELEMENT y[i][j] *= softmax.factor(i);
  write($result0, QUERIES(read0, at, $value_depth), column, y);
}

#undef QUERIES
#undef KEYS
