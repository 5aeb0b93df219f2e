// These settings stand here so that the file needs no flags. No sum and product may be contracted: a formula must
// round alike in every kernel that computes it.

#ifndef __${architecture}__
#error "these kernels are for $architecture"
#endif
#ifdef __FAST_MATH__
#error "these kernels need exact arithmetic: leave out -ffast-math"
#endif

#define WIDTH $width
#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#pragma STDC FP_CONTRACT OFF
#ifdef __x86_64__
#pragma clang attribute push(__attribute__((target("$features"))), apply_to = function)
$macros#endif
#else
#pragma GCC optimize("fp-contract=off")
#ifdef __x86_64__
#pragma GCC target("$features")
#elif $has_extensions  // which its assembler takes only from this version on
#pragma GCC target("arch=armv8.2-a")
#endif
#endif
