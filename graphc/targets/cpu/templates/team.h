// What the code that runs a table of calls shares with whoever owns the threads.

typedef long long Int;
typedef __SIZE_TYPE__ Size;

#define ATOMIC(operation, ...) __atomic_##operation(__VA_ARGS__, __ATOMIC_SEQ_CST)

// A table's first word is the address of the scratch. Its entries follow, each with these words.
enum { FUNCTION, LENGTH, THREADS, SHARED_FLOATS, OWN_FLOATS, ARGUMENTS };

typedef void Member(void *team, Size unused);

typedef struct {
  // Calls `member` on this thread and on up to `count` - 1 others, and returns once all of those calls have.
  void (*spread)(void *context, Member *member, Size count, void *team);
  void (*yield)(void);  // lets another thread have this core
  void *context;
} Threads;

// A thread that waits for long lets others have its core.
static inline void wait_a_moment(const Threads *threads, Int *moments) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  if (++*moments % 256 == 0) threads->yield();
}
