// The arithmetic of a scan in float32.

// A cell waits for one activation after another, so these are a fitted quotient with a third of the usual latency.
// Both are within 4e-7 of the true value, and reach their limits.
INLINE vec KERNEL_tanh(vec x) {
  const vec near = at_least(at_most(x, number(9)), number(-9)), square = near * near;
  const vec y = near * POLYNOMIAL(square, 1, 0.1338398f, 0.003498996f, 2.066126e-05f, 1.341982e-08f) /
                POLYNOMIAL(square, 1, 0.467173f, 0.025890205f, 0.00032910382f, 7.804728e-07f);
  return at_least(at_most(y, number(1)), number(-1));
}

INLINE vec KERNEL_sigmoid(vec x) { return multiply_add(KERNEL_tanh(x * 0.5f), number(0.5f), number(0.5f)); }

// A single row has too few sums to keep the adders busy, so each is split in four.
INLINE void KERNEL_multiply_row(float *sums, const float *a, const float *panel, Int depth) {
  vec parts[4][PANEL / WIDTH] = {0};
  ROLLED for (Int k = 0; k + 4 <= depth; k += 4)
    UNROLLED for (int i = 0; i < 4; i++)
      UNROLLED for (int j = 0; j < PANEL / WIDTH; j++)
        parts[i][j] = multiply_add(number(a[k + i]), load(panel + (k + i) * PANEL + j * WIDTH, WIDTH), parts[i][j]);
  ROLLED for (Int k = depth / 4 * 4; k < depth; k++)
    UNROLLED for (int j = 0; j < PANEL / WIDTH; j++)
      parts[0][j] = multiply_add(number(a[k]), load(panel + k * PANEL + j * WIDTH, WIDTH), parts[0][j]);
  UNROLLED for (int j = 0; j < PANEL / WIDTH; j++)
    store(sums + j * WIDTH, WIDTH, (parts[0][j] + parts[1][j]) + (parts[2][j] + parts[3][j]));
}

// Notes the block of each gate of a sequence [steps, rows, width], if it has an address.
INLINE void KERNEL_note(const Call *call, Prefetches *ahead, Int argument, Int width, Int t, Range rows, Range columns) {
  const float *sequence = (const float *)call->arguments[argument];
  const Int is_whole = columns.count == $hidden, count = is_whole ? width : columns.count;
  for (Int first = columns.start; sequence && first < width; first += is_whole ? width : $hidden)
    note(ahead, sequence, 4, (Range){0, width}, t * $rows + rows.start, 1, rows.count, first, count);
}

// `next` is the first column of the block that follows.
INLINE void KERNEL_multiply(const Call *call, const KERNEL_Product *p, Int step, Range rows, Range columns, Int next) {
  const Int t = KERNEL_time(call, step), following = KERNEL_time(call, least(step + 1, $steps - 1));
  Prefetches ahead;
  start_prefetches(&ahead, p->gate_count * rows.count * columns.count * p->depth);
  if ($rows > 8 && p == KERNEL_products) {  // the processor follows a few rows by itself
$notes
  }
  float *row = call->shared + rows.start * $row_length;
  const float *a = row + p->operand + (t & 1) * round_up(p->depth, PANEL);
  const float *packed = (const float *)call->arguments[p->packed];
  EACH_ROW(i, p->gate_count) {
    const Int first = p->gates[i] * KERNEL_GATE + columns.start;
    if ($rows == 1) {
      ROLLED for (Int j = first; j < first + columns.count; j += PANEL)
        KERNEL_multiply_row(row + p->sums + j, a, packed + j * p->depth, p->depth);
      continue;
    }
    const Int after =
        i + 1 < p->gate_count ? p->gates[i + 1] * KERNEL_GATE + columns.start : p->gates[0] * KERNEL_GATE + next;
    call->runtime->multiply(&(Product){
      .rows = rows.count, .columns = columns.count, .depth = p->depth, .a = a, .a_row = $row_length, .a_step = 1,
      .b = packed + first * p->depth, .b_panel = p->depth * PANEL, .b_step = PANEL,
      .next_b = $streams ? packed + after * p->depth : 0, .c = row + p->sums + first, .c_row = $row_length,
      .ahead = &ahead,
    });
  }
}
