// The functions of one double, since kernels link no C library. Each is within a few float64 steps.
// Those with no branch vectorize in a loop.

typedef unsigned long long Word;

INLINE Word bits_of_f64(double x) { return (union { double x; Word bits; }){x}.bits; }
INLINE double f64_of_bits(Word bits) { return (union { Word bits; double x; }){bits}.x; }
INLINE double power_of_two_f64(Int n) { return f64_of_bits((Word)(n + 1023) << 52); }
INLINE double absolute_f64(double x) { return __builtin_fabs(x); }
INLINE double square_root_f64(double x) { return __builtin_sqrt(x); }
INLINE double floor_f64(double x) { return __builtin_floor(x); }
INLINE double ceiling_f64(double x) { return __builtin_ceil(x); }

// `product_error` is what rounding has taken from the product of `a` and `b`.
#if WIDTH > 4 || defined(__aarch64__)
INLINE double multiply_add_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }
INLINE double product_error(double a, double b) { return __builtin_fma(a, b, -(a * b)); }
#else
INLINE double multiply_add_f64(double a, double b, double c) { return a * b + c; }
INLINE double upper_half(double x) { return x * 0x1.0000002p27 - (x * 0x1.0000002p27 - x); }
INLINE double product_error(double a, double b) {
  const double a_high = upper_half(a), a_low = a - a_high, b_high = upper_half(b), b_low = b - b_high;
  return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low;
}
#endif

// What rounding has taken from the sum of `a` and `b`, where `a` is the larger or 0.
INLINE double sum_error(double a, double b) { return a - (a + b) + b; }

#define COEFFICIENTS(...) (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double)
INLINE double polynomial_f64(double x, const double *coefficients, int count) {
  double y = coefficients[count - 1];
  UNROLLED for (int i = count - 2; i >= 0; i--) y = multiply_add_f64(y, x, coefficients[i]);
  return y;
}

#define ROUNDER_F64 0x1.8p52  // adding it leaves the nearest whole number in the low bits
#define LN2_HIGH_F64 0x1.62e42feep-1
#define LN2_LOW_F64 0x1.a39ef35793c76p-33

// Writes x + rest as n ln 2 + r, and returns exp(r) - 1 by Taylor's series.
INLINE double reduced_exponential_f64(double x, double rest, Int *n) {
  const double shifted = x * 1.4426950408889634 + ROUNDER_F64, whole = shifted - ROUNDER_F64;
  const double r = x - whole * LN2_HIGH_F64 + (rest - whole * LN2_LOW_F64);
  *n = bits_of_f64(shifted) - bits_of_f64(ROUNDER_F64);
  const double series = polynomial_f64(
      r, COEFFICIENTS(1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720., 1 / 5040., 1 / 40320., 1 / 362880., 1 / 3628800.,
                      1 / 39916800., 1 / 479001600., 1 / 6227020800.));
  return multiply_add_f64(r * r, series, r);
}

// exp(x + rest), for a `rest` far below 1.
INLINE double exponential_of_sum(double x, double rest) {
  Int n;
  const int vanishes = x < -746, overflows = x > 710;
  const double y = reduced_exponential_f64(vanishes | overflows ? 0 : x, vanishes | overflows ? 0 : rest, &n) + 1;
  const double scaled = y * power_of_two_f64(n >> 1) * power_of_two_f64(n - (n >> 1));
  return vanishes ? 0 : overflows ? INFINITE : scaled;
}

INLINE double exponential_f64(double x) { return exponential_of_sum(x, 0); }

INLINE double hyperbolic_tangent_f64(double x) {
  Int n;
  const double size = absolute_f64(x), reduced = reduced_exponential_f64(size > 20 ? -40 : size * -2, 0, &n);
  const double scale = power_of_two_f64(n), y = multiply_add_f64(reduced, scale, scale - 1);
  return __builtin_copysign(y / (y + 2), x);
}

// Writes a positive x as m 2^whole, and returns m, which lies between the roots of 1/2 and of 2.
INLINE double mantissa_of(double x, double *whole) {
  const int is_subnormal = x < 0x1p-1022;
  const Word bits = bits_of_f64(x * (is_subnormal ? 0x1p54 : 1));
  const Word biased = (bits + bits_of_f64(1) - bits_of_f64(0.7071067811865476)) >> 52;
  *whole = f64_of_bits(bits_of_f64(ROUNDER_F64) + biased) - (is_subnormal ? ROUNDER_F64 + 1077 : ROUNDER_F64 + 1023);
  return f64_of_bits(bits - ((biased - 1023) << 52));
}

// log(m) is 2 atanh(s) for s = (m - 1) / (m + 1). This is that series from its third term on, over s^5.
INLINE double logarithms_tail(double s) {
  return polynomial_f64(s * s, COEFFICIENTS(2 / 5., 2 / 7., 2 / 9., 2 / 11., 2 / 13., 2 / 15., 2 / 17., 2 / 19.,
                                            2 / 21., 2 / 23., 2 / 25.));
}

INLINE double logarithm_f64(double x) {
  double whole;
  const double m = mantissa_of(x, &whole), s = (m - 1) / (m + 1), t = s * s;
  const double rest = s * t * multiply_add_f64(t, logarithms_tail(s), 2 / 3.) + whole * LN2_LOW_F64;
  const double y = whole * LN2_HIGH_F64 + (s + s + rest);
  return (x > 0) & (x < INFINITE) ? y : x == 0 ? -INFINITE : x > 0 ? x : NOT_A_NUMBER;
}

// The logarithm of a positive number, as the sum of the result and `low`.
INLINE double long_logarithm(double x, double *low) {
  double whole;
  const double m = mantissa_of(x, &whole), divisor = m + 1, s = (m - 1) / divisor, t = s * s, cube = s * t;
  const double s_low = (m - 1 - s * divisor - product_error(s, divisor) - s * (m - (divisor - 1))) / divisor;
  const double cube_low = product_error(s, t) + s * product_error(s, s), second = cube * (2 / 3.);
  const double second_low = product_error(cube, 2 / 3.) + cube_low * (2 / 3.) + cube * 0x1.5555555555555p-55;
  const double series = s + s + second, high = whole * LN2_HIGH_F64 + series;
  const double rest = sum_error(s + s, second) + sum_error(whole * LN2_HIGH_F64, series) + second_low +
                      2 * s_low * (1 + t + t * t) + whole * LN2_LOW_F64 + cube * t * logarithms_tail(s);
  *low = sum_error(high, rest);
  return high + rest;
}

INLINE double power_f64(double x, double y) {
  double low;
  const double size = absolute_f64(x), high = long_logarithm(size, &low);
  const double factor = y > 0x1p80 ? 0x1p80 : y < -0x1p80 ? -0x1p80 : y;  // the result is the same from there on
  double z = exponential_of_sum(high * factor, product_error(high, factor) + low * factor);
  z = (size == 0) | (size == INFINITE) ? ((size > 1) == (y > 0) ? INFINITE : 0) : z;
  const int is_whole = floor_f64(y) == y, is_odd = is_whole & (floor_f64(y * 0.5) != y * 0.5);
  z = is_odd ? __builtin_copysign(z, x) : z;
  z = ((x < 0) & (size < INFINITE) & !is_whole) | (x != x) | (y != y) ? NOT_A_NUMBER : z;
  return (y == 0) | (x == 1) ? 1 : z;
}

// Writes a positive finite x as a whole number under 2^53, which it returns, times 2^exponent.
INLINE Word whole_mantissa_of(double x, Int *exponent) {
  const Word bits = bits_of_f64(x);
  *exponent = most(bits >> 52, 1) - 1075;
  return bits - ((Word)(*exponent + 1074) << 52);
}

// The exact remainder with the sign of `a`, by long division of the mantissas.
OUT_OF_LINE double remainder_f64(double a, double b) {
  if (!(absolute_f64(a) < INFINITE && absolute_f64(b) > 0)) return NOT_A_NUMBER;
  if (absolute_f64(a) < absolute_f64(b)) return a;
  Int high, low;
  Word rest = whole_mantissa_of(absolute_f64(a), &high);
  const Word divisor = whole_mantissa_of(absolute_f64(b), &low);
  for (; high - low > 11; high -= 11) rest = (rest << 11) % divisor;
  rest = (rest << (high - low)) % divisor;
  return __builtin_copysign((Int)rest * power_of_two_f64(low >> 1) * power_of_two_f64(low - (low >> 1)), a);
}

// The first 33 bits of pi / 2, and the next 33. Their products with the quadrant of a near angle are exact.
#define QUARTER_TURN_HIGH 0x1.921fb544p0
#define QUARTER_TURN_LOW 0x1.0b4611a6p-34
#define QUARTER_TURN_REST 0x1.3198a2e037073p-69
#define QUADRANTS_A_RADIAN 0.6366197723675814
#define FAR_ANGLE 0x1p20

// Writes a far angle as `quadrant` right angles and the result, by Payne and Hanek's method.
// Of the bits of 2 / pi, the earlier ones give whole turns, and only the next 192 matter.
OUT_OF_LINE double reduced_far_angle(double x, Int *quadrant) {
  static const Word two_over_pi[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
      0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
      0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  *quadrant = 0;
  if (x == INFINITE) return NOT_A_NUMBER;
  Int exponent;
  const Word mantissa = whole_mantissa_of(x, &exponent), *words = two_over_pi + (exponent + 62) / 64;
  const int shift = (exponent + 62) % 64;
  Word product[3], carry = 0;
  for (int i = 2; i >= 0; i--) {
    const Word word = words[i] << shift | words[i + 1] >> 1 >> (63 - shift);
    const unsigned __int128 wide = (unsigned __int128)mantissa * word + carry;
    product[i] = wide, carry = wide >> 64;
  }
  *quadrant = (product[0] + (1ull << 61)) >> 62;
  const Int high = product[0] << 2 | product[1] >> 62, low = product[1] << 2 >> 1;
  return (high + low * 0x1p-63) * (0x1p-64 * 1.5707963267948966);
}

// The sine of `quadrant` right angles more than an x that is not negative.
INLINE double shifted_sine_f64(double x, Int quadrant) {
  const double shifted = x * QUADRANTS_A_RADIAN + ROUNDER_F64, whole = shifted - ROUNDER_F64;
  double r = x - whole * QUARTER_TURN_HIGH - whole * QUARTER_TURN_LOW - whole * QUARTER_TURN_REST;
  Int own = bits_of_f64(shifted);
  if (__builtin_expect(x >= FAR_ANGLE, 0)) r = reduced_far_angle(x, &own);
  const double t = r * r;
  const double odd = polynomial_f64(t, COEFFICIENTS(-1 / 6., 1 / 120., -1 / 5040., 1 / 362880., -1 / 39916800.,
                                                    1 / 6227020800., -1 / 1307674368000., 1 / 355687428096000.));
  const double even = polynomial_f64(t, COEFFICIENTS(1, -1 / 2., 1 / 24., -1 / 720., 1 / 40320., -1 / 3628800.,
                                                     1 / 479001600., -1 / 87178291200., 1 / 20922789888000.));
  const Word turned = (Word)own + quadrant, takes_even = -(turned & 1);  // a branch would often be guessed wrong
  const Word y = (bits_of_f64(even) & takes_even) | (bits_of_f64(multiply_add_f64(r * t, odd, r)) & ~takes_even);
  return f64_of_bits(y ^ turned >> 1 << 63);
}

INLINE double sine_f64(double x) { return shifted_sine_f64(absolute_f64(x), bits_of_f64(x) >> 63 << 1); }
INLINE double cosine_f64(double x) { return shifted_sine_f64(absolute_f64(x), 1); }
