// Where the elements of one product in a stack lie. An operand with no step serves all of them.
struct Matrices {
  unsigned number, depth = $depth;

  __device__ Matrices(unsigned number) : number(number) {}
  __device__ int left(unsigned row, unsigned k) const { return number * $left_step + ($left_along_k ? row * $depth + k : k * $rows + row); }
  __device__ int right(unsigned column, unsigned k) const { return number * $right_step + ($right_along_k ? column * $depth + k : k * $columns + column); }
  __device__ int result(unsigned row) const { return (number * $rows + row) * $columns; }
};
