ENTRY KERNEL(const Call given) {
  const Call *call = &given;
  const Int i = ((Int)blockIdx.x * THREADS + threadIdx.x) * LANES;
  if (i < $size) elements(call, i, nullptr);
}
