/* OpenBLAS, apart from its algebra, which base/dense.h has. */
#pragma once

/* Its pthread build starts threads as it loads, which spin for longer than many jobs take. This is
 * for the start of a program, before anything can have called OpenBLAS. */
void rq_dismiss_blas_threads(void);
