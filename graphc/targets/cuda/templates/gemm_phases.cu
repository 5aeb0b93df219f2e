// The gradient of a convolution's image. Pixels that lie a whole number of strides apart meet the same taps, and so
// are the rows of one product. An axis has a stride or a dilation, but not both.
template <int STRIDE, int DILATION, int TAPS, int PAD> struct Phase {
  unsigned first, first_tap, taps;

  __device__ Phase(unsigned first) : first(first), first_tap((first + PAD) % STRIDE), taps((TAPS + STRIDE - 1 - first_tap) / STRIDE) {}
  __device__ unsigned tap(unsigned number) const { return first_tap + number * STRIDE; }
  __device__ unsigned output(unsigned row, unsigned number) const { return row + (first + PAD) / STRIDE - number * DILATION; }
};

struct Matrices {
  enum { DOWN = ($height + $y_stride - 1) / $y_stride, ACROSS = ($width + $x_stride - 1) / $x_stride };
  Phase<$y_stride, $y_dilation, $y_taps, $y_pad> y;
  Phase<$x_stride, $x_dilation, $x_taps, $x_pad> x;
  unsigned depth;

  __device__ Matrices(unsigned phase) : y(phase / $x_stride), x(phase % $x_stride), depth(y.taps * x.taps * $filters) {}

  __device__ int left(unsigned row, unsigned k) const {
    const unsigned down = y.output(row / ACROSS % DOWN, k / $filters / x.taps), across = x.output(row % ACROSS, k / $filters % x.taps);
    const unsigned pixel = (row / ACROSS / DOWN * $output_height + down) * $output_width + across;
    return down < $output_height && across < $output_width ? pixel * $filters + k % $filters : -1;
  }

  __device__ int right(unsigned column, unsigned k) const {
    return ((k % $filters * $y_taps + y.tap(k / $filters / x.taps)) * $x_taps + x.tap(k / $filters % x.taps)) * $channels + column;
  }

  __device__ int result(unsigned row) const {
    const unsigned down = row / ACROSS % DOWN * $y_stride + y.first, across = row % ACROSS * $x_stride + x.first;
    return down < $height && across < $width ? ((row / ACROSS / DOWN * $height + down) * $width + across) * $channels : -1;
  }
};
