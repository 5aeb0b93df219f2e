// A convolution, or the gradient of its filters, as a product with the matrix of the image's windows.
INLINE int in_window(unsigned pixel, unsigned term) {
  const unsigned line = pixel / $output_width, tap = term / $channels;
  const unsigned y = line % $output_height * $y_stride + tap / $x_taps * $y_dilation - $y_pad;
  const unsigned x = pixel % $output_width * $x_stride + tap % $x_taps * $x_dilation - $x_pad;
  return y < $height && x < $width ? ((line / $output_height * $height + y) * $width + x) * $channels + term % $channels : -1;
}

struct Matrices {
  unsigned depth = $depth;

  __device__ Matrices(unsigned) {}
  __device__ int left(unsigned row, unsigned k) const { return $left_along_k ? in_window(row, k) : k * $rows + row; }
  __device__ int right(unsigned column, unsigned k) const { return $left_along_k ? column * $depth + k : in_window(k, column); }
  __device__ int result(unsigned row) const { return row * $columns; }
};
