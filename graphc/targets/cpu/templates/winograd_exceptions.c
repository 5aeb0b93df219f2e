// Finds the tiles that Winograd's form would get wrong, and computes them directly. Compiled once for a machine.
//
// The transforms mix all pixels of a tile. So a NaN, an infinity, or the rounding error of an outlier would reach
// results whose windows do not hold it, and a window of zeros would not give exactly 0.
// A gradient may hold outliers: in a trained network many of its tiles do, and only its large elements matter.
//
// A magnitude is the bits of a float without its sign. As integers these have the floats' order, with NaN last.

#define WINDOW_DISTANCE (7 << 23)             // in an ordinary tile, no window is 2^7 times as large as another
#define PIXEL_DISTANCE (11 << 23)             // and no pixel 2^11 times, since a filter's zeros may skip the largest
#define LARGEST_MAGNITUDE ((127 + 96) << 23)  // above 2^96 a transform may overflow where the convolution does not
#define MOST_BAND_PIXELS (MOST_BAND_TILES * MOST_TILE_PIXELS)
#define BLOCK 64  // channels, filters or pixels that the direct form takes at a time

INLINE int largest_magnitude(const float *pixel, Int channels) {
  ints largest = {0};
  for (Int j = 0; j < channels; j += WIDTH) {
    const ints next = (ints)absolute(load(pixel + j, WIDTH)), is_larger = next > largest;
    largest = (next & is_larger) | (largest & ~is_larger);
  }
  int found = largest[0];
  UNROLLED for (int lane = 1; lane < WIDTH; lane++) found = largest[lane] > found ? largest[lane] : found;
  return found;
}

// The least magnitude among those windows of a tile that are not all zeros.
static int smallest_window(const Tiling *tiling, const int *magnitudes, Int row_step, Int rows, Int columns) {
  int smallest = LARGEST_MAGNITUDE;
  EACH_ROW(y, rows)
    EACH_ROW(x, columns) {
      const Range ys = tiling->y.windows[y], xs = tiling->x.windows[x];
      int magnitude = 0;
      EACH_ROW(i, ys.count)
        EACH_ROW(j, xs.count) magnitude = most(magnitude, magnitudes[(ys.start + i) * row_step + xs.start + j]);
      if (magnitude) smallest = least(smallest, magnitude);
    }
  return smallest;
}

// Inspects one tile, of whose results these many rows and columns lie inside the image.
static void inspect_tile(const Tiling *tiling, const int *magnitudes, Int row_step, Int rows, Int columns,
                         TileFindings *found) {
  unsigned largest = 0, below_smallest = -1, filled[MOST_TILE_PIXELS];  // for each row, a bit for each pixel
  EACH_ROW(y, tiling->y.span) {
    filled[y] = 0;
    EACH_ROW(x, tiling->x.span) {
      const unsigned magnitude = magnitudes[y * row_step + x];
      largest = most(largest, magnitude), below_smallest = least(below_smallest, magnitude - 1);  // 0 wraps around
      filled[y] |= (magnitude != 0) << x;
    }
  }
  if (!largest) return;
  const int distance = tiling->is_gradient ? 0 : largest - below_smallest - 1;
  found->is_direct = largest > LARGEST_MAGNITUDE || distance > PIXEL_DISTANCE;
  if (!found->is_direct && distance > WINDOW_DISTANCE)
    found->is_direct = (int)largest - smallest_window(tiling, magnitudes, row_step, rows, columns) > WINDOW_DISTANCE;
  EACH_ROW(y, tiling->y.results) {
    const Range ys = tiling->y.windows[y];
    unsigned in_rows = 0, empty = 0;
    EACH_ROW(i, ys.count) in_rows |= filled[ys.start + i];
    const Int in_row = y < rows ? columns : 0;
    EACH_ROW(x, in_row) {
      const Range xs = tiling->x.windows[x];
      empty |= !(in_rows >> xs.start & ((1u << xs.count) - 1)) << x;
    }
    found->empty[y] = empty, found->has_empty_windows |= empty != 0;
  }
}

// `band` holds the pixels of the tiles, with zeros up to a whole vector of channels.
static void inspect_tiles(const Tiling *tiling, const float *band, Int band_row, Int band_pixel, Segment tiles,
                          TileFindings *found) {
  const TileAxis *ya = &tiling->y, *xa = &tiling->x;
  const Int pixels = (tiles.count - 1) * xa->step + xa->span;
  int magnitudes[MOST_TILE_PIXELS * MOST_BAND_PIXELS], largest = 0, smallest = LARGEST_MAGNITUDE;
  EACH_ROW(y, ya->span) {
    const Range inside =
        pixels_inside(tiling->image, tiles.y * ya->step + ya->start + y, tiles.x * xa->step + xa->start, 1, pixels);
    EACH_ROW(x, pixels) {
      int magnitude = 0;
      if (x >= inside.start && x < inside.start + inside.count) {
        magnitude = largest_magnitude(band + y * band_row + x * band_pixel, tiling->channels);
        largest = most(largest, magnitude), smallest = least(smallest, magnitude);
      }
      magnitudes[y * pixels + x] = magnitude;
    }
  }
  // Where all pixels are alike, so are all windows that hold any.
  const int are_alike =
      smallest && largest <= LARGEST_MAGNITUDE && (tiling->is_gradient || largest - smallest <= WINDOW_DISTANCE);
  const Int rows = clipped(tiles.y * ya->results, ya->results, ya->result_size).count;
  EACH_ROW(t, tiles.count) {
    found[t].is_direct = found[t].has_empty_windows = 0;
    if (largest && (!are_alike || tiling->has_windows_of_padding))
      inspect_tile(tiling, magnitudes + t * xa->step, pixels, rows,
                   clipped((tiles.x + t) * xa->results, xa->results, xa->result_size).count, &found[t]);
  }
}

// The results that one tap reaches on an axis, counted from the start of some tiles, and the pixels that it reads.
typedef struct {
  Int count, result, result_step, pixel, pixel_step;
} Reach;

static Reach reach_of_tap(const TileAxis *axis, int is_transposed, Int tap, Int first_tile, Int tiles) {
  const Range results = clipped(first_tile * axis->results, tiles * axis->results, axis->result_size);
  const Int stride = axis->stride, offset = tap - axis->pad;
  if (!is_transposed) return (Reach){results.count, 0, 1, results.start * stride + offset, stride};
  const Int first = ((offset - results.start) % stride + stride) % stride;
  return (Reach){ceil_div(results.count - first, stride), first, stride, (results.start + first - offset) / stride, 1};
}

// Takes one tap of a packed filter back from its points, as [channel, filter]. A tap that is no larger than the
// rounding errors of its terms was 0, and must be 0 again, or a masked filter would let an outlier through.
static void recover_tap(const Tiling *tiling, const float *packed, Int y_tap, Int x_tap, Range channels, Range filters,
                        float *tap) {
  const TileAxis *ya = &tiling->y, *xa = &tiling->x;
  const Int point_floats = tiling->channels * PANEL, panel_floats = ya->points * xa->points * point_floats;
  float factors[MOST_POINTS * MOST_POINTS];
  Int offsets[MOST_POINTS * MOST_POINTS], terms = 0;
  EACH_ROW(y, ya->points)
    EACH_ROW(x, xa->points) {
      factors[terms] = ya->to_taps[y_tap * ya->points + y] * xa->to_taps[x_tap * xa->points + x];
      offsets[terms] = (y * xa->points + x) * point_floats;
      terms += factors[terms] != 0;
    }
  for (Int j = 0; j < filters.count; j += WIDTH)
    EACH_ROW(c, channels.count) {
      const float *panel = packed + (filters.start + j) / PANEL * panel_floats;
      const float *points = panel + (channels.start + c) * PANEL + j % PANEL;
      vec sum = number(0), size = number(0);
      EACH_ROW(i, terms) {
        const vec term = load(points + offsets[i], WIDTH) * factors[i];
        sum += term, size += absolute(term);
      }
      store(tap + c * BLOCK + j, WIDTH, blend(absolute(sum) < size * 0x1p-20f, number(0), sum));
    }
}

// Computes these filters of the tiles' results, one tap at a time.
static void convolve_tiles(const Call *call, const Tiling *tiling, const float *packed, Segment tiles, Range filters,
                           float *results, Int result_row, Int result_pixel) {
  float tap[BLOCK * BLOCK], pixels[BLOCK * BLOCK];
  EACH_ROW(y, tiling->y.results)
    fill(results + y * result_row, result_pixel, tiles.count * tiling->x.results, round_up(filters.count, WIDTH), 0);
  EACH_ROW(number, tiling->y.kernel * tiling->x.kernel) {
    const Int y_tap = number / tiling->x.kernel, x_tap = number % tiling->x.kernel;
    const Reach ys = reach_of_tap(&tiling->y, tiling->is_transposed, y_tap, tiles.y, 1);
    const Reach xs = reach_of_tap(&tiling->x, tiling->is_transposed, x_tap, tiles.x, tiles.count);
    for (Int j = 0; j < filters.count; j += BLOCK)
      for (Int c = 0; c < tiling->channels; c += BLOCK) {
        const Range channels = clipped(c, BLOCK, tiling->channels);
        const Range strip = clipped(filters.start + j, BLOCK, filters.start + filters.count);
        recover_tap(tiling, packed, y_tap, x_tap, channels, strip, tap);
        EACH_ROW(y, ys.count)
          for (Int x = 0; x < xs.count; x += BLOCK) {
            const Int count = least(BLOCK, xs.count - x);
            fetch(call, tiling->image, pixels, BLOCK, tiles.n, ys.pixel + y * ys.pixel_step,
                  xs.pixel + x * xs.pixel_step, xs.pixel_step, count, channels);
            float *first = results + (ys.result + y * ys.result_step) * result_row +
                           (xs.result + x * xs.result_step) * result_pixel;
            call->runtime->multiply(&(Product){
              .rows = count, .columns = strip.count, .depth = channels.count, .a = pixels, .a_row = BLOCK, .a_step = 1,
              .b = tap, .b_panel = PANEL, .b_step = BLOCK, .c = first + j, .c_row = xs.result_step * result_pixel,
              .adds = 1,
            });
          }
      }
  }
}

// Corrects the results that Winograd's form gave for a row of tiles, as `inspect_tiles` found it necessary.
static void correct_tiles(const Call *call, const Tiling *tiling, const float *packed, Segment tiles,
                          const TileFindings *found, Range filters, float *results, Int result_row, Int result_pixel) {
  for (Int t = 0, run; t < tiles.count; t += most(run, 1)) {
    float *own = results + t * tiling->x.results * result_pixel;
    for (run = 0; t + run < tiles.count && found[t + run].is_direct;) run++;
    if (run)
      convolve_tiles(call, tiling, packed, (Segment){tiles.n, tiles.y, tiles.x + t, run}, filters, own, result_row,
                     result_pixel);
    else if (found[t].has_empty_windows)
      EACH_ROW(y, tiling->y.results)
        EACH_ROW(x, tiling->x.results)
          if (found[t].empty[y] >> x & 1) fill(own + y * result_row + x * result_pixel, 0, 1, filters.count, 0);
  }
}

// Computes a block of a filter's gradient over these tiles directly, as [tap, filter, channel].
static void direct_filter_gradient(const Call *call, const Tiling *tiling, Read *read_gradient, Range tiles,
                                   Range filters, Range channels, float *sums, Int sums_tap, Int sums_row) {
  const TileAxis *ya = &tiling->y, *xa = &tiling->x;
  float gradients[BLOCK * MOST_POINT_COLUMNS], pixels[BLOCK * MOST_POINT_COLUMNS];
  fill(pixels, 0, 1, BLOCK * MOST_POINT_COLUMNS, 0);
  EACH_ROW(tap, ya->kernel * xa->kernel) fill(sums + tap * sums_tap, 0, 1, filters.count * sums_row, 0);
  for (Int i = 0; i < tiles.count;) {
    const Segment s = segment_at(tiles.start + i, tiles.start + least(tiles.count, i + BLOCK / xa->results),
                                 ceil_div(ya->result_size, ya->results), ceil_div(xa->result_size, xa->results));
    const Range ys = clipped(s.y * ya->results, ya->results, ya->result_size);
    const Range xs = clipped(s.x * xa->results, s.count * xa->results, xa->result_size);
    for (Int y = ys.start; y < ys.start + ys.count; y++) {
      read_gradient(call, gradients, MOST_POINT_COLUMNS, (s.n * ya->result_size + y) * xa->result_size + xs.start, 1,
                    xs.count, filters.start, filters.count);
      EACH_ROW(tap, ya->kernel * xa->kernel) {
        fetch(call, tiling->image, pixels, MOST_POINT_COLUMNS, s.n, y * ya->stride + tap / xa->kernel - ya->pad,
              xs.start * xa->stride + tap % xa->kernel - xa->pad, xa->stride, xs.count, channels);
        call->runtime->multiply(&(Product){
          .rows = filters.count, .columns = channels.count, .depth = xs.count,
          .a = gradients, .a_row = 1, .a_step = MOST_POINT_COLUMNS, .b = pixels, .b_panel = PANEL,
          .b_step = MOST_POINT_COLUMNS, .c = sums + tap * sums_tap, .c_row = sums_row, .adds = 1,
        });
      }
    }
    i += s.count;
  }
}
