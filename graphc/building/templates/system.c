// The library's pool of threads, and the way to open it with its own memory and a mapped file.

enum { MOST_THREADS = $most_threads, MOMENTS_AWAKE = 2048, CLOSING = -1 };

typedef struct {
  Int wanted;  // how many more workers may join the team, or CLOSING
  Int joining;
  Member *member;
  void *team;
  const Threads *threads;
  Signal signal;
  Int worker_count;
  Thread workers[MOST_THREADS];
} Pool;
_Static_assert(sizeof(Pool) <= POOL_BYTES, "the pool would lie on the model's memory");

// A worker stays awake for about a tenth of a millisecond after a run, since waking takes as long as a small model.
static ThreadResult work(void *shared) {
  Pool *pool = shared;
  for (Int wanted, moments = 0; (wanted = ATOMIC(load_n, &pool->wanted)) != CLOSING;) {
    if (wanted) {
      ATOMIC(fetch_add, &pool->joining, 1);
      if (ATOMIC(compare_exchange_n, &pool->wanted, &wanted, wanted - 1, 0, __ATOMIC_SEQ_CST)) pool->member(pool->team, 0);
      ATOMIC(fetch_sub, &pool->joining, 1);
      moments = 0;
    } else if (moments < MOMENTS_AWAKE) {
      wait_a_moment(pool->threads, &moments);
    } else {
      sleep_while_zero(&pool->signal, &pool->wanted);
    }
  }
  return 0;
}

static void spread(void *context, Member *member, Size count, void *team) {
  Pool *pool = context;
  pool->member = member, pool->team = team;
  ATOMIC(store_n, &pool->wanted, count - 1);
  wake_all(&pool->signal);
  member(team, 0);
  ATOMIC(store_n, &pool->wanted, 0);
  for (Int moments = 0; ATOMIC(load_n, &pool->joining);) wait_a_moment(pool->threads, &moments);
}

static void shut(Library *library) {
  Pool *pool = library->threads.context;
  if (pool) {
    ATOMIC(store_n, &pool->wanted, CLOSING);
    wake_all(&pool->signal);
    for (Int i = 0; i < pool->worker_count; i++) join_thread(pool->workers[i]);
    end_signal(&pool->signal);
  }
  if (library->forget) unmap_file(library->weights, $weights_bytes);
  if (library->owns_memory) release(library, library->memory_bytes);
}

static int wanted_threads(int threads) {
  if (threads) return threads;
  const int cores = core_count();
  return cores < 1 ? 1 : cores < MOST_THREADS ? cores : MOST_THREADS;
}

static int add_workers(Library *library, int threads) {
  if (threads < 1 || threads > MOST_THREADS)
    return FAIL(library, BAD_ARGUMENT, "cannot run on %d threads: the most is %d", (Int)threads, (Int)MOST_THREADS);
  Pool *pool = library->threads.context;
  if (!pool && threads > 1) {
    pool = (Pool *)((char *)library + POOL_OFFSET);
    *pool = (Pool){.threads = &library->threads};
    make_signal(&pool->signal);
    library->threads = (Threads){spread, yield_core, pool}, library->close = shut;
  }
  for (; pool && pool->worker_count < threads - 1; pool->worker_count++)
    if (!start_thread(&pool->workers[pool->worker_count], work, pool))
      return FAIL(library, NO_THREADS, "cannot start a thread: %s", system_problem());
  library->thread_count = threads, library->is_sized = 0;
  return OK;
}

static _Thread_local char opening_problem[ERROR_BYTES];

// These two close the library, if there is one, once they have noted what is wrong.
static Library *give_up(Library *library, const char *problem) {
  format(opening_problem, ERROR_BYTES, "%s", problem);
  if (library) shut(library);
  return 0;
}

static Library *give_up_on_file(Library *library, const char *path, const char *problem) {
  format(library->error, ERROR_BYTES, "%s: %s", path, problem);
  return give_up(library, library->error);
}

static Library *with_linked_weights(Library *library) {
#if $has_linked_weights
  extern const char ${name}_weights[];
  const char *problem = ${name}_core_take_weights(library, ${name}_weights, $weights_bytes);
  return problem ? give_up(library, problem) : library;
#else
  return give_up(library, "the weights are not linked in, so their path cannot be a null pointer");
#endif
}

static Library *with_mapped_weights(Library *library, const char *path) {
  Int bytes;
  const char *weights = map_file(path, &bytes);
  if (!weights) return give_up_on_file(library, path, system_problem());
  library->forget = forget_pages;
  const char *problem = ${name}_core_take_weights(library, weights, bytes);
  if (!problem) return library;
  library->forget = 0;
  unmap_file(weights, bytes);
  return give_up_on_file(library, path, problem);
}

// The public functions, which ${name}.h describes.

Library *${name}_open(const char *weights_path, int threads) {
  threads = wanted_threads(threads), opening_problem[0] = 0;
  const Int bytes = $memory_bytes + $thread_bytes * (Int)(threads > 1 && threads <= MOST_THREADS ? threads : 1);
  void *memory = allocate(bytes);
  if (!memory) return give_up(0, "there is not enough memory");
  Library *library;
  const char *problem = ${name}_core_lay_out(memory, bytes, &library);
  if (problem) return release(memory, bytes), give_up(0, problem);
  library->owns_memory = 1, library->close = shut;
  if (add_workers(library, threads)) return give_up(library, library->error);
  return weights_path ? with_mapped_weights(library, weights_path) : with_linked_weights(library);
}

const char *${name}_open_error(void) { return opening_problem; }

int ${name}_use_threads(Library *library, int threads) { RETURN_ALONE(library, add_workers(library, wanted_threads(threads))) }
