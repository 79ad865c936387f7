/* What the steps of a merge share. */
#pragma once

#include "formats/adapter/adapter.h"
#include "formats/adapter/parameters.h"

typedef struct rq_merging {
    rq_checkpoint *base;
    rq_adapter adapter;
    rq_arena arena; /* lasts as long as the merge */
    bool *used;     /* by the adapter's tensor */

    /* The token embedding and the head, as two tensors even where they are tied; see head.c. Either
     * may be NULL. */
    rq_tensor *embedding, *head;
    bool tied;
    const char *added; /* the name of the one of them that the base did not store */
    bool head_or_embedding_changed;
    size_t vocabulary; /* the base's; zero if it does not say */

    /* For the config. */
    bool untied;
    size_t new_vocabulary; /* zero where it stays */
} rq_merging;

/* The steps, in their order. */
bool rq_separate_head(rq_merging *work, rq_error *error);      /* head.c */
bool rq_take_saved_tensors(rq_merging *work, rq_error *error); /* saved.c */
bool rq_add_lora_updates(rq_merging *work, rq_error *error);   /* lora.c */
bool rq_settle_head(rq_merging *work, rq_error *error);        /* head.c */
bool rq_overlay_side_files(rq_merging *work, rq_error *error); /* sides.c */

/* head.c: is told of each tensor that the adapter changes. */
bool rq_note_change(rq_merging *work, const rq_tensor *tensor, rq_error *error);

/* merge.c: finds the parameter that the adapter's tensor `user` is for, or refuses that. */
bool rq_require_parameter(rq_merging *work, rq_parameter *parameter, const char *name,
                          const rq_tensor *user, rq_arena *arena, rq_error *error);
