// The types of the tables that describe a model.

// A number, or an address, that is known once the library is open and a run has its sizes.
typedef struct {
  Int value;
  enum { NUMBER, FORMULA, KERNEL, IN_MEMORY, IN_WEIGHTS } kind;
} Word;

// An open size, and what the sizes of a run must keep.
typedef struct {
  const char *name;
  Int bound;
} OpenSize;

typedef struct {
  Word left, right;
  int is_equation;  // or else left <= right
  const char *text;
} Rule;

// An input or an output. An input that has a default is read from the offset `setting` in the memory.
typedef struct {
  const char *name;
  Word place, bytes;
  Int setting;
} Port;

// Integers that must lie from `low` up to `high`, or be `ignored`. The error says which does not, if there is an ending.
typedef struct {
  Word place, count, low, high;
  int element_bytes, is_signed, ignores;
  Int ignored;
  const char *text, *ending;
} Check;

typedef struct {
  Int offset, bytes;  // in the memory
} Span;

typedef struct {
  Span span;
  Int stored;  // the offset in the weights, or 0 for zeros
} FirstValue;

typedef struct {
  Span span;  // of a float or a double
  const char *text;
} Rate;

typedef int CountMistakes(int products);
typedef CountMistakes *const Proof;  // of a microkernel that has run on no real hardware
typedef LIST(Check) Checks;
typedef LIST(FirstValue) FirstValues;

// How the model runs with one set of instructions.
struct Plan {
  const Kernels *kernels;
  int instructions;
  LIST(Proof) proofs;
  LIST(Word) entries;  // the table of calls, after its first word. THREADS is 1 or else 0, for as many as there are
  LIST(Rule) rules;
  LIST(Port) inputs, outputs;
  // Where a check needs only the inputs and counters, its calls run once beforehand. What those write is then undone.
  LIST(Int) early_calls;
  LIST(Span) early_writes;
  Checks input_checks, early_checks, late_checks;
};

typedef struct {
  LIST(Plan) plans;  // the fastest first
  const char *lacking_instructions;
  LIST(OpenSize) sizes;
  FirstValues variables, settings;
  LIST(Rate) rates;
  // Offsets in the memory. The formulas' values start with the open sizes, and the scratch takes all that is left.
  Int table, backup, formulas, scratch, least_memory_bytes;
  const char *weights_head;
  Int weights_bytes, constant_bytes;  // the constants come first, and only they are read in a run
  uint64_t weights_checksum;
} Model;

static inline Int least(Int a, Int b) { return a < b ? a : b; }
static inline Int most(Int a, Int b) { return a > b ? a : b; }
static inline Int floor_divide(Int a, Int b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
