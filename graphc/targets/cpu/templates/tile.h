// A microkernel: the innermost loop of a product, with a tile of sums that stay in registers.

#define ${microkernel}_ROWS $rows
#define ${microkernel}_VECTORS $vectors
#define ${microkernel}_WIDEST $widest  // vectors, in a tile of one row

INLINE void ${microkernel}_step(vec sums[][$widest], const Tile *tile, Int k, const float *b_words, Int b_panel,
                                const int rows, const int vectors) {
  UNROLLED for (int part = 0; part < $part_count; part++) {
    vec row[$widest];
    UNROLLED for (int j = 0; j < vectors; j++) {
      const vec b = load(b_words + j * WIDTH / PANEL * b_panel + j * WIDTH % PANEL, WIDTH);
      row[j] = $part;
    }
    UNROLLED for (int i = 0; i < rows; i++) {
      int word;
      __builtin_memcpy(&word, tile->a[i] + k + part, 4);
      const vec a = (vec)((ints){0} + word);
      UNROLLED for (int j = 0; j < vectors; j++) {
        const vec b = row[j];
        vec sum = sums[i][j];
        $step
        sums[i][j] = sum;
      }
    }
  }
}

INLINE void ${microkernel}_sum_tile(vec sums[][$widest], const Product *p, const Tile *tile,
                                    const int rows, const int vectors) {
  UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = number(0);
  const Int a_step = p->a_step, b_step = p->b_step, b_panel = p->b_panel, to_next = tile->next_b - tile->b;
  const float *b = tile->b;
  const Int *lines = tile->lines;
  Int k = 0;
  ROLLED for (; k != tile->line_steps * a_step; k += a_step, b += b_step, lines += tile->lines_at_once) {
    __builtin_prefetch((void *)lines[0], 0, 2);
    __builtin_prefetch((void *)lines[1], 0, 2);
    __builtin_prefetch(b + to_next, 0, 2);
    ${microkernel}_step(sums, tile, k, b, b_panel, rows, vectors);
  }
  ROLLED for (; k != tile->depth * a_step; k += a_step, b += b_step) {
    __builtin_prefetch(b + to_next, 0, 2);
    ${microkernel}_step(sums, tile, k, b, b_panel, rows, vectors);
  }
  float *c = tile->c;
  const Int c_row = p->c_row;
  if (tile->adds) {
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += load(c + i * c_row + j * WIDTH, WIDTH);
  }
}
