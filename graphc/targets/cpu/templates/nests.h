// What the kernels of loop nests share.

#define NEST_TASK_ELEMENTS (1 << 15)
// No round of the loop reads what another writes, though the result may lie on an operand.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// A nest's task finds this behind the call that it is given.
typedef struct {
  Call call;
  const Int *sizes;  // and then the nest's other numbers
  Int elements, tasks;
} Loops;

// Runs the nests whose count lies at `numbers`, followed by `length` numbers for each. It returns where they end.
INLINE const Int *run_nests(const Call *call, Task *task, const Int *numbers, Int rank, Int length, int is_ordered) {
  for (Int count = *numbers++; count--; numbers += length) {
    Loops loops = {*call, numbers, 1};
    for (Int axis = 0; axis < rank; axis++) loops.elements *= numbers[axis];
    loops.tasks = is_ordered ? 1 : ceil_div(loops.elements, NEST_TASK_ELEMENTS);
    if (loops.elements) call->runtime->run(&loops.call, task, loops.tasks);
  }
  return numbers;
}

// An index may count from the end. One that is out of range fails the run, and is taken as 0 meanwhile.
INLINE Int checked_index(const Call *call, Int index, Int size) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  call->runtime->refuse_index(call);
  return 0;
}
