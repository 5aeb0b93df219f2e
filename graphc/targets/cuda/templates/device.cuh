// What every kernel shares, and the functions that the ops' formulas call. A bool is a float that is 0 or 1.
// It needs no header. The compiler contracts nothing, so one formula rounds alike in every kernel.

typedef long long Int;
typedef float vec;  // a formula takes one element at a time

#define INLINE static __device__ __forceinline__
#define ENTRY extern "C" __global__ __launch_bounds__(THREADS, 2) void  // unbounded, ptxas may spill to fit more blocks
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH_LANE UNROLLED for (int lane = 0; lane < LANES; lane++)
#define INFINITE __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)

enum { THREADS = 256, WARP = 32 };

struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };
struct U8 { unsigned char value; };  // a plain one is a bool
typedef signed char I8;

#ifdef __CUDA_ARCH__  // the tests run these kernels on the host too, and bring their own
INLINE float to_float(F16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

INLINE void from_float(F16 *to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }
#endif

INLINE float round_to_f16(float x) {
  F16 y;
  from_float(&y, x);
  return to_float(y);
}

// A bfloat16 is the upper half of a float32. What is stored as one has been rounded.
INLINE float round_to_bf16(float x) {
  const unsigned bits = __float_as_uint(x), to_even = 0x7fff + (bits >> 16 & 1);
  return x == x ? __uint_as_float((bits + to_even) & 0xffff0000) : NOT_A_NUMBER;
}

INLINE float to_float(BF16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float to_float(U8 x) { return x.value; }
template <class T> INLINE float to_float(T x) { return x; }
INLINE void from_float(BF16 *to, float x) { to->bits = __float_as_uint(x) >> 16; }
INLINE void from_float(unsigned char *to, float x) { *to = x != 0; }
INLINE void from_float(U8 *to, float x) { to->value = (int)x; }
INLINE void from_float(I8 *to, float x) { *to = (int)x; }
INLINE void from_float(float *to, float x) { *to = x; }
INLINE void from_float(int *to, int x) { *to = x; }  // random bits, which never pass through a float

// A thread's elements move in one instruction. Every tensor starts at a multiple of 256 bytes.
template <class T, int LANES> struct alignas(sizeof(T) * LANES) Packed { T lanes[LANES]; };

template <class T, int LANES> INLINE void load(float (&to)[LANES], const T *from) {
  const Packed<T, LANES> x = *(const Packed<T, LANES> *)from;
  EACH_LANE to[lane] = to_float(x.lanes[lane]);
}

template <int LANES> INLINE void load(unsigned (&to)[LANES], const int *from) {
  const Packed<int, LANES> x = *(const Packed<int, LANES> *)from;
  EACH_LANE to[lane] = x.lanes[lane];
}

template <class T, class From, int LANES> INLINE void store(T *to, const From (&from)[LANES]) {
  Packed<T, LANES> x;
  EACH_LANE from_float(&x.lanes[lane], from[lane]);
  *(Packed<T, LANES> *)to = x;
}

INLINE float number(float x) { return x; }
INLINE float less(float a, float b) { return a < b; }
INLINE float less_equal(float a, float b) { return a <= b; }
INLINE float equal(float a, float b) { return a == b; }
INLINE float where(float condition, float a, float b) { return condition != 0 ? a : b; }
INLINE float at_least(float x, float bound) { return x < bound ? bound : x; }  // a NaN in x stays
INLINE float at_most(float x, float bound) { return x > bound ? bound : x; }
INLINE float maximum(float a, float b) { return a < b || b != b ? b : a; }
INLINE float minimum(float a, float b) { return a > b || b != b ? b : a; }
INLINE float add(float a, float b) { return a + b; }
INLINE double add(double a, float b) { return a + b; }
INLINE float absolute(float x) { return fabsf(x); }
INLINE float square_root(float x) { return sqrtf(x); }
INLINE float exponential(float x) { return expf(x); }
INLINE float exponential_less_one(float x) { return expm1f(x); }
INLINE float logarithm(float x) { return logf(x); }
INLINE float hyperbolic_tangent(float x) { return tanhf(x); }
INLINE float error_function(float x) { return erff(x); }
INLINE float floor_of(float x) { return floorf(x); }
INLINE float ceiling_of(float x) { return ceilf(x); }
INLINE float sine(float x) { return sinf(x); }
INLINE float cosine(float x) { return cosf(x); }
INLINE float power(float x, float y) { return powf(x, y); }
INLINE float normal_cdf(float x) { return (erff(x * 0.707106781f) + 1) * 0.5f; }
INLINE float softplus(float x) { return at_least(x, 0) + log1pf(expf(-fabsf(x))); }

INLINE float round_to_byte(float x, float zero_point, float least, float greatest) {
  return fminf(fmaxf(rintf(x) + zero_point, least), greatest);
}

// Returns the 4-bit integer with this number. A byte holds two, the low one first.
INLINE float nibble(const U8 *from, int i) { return from[i >> 1].value >> (i & 1) * 4 & 15; }
INLINE float nibble(const I8 *from, int i) { return ((from[i >> 1] >> (i & 1) * 4 & 15) ^ 8) - 8; }

INLINE float sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return (x > 0 ? 1 : small) / (small + 1);
}

// Combines the values of each GROUP adjacent threads, and gives all of them the same bits. The whole block calls it.
template <int GROUP, float COMBINE(float, float)> INLINE float fold(float x) {
  UNROLLED for (int apart = 1; apart < GROUP && apart < WARP; apart *= 2) {
    const float other = __shfl_xor_sync(0xffffffff, x, apart);
    x = threadIdx.x & apart ? COMBINE(other, x) : COMBINE(x, other);
  }
  if (GROUP <= WARP) return x;
  __shared__ float of_warps[THREADS / WARP];
  __syncthreads();  // all have read what an earlier fold left here
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = x;
  __syncthreads();
  const int first = threadIdx.x / GROUP * (GROUP / WARP);
  x = of_warps[first];
  UNROLLED for (int warp = 1; warp < GROUP / WARP; warp++) x = COMBINE(x, of_warps[first + warp]);
  return x;
}

// Leaves in the first ACROSS threads the sums over those that lie a multiple of ACROSS apart. The whole block calls it.
template <int ACROSS, int COUNT> INLINE void sum_down(double (&x)[COUNT]) {
  __shared__ double of_warps[COUNT][THREADS / WARP][ACROSS];
  UNROLLED for (int k = 0; k < COUNT; k++) {
    UNROLLED for (int apart = ACROSS; apart < WARP; apart *= 2) x[k] += __shfl_xor_sync(0xffffffff, x[k], apart);
    if (threadIdx.x % WARP < ACROSS) of_warps[k][threadIdx.x / WARP][threadIdx.x % WARP] = x[k];
  }
  __syncthreads();
  if (threadIdx.x < ACROSS)
    UNROLLED for (int k = 0; k < COUNT; k++)
      UNROLLED for (int warp = 1; warp < THREADS / WARP; warp++) x[k] += of_warps[k][warp][threadIdx.x];
}

// Stores the first `count` of the same sums, where each thread has LANES adjacent columns. The whole block calls it.
template <int ACROSS, int LANES> INLINE void store_sums(double *to, const double (&x)[LANES], int count) {
  __shared__ double terms[LANES][THREADS + 1];
  __syncthreads();  // all have read what an earlier call left here
  EACH_LANE terms[lane][threadIdx.x] = x[lane];
  __syncthreads();
  if (threadIdx.x >= ACROSS * LANES || (int)threadIdx.x >= count) return;
  double sum = 0;
  _Pragma("unroll 8") for (int from = threadIdx.x / LANES; from < THREADS; from += ACROSS) sum += terms[threadIdx.x % LANES][from];
  to[threadIdx.x] = sum;
}

// A place in an image [batch, height, width, channels].
struct Pixel { int n, y, x, channel; };

INLINE Pixel pixel_at(int i, int height, int width, int channels) {
  const unsigned pixel = (unsigned)i / channels, row = pixel / width;
  return {(int)(row / height), (int)(row % height), (int)(pixel % width), (int)((unsigned)i % channels)};
}

INLINE int index_of(Pixel at, int height, int width, int channels) {
  return ((at.n * height + at.y) * width + at.x) * channels + at.channel;
}
