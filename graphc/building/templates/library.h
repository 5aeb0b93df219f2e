// What the library's core shares with its kernels, and with the part that calls the operating system.

#include <stdint.h>

#ifdef _WIN32
#define HIDDEN
#else
#define HIDDEN __attribute__((visibility("hidden")))
#endif
#define LIST(Item) struct { const Item *items; Int count; }
#define EACH(item, list) for (__auto_type item = (list).items; item && item < (list).items + (list).count; item++)

enum { $error_numbers };
enum { ERROR_BYTES = 640, PIECE_BYTES = 1 << 20 };
enum { POOL_OFFSET = 2048, POOL_BYTES = 6144 };  // where the threads' handles lie in a library's memory

// The code for one set of the CPU's instructions.
typedef struct {
  int (*run_team)(const Threads *threads, const Int *table, Int first, Int end);
  uint64_t (*checksum)(const char *weights, Int start, Int end);
  void (*const *functions)(void);
} Kernels;

typedef struct Plan Plan;

// An open library. It lies at the start of its own memory.
typedef struct Library {
  const Plan *plan;
  const char *weights;
  Int memory_bytes, steps, thread_count;
  Threads threads;
  // These are null where the caller has given the weights and the memory, and has started no threads.
  void (*forget)(const char *start, Int bytes);  // drops pages of the weights until they are read again
  void (*close)(struct Library *library);
  int is_busy, is_sized, is_torn, owns_memory;
  char error[ERROR_BYTES];
} Library;
_Static_assert(sizeof(Library) <= POOL_OFFSET, "the pool would lie on the library");

// Each of these two returns what is wrong, or null.
HIDDEN const char *${name}_core_lay_out(void *memory, Int bytes, Library **library);
HIDDEN const char *${name}_core_take_weights(Library *library, const char *weights, Int bytes);
// Takes the part of the weights that no run reads out of the process's memory.
HIDDEN void ${name}_core_forget_first_values(const Library *library);
// Copies bytes of the weights, or zeros if `offset` is 0, and leaves none of the file's pages in memory.
HIDDEN void ${name}_core_copy_weights(const Library *library, char *to, Int offset, Int bytes);
// Writes a text in which %s stands for a string and %d for an Int, as far as it fits, and returns its length.
HIDDEN Int ${name}_core_format(char *text, Int room, const char *format, ...);

#define format ${name}_core_format
#define FAIL(library, number, ...) (format((library)->error, ERROR_BYTES, __VA_ARGS__), number)
// The body of a public function, which no other call on the same library may overlap.
#define RETURN_ALONE(library, call)                                 \
  if (!(library)) return BAD_ARGUMENT;                              \
  if (ATOMIC(exchange_n, &(library)->is_busy, 1)) return BUSY;      \
  const int result = (call);                                        \
  ATOMIC(store_n, &(library)->is_busy, 0);                          \
  return result;
