// What every kernel shares: how it is called, the routines of runtime.c, and the cutting of work into tasks.

#define PANEL 16       // a packed filter holds this many filters side by side, at every vector width
#define LINE 64        // bytes in a line of the cache, and in one step of a panel
#define MOST_PARTS 64  // that rows are cut into. Each part has partial sums of its own

typedef struct Call Call;
typedef struct Team Team;

// `own` is scratch that no other running task has.
typedef void Task(const Call *call, Int task, float *own);

// Computes `rows` rows of an operand, `row_step` apart. Each goes `to_step` floats after the one before.
typedef void Read(const Call *call, float *to, Int to_step, Int row, Int row_step, Int rows, Int column, Int columns);

// Takes the same block of a kernel's result, and adds its sums to those of a part.
typedef void Write(const Call *call, Int part, const float *from, Int from_step, Int row, Int row_step, Int rows,
                   Int column, Int columns);

// Memory that a kernel will soon need. Products fetch it a line at a time while they compute.
#define MOST_PREFETCHES 160
typedef struct {
  struct {
    const char *row;
    Int row_step;
    int rows, lines;  // in a row
  } blocks[MOST_PREFETCHES];
  int count, first, line;  // of the blocks; the next line to fetch is that one in the first block's row
  Int lines, work;         // that are left, and the multiply-adds to spread them over
} Prefetches;

// Notes the memory that the same call of a `Read` or a `Write` would touch.
typedef void Ahead(const Call *call, Prefetches *ahead, Int row, Int row_step, Int rows, Int column, Int columns);

// One tile of a product, which a microkernel computes.
#define MOST_TILE_ROWS 8
typedef struct {
  Int row, column;
  const float *a[MOST_TILE_ROWS], *b, *next_b;
  float *c;
  Int depth;
  int adds;
  const Int *lines;  // to prefetch: `lines_at_once` of them in each of the first `line_steps` steps
  Int line_steps, lines_at_once;
} Tile;

typedef struct Product Product;

// c = a b, or c += a b. It reads b and writes c up to the next whole vector.
// A float here is any word, and the depth counts those of b. Floats that multiply pairs have an `a_step` of 2.
struct Product {
  Int rows, columns, depth;
  const float *a;  // a[i, k] is at a[i * a_row + k * a_step], or with `a_rows` at a[a_rows[i] + k * a_step]
  Int a_row, a_step;
  const Int *a_rows;
  const float *b;  // b[k, j] is at b[j / PANEL * b_panel + k * b_step + j % PANEL]
  Int b_panel, b_step;
  const float *next_b;  // for packed filters that are not in the cache: those of the next product
  float *c;
  Int c_row;
  int adds;
  Prefetches *ahead, *soon;  // the kernel's operands and results; the scratch of its next product
  // If given, it computes each tile's last block of the depth, and takes the sums from the registers to the results.
  void (*finish)(const Product *product, const Tile *tile);
  const Call *call;
  Int row, column;  // of c's first element among those
};

// Adds the columns of a block to running totals. Moments put the sums of squares `apart` doubles further on.
typedef void Reduce(const float *from, Int from_step, Int rows, Int columns, double *totals, Int apart);

typedef struct {
  Int start, count;
} Range;

// Places in [batch, height, width] that follow each other in one row.
typedef struct {
  Int n, y, x, count;
} Segment;

typedef struct Tiling Tiling;
typedef struct TileFindings TileFindings;

typedef struct {
  void (*run)(const Call *call, Task *task, Int tasks);
  // Of floats; of bfloat16 pairs, where the CPU has instructions for those; and of floats by such pairs.
  void (*multiply)(const Product *), (*multiply_pairs)(const Product *), (*multiply_by_pairs)(const Product *);
  void (*transpose)(float *to, Int to_step, const float *from, Int from_step, Int rows, Int columns);
  Reduce *sum, *moments, *maximum, *minimum;
  void (*add_parts)(double *totals, Int parts, Int apart, Int count);  // to the first part
  void (*inspect_tiles)(const Tiling *tiling, const float *band, Int band_row, Int band_pixel, Segment tiles,
                        TileFindings *found);
  void (*correct_tiles)(const Call *call, const Tiling *tiling, const float *packed, Segment tiles,
                        const TileFindings *found, Range filters, float *results, Int result_row, Int result_pixel);
  void (*direct_filter_gradient)(const Call *call, const Tiling *tiling, Read *read_gradient, Range tiles,
                                 Range filters, Range channels, float *sums, Int sums_tap, Int sums_row);
  void (*refuse_index)(const Call *call);  // the run fails once this kernel has ended
} Runtime;

struct Call {
  const Runtime *runtime;
  Team *team;
  Int threads;
  float *shared;  // the scratch of all tasks. After it come `own_floats` for each thread
  Int shared_floats, own_floats;
  const Int *arguments;  // the addresses of the operands and the results, and then the open sizes
};

// Declares a copy of a call's addresses. The compiler keeps those in registers, since no store can change them.
#define WITH_OWN_ARGUMENTS(call, shared_call, count)                                       \
  Int own_arguments[count];                                                                \
  __builtin_memcpy(own_arguments, (shared_call)->arguments, sizeof own_arguments);         \
  const Call *call = &(const Call){.arguments = own_arguments};

INLINE Range clipped(Int start, Int count, Int total) { return (Range){start, least(count, total - start)}; }

// One of `parts` nearly equal parts, which start at multiples of `unit`.
INLINE Range part_of(Int total, Int unit, Int parts, Int part) {
  Int units = ceil_div(total, unit), start = units * part / parts * unit;
  return (Range){start, least(units * (part + 1) / parts * unit, total) - start};
}

INLINE Range part_in(Range range, Int unit, Int parts, Int part) {
  const Range inner = part_of(range.count, unit, parts, part);
  return (Range){range.start + inner.start, inner.count};
}

// How many blocks of at most `longest` rows to make, so that two or four threads get equally many.
INLINE Int block_count(Int rows, Int longest) {
  Int count = ceil_div(rows, longest);
  return count <= 2 ? count : round_up(count, count <= 6 ? 2 : 4);
}

// Threads that the parts of the rows leave idle split the columns. That changes no result.
INLINE Int column_parts(const Call *call, Int row_parts, Int column_units) {
  int is_balanced = row_parts >= 4 * call->threads || row_parts % call->threads == 0;
  return is_balanced ? 1 : least(column_units, call->threads);
}

OUT_OF_LINE void fill(float *to, Int to_step, Int rows, Int columns, float value) {
  EACH_ROW(i, rows) EACH_VECTOR(columns, store(to + i * to_step + j, lanes, number(value));)
}

INLINE void start_prefetches(Prefetches *ahead, Int work) {
  ahead->count = ahead->first = ahead->line = ahead->lines = 0;
  ahead->work = work;
}

INLINE void advance(Prefetches *ahead, Int lines) {
  __typeof__(ahead->blocks[0]) *block = &ahead->blocks[ahead->first];
  ahead->lines -= lines, ahead->line += lines;
  if (ahead->line == block->lines) {
    ahead->line = 0, block->row += block->row_step;
    ahead->first += !--block->rows;
  }
}

// Notes a block of a matrix that holds the columns `own`, in elements of `size` bytes.
OUT_OF_LINE void note(Prefetches *ahead, const void *matrix, Int size, Range own, Int row, Int row_step, Int rows,
                      Int column, Int columns) {
  const Int first = most(column, own.start), count = least(column + columns, own.start + own.count) - first;
  const char *start = (const char *)matrix + (row * own.count + first - own.start) * size;
  if (count <= 0 || ahead->count == MOST_PREFETCHES) return;
  for (Int i = most(0, ahead->count - 8); i < ahead->count; i++)
    if (ahead->blocks[i].row == start) return;  // a result in an operand's place
  const int is_contiguous = count == own.count && row_step == 1;
  const Int lines = least(ceil_div((is_contiguous ? rows * count : count) * size, LINE), 1 << 20);
  ahead->blocks[ahead->count++] =
      (__typeof__(ahead->blocks[0])){start, row_step * own.count * size, is_contiguous ? 1 : rows, lines};
  ahead->lines += is_contiguous ? lines : rows * lines;
}

// For a kernel with no product: fetches the next lines.
OUT_OF_LINE void prefetch(Prefetches *ahead, Int count) {
  while (count > 0 && ahead->first < ahead->count) {
    __typeof__(ahead->blocks[0]) *block = &ahead->blocks[ahead->first];
    const Int run = least(count, block->lines - ahead->line);
    EACH_ROW(i, run) __builtin_prefetch(block->row + (ahead->line + i) * LINE, 0, 2);
    count -= run;
    advance(ahead, run);
  }
}

INLINE void note_floats(Prefetches *ahead, const float *start, Int count) {
  note(ahead, start, 4, (Range){0, count}, 0, 1, 1, 0, count);
}

// Of a concatenation: the operand that holds the columns `own`.
INLINE void read_part(const Call *call, Read *read, Range own, float *to, Int to_step, Int row, Int row_step, Int rows,
                      Int column, Int columns) {
  const Int first = most(column, own.start), end = least(column + columns, own.start + own.count);
  if (first < end) read(call, to + first - column, to_step, row, row_step, rows, first - own.start, end - first);
}

INLINE void in_blocks(const Call *call, Write *write, Int height, Int width, Int part, const float *from, Int from_step,
                      Int row, Int row_step, Int rows, Int column, Int columns) {
  for (Int i = 0; i < rows; i += height)
    ROLLED for (Int j = 0; j < columns; j += width)
      write(call, part, from + i * from_step + j, from_step, row + i * row_step, row_step, least(height, rows - i),
            column + j, least(width, columns - j));
}

// An operand [batch, height, width, channels], with a value for all that lies outside it.
typedef struct {
  Read *read;
  Int height, width;
  float outside;
} Image;

// Of `count` pixels of one row, which lie `x_step` apart, those inside the image.
INLINE Range pixels_inside(Image image, Int y, Int x, Int x_step, Int count) {
  if (y < 0 || y >= image.height || x >= image.width) return (Range){0, 0};
  if (x >= 0 && x + (count - 1) * x_step < image.width) return (Range){0, count};
  const Int last = least(count, ceil_div(image.width - x, x_step)),
            first = x < 0 ? least(last, ceil_div(-x, x_step)) : 0;
  return (Range){first, last - first};
}

// Notes these channels of a rectangle of pixels.
OUT_OF_LINE void note_pixels(const Call *call, Prefetches *ahead, Ahead *note, Image image, Int n, Range ys, Int y_step,
                             Range xs, Int x_step, Range channels) {
  ROLLED for (Int y = ys.start; y < ys.start + ys.count * y_step; y += y_step) {
    const Range inside = pixels_inside(image, y, xs.start, x_step, xs.count);
    const Int pixel = (n * image.height + y) * image.width + xs.start + inside.start * x_step;
    if (inside.count) note(call, ahead, pixel, x_step, inside.count, channels.start, channels.count);
  }
}

// Reads these channels of `count` pixels of one row, which lie `x_step` apart.
INLINE void fetch(const Call *call, Image image, float *to, Int to_step, Int n, Int y, Int x, Int x_step, Int count,
                  Range channels) {
  const Range inside = pixels_inside(image, y, x, x_step, count);
  const Int first = inside.start, last = first + inside.count;
  if (first) fill(to, to_step, first, channels.count, image.outside);
  Int pixel = (n * image.height + y) * image.width + x + first * x_step;
  if (first < last)
    image.read(call, to + first * to_step, to_step, pixel, x_step, last - first, channels.start, channels.count);
  if (last < count) fill(to + last * to_step, to_step, count - last, channels.count, image.outside);
}

INLINE Segment segment_at(Int place, Int end, Int height, Int width) {
  Int row = place / width, x = place % width;
  return (Segment){row / height, row % height, x, least(end - place, width - x)};
}

// The latest rows of a strip of an image, so that windows which overlap compute each pixel once.
typedef struct {
  float *rows;
  Int *held;  // which row of the image each slot holds
  Int slots, pixels, pixel_step;
} Ring;

INLINE void empty_ring(Ring ring) {
  for (Int slot = 0; slot < ring.slots; slot++) ring.held[slot] = -1;
}

// Null for a row outside the image. The ring must be emptied when `n`, `x` or `channels` change.
INLINE const float *ring_row(const Call *call, Image image, Ring ring, Int n, Int y, Int x, Range channels) {
  if (y < 0 || y >= image.height) return 0;
  Int slot = y % ring.slots;
  float *row = ring.rows + slot * ring.pixels * ring.pixel_step;
  if (ring.held[slot] != y) fetch(call, image, row, ring.pixel_step, n, y, x, 1, ring.pixels, channels);
  ring.held[slot] = y;
  return row;
}

#define MOST_POINTS 12          // of one of Winograd's tiles, on one axis
#define MOST_TILE_PIXELS 28     // that a tile reads or gives on one axis
#define MOST_BAND_TILES 16      // that are transformed together
#define MOST_POINT_COLUMNS 128  // filters or channels in a block of a filter's gradient

// One axis of Winograd's convolution. Tile t reads `span` pixels from `start + t * step`, and gives the next `results`.
typedef struct {
  Int kernel, stride, pad, start, step, span, results, points, result_size;
  const Range *windows;  // the pixels of a tile on which each of its results depends
  const float *to_taps;  // [kernel, points], which takes a filter's points back to its taps
} TileAxis;

struct Tiling {
  Image image;
  Int channels;
  int is_transposed, is_gradient, has_windows_of_padding;
  TileAxis y, x;
};

// What the pixels of a tile say about its results.
struct TileFindings {
  int is_direct;  // it holds a NaN, an infinity or an outlier
  int has_empty_windows;
  unsigned empty[MOST_TILE_PIXELS];  // then, for each row of results, a bit for each window of zeros
};

// Where an image ends inside its last tiles, some of their points reach no result. The tiles of a block are ordered
// so that each point needs one run of them: the last of a row, the inner ones, the last of a column, the corners.
#define MOST_TILES 96
typedef struct {
  int place[MOST_TILES];
  Range needed[2][2];  // by whether the point is spare at the end of a column, and at the end of a row
} TileOrder;

OUT_OF_LINE void order_tiles(TileOrder *order, Range tiles, Int y_tiles, Int x_tiles, int y_spare, int x_spare) {
  int kinds[MOST_TILES], starts[5] = {0};
  ROLLED for (Int i = 0, y = tiles.start / x_tiles % y_tiles, x = tiles.start % x_tiles; i < tiles.count; i++) {
    const int ends_row = x_spare && x == x_tiles - 1, ends_column = y_spare && y == y_tiles - 1;
    kinds[i] = ends_column ? 2 + ends_row : !ends_row;
    starts[kinds[i] + 1]++;
    if (++x == x_tiles) x = 0, y = y + 1 == y_tiles ? 0 : y + 1;
  }
  for (int kind = 1; kind < 5; kind++) starts[kind] += starts[kind - 1];
  order->needed[0][0] = (Range){0, tiles.count};
  order->needed[0][1] = (Range){starts[1], starts[3] - starts[1]};
  order->needed[1][0] = (Range){0, starts[2]};
  order->needed[1][1] = (Range){starts[1], starts[2] - starts[1]};
  ROLLED for (Int i = 0; i < tiles.count; i++) order->place[i] = starts[kinds[i]]++;
}
