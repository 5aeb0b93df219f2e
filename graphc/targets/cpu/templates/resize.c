// Resizes volumes [planes, depth, height, width] of floats. Each result's taps on each axis are worked out first.
// A row of results then mixes whole rows of the operand, and takes its own taps from that mixture.

typedef struct {
  Int place;
  float weight;
} KERNEL_Tap;

// Keys' cubic convolution kernel.
INLINE double KERNEL_cubic(double distance) {
  const double d = absolute_f64(distance), slope = $slope;
  return d <= 1 ? ((slope + 2) * d - (slope + 3)) * d * d + 1 : slope * (((d - 5) * d + 8) * d - 4);
}

// The arithmetic is in float32, as in `source_places`, so that ties fall the same way.
INLINE void KERNEL_taps(KERNEL_Tap *taps, int each, Int length, Int count, float scale) {
  EACH_ROW(out, count) {
    const float place = $place;
    const Int below = floor_f64(place);
    const float share = below < 0 || below >= length - 1 ? 0 : place - below;
    for (int i = 0; i < each; i++, taps++) {
      const Int at = each == 1 ? (Int)$nearest : each == 2 ? below + (i && share > 0) : below + i - 1;
      taps->place = most(0, least(at, length - 1));
      taps->weight = each == 1 ? 1 : each == 2 ? (i ? share : 1 - share) : KERNEL_cubic(at - (double)place);
    }
  }
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int depth = $length0, height = $length1, width = $length2, slices = $count0, rows = $count1, columns = $count2;
  const KERNEL_Tap *z_taps = (const void *)call->shared, *y_taps = z_taps + slices * $taps0, *x_taps = y_taps + rows * $taps1;
  const Range part = part_of($planes * slices * rows, 1, ((const Loops *)call)->tasks, task);
  ROLLED for (Int row = part.start; row < part.start + part.count; row++) {
    const float *volume = (const float *)call->arguments[0] + row / rows / slices * depth * height * width;
    float *y = (float *)call->arguments[1] + row * columns;
    UNROLLED for (int tap = 0; tap < $taps0 * $taps1; tap++) {
      const KERNEL_Tap in_z = z_taps[row / rows % slices * $taps0 + tap / $taps1];
      const KERNEL_Tap in_y = y_taps[row % rows * $taps1 + tap % $taps1];
      const float *x = volume + (in_z.place * height + in_y.place) * width, weight = in_z.weight * in_y.weight;
      EACH_VECTOR(width, store(own + j, WIDTH, load(x + j, lanes) * weight + (tap ? load(own + j, WIDTH) : number(-0.f)));)
    }
    ROLLED for (Int j = 0; j < columns; j++) {
      float sum = -0.f;
      UNROLLED for (int i = 0; i < $taps2; i++) sum += own[x_taps[j * $taps2 + i].place] * x_taps[j * $taps2 + i].weight;
      y[j] = sum;
    }
  }
}

void KERNEL(const Call *call) {
  KERNEL_Tap *z_taps = (KERNEL_Tap *)call->shared, *y_taps = z_taps + $count0 * $taps0, *x_taps = y_taps + $count1 * $taps1;
  KERNEL_taps(z_taps, $taps0, $length0, $count0, $scale0);
  KERNEL_taps(y_taps, $taps1, $length1, $count1, $scale1);
  KERNEL_taps(x_taps, $taps2, $length2, $count2, $scale2);
  const Int rows = $planes * $count0 * $count1;
  run_blocks(call, KERNEL_task, rows, rows * ($length2 + $count2) * $taps2);
}
