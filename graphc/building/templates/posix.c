// Memory, files and threads on Linux and macOS.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef pthread_t Thread;
typedef void *ThreadResult;
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t condition;
} Signal;
typedef int File;

static const char *system_problem(void) { return strerror(errno); }

static void *allocate(size_t bytes) {
  void *memory = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#ifdef MADV_HUGEPAGE
  if (memory != MAP_FAILED) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory == MAP_FAILED ? 0 : memory;
}

static void release(void *memory, size_t bytes) { munmap(memory, bytes); }

// Returns null, and leaves the cause for `system_problem`, if it cannot. An empty file is an empty text.
static const char *map_file(const char *path, long long *bytes) {
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return 0;
  char first;  // reading it tells a folder from a file
  *bytes = pread(file, &first, 1, 0) < 0 ? -1 : lseek(file, 0, SEEK_END);
  const void *start = *bytes < 0 ? MAP_FAILED : *bytes ? mmap(0, *bytes, PROT_READ, MAP_PRIVATE, file, 0) : "";
  const int cause = errno;
  close(file);
  errno = cause;
  return start == MAP_FAILED ? 0 : start;
}

static void unmap_file(const char *start, long long bytes) {
  if (bytes) munmap((void *)start, bytes);
}

static void forget_pages(const char *start, long long bytes) {
  const uintptr_t before = (uintptr_t)start % sysconf(_SC_PAGESIZE);
  madvise((void *)(start - before), before + bytes, MADV_DONTNEED);
}

static inline long long process_number(void) { return getpid(); }

static inline int create_file(const char *path, File *file) {
  return (*file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) >= 0;
}

static inline int write_file(File file, const char *from, long long bytes) {
  for (ssize_t count; bytes; from += count, bytes -= count)
    if ((count = write(file, from, bytes)) < 0) {
      if (errno != EINTR) return 0;
      count = 0;
    }
  return 1;
}

static inline int sync_file(File file) { return !fsync(file); }
static inline int close_file(File file) { return !close(file); }
static inline int rename_file(const char *from, const char *to) { return !rename(from, to); }
static inline void remove_file(const char *path) { unlink(path); }
static inline int was_missing(void) { return errno == ENOENT; }

static int core_count(void) {
#ifdef CPU_COUNT
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

static int start_thread(Thread *thread, ThreadResult (*work)(void *), void *argument) {
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, 1 << 20);  // musl's usual 128 KiB leave the kernels too little
  errno = pthread_create(thread, &options, work, argument);
  pthread_attr_destroy(&options);
  return !errno;
}

static void join_thread(Thread thread) { pthread_join(thread, 0); }
static void yield_core(void) { sched_yield(); }

static void make_signal(Signal *signal) { pthread_mutex_init(&signal->lock, 0), pthread_cond_init(&signal->condition, 0); }
static void end_signal(Signal *signal) { pthread_mutex_destroy(&signal->lock), pthread_cond_destroy(&signal->condition); }

static void sleep_while_zero(Signal *signal, long long *word) {
  pthread_mutex_lock(&signal->lock);
  while (!__atomic_load_n(word, __ATOMIC_SEQ_CST)) pthread_cond_wait(&signal->condition, &signal->lock);
  pthread_mutex_unlock(&signal->lock);
}

static void wake_all(Signal *signal) {
  pthread_mutex_lock(&signal->lock);
  pthread_mutex_unlock(&signal->lock);
  pthread_cond_broadcast(&signal->condition);
}
