#pragma once

#include "model/families/others/traits.h"

typedef struct rq_traits_row {
    const char *const *model_types; /* patterns */
    rq_traits traits;
} rq_traits_row;

/* Ends with a row of zeros. Where two rows state one trait of a family, the first wins. */
extern const rq_traits_row rq_traits_table[];
