// Reads products from stdin, as sizes and then operands, and writes their results.

#ifdef __aarch64__  // with no C library, which would take a minute to build
static long system_call(long number, long first, const void *second, long third) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x2 __asm__("x2") = third;
  register const void *x1 __asm__("x1") = second;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}
#define read(...) system_call(63, __VA_ARGS__)
#define write(...) system_call(64, __VA_ARGS__)
void *memset(void *to, int byte, unsigned long count) {
  while (count--) ((volatile char *)to)[count] = byte;
  return to;
}
int main(void);
void _start(void) { system_call(93, main(), 0, 0); }
#else
extern long read(int, void *, unsigned long), write(int, const void *, unsigned long);
#endif

static int take(void *to, Int bytes) {
  for (long got; bytes > 0; bytes -= got, to = (char *)to + got)
    if ((got = read(0, to, bytes)) <= 0) return 0;
  return 1;
}

int main(void) {
  static float a[1 << 16], b[1 << 18], c[1 << 16];
  for (Int sizes[4]; take(sizes, sizeof sizes);) {
    const Int rows = sizes[0], columns = sizes[1], depth = sizes[2], padded = round_up(columns, PANEL);
    take(a, 4 * rows * depth), take(b, 4 * depth * padded), take(c, 4 * rows * padded);
    MULTIPLY(&(Product){.rows = rows, .columns = columns, .depth = depth, .a = a, .a_row = depth, .a_step = 1, .b = b,
                        .b_panel = depth * PANEL, .b_step = PANEL, .c = c, .c_row = padded, .adds = sizes[3]});
    write(1, c, 4 * rows * padded);
  }
  return 0;
}
