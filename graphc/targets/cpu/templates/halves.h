// The 16-bit floats. A kernel computes in float32, and rounds where its graph has a cast. What it stores is rounded.

typedef unsigned short Half, F16, BF16;
typedef Half halves __attribute__((vector_size(2 * WIDTH), aligned(2)));

INLINE bits load_bits(const Half *from, int lanes) {
  halves x = {0};
  if (__builtin_constant_p(lanes) && lanes == WIDTH) x = *(const halves *)from;
  else ROLLED for (int lane = 0; lane < lanes; lane++) x[lane] = from[lane];
  return __builtin_convertvector(x, bits);
}

INLINE void store_bits(Half *to, int lanes, bits wide) {
  const halves x = __builtin_convertvector(wide, halves);
  if (__builtin_constant_p(lanes) && lanes == WIDTH) *(halves *)to = x;
  else ROLLED for (int lane = 0; lane < lanes; lane++) to[lane] = x[lane];
}

// A bfloat16 is the upper half of a float32.
INLINE vec load_bf16(const Half *from, int lanes) { return (vec)(load_bits(from, lanes) << 16); }
INLINE void store_bf16(Half *to, int lanes, vec x) { store_bits(to, lanes, (bits)x >> 16); }

INLINE vec round_to_bf16(vec x) {
  const bits to_even = 0x7fff + ((bits)x >> 16 & 1);
  return blend(x == x, (vec)(((bits)x + to_even) & 0xffff0000), number(NOT_A_NUMBER));
}

// A float16 has 13 fewer bits after the point, and an exponent whose bias is lower by 112.
#define LEAST_NORMAL_F16 0x1p-14f
#define LARGEST_F16 65504.f

INLINE vec load_f16(const Half *from, int lanes) {
#ifdef REGISTER_BITS  // each of those CPUs has F16C
  if (__builtin_constant_p(lanes) && lanes == WIDTH) {
    vec y;
    __asm__("vcvtph2ps %1, %0" : "=v"(y) : "m"(*(const halves *)from));
    return y;
  }
#endif
  const bits x = load_bits(from, lanes), size = x & 0x7fff, normal = (size << 13) + (112 << 23);
  const vec subnormal = (vec)(normal + (1 << 23)) - LEAST_NORMAL_F16, not_finite = (vec)(normal + (112 << 23));
  const vec y = blend((ints)size < 0x400, subnormal, blend((ints)size < 0x7c00, (vec)normal, not_finite));
  return with_sign_of(y, (vec)(x << 16));
}

INLINE void store_f16(Half *to, int lanes, vec x) {
  const vec size = absolute(x);
  const bits normal = ((bits)size >> 13) - (112 << 10), subnormal = (bits)(size + 0.5f) - (bits)number(0.5f);
  const bits not_finite = 0x7c00 | ((bits)(size != size) & 0x200);
  const vec y = blend(size < LEAST_NORMAL_F16, (vec)subnormal, blend(size < INFINITE, (vec)normal, (vec)not_finite));
  store_bits(to, lanes, (bits)y | ((bits)x >> 16 & 0x8000));
}

// Adding a number 2^13 times as large pushes out the bits that do not fit.
INLINE vec round_to_f16(vec x) {
  const vec size = absolute(x), within = at_most(at_least(size, number(LEAST_NORMAL_F16)), number(LARGEST_F16));
  const vec large = (vec)((bits)within & 0x7f800000) * 0x1p13f, y = (size + large) - large;
  return with_sign_of(blend(y > LARGEST_F16, number(INFINITE), y), x);
}
