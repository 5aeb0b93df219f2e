namespace KERNEL_parts {

enum { LANES = $lanes };

struct Call {
  double *scratch;
  char *arguments[$arguments];  // the addresses of the operands and the results, and then the open sizes
};

$source
}
