#include "formats/checkpoint.h"

#include <stdio.h>
#include <string.h>

#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "model/family.h"

enum { MAX_TENSORS = 1 << 20 };

void rq_checkpoint_close(rq_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    cJSON_Delete(checkpoint->config);
    rq_arena_free(&checkpoint->arena);
}

void rq_checkpoint_warn(const rq_checkpoint *checkpoint, const rq_observer *observer) {
    if (checkpoint->warning)
        rq_warn(observer, "%s", checkpoint->warning);
}

bool rq_checkpoint_locate(rq_checkpoint *checkpoint, const char *const *own_files, const char *mark,
                          const char **mark_path, rq_error *error) {
    const char *directory = checkpoint->path;
    *mark_path = NULL;
    if (!rq_is_directory(directory)) {
        if (!rq_exists(directory) || !rq_matches_any(rq_path_name(directory), own_files))
            return true;
        directory = rq_path_parent(&checkpoint->arena, directory, error);
    }
    const char *path = directory ? rq_path_join(&checkpoint->arena, directory, mark, error) : NULL;
    if (path && rq_exists(path)) {
        checkpoint->directory = directory;
        *mark_path = path;
    }
    return path;
}

static bool append(rq_arena *arena, rq_tensor **tensors, size_t *count, const rq_tensor *tensor,
                   rq_error *error) {
    rq_tensor *grown = rq_arena_grow(arena, *tensors, *count, sizeof *grown, error);
    if (!grown)
        return false;
    *tensors = grown;
    grown[(*count)++] = *tensor;
    return true;
}

bool rq_checkpoint_add(rq_checkpoint *checkpoint, const rq_tensor *tensor, rq_error *error) {
    if (checkpoint->tensor_count == MAX_TENSORS)
        return rq_fail(error, "%s: past the limit of %d tensors", checkpoint->path, MAX_TENSORS);
    return append(&checkpoint->arena, &checkpoint->tensors, &checkpoint->tensor_count, tensor,
                  error);
}

bool rq_checkpoint_add_stored(rq_checkpoint *checkpoint, const rq_tensor *tensor, rq_error *error) {
    return append(&checkpoint->arena, &checkpoint->stored, &checkpoint->stored_count, tensor,
                  error);
}

static int compare_tensors(const void *a, const void *b) {
    return strverscmp(((const rq_tensor *)a)->name, ((const rq_tensor *)b)->name);
}

bool rq_checkpoint_sort(rq_checkpoint *checkpoint, rq_error *error) {
    rq_tensor *tensors = checkpoint->tensors;
    if (!checkpoint->tensor_count)
        return rq_fail(error, "%s: holds no tensors", checkpoint->path);
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; i < checkpoint->tensor_count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return rq_fail(error, "%s is stored twice, in %s and in %s", tensors[i].name,
                           rq_tensor_path(&tensors[i - 1]), rq_tensor_path(&tensors[i]));
    return true;
}

size_t rq_checkpoint_tensor_count(const rq_checkpoint *checkpoint) {
    return checkpoint->tensor_count;
}

const rq_tensor *rq_checkpoint_tensor(const rq_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->tensor_count ? &checkpoint->tensors[index] : NULL;
}

const rq_tensor *rq_checkpoint_find_logical(const rq_checkpoint *checkpoint, const char *name) {
    return bsearch(&(rq_tensor){.name = name}, checkpoint->tensors, checkpoint->tensor_count,
                   sizeof(rq_tensor), compare_tensors);
}

const rq_tensor *rq_checkpoint_find_at(const rq_checkpoint *checkpoint, rq_address address) {
    const rq_naming *naming = rq_naming_of(checkpoint->config);
    if (!rq_names_of(naming, address.module))
        return NULL;
    const rq_label name = rq_name_at(naming, address);
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, name.text);
    if (!tensor && naming->may_lack_prefix && rq_starts_with(name.text, naming->prefix))
        return rq_checkpoint_find_logical(checkpoint, name.text + strlen(naming->prefix));
    return tensor;
}

const rq_tensor *rq_checkpoint_find_weight(const rq_checkpoint *checkpoint, rq_module module) {
    return rq_checkpoint_find_at(checkpoint, (rq_address){module, .suffix = ".weight"});
}

const rq_tensor *rq_checkpoint_find_tied(const rq_checkpoint *checkpoint, const char *name) {
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, name);
    if (tensor || !rq_ends_with(name, ".weight") || !rq_config_ties_embeddings(checkpoint->config))
        return tensor;
    const rq_module module = rq_parse_name(rq_naming_of(checkpoint->config), name).module;
    if (module != RQ_HEAD && module != RQ_TOKEN_TABLE)
        return NULL;
    tensor = rq_checkpoint_find_weight(checkpoint, RQ_TOKEN_TABLE);
    return tensor ? tensor : rq_checkpoint_find_weight(checkpoint, RQ_HEAD);
}

const rq_tensor *rq_checkpoint_find_any_prefix(const rq_checkpoint *checkpoint, const char *name) {
    const char *family = rq_config_architecture(checkpoint->config);
    const char *const prefixes[] = {"model", "transformer", "backbone", family ? family : "model"};
    const rq_tensor *found = rq_checkpoint_find_logical(checkpoint, name);
    for (size_t i = 0; !found && i < RQ_COUNT(prefixes); i++) {
        char longer[2 * RQ_MAX_NAME_BYTES];
        snprintf(longer, sizeof longer, "%s.%s", prefixes[i], name);
        const size_t length = strlen(prefixes[i]) + 1;
        found = rq_checkpoint_find_logical(
            checkpoint, strncmp(name, longer, length) == 0 ? name + length : longer);
    }
    return found;
}

const rq_tensor *rq_checkpoint_sibling(const rq_checkpoint *checkpoint, const rq_tensor *tensor,
                                       const char *own_ending, const char *ending) {
    if (!rq_ends_with(tensor->name, own_ending))
        return NULL;
    char name[2 * RQ_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s%s", (int)(strlen(tensor->name) - strlen(own_ending)),
             tensor->name, ending);
    return rq_checkpoint_find_logical(checkpoint, name);
}

uint64_t rq_checkpoint_bytes(const rq_checkpoint *checkpoint) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        bytes += rq_tensor_bytes(&checkpoint->tensors[i]);
    return bytes;
}

uint64_t rq_checkpoint_parameters(const rq_checkpoint *checkpoint) {
    uint64_t count = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        count += rq_shape_count(&checkpoint->tensors[i].shape);
    return count;
}
