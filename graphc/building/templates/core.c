// The library's core, which opens it in given memory and runs it. It calls only memcpy, memset and memcmp.

enum { HEAD_BYTES = 64, MAGIC_BYTES = 16, ALIGNMENT = 64, PROOF_PRODUCTS = 16 };

Int ${name}_core_format(char *text, Int room, const char *pattern, ...) {
  __builtin_va_list values;
  __builtin_va_start(values, pattern);
  Int length = 0;
  for (; *pattern; pattern++) {
    char digits[24] = {0}, *first = digits + sizeof digits - 1;
    const char *part = first;
    if (*pattern != '%') {
      *--first = *pattern, part = first;
    } else if (*++pattern == 's') {
      part = __builtin_va_arg(values, const char *);
    } else {
      const Int number = __builtin_va_arg(values, Int);
      uint64_t size = number < 0 ? -(uint64_t)number : (uint64_t)number;
      do *--first = '0' + size % 10;
      while (size /= 10);
      if (number < 0) *--first = '-';
      part = first;
    }
    while (*part && length < room - 1) text[length++] = *part++;
  }
  __builtin_va_end(values);
  text[length] = 0;
  return length;
}

static char *memory_at(const Library *library, Int offset) { return (char *)library + offset; }

static Int value_of(const Library *library, Word word) {
  switch (word.kind) {
    case FORMULA: return ((const Int *)memory_at(library, model.formulas))[word.value];
    case KERNEL: return (Int)library->plan->kernels->functions[word.value];
    case IN_MEMORY: return (Int)memory_at(library, word.value);
    case IN_WEIGHTS: return (Int)(library->weights + word.value);
    default: return word.value;
  }
}

// Opening.

static int is_proven(const Plan *plan) {
  static int is_taken;  // a proof works in static arrays
  int mistakes = 0;
  EACH(proof, plan->proofs) {
    while (ATOMIC(exchange_n, &is_taken, 1)) {}
    mistakes += (*proof)(PROOF_PRODUCTS);
    ATOMIC(store_n, &is_taken, 0);
  }
  return !mistakes;
}

static void run_alone(void *context, Member *member, Size count, void *team) { member(team, 0); }

const char *${name}_core_lay_out(void *memory, Int bytes, Library **library) {
  if (!memory || bytes < model.least_memory_bytes) return "the memory is smaller than ${NAME}_MEMORY_BYTES(1)";
  EACH(plan, model.plans) {
    if (!has_instructions(plan->instructions) || !is_proven(plan)) continue;
    const Int skipped = -(uintptr_t)memory % ALIGNMENT;
    *library = (Library *)((char *)memory + skipped);
    **library = (Library){.plan = plan, .memory_bytes = bytes - skipped, .thread_count = 1, .threads = {run_alone}};
    return 0;
  }
  return model.lacking_instructions;
}

void ${name}_core_forget_first_values(const Library *library) {
  const Int bytes = model.weights_bytes - model.constant_bytes;
  if (library->forget && bytes) library->forget(library->weights + model.constant_bytes, bytes);
}

void ${name}_core_copy_weights(const Library *library, char *to, Int offset, Int bytes) {
  if (!offset) __builtin_memset(to, 0, bytes);
  for (Int done = 0; offset && done < bytes; done += PIECE_BYTES) {
    __builtin_memcpy(to + done, library->weights + offset + done, least(PIECE_BYTES, bytes - done));
    ${name}_core_forget_first_values(library);
  }
}

static void take_first_values(const Library *library, FirstValues values) {
  EACH(first, values)
    ${name}_core_copy_weights(library, memory_at(library, first->span.offset), first->stored, first->span.bytes);
}

typedef struct {
  const Library *library;
  Int next;
  uint64_t total;
} Summing;

static void sum_pieces(void *shared, Size unused) {
  Summing *summing = shared;
  const Library *library = summing->library;
  for (Int start; (start = ATOMIC(fetch_add, &summing->next, PIECE_BYTES)) < model.weights_bytes;) {
    const Int end = least(start + PIECE_BYTES, model.weights_bytes);
    ATOMIC(fetch_add, &summing->total, library->plan->kernels->checksum(library->weights, most(start, HEAD_BYTES), end));
    if (end > model.constant_bytes) ${name}_core_forget_first_values(library);
  }
}

const char *${name}_core_take_weights(Library *library, const char *weights, Int bytes) {
  if (!weights || bytes < HEAD_BYTES || __builtin_memcmp(weights, model.weights_head, MAGIC_BYTES))
    return "these are no weights that graphc has built";
  if (__builtin_memcmp(weights, model.weights_head, HEAD_BYTES)) return "the weights belong to another build";
  if (bytes != model.weights_bytes) return "the weights are damaged: their size is not ${NAME}_WEIGHTS_BYTES";
  if ((uintptr_t)weights % 8) return "the weights must start at a multiple of 8 bytes";
  library->weights = weights;
  Summing summing = {library, 0, 0};
  library->threads.spread(library->threads.context, sum_pieces, library->thread_count, &summing);
  if (summing.total != model.weights_checksum) return "the weights are damaged: their checksum does not match";
  take_first_values(library, model.variables);
  take_first_values(library, model.settings);
  return 0;
}

// Running.

// Checks the sizes, and fills in the table of calls for them.
static int take_sizes(Library *library, const Int *sizes) {
  Int *formulas = (Int *)memory_at(library, model.formulas), *table = (Int *)memory_at(library, model.table);
  const Plan *plan = library->plan;
  if (library->is_sized && !__builtin_memcmp(formulas, sizes, model.sizes.count * sizeof *sizes)) return OK;
  library->is_sized = 0;
  for (Int i = 0; i < model.sizes.count; i++) {
    const OpenSize *size = &model.sizes.items[i];
    if (sizes[i] < 1 || sizes[i] > size->bound)
      return FAIL(library, BAD_SIZE, "%s is %d, but the library takes 1 to %d", size->name, sizes[i], size->bound);
    formulas[i] = sizes[i];
  }
  compute_formulas(formulas);
  EACH(rule, plan->rules) {
    const Int left = value_of(library, rule->left), right = value_of(library, rule->right);
    if (rule->is_equation ? left != right : left > right)
      return FAIL(library, BAD_SIZE, "%s, which here is %d %s %d", rule->text, left, rule->is_equation ? "==" : "<=", right);
  }
  table[0] = (Int)memory_at(library, model.scratch);
  for (Int i = 0; i < plan->entries.count; i++) table[1 + i] = value_of(library, plan->entries.items[i]);
  const Int scratch_floats = (library->memory_bytes - model.scratch) / sizeof(float);
  for (Int *entry = table + 1; entry <= table + plan->entries.count; entry += entry[LENGTH]) {
    const Int with_room = (scratch_floats - entry[SHARED_FLOATS]) / most(1, entry[OWN_FLOATS]);
    if (!entry[THREADS]) entry[THREADS] = entry[OWN_FLOATS] ? least(library->thread_count, with_room) : library->thread_count;
  }
  library->is_sized = 1;
  return OK;
}

static Int element_of(const Check *check, const void *values, Int i) {
  switch (check->element_bytes) {
    case 1: return check->is_signed ? (Int)((const int8_t *)values)[i] : (Int)((const uint8_t *)values)[i];
    case 2: return check->is_signed ? (Int)((const int16_t *)values)[i] : (Int)((const uint16_t *)values)[i];
    case 4: return check->is_signed ? (Int)((const int32_t *)values)[i] : (Int)((const uint32_t *)values)[i];
    default: return ((const Int *)values)[i];
  }
}

static int check_values(Library *library, Checks checks) {
  EACH(check, checks) {
    const void *values = (const void *)value_of(library, check->place);
    const Int low = value_of(library, check->low), high = value_of(library, check->high);
    for (Int i = 0, count = value_of(library, check->count); i < count; i++) {
      const Int x = element_of(check, values, i);
      if ((x >= low && x < high) || (check->ignores && x == check->ignored)) continue;
      if (!check->ending) return FAIL(library, BAD_DATA, "%s", check->text);
      const char *pattern = "%s%d at element %d, out of the range %d to %d%s";
      return FAIL(library, BAD_DATA, pattern, check->text, x, i, low, high - 1, check->ending);
    }
  }
  return OK;
}

static int check_rates(Library *library) {
  EACH(rate, model.rates) {
    const void *place = memory_at(library, rate->span.offset);
    const double value = rate->span.bytes == sizeof(float) ? *(const float *)place : *(const double *)place;
    if (!(value >= 0 && value <= __FLT_MAX__)) return FAIL(library, BAD_ARGUMENT, "%s", rate->text);
  }
  return OK;
}

// The inputs that are arguments come first.
static int copy_inputs(Library *library, const void *const *arguments) {
  EACH(input, library->plan->inputs) {
    const void *from = input->setting ? memory_at(library, input->setting) : *arguments++;
    const Int bytes = value_of(library, input->bytes);
    if (!from && bytes) return FAIL(library, BAD_ARGUMENT, "the input '%s' is a null pointer", input->name);
    if (bytes) __builtin_memcpy((void *)value_of(library, input->place), from, bytes);
  }
  return OK;
}

static int run_calls(const Library *library, Int first, Int end) {
  return library->plan->kernels->run_team(&library->threads, (const Int *)memory_at(library, model.table), first, end);
}

static void move_early_writes(const Library *library, int is_back) {
  char *backup = memory_at(library, model.backup);
  EACH(span, library->plan->early_writes) {
    char *variable = memory_at(library, span->offset);
    __builtin_memcpy(is_back ? variable : backup, is_back ? backup : variable, span->bytes);
    backup += span->bytes;
  }
}

// A kernel takes 0 for an index that is out of range, so the first check that fails names the cause.
static int check_early(Library *library, const void *const *inputs) {
  const Int *table = (const Int *)memory_at(library, model.table);
  move_early_writes(library, 0);
  EACH(call, library->plan->early_calls) run_calls(library, *call, *call + table[*call + LENGTH]);
  const int error = check_values(library, library->plan->early_checks);
  move_early_writes(library, 1);
  return error || !library->plan->early_calls.count ? error : copy_inputs(library, inputs);  // a call may overwrite one
}

static int run_model(Library *library, const Int *sizes, const void *const *inputs, void *const *outputs) {
  const Plan *plan = library->plan;
  if (library->is_torn) return FAIL(library, BAD_STATE, "an earlier run left the state half updated: reset or restore it");
  int error = take_sizes(library, sizes);
  if (!error) error = check_rates(library);
  if (!error) error = copy_inputs(library, inputs);
  if (!error) error = check_values(library, plan->input_checks);
  if (!error) error = check_early(library, inputs);
  if (error) return error;
  if (run_calls(library, 1, 1 + plan->entries.count)) {  // the checks leave no known way to come here
    library->is_torn = model.variables.count > 0;
    return FAIL(library, BAD_DATA, "an index is out of range");
  }
  if ((error = check_values(library, plan->late_checks))) return error;  // the kernels have then kept the old state
  EACH(output, plan->outputs) {
    void *to = *outputs++;
    if (to) __builtin_memcpy(to, (const void *)value_of(library, output->place), value_of(library, output->bytes));
  }
  library->steps++;
  return OK;
}

static int start_over(Library *library) {
  take_first_values(library, model.variables);
  library->steps = library->is_torn = 0;
  return OK;
}

static inline int keep_setting(Library *library, Span span, const void *value) {
  if (!value) return FAIL(library, BAD_ARGUMENT, "the value is a null pointer");
  __builtin_memcpy(memory_at(library, span.offset), value, span.bytes);
  return OK;
}

// The public functions, which ${name}.h describes.

Library *${name}_open_in(void *memory, uint64_t memory_bytes, const void *weights, uint64_t weights_bytes, const char **error) {
  Library *library = 0;
  const char *problem = ${name}_core_lay_out(memory, memory_bytes, &library);
  if (!problem) problem = ${name}_core_take_weights(library, weights, weights_bytes);
  if (error) *error = problem ? problem : "";
  return problem ? 0 : library;
}

const char *${name}_error(const Library *library) { return library ? library->error : "the library is not open"; }

int ${name}_reset(Library *library) { RETURN_ALONE(library, start_over(library)) }

void ${name}_close(Library *library) {
  if (library && library->close) library->close(library);
}
