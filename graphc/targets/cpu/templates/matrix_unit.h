// Intel's matrix unit, AMX. Each of its eight registers holds 16 rows of 16 words. Here registers 0 to 3 hold a square
// of 32 by 32 sums, 4 and 5 its rows of `a`, and 6 and 7 its panels of `b`.

#define MATRIX_ROWS 16  // of a register, and its words in a row
#define SQUARE 32

#ifndef MATRIX_LOAD  // the tests bring a stand-in
#define MATRIX_CONFIGURE(shapes) __asm__ volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory")
#define MATRIX_RELEASE() __asm__ volatile("tilerelease")
#define MATRIX_ZERO(n) __asm__ volatile("tilezero %tmm" #n)
#define MATRIX_LOAD(n, from, step) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n ::"r"(from), "r"((Int)(step)) : "memory")
#define MATRIX_STORE(n, to, step) __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" ::"r"(to), "r"((Int)(step)) : "memory")
#define MATRIX_ADD_BYTES(sum, a, b) __asm__ volatile("tdpbusd %tmm" #b ", %tmm" #a ", %tmm" #sum)
#define MATRIX_ADD_PAIRS(sum, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sum)
#endif

// Each thread must do this before it uses the registers.
INLINE void configure_matrix_unit(void) {
  static const struct {
    U8 palette, unused[15];
    unsigned short row_bytes[16];
    U8 rows[16];
  } shapes __attribute__((aligned(64))) = {1, {0}, {[0 ... 7] = LINE}, {[0 ... 7] = MATRIX_ROWS}};
  MATRIX_CONFIGURE(&shapes);
}

// Two panels of `b`, or one, with the bytes between their steps. It prefetches what lies `next` bytes further on.
typedef struct {
  const char *start;
  Int step, panel, next;
  int count;
} Panels;

// Leaves a square's products in `sums`. The rows of `a` lie `a_row` bytes apart, and go on to a multiple of 16 words.
INLINE void multiply_square(void *sums, const char *a, Int a_row, Panels b, Int words, const int are_pairs) {
  ints last[2][MATRIX_ROWS] __attribute__((aligned(64)));
  MATRIX_ZERO(0);
  MATRIX_ZERO(1);
  MATRIX_ZERO(2);
  MATRIX_ZERO(3);
  ROLLED for (Int k = 0; k < words; k += MATRIX_ROWS) {
    const char *left = b.start + k * b.step, *right = left + (b.count - 1) * b.panel;
    Int step = b.step;
    if (b.next) UNROLLED for (int i = 0; i < MATRIX_ROWS; i++) __builtin_prefetch(left + b.next + i * step, 0, 2);
    if (k + MATRIX_ROWS > words) {  // the steps past the end count as zeros
      EACH_ROW(i, MATRIX_ROWS) {
        last[0][i] = k + i < words ? *(const ints *)(left + i * step) : (ints){0};
        last[1][i] = k + i < words ? *(const ints *)(right + i * step) : (ints){0};
      }
      left = (const char *)last[0], right = (const char *)last[1], step = LINE;
    }
#define ADD(sum, a, b) if (are_pairs) MATRIX_ADD_PAIRS(sum, a, b); else MATRIX_ADD_BYTES(sum, a, b);
    MATRIX_LOAD(4, a + 4 * k, a_row);
    MATRIX_LOAD(6, left, step);
    ADD(0, 4, 6)
    MATRIX_LOAD(7, right, step);
    ADD(1, 4, 7)
    MATRIX_LOAD(5, a + MATRIX_ROWS * a_row + 4 * k, a_row);
    ADD(2, 5, 6)
    ADD(3, 5, 7)
#undef ADD
  }
  MATRIX_STORE(0, sums, 2 * LINE);
  MATRIX_STORE(1, (char *)sums + LINE, 2 * LINE);
  MATRIX_STORE(2, (char *)sums + MATRIX_ROWS * 2 * LINE, 2 * LINE);
  MATRIX_STORE(3, (char *)sums + MATRIX_ROWS * 2 * LINE + LINE, 2 * LINE);
}

typedef U8 amx_int8_Operand;
