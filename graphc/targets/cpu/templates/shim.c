// The one custom op. Its input is a table that graphc fills, and its attributes say which entries to run.
// onnxruntime's C interface is a list of functions that only grows at its end, so no header is needed.

typedef void *Pointer;
typedef __SIZE_TYPE__ Size;

enum {
  CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, REGISTER_DOMAIN = 28, TENSOR_DATA = 51, INT_ATTRIBUTE = 86, GET_INPUT = 90,
  PARALLEL_FOR = 274,
};
enum { API_VERSION = 17, INT64_TYPE = 7 };

static const Pointer *api;
#define API(slot, ...) ((Pointer(*)(__VA_ARGS__))api[slot])

#define MOST_SHARES 32
#define ATOMIC(operation, ...) __atomic_##operation(__VA_ARGS__, __ATOMIC_SEQ_CST)
#define OWN_LINE __attribute__((aligned(64)))

// The threads that run some kernels in a row. The first to arrive leads: it calls the kernels and hands out their
// tasks. The pool would take microseconds for each kernel, and tells no thread's number.
struct Team {
  const Int *table, *first, *end;  // the entries to run
  Int arrived;
  const Call *call;
  Task *task;
  Int threads, share_count;
  // Each thread starts on a share of its own, whose data the kernel before has left in its cache, and then helps out.
  struct {
    Int next, end;
  } OWN_LINE shares[MOST_SHARES];
  Int round OWN_LINE;  // odd while tasks may be taken, and -1 at the end
  Int helping OWN_LINE;
};

// A thread that waits for long lets others have its core.
static void wait_a_moment(Int *moments) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
#ifndef _WIN32
  extern int sched_yield(void);
  if (++*moments % 256 == 0) sched_yield();
#endif
}

static void take_tasks(Team *team, Int thread) {
  const Call *call = team->call;
  float *own = call->shared + call->shared_floats + thread * call->own_floats;
  for (Int i = 0; i < team->share_count; i++) {
    __typeof__(team->shares[0]) *share = &team->shares[(thread + i) % team->share_count];
    for (Int task; (task = ATOMIC(fetch_add, &share->next, 1)) < share->end;) team->task(call, task, own);
  }
}

// It waits only for helpers that have begun, so it ends even if the pool sends none.
static void run(const Call *call, Task *task, Int tasks) {
  Team *team = call->team;
  if (call->threads == 1 || tasks == 1) {
    for (Int i = 0; i < tasks; i++) task(call, i, call->shared + call->shared_floats);
    return;
  }
  team->call = call, team->task = task, team->threads = least(call->threads, tasks);
  const Int count = team->share_count = least(team->threads, MOST_SHARES);
  for (Int i = 0; i < count; i++)
    team->shares[i].next = tasks * i / count, team->shares[i].end = tasks * (i + 1) / count;
  ATOMIC(fetch_add, &team->round, 1);
  take_tasks(team, 0);
  ATOMIC(fetch_add, &team->round, 1);
  for (Int moments = 0; ATOMIC(load_n, &team->helping);) wait_a_moment(&moments);
}

static const Runtime runtime = {run, multiply, transpose, sum, moments, maxima, minima, add_parts};

enum { FUNCTION, LENGTH, THREADS, SHARED_FLOATS, OWN_FLOATS, ARGUMENTS };  // of an entry

static void lead(Team *team) {
  for (const Int *entry = team->first; entry < team->end; entry += entry[LENGTH]) {
    Call call = {
        &runtime,         team, entry[THREADS], (float *)team->table[0], entry[SHARED_FLOATS], entry[OWN_FLOATS],
        entry + ARGUMENTS};
    ((void (*)(const Call *))entry[FUNCTION])(&call);
  }
  ATOMIC(store_n, &team->round, -1);
}

static void help(Team *team, Int thread) {
  for (Int round, done = 0, moments = 0; (round = ATOMIC(load_n, &team->round)) >= 0; wait_a_moment(&moments)) {
    if (round % 2 == 0 || round == done) continue;
    ATOMIC(fetch_add, &team->helping, 1);
    if (ATOMIC(load_n, &team->round) == round && thread < team->threads) take_tasks(team, thread);
    ATOMIC(fetch_sub, &team->helping, 1);
    done = round, moments = 0;
  }
}

static void join(Team *team, Size unused) {
  const Int thread = ATOMIC(fetch_add, &team->arrived, 1);
  if (thread) help(team, thread);
  else lead(team);
}

// A node's state is its two attributes, in one number.
static Pointer create(Pointer op, Pointer unused, Pointer info) {
  Int first = 0, end = 0;
  API(INT_ATTRIBUTE, Pointer, const char *, Int *)(info, "first", &first);
  API(INT_ATTRIBUTE, Pointer, const char *, Int *)(info, "end", &end);
  return (Pointer)(first << 32 | end);
}

static void compute(Pointer state, Pointer context) {
  Pointer value;
  Team team;
  API(GET_INPUT, Pointer, Size, Pointer *)(context, 0, &value);
  API(TENSOR_DATA, Pointer, const Int **)(value, &team.table);
  team.first = team.table + ((Int)state >> 32), team.end = team.table + (unsigned)(Int)state;
  team.arrived = team.round = team.helping = 0;
  Int threads = 1;
  for (const Int *entry = team.first; entry < team.end; entry += entry[LENGTH]) threads = most(threads, entry[THREADS]);
  if (threads == 1) lead(&team);
  else API(PARALLEL_FOR, Pointer, Pointer, Size, Size, Pointer)(context, join, threads, 0, &team);
}

static const char *name(void) { return "Generated"; }
static Size none(void) { return 0; }
static Size one(void) { return 1; }
static Size int64_type(void) { return INT64_TYPE; }

// An OrtCustomOp: its version; how to create it, its name and provider; the type and count of its inputs, and of its
// outputs; how to compute and destroy it. The rest leave all else at its default.
static Pointer op[26] = {
  (Pointer)API_VERSION, create, name, none, int64_type, one, int64_type, one, compute, none,
  none, none, none, one, one, one, one,
};

void KERNEL(void) {}  // the name by which the cache knows this library
char graphc_domain[64];  // graphc writes it before any session opens

Pointer RegisterCustomOps(Pointer options, const Pointer *base) {
  static Pointer domain;
  if (!domain) {
    api = ((const Pointer *(*)(unsigned))base[0])(API_VERSION);
    API(CREATE_DOMAIN, const char *, Pointer *)(graphc_domain, &domain);
    API(ADD_TO_DOMAIN, Pointer, Pointer)(domain, op);
  }
  return API(REGISTER_DOMAIN, Pointer, Pointer)(options, domain);
}
