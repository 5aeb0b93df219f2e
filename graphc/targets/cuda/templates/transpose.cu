// Exchanges the last two axes of [outer, rows, columns]. Stores are in order; neighbouring loads meet in the cache.
INLINE void anchor(const Call *call, int i, float (&y)[LANES]) {
  const unsigned line = (unsigned)i / $rows;
  read0(call, (line / $columns * $rows + (unsigned)i % $rows) * $columns + line % $columns, y);
}
