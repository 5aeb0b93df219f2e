// A loop over time. A step is stage 0, product 0, stage 1, product 1 and so on, and ends with a stage.
// A task takes some rows, and the same columns of each gate. Only a product reads other tasks' columns.

// A cell waits for one activation after another, so these are a fitted quotient with a third of the usual latency.
// Both are within 4e-7 of the true value, and reach their limits.
INLINE vec KERNEL_tanh(vec x) {
  const vec near = at_least(at_most(x, number(9)), number(-9)), square = near * near;
  const vec y = near * POLYNOMIAL(square, 1, 0.1338398f, 0.003498996f, 2.066126e-05f, 1.341982e-08f) /
                POLYNOMIAL(square, 1, 0.467173f, 0.025890205f, 0.00032910382f, 7.804728e-07f);
  return at_least(at_most(y, number(1)), number(-1));
}

INLINE vec KERNEL_sigmoid(vec x) { return multiply_add(KERNEL_tanh(x * 0.5f), number(0.5f), number(0.5f)); }

$stages

static void (*const KERNEL_stages[])(const Call *, Int t, Range rows, Range columns) = {$stage_names};

typedef struct {
  Int packed;  // the number of the argument [gates, panels, depth, PANEL]
  Int depth;
  Int operand, sums;  // where they start in a row of the scratch
  Int gate_count;
  const int *gates;  // those that a stage reads
} KERNEL_Product;

static const KERNEL_Product KERNEL_products[] = {$products};

// A task finds this behind the call that it is given. A turn is a product and the stages up to the next product.
typedef struct {
  Call call;
  Range turns;
  Int row_parts, column_parts;
} KERNEL_Round;

enum { KERNEL_TURNS = $product_count ? $product_count : 1, KERNEL_GATE = ($hidden + PANEL - 1) / PANEL * PANEL };

INLINE Int KERNEL_time(const Call *call, Int step) { return $reverse ? $steps - 1 - step : step; }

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
    note(ahead, sequence, (Range){0, width}, t * $rows + rows.start, 1, rows.count, first, count);
}

// `next` is the first column of the block that follows.
INLINE void KERNEL_multiply(const Call *call, const KERNEL_Product *p, Int step, Range rows, Range columns, Int next) {
  const Int t = KERNEL_time(call, step), following = KERNEL_time(call, least(step + 1, $steps - 1));
  Prefetches ahead;
  start_prefetches(&ahead, p->gate_count * rows.count * columns.count * p->depth);
  if ($rows > 1 && p == KERNEL_products) {
$notes
  }
  float *row = call->shared + rows.start * $row_floats;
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
      .rows = rows.count, .columns = columns.count, .depth = p->depth, .a = a, .a_row = $row_floats, .a_step = 1,
      .b = packed + first * p->depth, .b_panel = p->depth * PANEL, .b_step = PANEL,
      .next_b = $streams ? packed + after * p->depth : 0, .c = row + p->sums + first, .c_row = $row_floats,
      .ahead = &ahead,
    });
  }
}

// Odd steps take the blocks from the last, whose part of the matrix the step before has left in the cache.
INLINE void KERNEL_turn(const Call *call, Int turn, Range rows, Range columns) {
  const Int step = turn / KERNEL_TURNS, product = turn % KERNEL_TURNS, t = KERNEL_time(call, step);
  const Int width = $rows > 1 ? 16 * PANEL : 2 * PANEL, blocks = ceil_div(columns.count, width);
  EACH_ROW(i, blocks) {
    const Int number = step & 1 ? blocks - 1 - i : i, next = i + 1 == blocks ? number : number + (step & 1 ? -1 : 1);
    const Range block = clipped(columns.start + number * width, width, columns.start + columns.count);
    if ($product_count) KERNEL_multiply(call, &KERNEL_products[product], step, rows, block, columns.start + next * width);
    KERNEL_stages[$product_count ? product + 1 : 0](call, t, rows, block);
    if (product + 1 == $product_count && step + 1 < $steps)
      KERNEL_stages[0](call, KERNEL_time(call, step + 1), rows, block);
  }
}

// Between the scratch and the first states or the last. A result that nothing reads has the address 0.
INLINE void KERNEL_copy_states(const Call *call, int are_last, Range rows, Range columns) {
  EACH_ROW(state, $states) {
    float *given = (float *)call->arguments[state + (are_last ? $first_result : 0)];
    EACH_ROW(i, given ? rows.count : 0) {
      float *outer = given + (rows.start + i) * $hidden + columns.start;
      float *inner = call->shared + (rows.start + i) * $row_floats + state * KERNEL_GATE + columns.start;
      EACH_VECTOR(columns.count, store((are_last ? outer : inner) + j, lanes, load((are_last ? inner : outer) + j, lanes));)
    }
  }
}

// Turn -1 prepares the first step.
static void KERNEL_task(const Call *call, Int task, float *own) {
  const KERNEL_Round *round = (const KERNEL_Round *)call;
  const Range all = part_of($rows, 1, round->row_parts, task / round->column_parts);
  const Range columns = part_of($hidden, PANEL, round->column_parts, task % round->column_parts);
  const Int blocks = ceil_div(all.count, 16 * $tile_rows);
  EACH_ROW(block, blocks) {
    const Range rows = part_in(all, $tile_rows, blocks, block);
    ROLLED for (Int turn = round->turns.start; turn < round->turns.start + round->turns.count; turn++) {
      if (turn >= 0) {
        KERNEL_turn(call, turn, rows, columns);
      } else {
        KERNEL_copy_states(call, 0, rows, columns);
        if ($product_count) KERNEL_stages[0](call, KERNEL_time(call, 0), rows, columns);
      }
      if (turn + 1 == $steps * KERNEL_TURNS) KERNEL_copy_states(call, 1, rows, columns);
    }
  }
}

// Threads with rows of their own never wait for each other, but each reads all of the matrices. Threads that share
// rows meet after every turn, which pays only for a long one. Neither way changes a result.
void KERNEL(const Call *call) {
  const Int fewest_rows = $streams ? 8 * $tile_rows : 2, fewest_products = 1 << 15, turns = $steps * KERNEL_TURNS;
  KERNEL_Round round = {*call, {-1, turns + 1}, least(call->threads, most(1, $rows / fewest_rows))};
  const Int affordable = (Int)$weights * $rows / round.row_parts / KERNEL_TURNS / fewest_products;
  round.column_parts = most(1, least(least(call->threads / round.row_parts, KERNEL_GATE / PANEL), affordable));
  if (round.column_parts > 1) round.turns.count = 1;
  for (; round.turns.start < turns; round.turns.start += round.turns.count)
    call->runtime->run(&round.call, KERNEL_task, round.row_parts * round.column_parts);
}
