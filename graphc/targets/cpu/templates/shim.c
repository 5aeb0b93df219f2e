// The one custom op. Its input is a table that graphc fills, and its attribute `at` says where its entry starts.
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

typedef struct {
  const Call *call;
  Task *task;
  Int tasks, next;
} Work;

// The pool tells no thread's number, so each of its calls stands for one thread and takes tasks as they come.
static void work(Pointer data, Size thread) {
  Work *w = data;
  float *own = w->call->shared + w->call->shared_floats + thread * w->call->own_floats;
  for (Int task; (task = __atomic_fetch_add(&w->next, 1, __ATOMIC_RELAXED)) < w->tasks;) w->task(w->call, task, own);
}

static void run(const Call *call, Task *task, Int tasks) {
  Work w = {call, task, tasks, 0};
  Int threads = least(call->threads, tasks);
  if (threads <= 1) work(&w, 0);
  else API(PARALLEL_FOR, Pointer, Pointer, Size, Size, Pointer)(call->context, work, threads, 0, &w);
}

static const Runtime runtime = {run, multiply, transpose, sum, moments, maxima, minima, add_parts};

static Pointer create(Pointer op, Pointer unused, Pointer info) {
  Int at = 0;
  API(INT_ATTRIBUTE, Pointer, const char *, Int *)(info, "at", &at);
  return (Pointer)at;
}

static void compute(Pointer at, Pointer context) {
  Pointer value;
  const Int *table;
  API(GET_INPUT, Pointer, Size, Pointer *)(context, 0, &value);
  API(TENSOR_DATA, Pointer, const Int **)(value, &table);
  const Int *entry = table + (Int)at;
  Call call = {&runtime, context, entry[1], (float *)table[0], entry[2], entry[3], entry + 4};
  ((void (*)(const Call *))entry[0])(&call);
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
