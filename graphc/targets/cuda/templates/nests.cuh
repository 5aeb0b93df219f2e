// What the statements of loop nests call.

// Threads that add to one place meet in any order.
#define ACCUMULATE(total, term) atomicAdd(&total, term)

// An index may count from the end. The plan checks each one and fails the run; here a bad one is only taken as 0.
INLINE Int checked_index(const void *call, Int index, Int size) {
  return index < -size || index >= size ? 0 : index < 0 ? index + size : index;
}

INLINE float from_bf16(unsigned short x) { return to_float(BF16{x}); }
INLINE float from_f16(unsigned short x) { return to_float(F16{x}); }
INLINE unsigned short to_bf16(float x) { return __float_as_uint(round_to_bf16(x)) >> 16; }

INLINE unsigned short to_f16(float x) {
  F16 y;
  from_float(&y, x);
  return y.bits;
}

INLINE double absolute_f64(double x) { return fabs(x); }
INLINE double square_root_f64(double x) { return sqrt(x); }
INLINE double floor_f64(double x) { return floor(x); }
INLINE double ceiling_f64(double x) { return ceil(x); }
INLINE double exponential_f64(double x) { return exp(x); }
INLINE double logarithm_f64(double x) { return log(x); }
INLINE double hyperbolic_tangent_f64(double x) { return tanh(x); }
INLINE double sine_f64(double x) { return sin(x); }
INLINE double cosine_f64(double x) { return cos(x); }
INLINE double power_f64(double x, double y) { return pow(x, y); }
INLINE double remainder_f64(double a, double b) { return fmod(a, b); }
INLINE float remainder_f64(float a, float b) { return fmodf(a, b); }  // the same number, and doubles are slow here
