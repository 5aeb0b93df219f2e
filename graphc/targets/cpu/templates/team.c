// Runs the entries of a table of calls on a team of threads.

#define MOST_SHARES 32
#define OWN_LINE __attribute__((aligned(64)))

// The threads that run some kernels in a row. The first to arrive leads: it calls the kernels and hands out their
// tasks. A pool would take microseconds for each kernel, and tells no thread's number.
struct Team {
  const Threads *owner;
  const Int *table, *first, *end;  // the entries to run
  Int arrived, has_bad_index;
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
  for (Int moments = 0; ATOMIC(load_n, &team->helping);) wait_a_moment(team->owner, &moments);
}

static void refuse_index(const Call *call) { ATOMIC(store_n, &call->team->has_bad_index, 1); }

#ifndef MULTIPLY_bf16_bf16
#define MULTIPLY_bf16_bf16 0
#endif
static const Runtime runtime = {
    run, MULTIPLY_f32_f32, MULTIPLY_bf16_bf16, MULTIPLY_f32_bf16, transpose, sum, moments, maxima, minima, add_parts,
    inspect_tiles, correct_tiles, direct_filter_gradient, refuse_index};

static void lead(Team *team) {
  for (const Int *entry = team->first; entry < team->end && !team->has_bad_index; entry += entry[LENGTH]) {
    Call call = {
        &runtime,         team, entry[THREADS], (float *)team->table[0], entry[SHARED_FLOATS], entry[OWN_FLOATS],
        entry + ARGUMENTS};
    ((void (*)(const Call *))entry[FUNCTION])(&call);
  }
  ATOMIC(store_n, &team->round, -1);
}

static void help(Team *team, Int thread) {
  Int done = 0, moments = 0;
  for (Int round; (round = ATOMIC(load_n, &team->round)) >= 0; wait_a_moment(team->owner, &moments)) {
    if (round % 2 == 0 || round == done) continue;
    ATOMIC(fetch_add, &team->helping, 1);
    if (ATOMIC(load_n, &team->round) == round && thread < team->threads) take_tasks(team, thread);
    ATOMIC(fetch_sub, &team->helping, 1);
    done = round, moments = 0;
  }
}

static void join(void *shared, Size unused) {
  Team *team = shared;
  const Int thread = ATOMIC(fetch_add, &team->arrived, 1);
  if (thread) help(team, thread);
  else lead(team);
}

// Runs the entries from one word of the table up to another, and says whether a kernel has refused an index.
static int run_team(const Threads *owner, const Int *table, Int first, Int end) {
  Team team;
  team.owner = owner, team.table = table, team.first = table + first, team.end = table + end;
  team.arrived = team.has_bad_index = team.round = team.helping = 0;
  Int threads = 1;
  for (const Int *entry = team.first; entry < team.end; entry += entry[LENGTH]) threads = most(threads, entry[THREADS]);
  if (threads > 1) owner->spread(owner->context, join, threads, &team);
  else lead(&team);
  return team.has_bad_index;
}
