// Adds to the gradient of each key or value: the block's rows, weighted by its column of `weights`.
INLINE void KERNEL_collect(const Call *call, float *sums, const float *weights, Int rows, const float *b, Int step,
                           Int columns, Int end, float *room) {
  Product p = {
    .rows = end, .columns = columns, .depth = rows, .a = weights, .a_row = 1, .a_step = $score_step,
    .b = b, .b_panel = PANEL, .b_step = step, .c = sums, .c_row = step, .adds = 1,
  };
  if ($has_pairs) pair_a(&p, room), pair_b(&p, room + rows * $score_step);
  multiply(call, &p, $has_pairs);
}

INLINE void KERNEL_write_keys(const Call *call, float *to, const float *from, Int step, KERNEL_Block block,
                              Int columns) {
  EACH_ROW(i, $keys) {
    float *row = to + ((block.n * $keys + i) * $key_heads + block.key_head) * columns;
    EACH_VECTOR(columns, store(row + j, lanes, load(from + i * step + j, lanes));)
  }
}

// From a row's products to its weights after dropout, and from their gradient to that of the products.
INLINE void KERNEL_row(const Call *call, float *row, float *slopes, const float *mask, unsigned seed, Int token,
                       Int end) {
  const float factor = KERNEL_softmax(call, row, mask, token, end);
  vec mean = number(0);
  EACH_WHOLE_VECTOR(end,
    const vec weight = load(row + j, WIDTH) * factor, kept = $drops ? weight * KERNEL_kept(seed, j) : weight;
    const vec term = blend(first_lanes(end - j), kept * load(slopes + j, WIDTH), number(0));
    mean += term;
    store(slopes + j, WIDTH, term);
  )
  FOLD(mean, add)
  EACH_WHOLE_VECTOR(end,
    const vec weight = load(row + j, WIDTH) * factor, slope = (load(slopes + j, WIDTH) - weight * mean) * $scale;
    store(slopes + j, WIDTH, $mask_is_bool ? where(load(mask + j, WIDTH), slope, number(0)) : slope);
    store(row + j, WIDTH, $drops ? weight * KERNEL_kept(seed, j) : weight);
  )
}

static void KERNEL_task(const Call *call, Int task, float *key_panels) {
  const Int most_rows = $group * $block_tokens, padded = $padded_keys;
  float *value_panels = key_panels + padded * $depth, *keys = value_panels + padded * $value_depth;
  float *dk = keys + padded * $depth_step, *dv = dk + padded * $depth_step, *q = dv + padded * $value_step;
  float *dy = q + most_rows * $depth_step, *panel = dy + most_rows * $value_step, *scores = panel + PANEL * $value_step;
  float *slopes = scores + most_rows * $score_step, *masks = slopes + most_rows * $score_step;
  float *room = masks + (Int)$mask_rows * $score_step;
  KERNEL_Block block = {task / $key_heads, task % $key_heads};
  fill(dk, 0, 1, panel - dk, 0);
  for (Int index = 0, ready = 0; index < KERNEL_blocks(call); index++) {
    block.tokens = KERNEL_tokens(call, index);
    const Int rows = $group * block.tokens.count, end = KERNEL_read_masks(call, masks, block);
    for (; ready < end; ready += PANEL) {
      float *key = keys + (ready >> $has_pairs) * $depth_step;
      KERNEL_read_panel(call, KERNEL_read1, key, $depth_step, block, ready, $depth);
      KERNEL_turn_panel(call, key_panels + ready * $depth, key, $depth_step, $depth, room);
      if ($has_pairs) pair_rows(key, $depth_step, key, $depth_step, PANEL, $depth);
      KERNEL_read_panel(call, KERNEL_read2, panel, $value_step, block, ready, $value_depth);
      KERNEL_turn_panel(call, value_panels + ready * $value_depth, panel, $value_step, $value_depth, panel);
    }
    KERNEL_read_block(call, KERNEL_read0, q, $depth_step, block, $depth);
    KERNEL_read_block(call, KERNEL_read3, dy, $value_step, block, $value_depth);
    KERNEL_against(call, scores, q, $depth_step, rows, key_panels, $depth, end, room);
    KERNEL_against(call, slopes, dy, $value_step, rows, value_panels, $value_depth, end, room);
    EACH_ROW(member, $group) EACH_ROW(t, block.tokens.count) {
      const Int at = (member * block.tokens.count + t) * $score_step;
      KERNEL_row(call, scores + at, slopes + at, KERNEL_mask_row(call, masks, block, member, t),
                 KERNEL_seed(call, block, member, t), block.tokens.start + t, end);
    }
    if ($result2) KERNEL_collect(call, dv, scores, rows, dy, $value_step, $value_depth, end, room);
    if ($result1) KERNEL_collect(call, dk, slopes, rows, q, $depth_step, $depth, end, room);
    if ($result0) {
      KERNEL_mix(call, q, slopes, rows, keys, $depth_step, $depth, end);
      KERNEL_write_block(call, $result0, q, $depth_step, block, $depth, 0);
    }
  }
  if ($result1) KERNEL_write_keys(call, $result1, dk, $depth_step, block, $depth);
  if ($result2) KERNEL_write_keys(call, $result2, dv, $value_step, block, $value_depth);
}

void KERNEL(const Call *call) { call->runtime->run(call, KERNEL_task, (Int)$batch * $key_heads); }
