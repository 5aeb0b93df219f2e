// The float32 functions of the ops' formulas that work in doubles inside, or round to whole numbers.

typedef double wide_vec __attribute__((vector_size(8 * WIDTH), aligned(8)));
typedef Word wide_bits __attribute__((vector_size(8 * WIDTH), aligned(8)));
#define WIDENED(x) __builtin_convertvector(x, wide_vec)

// From 2^23 on, every float is whole.
INLINE vec floor_of(vec x) {
  const vec size = absolute(x), nearest = with_sign_of(size + 0x1p23f - 0x1p23f, x);
  return blend(size < 0x1p23f, blend(nearest > x, nearest - 1, nearest), x);
}

INLINE vec ceiling_of(vec x) { return -floor_of(-x); }

INLINE int in_any_lane(ints mask) {
  int any = 0;
  UNROLLED for (int lane = 0; lane < WIDTH; lane++) any |= mask[lane];
  return any;
}

// Returns `y` with the lanes of far angles put right.
OUT_OF_LINE vec with_far_sines(vec y, vec x, ints quadrant) {
  ROLLED for (int lane = 0; lane < WIDTH; lane++)
    if (x[lane] >= FAR_ANGLE) y[lane] = shifted_sine_f64(x[lane], quadrant[lane]);
  return y;
}

// The sine of `quadrant` right angles more than an x that is not negative.
INLINE vec shifted_sine(vec x, ints quadrant) {
  const wide_vec wide = WIDENED(x), whole = wide * QUADRANTS_A_RADIAN + ROUNDER_F64 - ROUNDER_F64;
  const wide_vec rest = wide - whole * QUARTER_TURN_HIGH - whole * (QUARTER_TURN_LOW + QUARTER_TURN_REST);
  const vec r = __builtin_convertvector(rest, vec), t = r * r;
  const bits turned = (bits)(__builtin_convertvector(whole, vec) + 0x1.8p23f) + (bits)quadrant;
  const vec odd = multiply_add(r * t, POLYNOMIAL(t, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f), r);
  const vec even = POLYNOMIAL(t, 1, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const vec y = (vec)((bits)blend((turned & 1) != 0, even, odd) ^ turned >> 1 << 31);
  return __builtin_expect(in_any_lane(x >= (float)FAR_ANGLE), 0) ? with_far_sines(y, x, quadrant) : y;
}

INLINE vec sine(vec x) { return shifted_sine(absolute(x), ((ints)x < 0) & 2); }
INLINE vec cosine(vec x) { return shifted_sine(absolute(x), (ints){0} + 1); }

// For a positive finite x. Its error before the last rounding is so small that exact powers come out exact.
INLINE vec power_of_positive(vec x, vec y) {
  const ints is_subnormal = x < 0x1p-126f, normal = (ints)blend(is_subnormal, x * 0x1p24f, x);
  const ints n = (normal - (ints)number(0.70710678f)) >> 23;
  const wide_vec m = WIDENED((vec)(normal - n * (1 << 23))), s = (m - 1) / (m + 1), t = s * s;
  const wide_vec series = 2 + t * (2 / 3. + t * (2 / 5. + t * (2 / 7. + t * (2 / 9. + t * (2 / 11. + t * (2 / 13.))))));
  const wide_vec z = (WIDENED(n - (is_subnormal & 24)) + s * series * 1.4426950408889634) * WIDENED(y);
  const wide_vec shifted = z + ROUNDER_F64, r = (z - (shifted - ROUNDER_F64)) * 0.6931471805599453, u = r * r;
  const wide_vec even = 1 + u * (1 / 2. + u * (1 / 24. + u * (1 / 720. + u * (1 / 40320.))));
  const wide_vec rest = even + r * (1 + u * (1 / 6. + u * (1 / 120. + u * (1 / 5040.))));
  const vec result = __builtin_convertvector((wide_vec)((wide_bits)rest + ((wide_bits)shifted << 52)), vec);
  const vec exponent = __builtin_convertvector(z, vec);
  return blend(exponent > 200, number(INFINITE), blend(exponent < -200, number(0), result));
}

INLINE vec power(vec x, vec y) {
  const vec size = absolute(x), extreme = blend((size > 1) == (y > 0), number(INFINITE), number(0));
  const ints is_whole = floor_of(y) == y, is_odd = is_whole & (floor_of(y * 0.5f) != y * 0.5f);
  vec z = blend((size == 0) | (size == INFINITE), extreme, blend(size == 1, size, power_of_positive(size, y)));
  z = blend(is_odd, with_sign_of(z, x), z);
  z = blend(((x < 0) & (size < INFINITE) & ~is_whole) | (x != x) | (y != y), number(NOT_A_NUMBER), z);
  return blend((y == 0) | (x == 1), number(1), z);
}
