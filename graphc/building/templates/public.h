//
// A function that returns an int returns 0, or else one of the errors below. It has then changed no state, and
// ${name}_error gives the cause in words. Calls on one ${name} must not overlap, but each thread may open its own.

#ifndef ${NAME}_GRAPHC_H
#define ${NAME}_GRAPHC_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The size of ${name}.weights.
#define ${NAME}_WEIGHTS_BYTES INT64_C($weights_bytes)
// The memory that an open library writes: its state, its tensors and its threads' scratch.
#define ${NAME}_MEMORY_BYTES(threads) (INT64_C($memory_bytes) + INT64_C($thread_bytes) * (threads))
// That memory and the weights that stay loaded: all that the library adds to a process, beside its code.
#define ${NAME}_TOTAL_BYTES(threads) (${NAME}_MEMORY_BYTES(threads) + INT64_C($resident_bytes))

// The largest value of each open size, and how many elements each tensor has at those.
$counts
enum {
$errors};

typedef struct $name $name;

// Opens the library with its own memory and threads. It allocates nothing later, and returns NULL on failure.
// The weights are mapped, so nothing may write to their file meanwhile. `threads` counts the caller's, and 0 means
// one for each core.$linked_note
$name *${name}_open(const char *weights_path, int threads);

// Says why this thread's last ${name}_open failed.
const char *${name}_open_error(void);

// Opens the library on one thread, in the caller's memory of at least ${NAME}_MEMORY_BYTES(1), with the contents of
// ${name}.weights at a multiple of 8 bytes, or for speed of 64. Both must last until ${name}_close.
// On failure it returns NULL, and points `*error` at the cause unless `error` is NULL.
$name *${name}_open_in(void *memory, uint64_t memory_bytes, const void *weights, uint64_t weights_bytes, const char **error);

// Changes the number of threads. With less memory than ${NAME}_MEMORY_BYTES(threads), some kernels take fewer.
// No result depends on the number.
int ${name}_use_threads($name *, int threads);

// $run_summary Tensors are in row-major order. An output may be NULL, if it is not wanted.
$arguments
int ${name}_run($parameters);
$further
// Takes the state back to what it was when the library was opened.
int ${name}_reset($name *);

// Says why the last call that failed did so, unless that was ${NAME}_BUSY.
const char *${name}_error(const $name *);

// Ends the threads, and frees what ${name}_open took. It takes NULL too.
void ${name}_close($name *);

#ifdef __cplusplus
}
#endif
#endif
