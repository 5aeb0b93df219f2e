// A loop over time. A step is stage 0, product 0, stage 1, product 1 and so on, and ends with a stage.
// A task takes some rows, and the same columns of each gate. Only a product reads other tasks' columns.

typedef $type KERNEL_Number;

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

$arithmetic

$stages

static void (*const KERNEL_stages[])(const Call *, Int t, Range rows, Range columns) = {$stage_names};

// Odd steps take the blocks from the last, whose part of the matrix the step before has left in the cache.
INLINE void KERNEL_turn(const Call *call, Int turn, Range rows, Range columns) {
  const Int step = turn / KERNEL_TURNS, product = turn % KERNEL_TURNS, t = KERNEL_time(call, step);
  const Int width = ($rows == 1 ? 2 : $rows <= 8 ? 4 : 16) * PANEL, blocks = ceil_div(columns.count, width);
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
    KERNEL_Number *given = (KERNEL_Number *)call->arguments[state + (are_last ? $first_result : 0)];
    EACH_ROW(r, given ? rows.count : 0) {
      KERNEL_Number *outer = given + (rows.start + r) * $hidden;
      KERNEL_Number *inner = (KERNEL_Number *)call->shared + (rows.start + r) * $row_length + state * KERNEL_GATE;
      float *to = (float *)((are_last ? outer : inner) + columns.start);
      const float *from = (const float *)((are_last ? inner : outer) + columns.start);
      EACH_VECTOR(columns.count * (Int)sizeof *given / 4, store(to + j, lanes, load(from + j, lanes));)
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
