/* A tensor by the name that a user typed, or else the names nearest to it. */
#include <stdio.h>
#include <string.h>

#include "formats/checkpoint.h"

enum { SUGGESTIONS = 3, LONGEST_COMPARED = 128 };

struct candidate {
    const char *name;
    size_t distance;
};

/* Edits from `typed` to `name`. Leaving off the name's ends is cheap, as people often do. */
static size_t distance_between(const char *typed, const char *name) {
    enum { EDIT = 8, TRIM = 1 };
    const size_t size = strnlen(name, LONGEST_COMPARED), count = strnlen(typed, LONGEST_COMPARED);
    size_t costs[LONGEST_COMPARED + 1];
    for (size_t j = 0; j <= size; j++)
        costs[j] = j * TRIM;
    for (size_t i = 0; i < count; i++) {
        size_t diagonal = costs[0];
        costs[0] += EDIT;
        for (size_t j = 0; j < size; j++) {
            const size_t replaced = diagonal + (typed[i] == name[j] ? 0 : EDIT);
            diagonal = costs[j + 1];
            costs[j + 1] = rq_min(
                replaced, rq_min(diagonal + EDIT, costs[j] + (i + 1 == count ? TRIM : EDIT)));
        }
    }
    return costs[size];
}

static void consider(struct candidate *nearest, const char *typed, const char *name) {
    const struct candidate candidate = {name, distance_between(typed, name)};
    size_t place = SUGGESTIONS;
    for (; place && (!nearest[place - 1].name || nearest[place - 1].distance > candidate.distance);
         place--)
        nearest[place] = nearest[place - 1];
    nearest[place] = candidate;
}

const rq_tensor *rq_checkpoint_find(const rq_checkpoint *checkpoint, const char *name,
                                    rq_error *error) {
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, name);
    for (size_t i = 0; !tensor && i < checkpoint->stored_count; i++)
        if (strcmp(checkpoint->stored[i].name, name) == 0)
            tensor = &checkpoint->stored[i];
    if (tensor || (tensor = rq_checkpoint_find_tied(checkpoint, name)))
        return tensor;
    struct candidate nearest[SUGGESTIONS + 1] = {0};
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        consider(nearest, name, checkpoint->tensors[i].name);
    for (size_t i = 0; i < checkpoint->stored_count; i++)
        if (!rq_checkpoint_find_logical(checkpoint, checkpoint->stored[i].name))
            consider(nearest, name, checkpoint->stored[i].name);

    rq_fail_usage(error, "%.300s: it has no tensor %.150s; the nearest are", checkpoint->path,
                  name);
    for (size_t i = 0; i < SUGGESTIONS && nearest[i].name; i++) {
        const size_t used = strlen(error->message);
        snprintf(error->message + used, sizeof error->message - used, "%s %.150s", i ? "," : "",
                 nearest[i].name);
    }
    return NULL;
}
