#include "base/name_list.h"

#include <stdlib.h>
#include <string.h>

bool rq_names_add(rq_names *list, rq_arena *arena, const char *name, rq_error *error) {
    const char **names = rq_arena_grow(arena, list->names, list->count, sizeof *names, error);
    if (!names)
        return false;
    list->names = names;
    names[list->count] = rq_arena_strdup(arena, name, error);
    if (!names[list->count])
        return false;
    list->count++;
    return true;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char *rq_names_sort(rq_names *list) {
    if (!list->count)
        return NULL;
    qsort(list->names, list->count, sizeof *list->names, compare_names);
    const char *repeat = NULL;
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++)
        if (strcmp(list->names[i], list->names[kept - 1]) != 0)
            list->names[kept++] = list->names[i];
        else if (!repeat)
            repeat = list->names[i];
    list->count = kept;
    return repeat;
}

bool rq_names_contain(const rq_names *list, const char *name) {
    return list->count && bsearch(&name, list->names, list->count, sizeof name, compare_names);
}
