// The one custom op. Its input is a table that graphc fills, and its attributes say which entries to run.
// onnxruntime's C interface is a list of functions that only grows at its end, so no header is needed.

typedef void *Pointer;
typedef __SIZE_TYPE__ Size;
typedef __INT64_TYPE__ Entry;

enum {
  CREATE_STATUS = 0, CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, REGISTER_DOMAIN = 28, TENSOR_DATA = 51, INT_ATTRIBUTE = 86,
  GET_INPUT = 90, GPU_STREAM = 193, PARALLEL_FOR = 274,
};
enum { API_VERSION = 17, INT64_TYPE = 7, ON_THE_HOST = -2, FAILED = 1 };

static const Pointer *api;
#define API(slot, ...) ((Pointer(*)(__VA_ARGS__))api[slot])

// Each target has its own. It returns onnxruntime's status, which is null for success.
static Pointer run_entries(Pointer context, const void *table, Entry first, Entry end);

// A node's state is its two attributes, in one number.
static Pointer create(Pointer op, Pointer unused, Pointer info, Entry *state) {
  Entry first = 0, end = 0;
  API(INT_ATTRIBUTE, Pointer, const char *, Entry *)(info, "first", &first);
  API(INT_ATTRIBUTE, Pointer, const char *, Entry *)(info, "end", &end);
  *state = first << 32 | end;
  return 0;
}

static Pointer compute(Entry state, Pointer context) {
  Pointer value, table;
  API(GET_INPUT, Pointer, Size, Pointer *)(context, 0, &value);
  API(TENSOR_DATA, Pointer, Pointer *)(value, &table);
  return run_entries(context, table, state >> 32, (unsigned)state);
}

char graphc_domain[64], graphc_provider[64];  // graphc writes them before any session opens

static const char *name(void) { return "Generated"; }
static const char *provider(void) { return graphc_provider; }
static Size none(void) { return 0; }
static Size one(void) { return 1; }
static Size int64_type(void) { return INT64_TYPE; }
static int on_the_host(void) { return ON_THE_HOST; }

// An OrtCustomOp. The places that are null have newer forms at its end.
static Pointer op[26] = {
  (Pointer)API_VERSION, 0, name, provider,
  int64_type, one, int64_type, one,  // the type and count of its inputs, and of its outputs
  0, none,                           // there is nothing to destroy
  none, none, on_the_host,           // neither is optional, and the input is in the host's memory
  one, one, one, one,                // these matter only for variadic ones
  create, compute,
};

void KERNEL(void) {}  // the name by which the cache knows this library

Pointer RegisterCustomOps(Pointer options, const Pointer *base) {
  static Pointer domain;
  if (!domain) {
    api = ((const Pointer *(*)(unsigned))base[0])(API_VERSION);
    API(CREATE_DOMAIN, const char *, Pointer *)(graphc_domain, &domain);
    API(ADD_TO_DOMAIN, Pointer, Pointer)(domain, op);
  }
  return API(REGISTER_DOMAIN, Pointer, Pointer)(options, domain);
}
