/* What a recipe comes to for each of a source's tensors. */
#pragma once

#include "convert/recipe.h"

typedef struct rq_choice {
    bool is_stored;
    bool is_open;            /* no rule names it, and a budget may choose for it */
    rq_encoding encoding;    /* the codec is NULL where it is kept */
    rq_encoding kept;        /* what that stores */
    size_t width;            /* which a block must divide */
    const rq_tensor *leader; /* the first of those that must share an encoding, or itself */
} rq_choice;

/* By the source's tensors. It refuses a rule that matches no tensor, and warns of one that changes
 * none. */
rq_choice *rq_choose(const rq_recipe *recipe, const rq_checkpoint *source,
                     const rq_observer *observer, rq_arena *arena, rq_error *error);

/* What `keep` gives in a directory: the tensor's own encoding if that can be held. */
rq_encoding rq_kept_encoding(const rq_tensor *tensor);
