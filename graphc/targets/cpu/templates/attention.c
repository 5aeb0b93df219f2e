// What attention and its gradient share. A task takes one head of keys, and its queries a block at a time, so that
// only the block's scores exist. A block has the same tokens of each query head in the group, one head after another.

typedef struct {
  Int n, key_head;
  Range tokens;
} KERNEL_Block;

INLINE Int KERNEL_blocks(const Call *call) { return ceil_div($queries, $block_tokens); }

INLINE Range KERNEL_tokens(const Call *call, Int number) { return part_of($queries, 1, KERNEL_blocks(call), number); }

// Of a matrix [batch * queries * heads, columns]: where the block's rows of one head start.
INLINE Int KERNEL_first_row(const Call *call, KERNEL_Block block, Int member) {
  return (block.n * $queries + block.tokens.start) * $heads + block.key_head * $group + member;
}

INLINE void KERNEL_read_block(const Call *call, Read *read, float *to, Int step, KERNEL_Block block, Int columns) {
  EACH_ROW(member, $group)
    read(call, to + member * block.tokens.count * step, step, KERNEL_first_row(call, block, member), $heads,
         block.tokens.count, 0, columns);
}

// Each row is multiplied by its factor, if there are any.
INLINE void KERNEL_write_block(const Call *call, float *to, const float *from, Int step, KERNEL_Block block,
                               Int columns, const float *factors) {
  EACH_ROW(member, $group) EACH_ROW(t, block.tokens.count) {
    const Int i = member * block.tokens.count + t;
    float *row = to + (KERNEL_first_row(call, block, member) + t * $heads) * columns;
    EACH_VECTOR(columns, store(row + j, lanes, load(from + i * step + j, lanes) * (factors ? factors[i] : 1));)
  }
}

// Reads the keys or the values of one panel as rows, with zeros up to whole vectors.
INLINE void KERNEL_read_panel(const Call *call, Read *read, float *to, Int step, KERNEL_Block block, Int first,
                              Int columns) {
  const Int count = least(PANEL, $keys - first);
  if (count < PANEL || columns % PANEL) fill(to, step, PANEL, step, 0);
  read(call, to, step, (block.n * $keys + first) * $key_heads + block.key_head, $key_heads, count, 0, columns);
}

INLINE Int KERNEL_limit(const Call *call, Int token) { return $causal ? least($keys, token + 1) : $keys; }

INLINE float *KERNEL_mask_row(const Call *call, float *masks, KERNEL_Block block, Int member, Int t) {
  const Int tokens = $mask_query_step ? block.tokens.count : 1;
  return masks + (($mask_head_step ? member * tokens : 0) + ($mask_query_step ? t : 0)) * $score_step;
}

// Reads the block's masks, and returns how many keys count. Beside any other score, one under -1e38 weighs nothing.
INLINE Int KERNEL_read_masks(const Call *call, float *masks, KERNEL_Block block) {
  const Int limit = KERNEL_limit(call, block.tokens.start + block.tokens.count - 1);
  if (!$has_mask) return limit;
  Int end = $mask_is_bool && $fill > -1e38f ? limit : 0;
  EACH_ROW(member, $mask_head_step ? $group : 1) {
    const Int head = block.key_head * $group + member;
    KERNEL_$read_mask(call, KERNEL_mask_row(call, masks, block, member, 0), $score_step,
                      block.n * $mask_batch_step + head * $mask_head_step + block.tokens.start * $mask_query_step, 1,
                      $mask_query_step ? block.tokens.count : 1, 0, limit);
    EACH_ROW(t, $mask_query_step || $causal ? block.tokens.count : 1) {
      const float *mask = KERNEL_mask_row(call, masks, block, member, t);
      const Int own = KERNEL_limit(call, block.tokens.start + t);
      Int first = (own - 1) / WIDTH * WIDTH;
      ROLLED for (; first >= 0; first -= WIDTH) {
        const vec x = load(mask + first, WIDTH);
        vec counts = blend(first_lanes(own - first) & ($mask_is_bool ? x != 0 : ~(x <= -1e38f)), number(1), number(0));
        FOLD(counts, add)
        if (counts[0]) break;
      }
      end = most(end, first < 0 ? own : least(own, first + WIDTH));
    }
  }
  return end;
}

// Turns the keys or the values of one panel, so that the block's rows can be multiplied by them.
INLINE void KERNEL_turn_panel(const Call *call, float *to, const float *from, Int step, Int depth, float *room) {
  if ($has_pairs) pair_columns(room, step, from, step, PANEL, depth);
  call->runtime->transpose(to, PANEL, $has_pairs ? room : from, step, PANEL, $has_pairs ? ceil_div(depth, 2) : depth);
}

// The products of a block's rows with the keys or the values, which are turned into panels.
// Here and below, pairs of the first operand go to `room`, which may be that operand.
INLINE void KERNEL_against(const Call *call, float *to, const float *a, Int step, Int rows, const float *panels,
                           Int depth, Int end, float *room) {
  Product p = {
    .rows = rows, .columns = end, .depth = depth, .a = a, .a_row = step, .a_step = 1,
    .b = panels, .b_panel = depth * PANEL, .b_step = PANEL, .c = to, .c_row = $score_step,
  };
  if ($has_pairs) pair_a(&p, room);
  multiply(call, &p, $has_pairs);
}

// For each row of weights, the weighted sum of the keys or the values. Their rows are paired already.
INLINE void KERNEL_mix(const Call *call, float *to, float *weights, Int rows, const float *b, Int step, Int columns,
                       Int end) {
  Product p = {
    .rows = rows, .columns = columns, .depth = end, .a = weights, .a_row = $score_step, .a_step = 1,
    .b = b, .b_panel = PANEL, .b_step = step, .c = to, .c_row = step,
  };
  if ($has_pairs) pair_a(&p, weights);
  multiply(call, &p, $has_pairs);
}

INLINE vec KERNEL_larger(vec a, vec b) { return blend(a > b, a, b); }  // a NaN shows in the total anyway

// Turns a row's products into the powers of its softmax, and returns what they must be multiplied by.
// A power under e^-60 is 0, which changes no sum and keeps slow subnormal numbers out of the products.
INLINE float KERNEL_softmax(const Call *call, float *row, const float *mask, Int token, Int end) {
  const Int count = least(end, KERNEL_limit(call, token));
  vec largest = number(-INFINITE), total = number(0);
  EACH_VECTOR(count,
    vec x = load(row + j, WIDTH) * $scale;
    if ($mask_is_bool) x = where(load(mask + j, WIDTH), x, number($fill));
    else if ($has_mask) x += load(mask + j, WIDTH);
    if (lanes < WIDTH) x = blend(first_lanes(lanes), x, number(-INFINITE));
    largest = KERNEL_larger(x, largest);
    store(row + j, WIDTH, x);
  )
  FOLD(largest, KERNEL_larger)
  largest = blend(largest == -INFINITE, number(0), largest);
  EACH_WHOLE_VECTOR(count,
    ints n;
    const vec x = load(row + j, WIDTH) - largest, y = reduced_exponential(at_least(x, number(-61)), &n) + 1;
    const vec power = blend(x < -60, number(0), y * power_of_two(n));
    total += power;
    store(row + j, WIDTH, power);
  )
  for (Int j = round_up(count, WIDTH); j < end; j += WIDTH) store(row + j, WIDTH, number(0));
  FOLD(total, add)
  return $guarded && total[0] == 0 ? 0 : 1 / total[0];
}

INLINE unsigned KERNEL_seed(const Call *call, KERNEL_Block block, Int member, Int t) {
  return $drops ? $seeds[(block.n * $heads + block.key_head * $group + member) * $queries + block.tokens.start + t] : 0;
}

// What dropout multiplies the weights from key `j` on by.
INLINE vec KERNEL_kept(unsigned seed, Int j) {
  bits x = (bits)LANE_NUMBERS + (unsigned)j;
  $draw
  return blend((ints)x >= $least_kept_draw, number($kept_factor), number(0));
}
