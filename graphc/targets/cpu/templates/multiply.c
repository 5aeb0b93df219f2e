// A whole product, tile by tile, with one microkernel.

INLINE void ${microkernel}_tile(const Product *p, const Tile *tile, const int rows, const int vectors) {
  vec sums[$rows][$widest];
  ${microkernel}_sum_tile(sums, p, tile, rows, vectors);
  float *c = tile->c;
  const Int c_row = p->c_row;
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) store(c + i * c_row + j * WIDTH, WIDTH, sums[i][j]);
}

// A function for each shape that a tile can have at the product's edges, and the table of those.
#define F(rows, vectors)                                                                   \
  static void ${microkernel}_tile_##rows##_##vectors(const Product *p, const Tile *tile) { \
    ${microkernel}_tile(p, tile, rows, vectors);                                           \
  }
$each_shape
#undef F
#define F(rows, vectors) [rows - 1][vectors - 1] = ${microkernel}_tile_##rows##_##vectors,
static void (*const ${microkernel}_tiles[$rows][$widest])(const Product *, const Tile *) = {$each_shape};
#undef F

static void ${microkernel}_multiply(const Product *p) {
  Int lines[2 * DEPTH_BLOCK + 4];
  const Int block = p->depth <= DEPTH_BLOCK ? p->depth : ceil_div(p->depth, ceil_div(p->depth, DEPTH_BLOCK));
  if (!p->depth && !p->adds) fill(p->c, p->c_row, p->rows, p->columns, 0);
  const int prefetches = (p->soon && p->soon->lines) || (p->ahead && p->ahead->lines);
  // One or two rows take a wider strip, which gives the adders enough sums.
  const Int wide = most($vectors, p->rows == 1 ? $widest : p->rows == 2 ? $widest / 2 : 0);
  for (Int j = 0, strip; j < p->columns; j += strip) {
    // A last strip of one vector would have too few as well, so the strip before takes it, in lower tiles.
    const Int left = ceil_div(p->columns - j, WIDTH), takes_last = left == $vectors + 1 && j % PANEL == 0;
    const Int vectors = takes_last ? left : left >= wide ? wide : least($vectors, left);
    const Int height = takes_last ? $rows - 2 : $rows;
    strip = most(vectors, $vectors) * WIDTH;
    const float *b = p->b + j / PANEL * p->b_panel + j % PANEL;
    for (Int k = 0; k < p->depth; k += block) {
      Tile tile = {.b = b + k * p->b_step, .depth = least(block, p->depth - k), .adds = p->adds || k, .lines = lines};
      const float *next = k + block < p->depth      ? tile.b + block * p->b_step
                          : j + strip < p->columns ? p->b + (j + strip) / PANEL * p->b_panel
                                                   : p->next_b;
      for (Int i = 0, panel = 0, rows; i < p->rows; i += rows, panel++) {
        // A last tile of one or two rows would have too few sums to keep the adders busy, so the last two share.
        rows = p->rows - i <= height ? p->rows - i : p->rows - i <= $rows + 2 ? $rows - 2 : height;
        const float *a = p->a + k * p->a_step;
        if (p->a_rows) {
          UNROLLED for (Int r = 0; r < $rows; r++) tile.a[r] = a + p->a_rows[i + least(r, rows - 1)];
        } else {
          UNROLLED for (Int r = 0; r < $rows; r++) tile.a[r] = a + (i + r) * p->a_row;
        }
        // The first tiles each fetch one of the next panels from memory, a line at a time.
        const int fetches_filters = p->next_b && panel * PANEL < strip;
        tile.next_b = fetches_filters ? next + panel * p->b_panel : tile.b;
        if (prefetches) {
          const Int work = rows * vectors * WIDTH * tile.depth, room = 2 * tile.depth;
          Int count = take_lines(p->soon, work, room, lines);
          count += take_lines(p->ahead, work, room - count, lines + count);
          lines[count] = (Int)tile.b;
          tile.lines_at_once = count > tile.depth ? 2 : 1;
          tile.line_steps = count > tile.depth ? (count + 1) / 2 : count;
        }
        tile.c = p->c + i * p->c_row + j;
        tile.row = p->row + i, tile.column = p->column + j;
        if (p->finish && k + block >= p->depth) p->finish(p, &tile);
        else ${microkernel}_tiles[rows - 1][vectors - 1](p, &tile);
      }
    }
  }
}
