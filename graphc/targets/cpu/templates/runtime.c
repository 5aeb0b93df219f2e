// The routines that all kernels share. They are compiled once for a machine.

#if WIDTH == 16 || defined(__aarch64__)
#define TILE_VECTORS 4  // with 32 registers
#else
#define TILE_VECTORS 2
#endif
#define DEPTH_BLOCK 256  // also the longest chain of additions

typedef struct {
  const float *a[TILE_ROWS], *b, *prefetched;
  float *c;
  Int depth;
  int adds;
} Tile;

INLINE void multiply_tile(const Product *p, const Tile *tile, const int rows, const int vectors) {
  vec sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = number(0);
  const Int a_step = p->a_step, b_step = p->b_step, b_panel = p->b_panel, end = tile->depth * a_step;
  const float *b = tile->b, *prefetched = tile->prefetched;
  _Pragma("GCC unroll 1") for (Int k = 0; k != end; k += a_step, b += b_step, prefetched += PANEL) {
    __builtin_prefetch(prefetched, 0, 2);
    vec row[TILE_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) row[j] = load(b + j * WIDTH / PANEL * b_panel + j * WIDTH % PANEL, WIDTH);
    UNROLLED for (int i = 0; i < rows; i++) {
      vec a = number(tile->a[i][k]);
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(a, row[j], sums[i][j]);
    }
  }
  float *c = tile->c;
  const Int c_row = p->c_row;
  if (tile->adds) {
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += load(c + i * c_row + j * WIDTH, WIDTH);
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) store(c + i * c_row + j * WIDTH, WIDTH, sums[i][j]);
}

#define TILE(rows, vectors) \
  static void tile_##rows##_##vectors(const Product *p, const Tile *tile) { multiply_tile(p, tile, rows, vectors); }
#define TILE_NAME(rows, vectors) tile_##rows##_##vectors,
#define EACH_HEIGHT(F, vectors) F(1, vectors) F(2, vectors) F(3, vectors) F(4, vectors) F(5, vectors) F(6, vectors)
#if TILE_VECTORS == 4
#define EACH_TILE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2) EACH_HEIGHT(F, 3) EACH_HEIGHT(F, 4)
#else
#define EACH_TILE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2)
#endif
EACH_TILE(TILE)
static void (*const tiles[])(const Product *, const Tile *) = {EACH_TILE(TILE_NAME)};

static void multiply(const Product *p) {
  const Int strip = TILE_VECTORS * WIDTH, block = p->depth <= DEPTH_BLOCK ? p->depth : ceil_div(p->depth, ceil_div(p->depth, DEPTH_BLOCK));
  if (!p->depth && !p->adds) fill(p->c, p->c_row, p->rows, p->columns, 0);
  for (Int j = 0; j < p->columns; j += strip) {
    const Int vectors = least(TILE_VECTORS, ceil_div(p->columns - j, WIDTH));
    const float *b = p->b + j / PANEL * p->b_panel + j % PANEL;
    for (Int k = 0; k < p->depth; k += block) {
      Tile tile = {.b = b + k * p->b_step, .depth = least(block, p->depth - k), .adds = p->adds || k};
      const float *next = k + block < p->depth      ? tile.b + block * p->b_step
                          : j + strip < p->columns ? p->b + (j + strip) / PANEL * p->b_panel
                                                   : p->next_b;
      for (Int i = 0, panel = 0; i < p->rows; i += TILE_ROWS, panel++) {
        const Int rows = least(TILE_ROWS, p->rows - i);
        for (Int r = 0; r < rows; r++) tile.a[r] = p->a + (p->a_rows ? p->a_rows[i + r] : (i + r) * p->a_row) + k * p->a_step;
        // The first tiles each fetch one of the next panels from memory, a line at a time.
        tile.prefetched = p->next_b && panel * PANEL < strip ? next + panel * p->b_panel : tile.b;
        tile.c = p->c + i * p->c_row + j;
        tiles[(vectors - 1) * TILE_ROWS + rows - 1](p, &tile);
      }
    }
  }
}

// Interleaving the upper half of the rows with the lower, log2(WIDTH) times, transposes a square.
INLINE void transpose_square(float *to, Int to_step, const float *from, Int from_step, int rows, int columns) {
  vec x[WIDTH], y[WIDTH];
  UNROLLED for (int i = 0; i < WIDTH; i++) x[i] = i < rows ? load(from + i * from_step, columns) : number(0);
  UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
      y[2 * i] = SHUFFLE(x[i], x[i + WIDTH / 2], LOW_HALVES);
      y[2 * i + 1] = SHUFFLE(x[i], x[i + WIDTH / 2], HIGH_HALVES);
    }
    UNROLLED for (int i = 0; i < WIDTH; i++) x[i] = y[i];
  }
  UNROLLED for (int i = 0; i < WIDTH; i++) if (i < columns) store(to + i * to_step, rows, x[i]);
}

static void transpose(float *to, Int to_step, const float *from, Int from_step, Int rows, Int columns) {
  if (least(rows, columns) <= 3) {
    for (Int i = 0; i < rows; i++)
      for (Int j = 0; j < columns; j++) to[j * to_step + i] = from[i * from_step + j];
    return;
  }
  for (Int i = 0; i < rows; i += WIDTH)
    for (Int j = 0; j < columns; j += WIDTH) {
      float *target = to + j * to_step + i;
      const float *source = from + i * from_step + j;
      if (i + WIDTH > rows) transpose_square(target, to_step, source, from_step, rows - i, least(WIDTH, columns - j));
      else if (j + WIDTH > columns) transpose_square(target, to_step, source, from_step, WIDTH, columns - j);
      else transpose_square(target, to_step, source, from_step, WIDTH, WIDTH);
    }
}

typedef double doubles __attribute__((vector_size(8 * WIDTH), aligned(8)));
#define widened(x) __builtin_convertvector(x, doubles)
#define add_to_doubles(to, lanes, x)                               \
  {                                                                \
    doubles terms = x;                                             \
    if (lanes == WIDTH) *(doubles *)(to) += terms;                 \
    else for (int i = 0; i < lanes; i++) (to)[i] += terms[i];      \
  }

// Sums go in floats over a block, and in doubles from there on.
static void sum(const float *from, Int from_step, Int rows, Int columns, double *totals, Int apart) {
  EACH_VECTOR(columns,
    vec even = number(0), odd = even;
    Int i = 0;
    for (; i + 1 < rows; i += 2) {
      even += load(from + i * from_step + j, lanes);
      odd += load(from + (i + 1) * from_step + j, lanes);
    }
    if (i < rows) even += load(from + i * from_step + j, lanes);
    add_to_doubles(totals + j, lanes, widened(even + odd));
  )
}

// Each block is centred on its first row, so that a large mean cancels only in doubles.
static void moments(const float *from, Int from_step, Int rows, Int columns, double *totals, Int apart) {
  EACH_VECTOR(columns,
    vec centre = load(from + j, lanes), sums[2] = {{0}}, squares[2] = {{0}};
    centre = blend(absolute(centre) < INFINITE, centre, number(0));
    for (Int i = 0; i < rows; i += 2)
      UNROLLED for (int half = 0; half < 2; half++) {
        if (i + half == rows) break;
        vec x = load(from + (i + half) * from_step + j, lanes) - centre;
        sums[half] += x;
        squares[half] = multiply_add(x, x, squares[half]);
      }
    doubles c = widened(centre), offsets = widened(sums[0] + sums[1]), total = c * (double)rows + offsets;
    add_to_doubles(totals + j, lanes, total);
    add_to_doubles(totals + apart + j, lanes, widened(squares[0] + squares[1]) + c * (total + offsets));
  )
}

static void add_parts(double *totals, Int parts, Int count) {
  for (Int part = 1; part < parts; part++)
    for (Int j = 0; j < count; j++) totals[j] += totals[part * count + j];
}

INLINE void extremes(const float *from, Int from_step, Int rows, Int columns, double *totals, float sign) {
  EACH_VECTOR(columns,
    vec best = load(from + j, lanes) * sign;
    for (Int i = 1; i < rows; i++) best = maximum(best, load(from + i * from_step + j, lanes) * sign);
    for (int lane = 0; lane < lanes; lane++)
      if (best[lane] > totals[j + lane] * sign || best[lane] != best[lane]) totals[j + lane] = best[lane] * sign;
  )
}

static void maxima(const float *from, Int from_step, Int rows, Int columns, double *totals, Int apart) {
  extremes(from, from_step, rows, columns, totals, 1);
}

static void minima(const float *from, Int from_step, Int rows, Int columns, double *totals, Int apart) {
  extremes(from, from_step, rows, columns, totals, -1);
}
