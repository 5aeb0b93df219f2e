// What the custom op does on the CPU: it runs kernels on the threads of onnxruntime's pool.

typedef struct {
  Pointer context, status;
} Pool;

static void spread_over_pool(void *context, Member *member, Size count, void *team) {
  Pool *pool = context;
  pool->status = API(PARALLEL_FOR, Pointer, Pointer, Size, Size, Pointer)(pool->context, member, count, 0, team);
}

static void yield_core(void) {
#ifndef _WIN32
  extern int sched_yield(void);
  sched_yield();
#endif
}

static Pointer run_entries(Pointer context, const void *table, Entry first, Entry end) {
  Pool pool = {context, 0};
  const int has_bad_index = run_team(&(Threads){spread_over_pool, yield_core, &pool}, table, first, end);
  return has_bad_index ? API(CREATE_STATUS, int, const char *)(FAILED, "an index is out of range") : pool.status;
}
