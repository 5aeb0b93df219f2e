// The instructions of tensor cores, from sm_80 on, and the copies that feed them.

typedef $element Element;
enum { SIZE = sizeof(Element) };

#ifdef __CUDA_ARCH__  // the tests run these kernels on the host too, and bring their own
INLINE unsigned in_shared(const void *address) { return __cvta_generic_to_shared(address); }

// Starts to copy some bytes to shared memory, or to write zeros there.
template <int BYTES> INLINE void start_copy(void *to, const void *from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(in_shared(to)), "l"(from), "n"(BYTES), "r"(exists ? BYTES : 0) : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads 16 rows of 32 bytes as four squares: the upper left, the upper right, the lower left and the lower right.
template <bool TURNED> INLINE void load_squares(unsigned (&to)[4], const void *first, int row_bytes) {
  const unsigned lane = threadIdx.x % WARP, row = in_shared(first) + (lane % 8 + lane / 16 * 8) * row_bytes + lane / 8 % 2 * 16;
#define SQUARES " {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row)
  if (TURNED) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16" SQUARES);
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16" SQUARES);
#undef SQUARES
}

// Adds the product of 16 x STEP and STEP x 8 elements. The first argument only says their type.
INLINE void multiply_once(Element, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.$instruction.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE unsigned pack(Element, float low, float high) {
  unsigned both;
  asm("cvt.rn.$pair.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// It is within two units in the last place.
INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

INLINE unsigned upper_part(unsigned x) { return (x + 0x1000) & 0xffffe000; }
INLINE unsigned lower_part(unsigned x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(upper_part(x))); }

// Tensor cores read 11 bits of a float32. So it is split in two parts, and three products give its full precision.
INLINE void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if (SIZE == 2) return multiply_once(Element(), sums, a, b0, b1);
  const unsigned upper[4] = {upper_part(a[0]), upper_part(a[1]), upper_part(a[2]), upper_part(a[3])};
  const unsigned lower[4] = {lower_part(a[0]), lower_part(a[1]), lower_part(a[2]), lower_part(a[3])};
  multiply_once(Element(), sums, lower, upper_part(b0), upper_part(b1));
  multiply_once(Element(), sums, upper, lower_part(b0), lower_part(b1));
  multiply_once(Element(), sums, upper, upper_part(b0), upper_part(b1));
}

// Calls `work(at, side)` for each tile from `first` to `end`, while `fetch(at, side)` brings the next to the other side.
template <int TILE, class Fetch, class Work> INLINE void each_tile(unsigned first, unsigned end, Fetch fetch, Work work) {
  __syncthreads();
  if (first < end) fetch(first, 0);
  ROLLED for (unsigned at = first, side = 0; at < end; at += TILE, side ^= 1) {
    finish_copies();
    __syncthreads();
    if (at + TILE < end) fetch(at + TILE, side ^ 1);
    work(at, side);
  }
}
