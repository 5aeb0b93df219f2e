// Stacks of matrix products in doubles or integers. A task packs a block of `a`, and then each panel of `b` in turn.
// A sum takes a block of its terms at a time, so its order depends only on the depth.

typedef $type KERNEL_number;
typedef $type KERNEL_vec __attribute__((vector_size(4 * WIDTH), aligned(sizeof($type))));
enum { KERNEL_lanes = 4 * WIDTH / sizeof($type), KERNEL_panel = 2 * KERNEL_lanes };

// Adds to `rows` rows of `y`, or with `start` gives them anew. The tile has `height` rows, of which those are the first.
INLINE void KERNEL_tile(KERNEL_number *y, Int y_row, int height, Int rows, Int columns, const KERNEL_number *start,
                        const KERNEL_number *a, const KERNEL_vec *b, Int depth) {
  KERNEL_vec sums[$tile_rows][2] = {0}, edge[$tile_rows][2];
  const int is_whole = rows == height && columns == KERNEL_panel;
  const KERNEL_number *earlier = start ? start : y;
  const Int earlier_row = start ? 0 : y_row;
  ROLLED for (Int k = 0; k < depth; k++)
    UNROLLED for (int i = 0; i < height; i++)
      UNROLLED for (int v = 0; v < 2; v++)
        sums[i][v] = $multiply_add(a[k * $tile_rows + i] - (KERNEL_vec){0}, b[2 * k + v], sums[i][v]);
  UNROLLED for (int i = 0; i < height; i++)
    UNROLLED for (int v = 0; v < 2; v++)
      if (is_whole) ((KERNEL_vec *)(y + i * y_row))[v] = ((const KERNEL_vec *)(earlier + i * earlier_row))[v] + sums[i][v];
      else edge[i][v] = sums[i][v];
  if (!is_whole)
    EACH_ROW(i, rows) EACH_ROW(j, columns)
      y[i * y_row + j] = earlier[i * earlier_row + j] + edge[i][j / KERNEL_lanes][j % KERNEL_lanes];
}

// Copies `count` lines side by side, and fills up with zeros to `width`.
INLINE void KERNEL_pack(KERNEL_number *restrict to, int width, const KERNEL_number *from, Int apart, Int count, Int step,
                        Int depth) {
  if (count == width)
    EACH_ROW(k, depth) UNROLLED for (int j = 0; j < width; j++) to[k * width + j] = from[j * apart + k * step];
  else {
    EACH_ROW(k, depth) UNROLLED for (int j = 0; j < width; j++) to[k * width + j] = 0;
    EACH_ROW(j, count) EACH_ROW(k, depth) to[k * width + j] = from[j * apart + k * step];
  }
}

INLINE void KERNEL_block(const Call *call, KERNEL_number *own, Int stack, Range rows, Range columns) {
  const Int height = $rows, width = $columns, depth = $depth;
  const Int a_row = $trans_a ? 1 : depth, a_step = $trans_a ? height : 1;
  const Int b_column = $trans_b ? depth : 1, b_step = $trans_b ? 1 : width;
  const KERNEL_number *a = (const KERNEL_number *)call->arguments[$a] + $a_offset + rows.start * a_row;
  const KERNEL_number *b = (const KERNEL_number *)call->arguments[1 - $a] + $b_offset;
  const KERNEL_number *bias = (const KERNEL_number *)call->arguments[2], zeros[KERNEL_panel] = {0};
  KERNEL_number *y = (KERNEL_number *)call->arguments[2 + $has_bias] + (stack * height + rows.start) * width;
  if ($is_integer && height == 1 && $trans_b) {  // integers add up in any order, so one row needs no packing
    ROLLED for (Int j = columns.start; j < columns.start + columns.count; j++) {
      KERNEL_number sum = 0;
      for (Int k = 0; k < depth; k++) sum += a[k] * b[j * depth + k];
      y[j] = sum;
    }
    return;
  }
  ROLLED for (Int k = 0; !k || k < depth; k += $block_depth) {
    const Int terms = least($block_depth, depth - k);
    KERNEL_number *panel = own, *packed = own + terms * KERNEL_panel;
    ROLLED for (Int i = 0; i < rows.count; i += $tile_rows)
      KERNEL_pack(packed + i * terms, $tile_rows, a + i * a_row + k * a_step, a_row, least($tile_rows, rows.count - i),
                  a_step, terms);
    ROLLED for (Int j = columns.start; j < columns.start + columns.count; j += KERNEL_panel) {
      const Int count = least(KERNEL_panel, width - j);
      const KERNEL_number *start = k ? 0 : $has_bias ? bias + j : zeros;
      KERNEL_pack(panel, KERNEL_panel, b + j * b_column + k * b_step, b_column, count, b_step, terms);
      if (rows.count == 1) KERNEL_tile(y + j, width, 1, 1, count, start, packed, (KERNEL_vec *)panel, terms);
      else
        ROLLED for (Int i = 0; i < rows.count; i += $tile_rows)
          KERNEL_tile(y + i * width + j, width, $tile_rows, least($tile_rows, rows.count - i), count, start,
                      packed + i * terms, (KERNEL_vec *)panel, terms);
    }
  }
}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int down = ceil_div($rows, $block_rows), across = ceil_div($columns, $block_columns);
  const Range blocks = part_of($stacks * down * across, 1, ((const Loops *)call)->tasks, task);
  ROLLED for (Int block = blocks.start; block < blocks.start + blocks.count; block++)
    KERNEL_block(call, (KERNEL_number *)own, block / across / down, part_of($rows, $tile_rows, down, block / across % down),
                 part_of($columns, KERNEL_panel, across, block % across));
}

void KERNEL(const Call *call) {
  const Int blocks = $stacks * ceil_div($rows, $block_rows) * ceil_div($columns, $block_columns);
  run_blocks(call, KERNEL_task, blocks, $stacks * $rows * $columns * (1 + $depth / 4));
}
