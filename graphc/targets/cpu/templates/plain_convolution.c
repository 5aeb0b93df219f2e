// The operand's index that a tap brings to the result's index `at`, or -1 if there is none.
INLINE Int KERNEL_source(KERNEL_Axis axis, Int at, Int tap) {
  const Int offset = tap * axis.dilation - axis.pad, reach = $transposed ? at - offset : at * axis.stride + offset;
  const Int source = $transposed ? reach / axis.stride : reach;
  return reach < 0 || source >= axis.size || ($transposed && reach % axis.stride) ? -1 : source;
}

// A convolution or its transpose. Each tap adds a multiple of a row of the operand to the row of results.
INLINE void KERNEL_row(const Call *call, KERNEL_Axis z, KERNEL_Axis y, KERNEL_Axis x, Int row, Int plane, Int at_z,
                       Int at_y) {
  const Int groups = $groups, channels = $channels, filters = $filters;  // those of one group
  const Int filter = plane % (groups * filters), group = filter / filters;
  float *to = (float *)call->arguments[2 + $has_bias] + row * x.results;
  fill(to, 0, 1, x.results, $has_bias ? ((const float *)call->arguments[2])[filter] : 0);
  EACH_ROW(c, channels) EACH_ROW(i, z.taps) EACH_ROW(j, y.taps) {
    const Int from_z = KERNEL_source(z, at_z, i), from_y = KERNEL_source(y, at_y, j);
    const Int pair = $transposed ? (group * channels + c) * filters + filter % filters : filter * channels + c;
    const Int line = ((plane / filters * channels + c) * z.size + from_z) * y.size + from_y;
    EACH_ROW(k, from_z < 0 || from_y < 0 ? 0 : x.taps) {
      const float *from = (const float *)call->arguments[0] + line * x.size;
      const float w = ((const float *)call->arguments[1])[((pair * z.taps + i) * y.taps + j) * x.taps + k];
      const Int offset = k * x.dilation - x.pad;
      if ($transposed) {
        const Range xs = KERNEL_inside(offset, x.stride, x.size, x.results);
        INDEPENDENT for (Int at = xs.start; at < xs.start + xs.count; at++) to[at * x.stride + offset] += w * from[at];
      } else {
        const Range xs = KERNEL_inside(offset, x.stride, x.results, x.size);
        INDEPENDENT for (Int at = xs.start; at < xs.start + xs.count; at++) to[at] += w * from[at * x.stride + offset];
      }
    }
  }
}
