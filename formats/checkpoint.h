/* Every source opens as one checkpoint: a config, side files and logical tensors under Hugging
 * Face's names. Formats differ only in the reader that fills it in. */
#pragma once

#include "base/observer.h"
#include "formats/side_files/side_files.h"
#include "formats/tensor.h"

struct rq_checkpoint {
    rq_arena arena; /* holds everything here but the config */
    const char *path;
    const char *format;
    const char *name;      /* the model's, with no path in it */
    const char *directory; /* that holds it */
    rq_names side_files;
    rq_side_source generated; /* of the side files, where they are not in the directory */
    cJSON *config;            /* NULL if there is none */
    rq_tensor *tensors;       /* by name, with numbers in numeric order */
    size_t tensor_count;
    rq_tensor *stored; /* those that also answer, as they are stored, to another name; unsorted */
    size_t stored_count;
    rq_names adapters;   /* the files of the adapters' weights that are merged into it */
    const char *warning; /* NULL, or a choice among its files that the user should hear of */
};

static inline rq_side_source rq_checkpoint_sides(const rq_checkpoint *checkpoint) {
    return checkpoint->generated.generate ? checkpoint->generated
                                          : (rq_side_source){.path = checkpoint->directory};
}

/* Opening has no observer, so each job passes on what it found. */
void rq_checkpoint_warn(const rq_checkpoint *checkpoint, const rq_observer *observer);

uint64_t rq_checkpoint_bytes(const rq_checkpoint *checkpoint);
uint64_t rq_checkpoint_parameters(const rq_checkpoint *checkpoint);

/* By its logical name alone, where rq_checkpoint_find also knows the stored ones. */
const rq_tensor *rq_checkpoint_find_logical(const rq_checkpoint *checkpoint, const char *name);

/* By its family's names, or by Llama's where it has none. The second is for a module outside the
 * layers. */
const rq_tensor *rq_checkpoint_find_at(const rq_checkpoint *checkpoint, rq_address address);
const rq_tensor *rq_checkpoint_find_weight(const rq_checkpoint *checkpoint, rq_module module);

/* By its logical name, but where the config ties the embedding and the head and only one of
 * them is stored, that one answers to both names. */
const rq_tensor *rq_checkpoint_find_tied(const rq_checkpoint *checkpoint, const char *name);

/* By its logical name, with or without the prefix that a model with a head has, and the bare one
 * lacks. */
const rq_tensor *rq_checkpoint_find_any_prefix(const rq_checkpoint *checkpoint, const char *name);

/* The tensor whose name has `ending` in place of this one's `own_ending`, or NULL. */
const rq_tensor *rq_checkpoint_sibling(const rq_checkpoint *checkpoint, const rq_tensor *tensor,
                                       const char *own_ending, const char *ending);

/* For readers of a directory that a file marks as theirs. The checkpoint's `path` is the directory
 * or a file in it that matches `own_files`. If the mark is there, this sets the checkpoint's
 * `directory` and gives the mark's path, and else NULL. */
bool rq_checkpoint_locate(rq_checkpoint *checkpoint, const char *const *own_files, const char *mark,
                          const char **mark_path, rq_error *error);

/* For readers: each adds its tensors, then sorts them, which refuses a repeated name. */
bool rq_checkpoint_add(rq_checkpoint *checkpoint, const rq_tensor *tensor, rq_error *error);
bool rq_checkpoint_add_stored(rq_checkpoint *checkpoint, const rq_tensor *tensor, rq_error *error);
bool rq_checkpoint_sort(rq_checkpoint *checkpoint, rq_error *error);
