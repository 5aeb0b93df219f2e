// Runs an op on the lines along one axis of a tensor [outer, length, inner]. A block is a few adjacent lines.

INLINE void KERNEL_block(const Call *call, float *own, Int outer, Int length, Int inner, Int column, Int columns) {
$block}

static void KERNEL_task(const Call *call, Int task, float *own) {
  const Int length = $length, inner = $inner, across = ceil_div(inner, $columns);
  const Range blocks = part_of($outer * across, 1, ((const Loops *)call)->tasks, task);
  ROLLED for (Int block = blocks.start; block < blocks.start + blocks.count; block++) {
    const Int column = block % across * $columns;
    KERNEL_block(call, own, block / across, length, inner, column, least($columns, inner - column));
  }
}

void KERNEL(const Call *call) { run_blocks(call, KERNEL_task, $outer * ceil_div($inner, $columns), $work); }
