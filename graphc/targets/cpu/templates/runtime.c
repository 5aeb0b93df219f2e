// The routines that all kernels share. They are compiled once for a machine.

#define DEPTH_BLOCK 256  // also the longest chain of additions

typedef Int four_addresses __attribute__((vector_size(32), aligned(8)));

// Lists a tile's share of the lines to prefetch, and returns how many those are.
INLINE Int take_lines(Prefetches *ahead, Int work, Int room, Int *lines) {
  if (!ahead || !ahead->lines) return 0;
  const Int count =
      least(room, work >= ahead->work ? ahead->lines : (Int)((float)ahead->lines * work / ahead->work) + 1);
  Int taken = 0;
  while (taken < count && ahead->first < ahead->count) {
    __typeof__(ahead->blocks[0]) *block = &ahead->blocks[ahead->first];
    const Int run = least(count - taken, block->lines - ahead->line);
    four_addresses next = (Int)(block->row + ahead->line * LINE) + (four_addresses){0, 1, 2, 3} * LINE;
    ROLLED for (Int i = 0; i < run; i += 4, next += 4 * LINE) *(four_addresses *)(lines + taken + i) = next;
    taken += run;
    advance(ahead, run);
  }
  ahead->work -= work;
  return taken;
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

static void transpose(float *restrict to, Int to_step, const float *from, Int from_step, Int rows, Int columns) {
  if (rows == 3 && to_step == 3) {  // the colours of an image
    const float *restrict red = from, *restrict green = from + from_step, *restrict blue = from + 2 * from_step;
    for (Int j = 0; j < columns; j++) to[3 * j] = red[j], to[3 * j + 1] = green[j], to[3 * j + 2] = blue[j];
    return;
  }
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

static void add_parts(double *totals, Int parts, Int apart, Int count) {
  for (Int part = 1; part < parts; part++)
    for (Int j = 0; j < count; j++) totals[j] += totals[part * apart + j];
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
