// Runs a window over volumes [planes, depth, height, width], for the forms that no faster template takes.
// A task takes whole rows of the result.

typedef $type KERNEL_Number;

// Tap t of position i meets the element `i * stride + t * dilation - pad`.
typedef struct {
  Int size, results, taps, stride, pad, dilation;
} KERNEL_Axis;

// Of the `count` elements `first + i * step`, those from 0 up to `size`.
INLINE Range KERNEL_inside(Int first, Int step, Int count, Int size) {
  return pixels_inside((Image){0, 1, size}, 0, first, step, count);
}

$row

static void KERNEL_task(const Call *call, Int task, float *own) {
  const KERNEL_Axis z = {$z}, y = {$y}, x = {$x};
  const Range rows = part_of($planes * z.results * y.results, 1, ((const Loops *)call)->tasks, task);
  ROLLED for (Int row = rows.start; row < rows.start + rows.count; row++)
    KERNEL_row(call, z, y, x, row, row / y.results / z.results, row / y.results % z.results, row % y.results);
}

void KERNEL(const Call *call) { run_blocks(call, KERNEL_task, $rows, $work); }
