#include "formats/adapter/adapter.h"

#include <stdio.h>
#include <string.h>

#include "formats/hf/hf.h"
#include "formats/hf/hub_cache.h"
#include "formats/hf/safetensors.h"
#include "formats/output/destination.h"

#define WRAPPER "base_model.model."

static bool add_entries(rq_checkpoint *folder, const rq_safetensors *header, const rq_file *file,
                        rq_arena *arena, rq_error *error) {
    for (const rq_entry *entry = header->entries; entry < header->entries + header->count;
         entry++) {
        const size_t skipped = rq_starts_with(entry->name, WRAPPER) ? strlen(WRAPPER) : 0;
        const rq_tensor tensor = {
            .name = rq_arena_strdup(arena, entry->name + skipped, error),
            .shape = entry->shape,
            .encoding = rq_plain_encoding(entry->dtype),
            .parts = {{file, entry->offset}},
        };
        if (!tensor.name || !rq_checkpoint_add(folder, &tensor, error))
            return false;
    }
    return rq_checkpoint_sort(folder, error);
}

static bool read_weights(rq_checkpoint *folder, rq_arena *arena, rq_error *error) {
    const char *pickle = rq_path_join(arena, folder->directory, "adapter_model.bin", error);
    rq_file *file = rq_arena_alloc(arena, 1, sizeof *file, error);
    if (!pickle || !file)
        return false;
    if (!rq_exists(folder->path) && rq_exists(pickle))
        return rq_fail(error,
                       "%s: pickle weights: load the adapter in PEFT and call save_pretrained, "
                       "which writes safetensors",
                       pickle);
    if (!rq_exists(folder->path))
        return rq_fail(error,
                       "%s: it has an " RQ_ADAPTER_CONFIG ", and no " RQ_ADAPTER_WEIGHTS
                       "; download that, or take the config out if the adapter is merged already",
                       folder->directory);
    rq_safetensors header = {0};
    const bool ok = rq_file_stat(file, folder->path, error) &&
                    rq_safetensors_read(&header, file, error) &&
                    add_entries(folder, &header, file, arena, error);
    rq_safetensors_free(&header);
    return ok;
}

static bool locate_files(rq_adapter *adapter, const char *path, rq_arena *arena, rq_error *error) {
    rq_checkpoint *folder = &adapter->folder;
    if (!(path = rq_locate_source(path, arena, error)))
        return false;
    const bool is_file = !rq_is_directory(path);
    if (is_file && !rq_file_stat(&(rq_file){0}, path, error))
        return false;
    if (is_file && !rq_ends_with(path, ".safetensors") && !rq_ends_with(path, RQ_ADAPTER_CONFIG))
        return rq_fail(error, "%s: not a PEFT adapter's folder, nor its safetensors file", path);
    if (!(folder->directory = is_file ? rq_path_parent(arena, path, error) : path))
        return false;
    folder->path = is_file && rq_ends_with(path, ".safetensors")
                       ? path
                       : rq_path_join(arena, folder->directory, RQ_ADAPTER_WEIGHTS, error);
    adapter->config_path = rq_path_join(arena, folder->directory, RQ_ADAPTER_CONFIG, error);
    return folder->path && adapter->config_path &&
           (rq_exists(adapter->config_path) ||
            rq_fail(error, "%s: not a PEFT adapter: there is no " RQ_ADAPTER_CONFIG, path));
}

bool rq_adapter_read(rq_adapter *adapter, const char *path, rq_arena *arena, rq_error *error) {
    rq_checkpoint *folder = &adapter->folder;
    return locate_files(adapter, path, arena, error) &&
           rq_lora_settings_read(&adapter->settings, adapter->config_path, &folder->arena, error) &&
           read_weights(folder, arena, error) && rq_hf_adopt_directory(folder, error);
}

const char *rq_adapter_file(const char *path, rq_arena *arena, rq_error *error) {
    rq_adapter adapter = {0};
    const char *folder = locate_files(&adapter, path, arena, error)
                             ? rq_path_resolve(arena, adapter.folder.directory, error)
                             : NULL;
    return folder ? rq_path_join(arena, folder, rq_path_name(adapter.folder.path), error) : NULL;
}

void rq_adapter_close(rq_adapter *adapter) {
    rq_lora_settings_free(&adapter->settings);
    rq_arena_free(&adapter->folder.arena);
}

static bool holds_a_model(const rq_names *listing) {
    static const char *const weights[] = {"*.safetensors", "pytorch_model*.bin", NULL};
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (*name != '.' && !rq_starts_with(name, "adapter") && rq_matches_any(name, weights))
            return rq_names_contain(listing, "config.json");
    }
    return false;
}

static const char *locate_base(const cJSON *config, rq_arena *arena, rq_error *error) {
    const char *name = rq_json_string(config, "base_model_name_or_path");
    if (!name || !*name) {
        rq_fail(error, "it names none");
        return NULL;
    }
    const char *base = rq_locate_revision(name, rq_json_string(config, "revision"), arena, error);
    return !base || rq_exists(base) || rq_fail_errno(error, base, "open") ? base : NULL;
}

bool rq_adapter_find_base(const char *path, const char **base, rq_arena *arena, rq_error *error) {
    const bool names_config = strcmp(rq_path_name(path), RQ_ADAPTER_CONFIG) == 0;
    const char *folder = names_config ? rq_path_parent(arena, path, error) : path;
    const char *config = folder ? rq_path_join(arena, folder, RQ_ADAPTER_CONFIG, error) : NULL;
    rq_names listing;
    *base = NULL;
    if (!config || !rq_exists(config))
        return config;
    if (!rq_list_directory(&listing, arena, folder, error))
        return false;
    if (holds_a_model(&listing))
        return true;

    /* An adapter that cannot be merged is refused before its base is asked for. */
    rq_lora_settings settings = {0};
    if (rq_lora_settings_read(&settings, config, arena, error) &&
        !(*base = locate_base(settings.json, arena, error))) {
        const rq_error cause = *error;
        rq_fail(error, "%s: an adapter, whose base is not found (%s); give BASE --lora %s", folder,
                cause.message, folder);
    }
    rq_lora_settings_free(&settings);
    return *base;
}

/* Our own outputs hold no adapter, though release 0.1.0 copied its config into them. */
bool rq_adapter_lies_beside(const rq_checkpoint *model, bool *found, rq_error *error) {
    static const char *const formats[] = {"safetensors", "mlx", NULL};
    *found = false;
    if (!rq_matches_any(model->format, formats) || !model->config ||
        rq_starts_with(rq_path_name(rq_tensor_path(model->tensors)), "adapter"))
        return true;
    rq_arena scratch = {0};
    rq_names listing;
    const bool ok = rq_list_directory(&listing, &scratch, model->directory, error);
    *found = ok && rq_names_contain(&listing, RQ_ADAPTER_CONFIG) &&
             (rq_names_contain(&listing, RQ_ADAPTER_WEIGHTS) ||
              !rq_names_contain(&listing, RQ_EXPORT_RECORD));
    rq_arena_free(&scratch);
    return ok;
}

/* Some whole models hold LoRA's factors too, but then each lies beside its weight. */
static bool is_lone_factor(const rq_checkpoint *checkpoint, const rq_tensor *tensor) {
    static const char *const factors[] = {".lora_A.weight", ".lora_down.weight", ".lora_a"};
    static const char *const weights[] = {".weight", ".base_layer.weight"};
    for (size_t i = 0; i < RQ_COUNT(factors); i++) {
        bool lone = rq_ends_with(tensor->name, factors[i]);
        for (size_t j = 0; lone && j < RQ_COUNT(weights); j++) {
            char name[2 * RQ_MAX_NAME_BYTES];
            snprintf(name, sizeof name, "%.*s%s", (int)(strlen(tensor->name) - strlen(factors[i])),
                     tensor->name, weights[j]);
            lone = !rq_checkpoint_find_logical(checkpoint, name);
        }
        if (lone)
            return true;
    }
    return false;
}

bool rq_refuse_lone_adapter(const rq_checkpoint *checkpoint, rq_error *error) {
    const char *path = rq_tensor_path(checkpoint->tensors);
    bool is_adapter = strcmp(rq_path_name(path), RQ_ADAPTER_WEIGHTS) == 0;
    for (size_t i = 0; !is_adapter && i < checkpoint->tensor_count; i++)
        is_adapter = is_lone_factor(checkpoint, &checkpoint->tensors[i]);
    return !is_adapter || strcmp(checkpoint->format, "requant") == 0 ||
           rq_fail(error, "%s: an adapter, not a model: give its base, as in BASE --lora %s", path,
                   path);
}
