INLINE Int KERNEL_parts(const Call *call) { return column_parts(call, (Int)$batch * $key_heads, KERNEL_blocks(call)); }

static void KERNEL_task(const Call *call, Int task, float *key_panels) {
  const Int parts = KERNEL_parts(call), most_rows = $group * $block_tokens;
  float *values = key_panels + (Int)$padded_keys * $depth, *q = values + (Int)$padded_keys * $value_step;
  float *y = q + most_rows * $depth_step, *panel = y + most_rows * $value_step, *scores = panel + PANEL * $depth_step;
  float *masks = scores + most_rows * $score_step, *factors = masks + (Int)$mask_rows * $score_step;
  KERNEL_Block block = {task / parts / $key_heads, task / parts % $key_heads};
  for (Int index = task % parts, ready = 0; index < KERNEL_blocks(call); index += parts) {
    block.tokens = KERNEL_tokens(call, index);
    const Int rows = $group * block.tokens.count, end = KERNEL_read_masks(call, masks, block);
    for (; ready < end; ready += PANEL) {  // the rest of a cache is never read
      KERNEL_read_panel(call, KERNEL_read1, panel, $depth_step, block, ready, $depth);
      KERNEL_turn_panel(call, key_panels + ready * $depth, panel, $depth_step, $depth, panel);
      float *value = values + (ready >> $has_pairs) * $value_step;
      KERNEL_read_panel(call, KERNEL_read2, value, $value_step, block, ready, $value_depth);
      if ($has_pairs) pair_rows(value, $value_step, value, $value_step, PANEL, $value_depth);
    }
    KERNEL_read_block(call, KERNEL_read0, q, $depth_step, block, $depth);
    KERNEL_against(call, scores, q, $depth_step, rows, key_panels, $depth, end, q);
    EACH_ROW(member, $group) EACH_ROW(t, block.tokens.count) {
      const Int i = member * block.tokens.count + t;
      const unsigned seed = KERNEL_seed(call, block, member, t);
      float *row = scores + i * $score_step;
      factors[i] = KERNEL_softmax(call, row, KERNEL_mask_row(call, masks, block, member, t), block.tokens.start + t, end);
      if ($drops) EACH_WHOLE_VECTOR(end, store(row + j, WIDTH, load(row + j, WIDTH) * KERNEL_kept(seed, j));)
    }
    KERNEL_mix(call, y, scores, rows, values, $value_step, $value_depth, end);
    KERNEL_write_block(call, $result0, y, $value_step, block, $value_depth, factors);
  }
}

// With one query, as when a model makes one token, each key and value is used once. So none is turned or kept.
static void KERNEL_one_query(const Call *call, Int task, float *panel) {
  float *q = panel + PANEL * most($depth_step, $value_step), *y = q + $group * $depth_step;
  float *scores = y + $group * $value_step, *masks = scores + $group * $score_step;
  float *factors = masks + (Int)$mask_rows * $score_step;
  const KERNEL_Block block = {task / $key_heads, task % $key_heads, {0, 1}};
  const Int end = KERNEL_read_masks(call, masks, block);
  fill(q, 0, 1, scores - q, 0);
  KERNEL_read_block(call, KERNEL_read0, q, $depth_step, block, $depth);
  for (Int first = 0; first < end; first += PANEL) {
    KERNEL_read_panel(call, KERNEL_read1, panel, $depth_step, block, first, $depth);
    EACH_ROW(member, $group) ROLLED for (Int key = 0; key < PANEL; key += WIDTH) {
      vec dots[WIDTH] = {{0}};
      EACH_WHOLE_VECTOR($depth,
        const vec query = load(q + member * $depth_step + j, WIDTH);
        UNROLLED for (int n = 0; n < WIDTH; n++)
          dots[n] = multiply_add(query, load(panel + (key + n) * $depth_step + j, WIDTH), dots[n]);
      )
      FOLD_ROWS(dots, add)
      store(scores + member * $score_step + first + key, WIDTH, dots[0]);
    }
  }
  EACH_ROW(member, $group)
    factors[member] = KERNEL_softmax(call, scores + member * $score_step, KERNEL_mask_row(call, masks, block, member, 0), 0, end);
  for (Int first = 0; first < end; first += PANEL) {
    const Int count = least(PANEL, end - first);
    KERNEL_read_panel(call, KERNEL_read2, panel, $value_step, block, first, $value_depth);
    EACH_ROW(member, $group) EACH_WHOLE_VECTOR($value_depth,
      const float *weights = scores + member * $score_step + first;
      vec sum = number(0);
      EACH_ROW(key, count) sum = multiply_add(number(weights[key]), load(panel + key * $value_step + j, WIDTH), sum);
      store(y + member * $value_step + j, WIDTH, load(y + member * $value_step + j, WIDTH) + sum);
    )
  }
  KERNEL_write_block(call, $result0, y, $value_step, block, $value_depth, factors);
}

void KERNEL(const Call *call) {
  if ($queries == 1 && !$has_pairs && !$drops) call->runtime->run(call, KERNEL_one_query, (Int)$batch * $key_heads);
  else call->runtime->run(call, KERNEL_task, (Int)$batch * $key_heads * KERNEL_parts(call));
}
