// Loops around one statement. A task takes a run of the elements, row by row along the innermost loop.

static void KERNEL_task$number(const Call *call, Int task, float *own) {
  const Loops *loops = (const Loops *)call;
  const Int *sizes = loops->sizes, inner = sizes[$rank - 1], *numbers = sizes + $rank;
  const Int end = loops->elements * (task + 1) / loops->tasks;
  Int done = loops->elements * task / loops->tasks, place[$rank] = {0};
  if (done)
    for (Int axis = $rank - 1, rest = done; axis >= 0; rest /= sizes[axis--]) place[axis] = rest % sizes[axis];
$constants
  while (done < end) {
    const Int count = least(inner - place[$rank - 1], end - done);
$row
    $independent for (Int k = 0; k < count; k++) {
$element
    }
    done += count;
    for (Int axis = $rank - 1; place[axis] = 0, axis-- && ++place[axis] == sizes[axis];) {}
  }
}
