// What the custom op does on CUDA: it makes the calls that graphc has prepared, on onnxruntime's stream.

extern int snprintf(char *, Size, const char *, ...);

// The functions of the driver, cuDNN and cuBLAS that graphc calls take only integers and addresses, and return a status.
// Each of those arguments has a register or a stack slot of 64 bits, and spare ones are harmless.
#define EIGHT(a, at) a[at], a[at + 1], a[at + 2], a[at + 3], a[at + 4], a[at + 5], a[at + 6], a[at + 7]
#define EIGHT_TYPES Entry, Entry, Entry, Entry, Entry, Entry, Entry, Entry

typedef struct {
  int (*function)(EIGHT_TYPES, EIGHT_TYPES, EIGHT_TYPES);
  const char *name;
  Entry stream_at;  // the argument that is the stream, or -1
  Entry arguments[24];
} Prepared;

enum { CALLS, LENGTH, CALL_COUNT };  // of an entry

static Pointer run_entries(Pointer context, const void *table, Entry first, Entry end) {
  Entry stream = 0;
  Pointer status = API(GPU_STREAM, Pointer, Entry *)(context, &stream);
  if (status) return status;
  const Entry *entries = table;
  for (const Entry *entry = entries + first; entry < entries + end; entry += entry[LENGTH])
    for (Entry i = 0; i < entry[CALL_COUNT]; i++) {
      Prepared *call = (Prepared *)entry[CALLS] + i;
      Entry *a = call->arguments;
      if (call->stream_at >= 0) a[call->stream_at] = stream;
      const int failure = call->function(EIGHT(a, 0), EIGHT(a, 8), EIGHT(a, 16));
      if (failure) {
        char message[400];
        snprintf(message, sizeof message, "%s gave the status %d", call->name, failure);
        return API(CREATE_STATUS, int, const char *)(FAILED, message);
      }
    }
  return 0;
}
