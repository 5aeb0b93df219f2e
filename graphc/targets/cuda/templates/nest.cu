// Loops around one statement. A thread takes single elements, a whole grid apart.
INLINE void nest$number(const Call *call, const Int *sizes) {
  const Int *numbers = sizes + $rank;
  unsigned elements = 1;
  UNROLLED for (int axis = 0; axis < $rank; axis++) elements *= sizes[axis];
$constants
  ROLLED for (unsigned done = blockIdx.x * THREADS + threadIdx.x; done < elements; done += gridDim.x * THREADS) {
    int place[$rank], rest = done;
    UNROLLED for (int axis = $rank - 1; axis > 0; axis--) {
      const unsigned size = sizes[axis];
      place[axis] = rest % size, rest /= size;
    }
    place[0] = rest;
$row
    {
      const int k = 0;
$element
    }
  }
}
