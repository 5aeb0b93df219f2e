// Finds out which instructions this CPU has, and which of those the operating system allows.

enum { $instruction_bits };

#define HAS_ALL(word, bits) (((word) & (bits)) == (bits))

#ifdef __x86_64__
typedef struct {
  unsigned a, b, c, d;
} Leaf;

static Leaf cpuid(unsigned leaf, unsigned subleaf) {
  Leaf found;
  __asm__ volatile("cpuid" : "=a"(found.a), "=b"(found.b), "=c"(found.c), "=d"(found.d) : "a"(leaf), "c"(subleaf));
  return found;
}

// Linux gives a process the matrix unit's registers only on request: arch_prctl(ARCH_REQ_XCOMP_PERM, 18).
static int may_use_matrix_unit(void) {
  Int failure = 1;
#ifdef __linux__
  __asm__ volatile("syscall" : "=a"(failure) : "a"(158LL), "D"(0x1023LL), "S"(18LL) : "rcx", "r11", "memory");
#endif
  return !failure;
}

static int has_instructions(int wanted) {
  const Leaf none = {0}, basic = cpuid(1, 0), extended = cpuid(0, 0).a >= 7 ? cpuid(7, 0) : none;
  const Leaf further = extended.a >= 1 ? cpuid(7, 1) : none;
  if (!HAS_ALL(basic.c, 1u << 20 | 1u << 23)) return 0;  // SSE 4.2 and POPCNT
  unsigned saved = 0, unused;                            // the kinds of registers that the system saves
  if (basic.c >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  int found = 0;
  // FMA, MOVBE and F16C; BMI1, AVX2 and BMI2.
  if (HAS_ALL(saved, 0x6) && HAS_ALL(basic.c, 1u << 12 | 1u << 22 | 1u << 29) && HAS_ALL(extended.b, 0x128))
    found |= AVX2 | (further.a >> 4 & 1) * AVX_VNNI;
  // AVX-512's F, DQ, BW and VL.
  if (found && HAS_ALL(saved, 0xe0) && HAS_ALL(extended.b, 0xc0030000))
    found |= AVX512 | (extended.c >> 11 & 1) * AVX512_VNNI | (further.a >> 5 & 1) * AVX512_BF16;
  if (wanted & (AMX_INT8 | AMX_BF16) && HAS_ALL(saved, 0x60000) && may_use_matrix_unit())
    found |= (extended.d >> 25 & 1) * AMX_INT8 | (extended.d >> 22 & 1) * AMX_BF16;
  return HAS_ALL(found, wanted);
}
#else
static int has_instructions(int wanted) {
  if (wanted == NEON) return 1;
#if defined(__APPLE__)
  extern int sysctlbyname(const char *, void *, Size *, void *, Size);
  int has_bf16 = 0;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bf16, &(Size){sizeof has_bf16}, 0, 0);
  const int found = NEON | DOTPROD | (has_bf16 ? BF16 : 0);
#elif defined(_WIN32)
  extern int IsProcessorFeaturePresent(unsigned long);
  const int found = NEON | (IsProcessorFeaturePresent(43) ? DOTPROD : 0);
#else  // Linux answers for these registers, which only a kernel may read
  uint64_t first, second;
  __asm__("mrs %0, ID_AA64ISAR0_EL1\n mrs %1, ID_AA64ISAR1_EL1" : "=r"(first), "=r"(second));
  const int found = NEON | (first >> 44 & 15 ? DOTPROD : 0) | (second >> 44 & 15 ? BF16 : 0);
#endif
  return HAS_ALL(found, wanted);
}
#endif
