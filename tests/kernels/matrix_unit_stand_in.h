// Stands in for AMX's instructions, as Intel's manual defines them. It stops at a register that is not configured.

static _Thread_local struct {
  unsigned char bytes[8][16][64];
  int is_configured;
} stand_in;

static void stand_in_configure(const unsigned char *shapes) {
  for (int i = 0; i < 64; i++) {
    const int wanted = i == 0 ? 1 : i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0;
    if (shapes[i] != wanted) __builtin_trap();
  }
  stand_in.is_configured = 1;
}

static void stand_in_move(int n, char *memory, long long step, int stores) {
  if (!stand_in.is_configured) __builtin_trap();
  for (int row = 0; row < 16; row++)
    for (int i = 0; i < 64; i++) {
      if (stores) memory[row * step + i] = stand_in.bytes[n][row][i];
      else stand_in.bytes[n][row][i] = memory ? memory[row * step + i] : 0;
    }
}

static float stand_in_half(const unsigned char *from) {
  return ((union { unsigned bits; float value; }){from[0] << 16 | (unsigned)from[1] << 24}).value;
}

static void stand_in_add(int sums, int a, int b, int are_pairs) {
  if (!stand_in.is_configured) __builtin_trap();
  for (int row = 0; row < 16; row++)
    for (int column = 0; column < 16; column++) {
      union { unsigned whole; float value; } sum;
      __builtin_memcpy(&sum, stand_in.bytes[sums][row] + 4 * column, 4);
      for (int k = 0; k < 16; k++)
        for (int i = 0; i < 4; i += 1 + are_pairs) {
          const unsigned char *x = stand_in.bytes[a][row] + 4 * k + i, *y = stand_in.bytes[b][k] + 4 * column + i;
          if (are_pairs) sum.value += stand_in_half(x) * stand_in_half(y);
          else sum.whole += *x * (signed char)*y;
        }
      __builtin_memcpy(stand_in.bytes[sums][row] + 4 * column, &sum, 4);
    }
}

#define MATRIX_CONFIGURE(shapes) stand_in_configure((const unsigned char *)(shapes))
#define MATRIX_RELEASE() (stand_in.is_configured = 0)
#define MATRIX_ZERO(n) stand_in_move(n, 0, 0, 0)
#define MATRIX_LOAD(n, from, step) stand_in_move(n, (char *)(from), step, 0)
#define MATRIX_STORE(n, to, step) stand_in_move(n, (char *)(to), step, 1)
#define MATRIX_ADD_BYTES(sums, a, b) stand_in_add(sums, a, b, 0)
#define MATRIX_ADD_PAIRS(sums, a, b) stand_in_add(sums, a, b, 1)
