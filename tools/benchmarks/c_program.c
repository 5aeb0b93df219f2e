// Runs ResNet-50 on the file `image`, with a built library or, if PEER names its library, with onnxruntime.
// Its arguments are the model's file, the threads and the runs. It prints a line after its first result, and then each
// later run's seconds and its peak of memory in KiB.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static float image[3 * 224 * 224], logits[1000];

#ifdef PEER
#include <dlfcn.h>

// The wheel has no header. These are the functions' places in OrtApi, which only grows at its end.
enum { MESSAGE = 2, ENVIRONMENT = 3, SESSION = 7, RUN = 9, OPTIONS = 10, SET_THREADS = 24, TENSOR = 49, CPU_MEMORY = 69 };
typedef void *P;
static P *api, session, input, output;
#define API(place, ...) ((P(*)(__VA_ARGS__))api[place])

static void check(P status) {
  if (status) fprintf(stderr, "%s\n", (char *)API(MESSAGE, P)(status)), exit(1);
}

static void start(char *path, int threads) {
  P *base = ((P * (*)(void)) dlsym(dlopen(PEER, RTLD_LAZY), "OrtGetApiBase"))(), environment, options, memory;
  api = ((P * (*)(unsigned)) base[0])(17);
  check(API(ENVIRONMENT, int, char *, P *)(3, "", &environment));
  check(API(OPTIONS, P *)(&options));
  check(API(SET_THREADS, P, int)(options, threads));
  check(API(SESSION, P, char *, P, P *)(environment, path, options, &session));
  check(API(CPU_MEMORY, int, int, P *)(0, 0, &memory));
  __auto_type tensor = API(TENSOR, P, P, size_t, int64_t *, size_t, int, P *);
  check(tensor(memory, image, sizeof image, (int64_t[]){1, 3, 224, 224}, 4, 1, &input));
  check(tensor(memory, logits, sizeof logits, (int64_t[]){1, 1000}, 2, 1, &output));
}

static void run(void) {
  char *inputs[] = {"pixel_values"}, *outputs[] = {"logits"};
  check(API(RUN, P, P, char **, P *, size_t, char **, size_t, P *)(session, 0, inputs, &input, 1, outputs, 1, &output));
}
#else
#include "net.h"

static net *opened;

static void start(char *path, int threads) {
  if (!(opened = net_open(path, threads))) fprintf(stderr, "%s\n", net_open_error()), exit(1);
}

static void run(void) {
  if (net_run(opened, image, logits)) fprintf(stderr, "%s\n", net_error(opened)), exit(1);
}
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int count, char **arguments) {
  if (!fread(image, sizeof image, 1, fopen("image", "rb"))) return 1;
  start(arguments[1], atoi(arguments[2]));
  run();
  puts("first"), fflush(stdout);
  for (int runs = atoi(arguments[3]); runs--;) {
    const double before = now();
    run();
    printf("%f\n", now() - before);
  }
  fwrite(logits, sizeof logits, 1, fopen("logits", "wb"));
  FILE *status = fopen("/proc/self/status", "r");
  int kib = 0;
  for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %d", &kib);
  printf("%d\n", kib);
}
