// Vectors of WIDTH floats, and the functions that the ops' formulas call. A bool is a float that is 0 or 1.
// The compiler contracts nothing, so one formula rounds alike in every kernel.

typedef long long Int;
typedef float vec __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef int ints __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef unsigned bits __attribute__((vector_size(4 * WIDTH), aligned(4)));

// Where x86 has a register for a whole vector. The compiler splits a wider vector by itself.
#if WIDTH == 16 && defined(__AVX512F__)
#define REGISTER_BITS 512
#elif WIDTH == 8 && defined(__AVX2__)
#define REGISTER_BITS 256
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")  // such loops gain nothing from copies, and compile faster without
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

#if WIDTH == 16
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#elif WIDTH == 8
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#else
#define LANE_NUMBERS {0, 1, 2, 3}
#endif

#define EACH_ROW(i, count) ROLLED for (Int i = 0; i < (count); i++)

// Runs the statements for each vector of a row: `j` is its first element, and `lanes` how many it holds.
#define EACH_VECTOR(count, ...)                                                          \
  {                                                                                      \
    Int j = 0;                                                                           \
    ROLLED for (; j + WIDTH <= (count); j += WIDTH) {                                    \
      const int lanes = WIDTH;                                                           \
      __VA_ARGS__                                                                        \
    }                                                                                    \
    if (j < (count)) {                                                                   \
      const int lanes = (count) - j;                                                     \
      __VA_ARGS__                                                                        \
    }                                                                                    \
  }

#define EACH_WHOLE_VECTOR(count, ...)                                                    \
  ROLLED for (Int j = 0; j < (count); j += WIDTH) {                                      \
    const int lanes = WIDTH;                                                             \
    __VA_ARGS__                                                                          \
  }

// A vector of elements that are loaded one at a time.
#define EACH_LANE(element) EACH_LANE_OF(vec, element)
#define EACH_LANE_OF(type, element)                                       \
  ({                                                                      \
    type gathered = {0};                                                  \
    for (int lane = 0; lane < lanes; lane++) gathered[lane] = (element);  \
    gathered;                                                             \
  })

INLINE Int least(Int a, Int b) { return a < b ? a : b; }
INLINE Int most(Int a, Int b) { return a > b ? a : b; }
INLINE Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
INLINE Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

INLINE vec number(float x) { return x - (vec){0}; }
INLINE ints first_lanes(int lanes) { return (ints)LANE_NUMBERS < lanes; }
INLINE vec blend(ints mask, vec a, vec b) { return (vec)((mask & (ints)a) | (~mask & (ints)b)); }

// The other lanes are 0, and their memory is not touched.
INLINE vec load(const float *from, int lanes) {
  if (__builtin_constant_p(lanes) && lanes == WIDTH) return *(const vec *)from;
#if REGISTER_BITS == 512
  return __builtin_ia32_loadups512_mask(from, (vec){0}, (1u << lanes) - 1);
#elif REGISTER_BITS == 256
  return __builtin_ia32_maskloadps256((const void *)from, first_lanes(lanes));
#else
  vec x = {0};
  for (int lane = 0; lane < lanes; lane++) x[lane] = from[lane];
  return x;
#endif
}

INLINE void store(float *to, int lanes, vec x) {
  if (__builtin_constant_p(lanes) && lanes == WIDTH) {
    *(vec *)to = x;
    return;
  }
  if (__builtin_constant_p(lanes) && (lanes <= 4 || lanes == 8)) {
    __builtin_memcpy(to, &x, 4 * lanes);
    return;
  }
#if REGISTER_BITS == 512
  __builtin_ia32_storeups512_mask(to, x, (1u << lanes) - 1);
#else  // AVX2's masked store is slower than this on many CPUs
  for (int lane = 0; lane < lanes; lane++) to[lane] = x[lane];
#endif
}

// Words move as the floats that have their bits.
INLINE bits load_words(const int *from, int lanes) { return (bits)load((const float *)from, lanes); }
INLINE void store_words(int *to, int lanes, bits x) { store((float *)to, lanes, (vec)x); }

// For whole vectors of a stream that goes on.
#define AHEAD 48
INLINE vec load_ahead(const float *from) {
  __builtin_prefetch(from + AHEAD);
  return load(from, WIDTH);
}

INLINE void store_ahead(float *to, vec x) {
  __builtin_prefetch(to + AHEAD, 1);
  store(to, WIDTH, x);
}

typedef signed char flags __attribute__((vector_size(WIDTH), aligned(1)));

INLINE vec load_flags(const unsigned char *from, int lanes) {
  flags x = {0};
  if (__builtin_constant_p(lanes) && lanes == WIDTH) x = *(const flags *)from;
  else ROLLED for (int lane = 0; lane < lanes; lane++) x[lane] = from[lane];
  return __builtin_convertvector(__builtin_convertvector(x, ints), vec);
}

INLINE void store_flags(unsigned char *to, int lanes, vec x) {
  if (__builtin_constant_p(lanes) && lanes == WIDTH) *(flags *)to = __builtin_convertvector(-(x != 0), flags);
  else ROLLED for (int lane = 0; lane < lanes; lane++) to[lane] = x[lane] != 0;
}

INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__clang__) && __has_builtin(__builtin_elementwise_fma) && (WIDTH > 4 || defined(__aarch64__))
  return __builtin_elementwise_fma(a, b, c);
#elif REGISTER_BITS == 512
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif REGISTER_BITS == 256
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE vec less(vec a, vec b) { return blend(a < b, number(1), number(0)); }
INLINE vec less_equal(vec a, vec b) { return blend(a <= b, number(1), number(0)); }
INLINE vec equal(vec a, vec b) { return blend(a == b, number(1), number(0)); }
INLINE vec where(vec condition, vec a, vec b) { return blend(condition != 0, a, b); }
INLINE vec at_least(vec x, vec bound) { return blend(x < bound, bound, x); }  // a NaN in x stays
INLINE vec at_most(vec x, vec bound) { return blend(x > bound, bound, x); }
INLINE vec maximum(vec a, vec b) { return blend((a < b) | (b != b), b, a); }
INLINE vec minimum(vec a, vec b) { return blend((a > b) | (b != b), b, a); }
INLINE vec absolute(vec x) { return (vec)((ints)x & 0x7fffffff); }
INLINE vec with_sign_of(vec x, vec sign) { return (vec)((ints)absolute(x) | ((ints)sign & ~0x7fffffff)); }

INLINE vec square_root(vec x) {
#if defined(__clang__) && __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#else
  for (int lane = 0; lane < WIDTH; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

#if WIDTH == 16
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif WIDTH == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

// Combines the lanes of `x` in a tree, and leaves the result in each.
#define FOLD(x, combine)                                      \
  UNROLLED for (int round = 1; round < WIDTH; round *= 2) x = \
      combine(SHUFFLE(x, x, LOW_HALVES), SHUFFLE(x, x, HIGH_HALVES));
// Does the same to WIDTH vectors, and leaves their results in the lanes of the first.
#define FOLD_ROWS(x, combine)                                                                  \
  UNROLLED for (int half = WIDTH / 2; half; half /= 2) UNROLLED for (int n = 0; n < half; n++) \
    x[n] = combine(SHUFFLE(x[n], x[n + half], LOW_HALVES), SHUFFLE(x[n], x[n + half], HIGH_HALVES));
INLINE vec add(vec a, vec b) { return a + b; }

// The coefficients start with the constant term.
#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))
INLINE vec horner(vec x, const float *coefficients, int count) {
  vec y = number(coefficients[count - 1]);
  UNROLLED for (int i = count - 2; i >= 0; i--) y = multiply_add(y, x, number(coefficients[i]));
  return y;
}

#define LN2_HIGH 0.693359375f  // few bits, so that its multiples are exact
#define LN2_LOW -2.12194440e-4f

INLINE vec power_of_two(ints n) { return (vec)((n + 127) << 23); }

// Writes x as n ln 2 + r, and returns exp(r) - 1 by Taylor's series.
INLINE vec reduced_exponential(vec x, ints *n) {
  const vec rounder = number(0x1.8p23f);  // adding it leaves the nearest whole number in the low bits
  vec shifted = multiply_add(x, number(1.44269504f), rounder), whole = shifted - rounder;
  vec r = multiply_add(whole, number(-LN2_LOW), multiply_add(whole, number(-LN2_HIGH), x));
  *n = (ints)shifted - (ints)rounder;
  return multiply_add(r * r, POLYNOMIAL(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f), r);
}

// A result under the least normal float is 0, since making a subnormal one takes many CPUs a hundred cycles.
INLINE vec exponential(vec x) {
  ints n, vanishes = x < -87.3365f;
  vec y = reduced_exponential(blend(vanishes, number(0), at_most(x, number(89))), &n) + 1;
  return blend(vanishes, number(0), y * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

// For an x that is not positive.
INLINE vec exponential_less_one(vec x) {
  ints n;
  vec y = reduced_exponential(at_least(x, number(-30)), &n), scale = power_of_two(n);
  return multiply_add(y, scale, scale - 1);
}

// log(1 + x) for x from -0.3 to 1, by the series of 2 atanh(s).
INLINE vec logarithm_of_one_plus(vec x) {
  vec s = x / (x + 2), t = s * s;
  return multiply_add(s * t, POLYNOMIAL(t, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f, 2 / 15.f), s + s);
}

INLINE vec logarithm(vec x) {
  ints is_subnormal = x < 0x1p-126f, bits = (ints)blend(is_subnormal, x * 0x1p24f, x);
  ints n = (bits - (ints)number(0.70710678f)) >> 23;
  vec whole = __builtin_convertvector(n - (is_subnormal & 24), vec);
  vec y = logarithm_of_one_plus((vec)(bits - (n << 23)) - 1);
  y = multiply_add(whole, number(LN2_HIGH), multiply_add(whole, number(LN2_LOW), y));
  y = blend(x > 0, y, blend(x == 0, number(-INFINITE), number(NOT_A_NUMBER)));
  return blend(x == INFINITE, x, y);
}

INLINE vec sigmoid(vec x) {
  vec small = exponential(-absolute(x));
  return blend(x > 0, number(1), small) / (small + 1);
}

INLINE vec softplus(vec x) { return at_least(x, number(0)) + logarithm_of_one_plus(exponential(-absolute(x))); }

INLINE vec hyperbolic_tangent(vec x) {
  vec y = exponential_less_one(absolute(x) * -2);
  return with_sign_of(y / (y + 2), x);
}

// Fitted polynomials: erf(x) / x in x^2 up to 1, and log(erfc(x)) in x - 1 from there to 4.
INLINE vec error_function(vec x) {
  vec size = at_most(absolute(x), number(4));
  vec near = size * POLYNOMIAL(size * size, 1.12837917f, -0.376126267f, 0.112835947f, -0.026854212f,
                               0.00518908742f, -0.000801686429f, 7.87587508e-05f);
  vec far = 1 - exponential(POLYNOMIAL(size - 1, -1.84960558f, -2.63896403f, -0.84314661f, -0.0413941235f,
                                       0.00971490932f, -0.00169802491f, 0.000152228395f));
  return with_sign_of(blend(size < 1, near, far), x);
}

// The normal distribution's function, for GELU, in half the work of erf. Its tail is 2 to a fitted polynomial.
INLINE vec normal_cdf(vec x) {
  const vec size = absolute(x), rounder = number(0x1.8p23f);
  const vec power = size * POLYNOMIAL(size, -1.1511059f, -0.459202285f, -0.0525101195f, 0.00707096177f, -0.00012473846f,
                                      -0.000205273216f, 4.97603312e-05f, -5.36250237e-06f, 2.30605282e-07f);
  const vec shifted = power + rounder, rest = power - (shifted - rounder);
  const vec half = POLYNOMIAL(rest, 0.5f, 0.346573489f, 0.120111211f, 0.0277536688f, 0.00483575661f, 0.000663236345f);
  const vec tail = blend(size < 6, (vec)((bits)half + ((bits)shifted << 23)), number(0));
  return blend(x > 0, 1 - tail, tail);
}
