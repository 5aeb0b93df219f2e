
// Writes a checkpoint that Python's `load_checkpoint` reads. It replaces an earlier one only once it is whole.
int ${name}_save($name *, const char *path);

// Goes back to a checkpoint that ${name}_save or Python has written for the same training.
int ${name}_restore($name *, const char *path);

// Counts the runs, with those before the checkpoint that was restored.
int64_t ${name}_steps(const $name *);
