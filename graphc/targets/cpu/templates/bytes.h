// Integers of 8 and 4 bits. A kernel's formulas hold them as floats, and its products add them up as 32-bit integers.

typedef unsigned char U8;
typedef signed char I8;
typedef U8 unsigned_bytes __attribute__((vector_size(WIDTH), aligned(1)));
typedef I8 word_bytes __attribute__((vector_size(4 * WIDTH), aligned(1)));
typedef short word_halves __attribute__((vector_size(4 * WIDTH), aligned(2)));

INLINE unsigned_bytes load_bytes(const void *from, int lanes) {
  unsigned_bytes x = {0};
  if (__builtin_constant_p(lanes)) __builtin_memcpy(&x, from, lanes);
  else ROLLED for (int lane = 0; lane < lanes; lane++) x[lane] = ((const U8 *)from)[lane];
  return x;
}

INLINE vec as_floats(ints x) { return __builtin_convertvector(x, vec); }
INLINE vec load_u8(const U8 *from, int lanes) { return as_floats(__builtin_convertvector(load_bytes(from, lanes), ints)); }
INLINE vec load_i8(const I8 *from, int lanes) {
  return as_floats(__builtin_convertvector((flags)load_bytes(from, lanes), ints));
}

// The floats are whole numbers that the type holds.
INLINE void store_bytes(void *to, int lanes, vec whole) {
  const unsigned_bytes x = __builtin_convertvector(__builtin_convertvector(whole, ints), unsigned_bytes);
  if (__builtin_constant_p(lanes)) __builtin_memcpy(to, &x, lanes);
  else ROLLED for (int lane = 0; lane < lanes; lane++) ((U8 *)to)[lane] = x[lane];
}

INLINE vec round_to_byte(vec x, vec zero_point, vec least, vec greatest) {
  const vec rounder = number(0x1.8p23f), low = least - zero_point, high = greatest - zero_point;
  x = blend(x > low, x, low);
#ifdef REGISTER_BITS  // or the compiler would select after the additions
  __asm__("vminps %1, %0, %0" : "+v"(x) : "v"(high));
#else
  x = blend(x < high, x, high);
#endif
  return x + rounder - (rounder - zero_point);
}

// Stores what `round_to_byte` gives for u8. AVX-512 rounds in its conversion, and clamps from above in its store.
INLINE void store_rounded_u8(U8 *to, int lanes, vec x, vec zero_point) {
#if REGISTER_BITS == 512
  const ints shift = __builtin_convertvector(zero_point, ints);
  ints whole;
  __asm__("vmaxps %2, %1, %0\n vcvtps2dq %0, %0" : "=v"(whole) : "v"(x), "v"(-zero_point));
  if (lanes == WIDTH) __asm__("vpmovusdb %1, %0" : "=m"(*(unsigned_bytes *)to) : "v"((bits)whole + (bits)shift));
  else __builtin_ia32_pmovusdb512mem_mask((void *)to, (ints)((bits)whole + (bits)shift), (1u << lanes) - 1);
#else
  store_bytes(to, lanes, round_to_byte(x, zero_point, number(0), number(255)));
#endif
}

// Returns the 4-bit integers from number `first` on. A byte holds two, the low one first.
INLINE vec load_nibbles(const void *from, Int first, int lanes, const int is_even, const int is_signed) {
  const U8 *bytes = from;
  bits raised = {0};  // to the top of each word
  if (is_even && __builtin_constant_p(lanes) && lanes == WIDTH) {
    unsigned words[2] = {0};
    __builtin_memcpy(words, bytes + (first >> 1), WIDTH / 2);
    raised = (bits)blend(first_lanes(8), (vec)((bits){0} + words[0]), (vec)((bits){0} + words[1]));
    raised <<= 28 - (bits)LANE_NUMBERS % 8 * 4;
  } else {
    ROLLED for (int lane = 0; lane < lanes; lane++)
      raised[lane] = (unsigned)bytes[(first + lane) >> 1] << (28 - ((first + lane) & 1) * 4);
  }
  return as_floats(is_signed ? (ints)raised >> 28 : (ints)(raised >> 28));
}

// The first or the last two bytes of each word, as two 16-bit integers.
#if WIDTH == 16
#define IN_EACH_WORD(F) F(0), F(4), F(8), F(12), F(16), F(20), F(24), F(28), F(32), F(36), F(40), F(44), F(48), F(52), F(56), F(60)
#elif WIDTH == 8
#define IN_EACH_WORD(F) F(0), F(4), F(8), F(12), F(16), F(20), F(24), F(28)
#else
#define IN_EACH_WORD(F) F(0), F(4), F(8), F(12)
#endif
#define FIRST_TWO(at) at, at, at + 1, at + 1
#define LAST_TWO(at) at + 2, at + 2, at + 3, at + 3
#ifdef __clang__
#define WIDENED_BYTES(x, F) (ints)((word_halves)__builtin_shufflevector((word_bytes)x, (word_bytes)x, IN_EACH_WORD(F)) >> 8)
#else
#define WIDENED_BYTES(x, F) (ints)((word_halves)__builtin_shuffle((word_bytes)x, (word_bytes){IN_EACH_WORD(F)}) >> 8)
#endif

// Adds the two products of each word's 16-bit integers. Unlike a product of bytes by `vpmaddubsw`, it cannot saturate.
INLINE ints add_pair_products(ints sum, ints a, ints b) {
#ifdef REGISTER_BITS  // one statement, or the compiler would put off the additions and run out of registers
  ints products;
  __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
  return sum;
#elif WIDTH == 4 && defined(__SSE2__)
  return sum + (ints)__builtin_ia32_pmaddwd128((word_halves)a, (word_halves)b);
#else
  return sum + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}
