/* For kernels whose sizes are constants wherever they are inlined. */
#pragma once

/* With a sanitizer's checks, the unrolled loops take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define INLINE static __attribute__((noinline, unused))
#define UNROLLED(i, count) for (size_t i = 0; i < (count); i++)
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (size_t i = 0; i < (count); i++)
#endif
