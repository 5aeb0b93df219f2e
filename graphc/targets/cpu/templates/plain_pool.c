// Each window's mean, its maximum, or the flat index of that. A tie goes to the first, and a NaN beats any number.
INLINE void KERNEL_row(const Call *call, KERNEL_Axis z, KERNEL_Axis y, KERNEL_Axis x, Int row, Int plane, Int at_z,
                       Int at_y) {
  const KERNEL_Number *from = (const KERNEL_Number *)call->arguments[0];
  const Int first_z = at_z * z.stride - z.pad, first_y = at_y * y.stride - y.pad;
  const Range zs = KERNEL_inside(first_z, z.dilation, z.taps, z.size), ys = KERNEL_inside(first_y, y.dilation, y.taps, y.size);
  EACH_ROW(at_x, x.results) {
    const Int first_x = at_x * x.stride - x.pad;
    const Range xs = KERNEL_inside(first_x, x.dilation, x.taps, x.size);
    double total = 0;
    KERNEL_Number best = -INFINITE;
    Int winner = -1;
    EACH_ROW(i, zs.count) EACH_ROW(j, ys.count) {
      const Int line = (plane * z.size + first_z + (zs.start + i) * z.dilation) * y.size + first_y + (ys.start + j) * y.dilation;
      Int at = line * x.size + first_x + xs.start * x.dilation;
      if (winner < 0 && xs.count) winner = at;
      ROLLED for (Int k = 0; k < xs.count; k++, at += x.dilation) {
        const int wins = !(from[at] <= best) & (best == best);
        total += from[at], winner = wins ? at : winner, best = wins ? from[at] : best;
      }
    }
    (($result_type *)call->arguments[1])[row * x.results + at_x] = $result;
  }
}
