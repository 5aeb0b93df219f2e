// Makes the calls that harness.py puts in, and prints the process's peak of memory. Its argument is the number of
// threads. A negative one opens the library in memory from malloc, of just the size that the header states.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "net.h"

static int allocations;
#ifdef COUNTS
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t);
#define COUNTED(call) return __atomic_fetch_add(&allocations, 1, __ATOMIC_SEQ_CST), call
void *malloc(size_t bytes) { COUNTED(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t bytes) { COUNTED(__libc_calloc(count, bytes)); }
void *realloc(void *old, size_t bytes) { COUNTED(__libc_realloc(old, bytes)); }
void *aligned_alloc(size_t unit, size_t bytes) { COUNTED(__libc_memalign(unit, bytes)); }
int posix_memalign(void **to, size_t unit, size_t bytes) { COUNTED(!(*to = __libc_memalign(unit, bytes))); }
#endif

static struct {
  const char *path;  // of an output
  void *data;
  size_t bytes;
} buffers[16];
static int buffer_count;

static void *output(const char *path, size_t bytes) {
  void *data = malloc(bytes);
  allocations = 0;
  buffers[buffer_count].path = path, buffers[buffer_count].bytes = bytes;
  return buffers[buffer_count++].data = data;
}

static void *read_into(void *data, const char *path, size_t bytes) {
  const int file = open(path, O_RDONLY);
  if (read(file, data, bytes) != (ssize_t)bytes) exit(2);
  close(file);
  return data;
}

static void *load(const char *path, size_t bytes) { return read_into(output(0, bytes), path, bytes); }

static void check(net *opened, int error) {
  if (error || allocations) fprintf(stderr, "%d allocations; %s\n", allocations, net_error(opened)), exit(1);
  for (; buffer_count; free(buffers[buffer_count].data)) {
    if (!buffers[--buffer_count].path) continue;
    const int file = open(buffers[buffer_count].path, O_WRONLY | O_CREAT, 0644);
    if (write(file, buffers[buffer_count].data, buffers[buffer_count].bytes) < 0) exit(2);
    close(file);
  }
}
#define CHECK(call) check(opened, call)

int main(int count, char **arguments) {
  const int threads = atoi(arguments[count - 1]);
  char *memory = 0, *weights = 0;
  const char *problem = "";
  net *opened;
  if (threads > 0) {
    opened = net_open("net.weights", threads), problem = net_open_error();
  } else {
    memory = malloc(NET_MEMORY_BYTES(-threads)), weights = read_into(malloc(NET_WEIGHTS_BYTES), "net.weights", NET_WEIGHTS_BYTES);
    opened = net_open_in(memory, NET_MEMORY_BYTES(-threads), weights, NET_WEIGHTS_BYTES, &problem);
    if (opened && net_use_threads(opened, -threads)) return 3;
  }
  if (!opened) return fprintf(stderr, "%s\n", problem), 1;
  allocations = 0;
  CALLS
  net_close(opened);
  free(memory), free(weights);
  char status[4096] = {0};
  if (read(open("/proc/self/status", O_RDONLY), status, sizeof status - 1) > 0) printf("%d\n", atoi(strstr(status, "VmHWM:") + 6));
  return 0;
}
