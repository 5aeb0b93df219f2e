// Runs CUDA source on the host. Each thread of a block is a fibre, which yields at barriers and shuffles.
// Blocks run from the last, and every other one takes its threads from the last, so that a missing barrier shows.

#include <cmath>
#include <cstring>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;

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
  host::kernel = kernel, host::parameter = parameter;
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

static float __shfl_xor_sync(unsigned mask, float x, int apart) {
  static float offered[host::FIBRES];
  offered[threadIdx.x] = x;
  host::yield();
  x = offered[threadIdx.x ^ apart];
  host::yield();
  return x;
}

// The program's own text comes here.
#include PROGRAM

static float to_float(F16 x) { _Float16 y; memcpy(&y, &x, 2); return y; }
static void from_float(F16 *to, float x) { _Float16 y = x; memcpy(to, &y, 2); }
