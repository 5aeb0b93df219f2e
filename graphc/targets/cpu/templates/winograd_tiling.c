// Describes the tiles to the routines of winograd_exceptions.c.
static const Range KERNEL_y_windows[] = {$y_windows}, KERNEL_x_windows[] = {$x_windows};
static const float KERNEL_y_to_taps[] = {$y_to_taps}, KERNEL_x_to_taps[] = {$x_to_taps};

INLINE Tiling KERNEL_tiling(const Call *call) {
  return (Tiling){
    .image = {KERNEL_read0, $height, $width, 0}, .channels = $channels,
    .is_transposed = $is_transposed, .is_gradient = $is_gradient, .has_windows_of_padding = $has_windows_of_padding,
    .y = {$y_axis, .result_size = $result_height, .windows = KERNEL_y_windows, .to_taps = KERNEL_y_to_taps},
    .x = {$x_axis, .result_size = $result_width, .windows = KERNEL_x_windows, .to_taps = KERNEL_x_to_taps},
  };
}
