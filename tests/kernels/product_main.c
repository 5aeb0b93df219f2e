// Exits with 0 if the check of a microkernel finds no mistake.

int main(void) { return KERNEL(400) != 0; }

#ifdef __aarch64__  // with no C library, which would take a minute to build
void *memset(void *to, int byte, unsigned long count) {
  while (count--) ((volatile char *)to)[count] = byte;
  return to;
}

void _start(void) {
  register long status __asm__("x0") = main();
  __asm__ volatile("mov x8, 93\n svc 0" : : "r"(status));
}
#endif
