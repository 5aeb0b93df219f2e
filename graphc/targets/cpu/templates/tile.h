// The innermost loop of every product: a tile of sums that stay in registers.

#if WIDTH == 16 || defined(__aarch64__)
#define TILE_VECTORS 4  // with 32 registers
#else
#define TILE_VECTORS 2
#endif

struct Tile {
  Int row, column;
  const float *a[TILE_ROWS], *b, *next_b;
  float *c;
  Int depth;
  int adds;
  const Int *lines;  // to prefetch: `lines_at_once` of them in each of the first `line_steps` steps
  Int line_steps, lines_at_once;
};

INLINE void multiply_step(vec sums[][TILE_VECTORS], const Tile *tile, Int k, const float *b, Int b_panel,
                          const int rows, const int vectors) {
  vec row[TILE_VECTORS];
  UNROLLED for (int j = 0; j < vectors; j++) row[j] = load(b + j * WIDTH / PANEL * b_panel + j * WIDTH % PANEL, WIDTH);
  UNROLLED for (int i = 0; i < rows; i++) {
    const vec a = number(tile->a[i][k]);
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(a, row[j], sums[i][j]);
  }
}

INLINE void sum_tile(vec sums[][TILE_VECTORS], const Product *p, const Tile *tile, const int rows, const int vectors) {
  UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = number(0);
  const Int a_step = p->a_step, b_step = p->b_step, b_panel = p->b_panel, to_next = tile->next_b - tile->b;
  const float *b = tile->b;
  const Int *lines = tile->lines;
  Int k = 0;
  ROLLED for (; k != tile->line_steps * a_step; k += a_step, b += b_step, lines += tile->lines_at_once) {
    __builtin_prefetch((void *)lines[0], 0, 2);
    __builtin_prefetch((void *)lines[1], 0, 2);
    __builtin_prefetch(b + to_next, 0, 2);
    multiply_step(sums, tile, k, b, b_panel, rows, vectors);
  }
  ROLLED for (; k != tile->depth * a_step; k += a_step, b += b_step) {
    __builtin_prefetch(b + to_next, 0, 2);
    multiply_step(sums, tile, k, b, b_panel, rows, vectors);
  }
  float *c = tile->c;
  const Int c_row = p->c_row;
  if (tile->adds) {
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += load(c + i * c_row + j * WIDTH, WIDTH);
  }
}
