// Saves and restores a step's checkpoint. That is a safetensors file, laid out as graphc writes it in Python.

enum { DIGEST_BYTES = 65, PATH_BYTES = 4200 };

typedef struct {
  const char *key;
  Int key_bytes;
  const char *entry;  // the start of its JSON in the file's header, up to its offsets
  Int bytes;
  // A frozen tensor is compiled in. A foreign one belongs to steps of another precision, and is passed over.
  enum { VARIABLE, FROZEN, FOREIGN } role;
  int is_optional;
  Int offset, stored;  // of a variable in the memory; of its first value in the weights, or 0 for zeros
  int float_bytes;
  uint64_t infinity;  // the bits that are all set in a float that is not finite. It is 0 if the tensor may hold such
} Tensor;

// They are sorted by key.
static const LIST(Tensor) tensors = $tensors;

// The header starts with the record, which is JSON inside a JSON string.
static const char BEFORE_RECORD[] = $before_record;
static const char RECORD[] = "{\\\"format\\\": $format, \\\"model\\\": ", MODEL[] = $model, NOTES[] = $notes;

static Int piece_of(Int bytes, Int done) { return bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES; }

// Saving.

// It counts what is written, and also hashes it or writes it to a file if it has one.
typedef struct {
  File *file;
  Hash *hash;
  Int bytes;
  int has_failed;
} Writer;

static void put(Writer *writer, const char *from, Int bytes) {
  if (writer->hash) add_to_hash(writer->hash, from, bytes);
  if (writer->file && !writer->has_failed) writer->has_failed = !write_file(*writer->file, from, bytes);
  writer->bytes += bytes;
}

static void put_text(Writer *writer, const char *text) { put(writer, text, strlen(text)); }

static void put_header(Writer *writer, Int steps, const char *digest) {
  char text[256], progress[DIGEST_BYTES];
  Hash hash = NEW_HASH;
  add_to_hash(&hash, text, format(text, sizeof text, "[%d, null]", steps));
  finish_hash(&hash, progress);
  put_text(writer, BEFORE_RECORD), put_text(writer, RECORD), put_text(writer, MODEL);
  const char *middle = ", \\\"steps\\\": %d, \\\"position\\\": null, \\\"sha256\\\": \\\"%s\\\", \\\"notes\\\": ";
  put(writer, text, format(text, sizeof text, middle, steps, digest));
  put_text(writer, NOTES);
  put(writer, text, format(text, sizeof text, ", \\\"progress_sha256\\\": \\\"%s\\\"}\"}", progress));
  Int end = 0;
  EACH(tensor, tensors) {
    if (tensor->role == FOREIGN) continue;
    put_text(writer, tensor->entry);
    put(writer, text, format(text, sizeof text, "%d, %d]}", end, end + tensor->bytes));
    end += tensor->bytes;
  }
  put_text(writer, "}");
  while (writer->bytes % 8) put_text(writer, " ");
}

static void put_tensors(Writer *writer, const Library *library) {
  EACH(tensor, tensors) {
    if (tensor->role == FOREIGN) continue;
    if (writer->hash) put(writer, tensor->key, tensor->key_bytes);
    const char *start = tensor->role == FROZEN ? library->weights + tensor->stored : (const char *)library + tensor->offset;
    for (Int done = 0; done < tensor->bytes; done += PIECE_BYTES) {
      put(writer, start + done, piece_of(tensor->bytes, done));
      if (tensor->role == FROZEN) ${name}_core_forget_first_values(library);
    }
  }
}

static const Tensor *first_not_finite(const Library *library) {
  EACH(tensor, tensors)
    for (Int at = 0; tensor->infinity && at < tensor->bytes; at += tensor->float_bytes) {
      const void *x = (const char *)library + tensor->offset + at;
      const uint64_t bits =
          tensor->float_bytes == 2 ? *(const uint16_t *)x : tensor->float_bytes == 4 ? *(const uint32_t *)x : *(const uint64_t *)x;
      if ((bits & tensor->infinity) == tensor->infinity) return tensor;
    }
  return 0;
}

static int is_safetensors(const char *start, Int bytes) { return bytes > 8 && !memcmp(start + 4, "\0\0\0\0{", 5); }

static int check_target(Library *library, const char *path) {
  Int bytes;
  const char *old = map_file(path, &bytes);
  if (!old) return was_missing() ? OK : FAIL(library, BAD_FILE, "cannot write %s: %s", path, system_problem());
  const int may_go = !bytes || is_safetensors(old, bytes);
  unmap_file(old, bytes);
  return may_go ? OK : FAIL(library, BAD_FILE, "writing a checkpoint to %s would overwrite a file of another format", path);
}

// The file replaces an earlier one only once it is whole and on disk.
static int write_checkpoint(Library *library, const char *path) {
  if (!path) return FAIL(library, BAD_ARGUMENT, "the path is a null pointer");
  if (library->is_torn) return FAIL(library, BAD_STATE, "the state is half updated, so %s was not written", path);
  const Tensor *broken = first_not_finite(library);
  if (broken)
    return FAIL(library, BAD_STATE, "'%s' is not finite after step %d, so %s was not written", broken->key, library->steps, path);
  const int error = check_target(library, path);
  if (error) return error;
  char digest[DIGEST_BYTES], temporary[PATH_BYTES];
  Hash hash = NEW_HASH;
  Writer hashing = {.hash = &hash}, counting = {0};
  put_tensors(&hashing, library);
  finish_hash(&hash, digest);
  put_header(&counting, library->steps, digest);
  if (format(temporary, PATH_BYTES, "%s.%d.%d.tmp", path, process_number(), (Int)library) == PATH_BYTES - 1)
    return FAIL(library, BAD_FILE, "the path is too long: %s", path);
  File file;
  if (!create_file(temporary, &file)) return FAIL(library, BAD_FILE, "cannot write %s: %s", path, system_problem());
  Writer writing = {.file = &file};
  put(&writing, (const char *)&counting.bytes, 8);
  put_header(&writing, library->steps, digest);
  put_tensors(&writing, library);
  const char *problem = writing.has_failed || !sync_file(file) ? system_problem() : 0;
  if (!close_file(file) && !problem) problem = system_problem();
  if (!problem && !rename_file(temporary, path)) problem = system_problem();
  if (!problem) return OK;
  remove_file(temporary);
  return FAIL(library, BAD_FILE, "cannot write %s: %s", path, problem);
}

// Restoring.

typedef struct {
  const char *at, *end;
  int is_in_record;  // where a backslash stands before each quote and backslash
  Hash *hash;        // which takes all that is read, if there is one
} Reader;

// Returns 0 at the end.
static char next(Reader *reader) {
  if (reader->is_in_record && reader->at < reader->end && *reader->at == '\\') reader->at++;
  if (reader->at == reader->end) return 0;
  if (reader->hash) add_to_hash(reader->hash, reader->at, 1);
  return *reader->at++;
}

static char peek(Reader reader) { return reader.hash = 0, next(&reader); }

// Reads past the text, if that comes next.
static int takes(Reader *reader, const char *text) {
  Reader ahead = *reader;
  ahead.hash = 0;
  for (const char *c = text; *c; c++)
    if (next(&ahead) != *c) return 0;
  while (*text++) next(reader);
  return 1;
}

static int takes_number(Reader *reader, Int *number) {
  int digits = 0;
  for (*number = 0; digits < 18 && peek(*reader) >= '0' && peek(*reader) <= '9'; digits++) *number = *number * 10 + next(reader) - '0';
  return digits;
}

static int takes_value(Reader *reader) {
  Int depth = 0;
  for (char c, is_in_string = 0; (c = peek(*reader));) {
    if (!is_in_string && !depth && (c == ',' || c == '}')) return 1;
    next(reader);
    if (c == '"') is_in_string = !is_in_string;
    else if (is_in_string && c == '\\') next(reader);
    else if (!is_in_string) depth += (c == '{' || c == '[') - (c == '}' || c == ']');
  }
  return 0;
}

static int takes_digest(Reader *reader, char *digest) {
  for (int i = 0; i < DIGEST_BYTES - 1; i++) digest[i] = next(reader);
  digest[DIGEST_BYTES - 1] = 0;
  return takes(reader, "\"");
}

// Reads the record, and says whether it is whole. Its notes and the checksum of its steps and position are optional.
static int takes_record(Reader *reader, Int *steps, char *digest) {
  char found[DIGEST_BYTES], stated[DIGEST_BYTES], text[32];
  Hash progress = NEW_HASH;
  if (!takes_value(reader) || !takes(reader, ", \"steps\": ") || !takes_number(reader, steps)) return 0;
  if (!takes(reader, ", \"position\": ")) return 0;
  add_to_hash(&progress, text, format(text, sizeof text, "[%d, ", *steps));
  reader->hash = &progress;
  takes_value(reader);
  reader->hash = 0;
  add_to_hash(&progress, "]", 1);
  finish_hash(&progress, found);
  if (!takes(reader, ", \"sha256\": \"") || !takes_digest(reader, digest)) return 0;
  if (takes(reader, ", \"notes\": ")) takes_value(reader);
  if (takes(reader, ", \"progress_sha256\": \"") && (!takes_digest(reader, stated) || strcmp(stated, found))) return 0;
  return takes(reader, "}");
}

// Goes through the file's tensors. The first pass checks and hashes them, and the second, with no hash, takes them.
static int go_through(Library *library, const char *path, Reader header, const char *end, Hash *hash) {
  const char *const data = header.end;
  Int taken = 0;
  EACH(tensor, tensors) {
    char *variable = (char *)library + tensor->offset;
    if (!takes(&header, tensor->entry)) {
      if (!tensor->is_optional) return FAIL(library, BAD_FILE, "%s does not fit this training, at '%s'", path, tensor->key);
      if (!hash && tensor->role == VARIABLE) ${name}_core_copy_weights(library, variable, tensor->stored, tensor->bytes);
      continue;
    }
    char offsets[64];
    format(offsets, sizeof offsets, "%d, %d]}", taken, taken + tensor->bytes);
    if (!takes(&header, offsets) || tensor->bytes > end - data - taken)
      return FAIL(library, BAD_FILE, "%s is damaged: '%s' is not where it belongs", path, tensor->key);
    if (hash) add_to_hash(hash, tensor->key, tensor->key_bytes);
    for (Int done = 0; done < tensor->bytes; done += PIECE_BYTES) {
      const char *from = data + taken + done;
      const Int count = piece_of(tensor->bytes, done);
      if (hash) add_to_hash(hash, from, count);
      else if (tensor->role == VARIABLE) memcpy(variable + done, from, count);
      if (hash && tensor->role == FROZEN) {
        const int differs = memcmp(from, library->weights + tensor->stored + done, count);
        ${name}_core_forget_first_values(library);
        if (differs) return FAIL(library, BAD_FILE, "%s has another '%s' than is frozen in this library", path, tensor->key);
      }
      forget_pages(data, end - data);
    }
    taken += tensor->bytes;
  }
  if (!takes(&header, "}")) return FAIL(library, BAD_FILE, "%s does not fit this training: it has further tensors", path);
  while (takes(&header, " ")) {}
  const int is_at_end = header.at == header.end && taken == end - data;
  return is_at_end ? OK : FAIL(library, BAD_FILE, "%s is damaged: it goes on after its last tensor", path);
}

static int take_checkpoint(Library *library, const char *path, const char *start, Int bytes) {
  const Int header_bytes = is_safetensors(start, bytes) ? *(const Int *)start : 0;
  if (header_bytes > bytes - 8 && header_bytes) return FAIL(library, BAD_FILE, "%s is damaged: it ends too soon", path);
  Reader header = {start + (header_bytes ? 8 : 0), start + (header_bytes ? 8 + header_bytes : 0)};
  if (!takes(&header, BEFORE_RECORD)) return FAIL(library, BAD_FILE, "%s is not a checkpoint as graphc writes it", path);
  if (!takes(&header, RECORD)) return FAIL(library, BAD_FILE, "%s has a format that this library does not know", path);
  char stated[DIGEST_BYTES], found[DIGEST_BYTES];
  Int steps;
  header.is_in_record = 1;
  const int is_whole = takes_record(&header, &steps, stated);
  header.is_in_record = 0;
  if (!is_whole || !takes(&header, "\"}")) return FAIL(library, BAD_FILE, "%s is damaged: its record is not whole", path);
  Hash hash = NEW_HASH;
  const int error = go_through(library, path, header, start + bytes, &hash);
  if (error) return error;
  finish_hash(&hash, found);
  if (strcmp(stated, found)) return FAIL(library, BAD_FILE, "%s is damaged: its checksum does not match", path);
  library->is_torn = go_through(library, path, header, start + bytes, 0) != OK;  // if the file has changed meanwhile
  library->steps = steps;
  return library->is_torn ? BAD_FILE : OK;
}

static int read_checkpoint(Library *library, const char *path) {
  if (!path) return FAIL(library, BAD_ARGUMENT, "the path is a null pointer");
  Int bytes;
  const char *start = map_file(path, &bytes);
  if (!start) return FAIL(library, BAD_FILE, "cannot read %s: %s", path, system_problem());
  const int error = take_checkpoint(library, path, start, bytes);
  unmap_file(start, bytes);
  return error;
}

// The public functions, which ${name}.h describes.

int ${name}_save(Library *library, const char *path) { RETURN_ALONE(library, write_checkpoint(library, path)) }

int ${name}_restore(Library *library, const char *path) { RETURN_ALONE(library, read_checkpoint(library, path)) }

int64_t ${name}_steps(const Library *library) { return library ? library->steps : 0; }
