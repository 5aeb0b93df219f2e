// What the kernels of loop nests share.

#define NEST_TASK_ELEMENTS (1 << 15)
// No round of the loop reads what another writes, though the result may lie on an operand.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// A nest's task finds this behind the call that it is given.
typedef struct {
  Call call;
  const Int *sizes;  // and then the nest's other numbers
  Int elements, tasks;
} Loops;

// Runs the nests whose count lies at `numbers`, followed by `length` numbers for each. It returns where they end.
INLINE const Int *run_nests(const Call *call, Task *task, const Int *numbers, Int rank, Int length, int is_ordered) {
  for (Int count = *numbers++; count--; numbers += length) {
    Loops loops = {*call, numbers, 1};
    for (Int axis = 0; axis < rank; axis++) loops.elements *= numbers[axis];
    loops.tasks = is_ordered ? 1 : ceil_div(loops.elements, NEST_TASK_ELEMENTS);
    if (loops.elements) call->runtime->run(&loops.call, task, loops.tasks);
  }
  return numbers;
}

// An index may count from the end. One that is out of range fails the run, and is taken as 0 meanwhile.
INLINE Int checked_index(const Call *call, Int index, Int size) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  call->runtime->refuse_index(call);
  return 0;
}

#define ACCUMULATE(total, term) total += term

// Conversions of one 16-bit float, as those of halves.h.
INLINE unsigned bits_of_f32(float x) { return (union { float x; unsigned bits; }){x}.bits; }
INLINE float f32_of_bits(unsigned bits) { return (union { unsigned bits; float x; }){bits}.x; }
INLINE float from_bf16(Half x) { return f32_of_bits((unsigned)x << 16); }
INLINE Half to_bf16(float x) { return x == x ? (bits_of_f32(x) + 0x7fff + (bits_of_f32(x) >> 16 & 1)) >> 16 : 0x7fc0; }

INLINE float from_f16(Half x) {
  const unsigned size = x & 0x7fff, normal = (size << 13) + (112 << 23);
  const unsigned subnormal = bits_of_f32(f32_of_bits(normal + (1 << 23)) - LEAST_NORMAL_F16);
  return f32_of_bits((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + (112 << 23)) | (x & 0x8000u) << 16);
}

INLINE Half to_f16(float x) {
  const int size = bits_of_f32(x) & 0x7fffffff, normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const int subnormal = bits_of_f32(__builtin_fabsf(x) + 0.5f) - bits_of_f32(0.5f);
  const int y = size < 113 << 23 ? subnormal : x != x ? 0x7e00 : normal < 0x7c00 ? normal : 0x7c00;
  return y | (bits_of_f32(x) >> 16 & 0x8000);
}
