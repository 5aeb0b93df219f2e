// Runs CUDA source on the host. Each thread of a block is a fibre, which yields at barriers and shuffles.
// Blocks run from the last, and every other one takes its threads from the last, so that a missing barrier shows.

#include <math.h>  // only C's headers, since reading those of C++ takes longer than compiling most kernels
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

static float __uint_as_float(unsigned x) { float y; memcpy(&y, &x, 4); return y; }
static unsigned __float_as_uint(float x) { unsigned y; memcpy(&y, &x, 4); return y; }

struct F16;
static float to_float(F16 x);
static void from_float(F16 *to, float x);

namespace host {

enum { FIBRES = 256, STACK = 64 << 10 };
typedef void *Place[5];
static Place scheduler, fibres[FIBRES];
static bool has_ended[FIBRES];
static void (*kernel)(void *);
static void *parameter;

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) static void jump(Place to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void change(Place from, Place to) { if (!__builtin_setjmp(from)) jump(to); }
static void yield() { change(fibres[threadIdx.x], scheduler); }

static void fibre() {
  for (;;) {
    yield();
    kernel(parameter);
    has_ended[threadIdx.x] = true;
  }
}

__attribute__((noinline)) static void start(ucontext_t *context) { if (!__builtin_setjmp(scheduler)) setcontext(context); }

static void start_fibres() {
  for (threadIdx.x = 0; threadIdx.x < FIBRES; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = new char[STACK], context.uc_stack.ss_size = STACK;
    makecontext(&context, fibre, 0);
    start(&context);
  }
}

template <class Call> void pass(void (*function)(Call), void *given) { function(*(Call *)given); }

}

// It fails if some threads of a block end while others wait at a barrier.
extern "C" int launch(void (*kernel)(void *), unsigned blocks, void *parameter) {
  if (!host::kernel) host::start_fibres();
  host::kernel = kernel, host::parameter = parameter, gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    memset(host::has_ended, 0, sizeof host::has_ended);
    for (int ended = 0; ended < host::FIBRES;) {
      if (ended) return 1;
      for (int i = 0; i < host::FIBRES; i++) {
        threadIdx.x = blockIdx.x % 2 ? host::FIBRES - 1 - i : i;
        host::change(host::scheduler, host::fibres[threadIdx.x]);
        ended += host::has_ended[threadIdx.x];
      }
    }
  }
  return 0;
}

static void __syncthreads() { host::yield(); }

template <class T> static T __shfl_xor_sync(unsigned mask, T x, int apart) {
  static T offered[host::FIBRES];
  offered[threadIdx.x] = x;
  host::yield();
  x = offered[threadIdx.x ^ apart];
  host::yield();
  return x;
}

template <class T> static void atomicAdd(T *total, T term) { *total += term; }

#define power_of_two exp2f

// What tensor_cores.cu has in PTX. A copy lands only when it is waited for, and until then its place holds NaNs.
struct BF16;
namespace host {
struct Copy { void *to; const void *from; int bytes; };
static Copy copies[FIBRES][512];
static int copy_counts[FIBRES];

static float element(F16 *, unsigned word, int half) { return ((_Float16 *)&word)[half]; }
static float element(BF16 *, unsigned word, int half) { return __uint_as_float(half ? word & 0xffff0000 : word << 16); }
static float element(float *, unsigned word, int half) { return half ? 0 : __uint_as_float(word & 0xffffe000); }

static unsigned narrowed(F16 *, float x) { _Float16 y = x; return *(unsigned short *)&y; }
static unsigned narrowed(void *, float x) {
  const unsigned bits = __float_as_uint(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) >> 16 : 0x7fff;
}
}

template <int BYTES> static void start_copy(void *to, const void *from, bool exists) {
  if ((size_t)to % BYTES || (size_t)from % BYTES) __builtin_trap();
  memset(to, 255, BYTES);
  host::copies[threadIdx.x][host::copy_counts[threadIdx.x]++] = {to, exists ? from : nullptr, BYTES};
}

static void finish_copies() {
  for (int i = 0; i < host::copy_counts[threadIdx.x]; i++) {
    const host::Copy copy = host::copies[threadIdx.x][i];
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
  host::copy_counts[threadIdx.x] = 0;
}

template <bool TURNED> static void load_squares(unsigned (&to)[4], const void *first, int row_bytes) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  if ((size_t)first % 16 || row_bytes % 16) __builtin_trap();
  for (int square = 0; square < 4; square++) {
    const auto at = [&](int y, int x) { return ((unsigned short *)((char *)first + (square / 2 * 8 + y) * row_bytes))[square % 2 * 8 + x]; };
    to[square] = TURNED ? at(column, row) | (unsigned)at(column + 1, row) << 16 : at(row, column) | (unsigned)at(row, column + 1) << 16;
  }
}

template <class T> __attribute__((optimize("O2"))) static void multiply_once(T, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static unsigned offered[2][host::FIBRES][6], turns[host::FIBRES];  // with two sets, one yield is enough
  unsigned (*warp)[6] = offered[turns[threadIdx.x]++ % 2] + threadIdx.x / 32 * 32, lane = threadIdx.x % 32;
  memcpy(warp[lane], a, 16), warp[lane][4] = b0, warp[lane][5] = b1;
  host::yield();
  for (int i = 0; i < 4; i++)
    for (int word = 0; word < 8; word++)
      for (int half = 0; half < 2; half++)
        sums[i] += host::element((T *)0, warp[lane / 4 * 4 + word % 4][word / 4 * 2 + i / 2], half) *
                   host::element((T *)0, warp[(lane % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4], half);
}

template <class T> static unsigned pack(T, float low, float high) { return host::narrowed((T *)0, low) | host::narrowed((T *)0, high) << 16; }

// The program's own text comes here.
#include PROGRAM

static float to_float(F16 x) { _Float16 y; memcpy(&y, &x, 2); return y; }
static void from_float(F16 *to, float x) { _Float16 y = x; memcpy(to, &y, 2); }
