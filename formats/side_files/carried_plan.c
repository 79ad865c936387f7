#include "formats/side_files/carried_plan.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/tree.h"
#include "formats/side_files/carried.h"
#include "model/family.h"

enum { MAX_HOMES = 8, NAMES_IN_A_NOTE = 12 };

/* The model's directory and then, while its weights are links, each that they lead through. */
struct homes {
    const char *paths[MAX_HOMES];
    size_t count;
};

static bool find_homes(struct homes *homes, const rq_checkpoint *checkpoint, const char *directory,
                       rq_arena *arena, rq_error *error) {
    const char *weights = rq_tensor_path(checkpoint->tensors);
    for (homes->count = 0; homes->count < MAX_HOMES;) {
        const char *home = homes->paths[homes->count++] = rq_path_resolve(arena, directory, error);
        char link[PATH_MAX] = {0};
        if (!home || readlink(weights, link, sizeof link - 1) < 0)
            return home;
        const int kept = *link == '/' ? 0 : (int)(rq_path_name(weights) - weights);
        if (!(weights = rq_arena_printf(arena, error, "%.*s%s", kept, weights, link)) ||
            !(directory = rq_path_parent(arena, weights, error)))
            return false;
    }
    return true;
}

/* A snapshot in Hugging Face's cache links to CACHE/models--ORG--NAME/blobs, and those blobs may
 * link on to CACHE/blobs. */
static bool is_in_cache_entry(const char *target, const char *home) {
    const char *entry = strstr(home, "/models--");
    if (!entry)
        return false;
    const size_t cache = (size_t)(entry - home), length = cache + 1 + strcspn(entry + 1, "/");
    return (strncmp(target, home, length) == 0 && target[length] == '/') ||
           (strncmp(target, home, cache) == 0 && rq_starts_with(target + cache, "/blobs/"));
}

/* A directory of links to a model is that model, so a file may also be its namesake there. */
static bool is_at_home(const struct homes *homes, const char *name, const char *target) {
    for (size_t i = 0; i < homes->count; i++) {
        char path[PATH_MAX], resolved[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", homes->paths[i], name);
        if (is_in_cache_entry(target, homes->paths[i]) ||
            (rq_path_is_within(target, homes->paths[i]) && realpath(path, resolved) &&
             strcmp(resolved, target) == 0))
            return true;
    }
    return false;
}

struct planning {
    rq_carried *carried;
    const rq_checkpoint *checkpoint;
    const rq_observer *observer;
    rq_arena *arena;
    rq_names *withheld;
    rq_names weights; /* the files that hold the tensors */
    struct homes homes;
};

static bool leave_out(const struct planning *plan, const char *name, rq_error *error) {
    return rq_names_add(&plan->carried->left_out, plan->arena, name, error);
}

/* The config has been read as the model's own, wherever it lies, and nothing works without it. */
static bool is_model_config(const rq_checkpoint *checkpoint, const char *name) {
    return strcmp(name, "config.json") == 0 && rq_config_architecture(checkpoint->config);
}

static bool withhold(const struct planning *plan, const char *name, rq_error *error) {
    return rq_names_add(plan->withheld, plan->arena, name, error);
}

static bool place(const struct planning *plan, const rq_file_choice *choice, const char *name,
                  rq_error *error) {
    rq_carried *carried = plan->carried;
    rq_side_file file;
    const char *path = rq_path_join(plan->arena, carried->source.path, name, error);
    if (!path || !rq_side_find(&carried->source, name, plan->arena, &file, error))
        return false;
    /* What a generator supplies is its own affair. */
    if (file.stored.path && strcmp(file.stored.path, path) == 0) {
        /* A manifest may list more than we would choose, and code may name the weights. */
        if (!rq_names_contain(&choice->chosen, name) || rq_names_contain(&plan->weights, name))
            return withhold(plan, name, error);
        const char *target = rq_path_resolve(plan->arena, path, error);
        if (!target)
            return false;
        if (!is_at_home(&plan->homes, name, target) && !is_model_config(plan->checkpoint, name)) {
            rq_warn(plan->observer,
                    "%s is left out: it links out of the model's folder, to %s; copy it there if "
                    "it belongs to the model",
                    name, target);
            return leave_out(plan, name, error) && withhold(plan, name, error);
        }
    }
    carried->bytes += file.size;
    return rq_names_add(&carried->names, plan->arena, name, error);
}

static bool list_weights(struct planning *plan, rq_error *error) {
    const rq_checkpoint *checkpoint = plan->checkpoint;
    bool ok = true;
    for (size_t i = 0; ok && i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        if (!i || tensor->parts[0].file != tensor[-1].parts[0].file)
            ok = rq_names_add(&plan->weights, plan->arena, rq_path_name(rq_tensor_path(tensor)),
                              error);
    }
    rq_names_sort(&plan->weights);
    return ok;
}

/* What a reader took the model from is not left out, though it is not copied. */
static bool list_others(const struct planning *plan, const rq_names *others, rq_error *error) {
    static const char *const read[] = {
        "*-of-[0-9]*.safetensors",
        "*.safetensors.index.json",
        "globals.safetensors",
        "manifest.json",
        "drama.json",
        "adapter_config.json",
        "adapter_model.*",
        "*.fp16",
        "*.mags",
        "*.signs",
        "*.scales",
        "*.rmm",
        NULL,
    };
    bool ok = true;
    for (size_t i = 0; ok && i < others->count; i++)
        if (!rq_names_contain(&plan->weights, others->names[i]) &&
            !rq_matches_any(others->names[i], read))
            ok = leave_out(plan, others->names[i], error);
    return ok;
}

static void note_others(const rq_names *names, const rq_observer *observer) {
    char list[NAMES_IN_A_NOTE * 100 + 32] = "";
    for (size_t i = 0; i < rq_min(names->count, NAMES_IN_A_NOTE); i++)
        sprintf(strchr(list, 0), "%s%.96s", i ? ", " : "", names->names[i]);
    if (names->count > NAMES_IN_A_NOTE)
        sprintf(strchr(list, 0), " and %zu more", names->count - NAMES_IN_A_NOTE);
    if (names->count)
        rq_note(observer, "left out, as no part of the model: %s", list);
}

bool rq_carried_plan(rq_carried *carried, const rq_checkpoint *checkpoint,
                     const rq_observer *observer, rq_arena *arena, rq_error *error) {
    const rq_names *listed = &checkpoint->side_files;
    *carried = (rq_carried){.source = rq_checkpoint_sides(checkpoint)};
    const char *directory = carried->source.path;
    /* A GGUF's neighbours, or a lone file's, have nothing to do with it. */
    if (!rq_is_directory(directory) || (!listed->count && !rq_is_directory(checkpoint->path))) {
        carried->names = *listed;
        return true;
    }
    rq_names withheld = {0};
    struct planning plan = {carried, checkpoint, observer, arena, .withheld = &withheld};
    rq_file_choice choice;
    bool ok = rq_choose_carried(&choice, directory, arena, error) &&
              find_homes(&plan.homes, checkpoint, directory, arena, error) &&
              list_weights(&plan, error) && list_others(&plan, &choice.others, error);
    if (ok)
        note_others(&carried->left_out, observer);
    for (size_t i = 0; ok && i < listed->count; i++)
        ok = place(&plan, &choice, listed->names[i], error);
    for (size_t i = 0; ok && i < carried->source.withheld.count; i++)
        ok = withhold(&plan, carried->source.withheld.names[i], error);
    rq_names_sort(&withheld);
    rq_names_sort(&carried->left_out);
    carried->source.withheld = withheld;
    return ok;
}

void rq_carried_to_json(const rq_carried *carried, rq_json_builder *json) {
    cJSON *list = rq_json_add_array(json, json->root, "left_out_files");
    for (size_t i = 0; i < carried->left_out.count; i++)
        rq_json_add_string(json, list, NULL, carried->left_out.names[i]);
}
