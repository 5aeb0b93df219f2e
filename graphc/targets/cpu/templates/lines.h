// What the kernels of lines.c, typed_product.c and resize.c share.

#define LINE_LANES 16

// Gives each task a run of the blocks. `work` is about the number of elements that all of them touch.
INLINE void run_blocks(const Call *call, Task *task, Int blocks, Int work) {
  const Loops loops = {*call, .tasks = least(blocks, 1 + work / NEST_TASK_ELEMENTS)};
  if (blocks) call->runtime->run(&loops.call, task, loops.tasks);
}

// The formula names the total `a` and the term `b`.
#define COMBINE(type, total, term, formula) total = ({ const type a = total, b = term; formula; })

typedef double f64_vec __attribute__((vector_size(4 * WIDTH), aligned(8)));

#define MULTIPLY_ADD_INTEGERS(a, b, c) ((a) * (b) + (c))
INLINE f64_vec multiply_add_doubles(f64_vec a, f64_vec b, f64_vec c) {
#if defined(__clang__) && __has_builtin(__builtin_elementwise_fma) && (WIDTH > 4 || defined(__aarch64__))
  return __builtin_elementwise_fma(a, b, c);
#else
  UNROLLED for (int lane = 0; lane < WIDTH / 2; lane++) c[lane] = multiply_add_f64(a[lane], b[lane], c[lane]);
  return c;
#endif
}

// Keys have the order of their numbers. Both zeros have one key, and NaNs the largest.
INLINE Word key_of_unsigned(Word x) { return x; }
INLINE Word key_of_signed(Int x) { return x ^ 1ull << 63; }
INLINE Word key_of_float(double x) {
  const Word bits = bits_of_f64(x + 0);
  return x != x ? ~0ull : bits ^ ((Int)bits >> 63 | 1ull << 63);
}

typedef struct {
  Word key;
  Int place;
} Ranked;

#define MOST_INSERTED 64  // elements of a top-k
#define INSERTED_RUN 8     // of a sort

// A stable merge sort by rising keys. It may exchange the two arrays.
OUT_OF_LINE void sort_ranked(Ranked **items, Ranked **spare, Int count) {
  Ranked *from = *items, *to = *spare;
  for (Int i = 1, j; i < count; i++) {
    const Ranked item = from[i];
    for (j = i; j % INSERTED_RUN && item.key < from[j - 1].key; j--) from[j] = from[j - 1];
    from[j] = item;
  }
  for (Int run = INSERTED_RUN; run < count; run *= 2) {
    for (Int at = 0; at < count;) {
      const Int middle = least(at + run, count), end = least(middle + run, count);
      Int left = at, right = middle;
      while (left < middle && right < end) {
        const Int takes_right = from[right].key < from[left].key;
        to[at++] = from[takes_right ? right : left];
        left += 1 - takes_right, right += takes_right;
      }
      for (Int rest = left < middle ? left : right; at < end;) to[at++] = from[rest++];
    }
    *spare = from, *items = from = to, to = *spare;
  }
}
