#include "formats/side_files/carried.h"

#include <fnmatch.h>
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "base/tree.h"
#include "formats/side_files/carried_code.h"

#define MODULES "modules.json"

enum { MAX_CODE_FILES = 4096, MAX_CODE_BYTES = 16 << 20 };

/* The patterns are fnmatch's extended ones. This first kind holds in each folder that is entered.
 * There is no "*_config.json", since training tools keep their keys in files of that name. */
static const char *const read_by_name[] = {
    /* transformers: the model, and its processors */
    "config?(.+([0-9.])).json",
    "@(generation|*processor|quant?(ize|ization)|hf_quant)_config.json",
    "@(alphabet|normalizer|speaker_embeddings_path|params).json",
    /* tokenizers */
    "@(tokenizer|vocab|chat_template).!(*@(~|bak|old|orig))",
    "*tokenizer_config.json",
    "@(special_tokens_map|added_tokens|tekken|emoji|byte_maps).json",
    "@(vocab-src|vocab-tgt|entity_vocab|target_vocab|word_shape|word_pronunciation).json",
    "@(merges.txt|dict.txt|bpe.codes|*.model|*.spm|*.tiktoken|*.tokenizer)",
    /* sentence-transformers, and the libraries like it */
    "@(modules|idf|config_sentence_transformers|config_setfit).json",
    "@(sentence_*|router|lstm|cnn|wordembedding|open_clip|gliner)_config.json",
    "artifact.metadata",
    /* weights that a loader takes from a file of their own */
    "@(codec|attention_mask).safetensors",
    "adapter.*.@(safetensors|bin)",
    "@(codec.pth|spk_dict.pt|colbert_linear.pt|sparse_linear.pt|model_head.pkl)",
    NULL,
};

static const char *const licences[] = {
    "?(MODEL[-_])@(LICEN[CS]E|NOTICE|USE_POLICY|COPYING)*([!.]|.[0-9])?(.@(txt|md|rst|pdf|html))",
    "@([Ll]icen[cs]e|[Nn]otice)?(.@(txt|md|rst|pdf|html))",
    NULL,
};

static const char *const entered_folders[] = {
    "additional_chat_templates",
    "custom_generate",
    "*_tokenizer",
    "language_model",
    "speaker_embeddings",
    NULL,
};

static const char *const read_by_path[] = {
    "additional_chat_templates/*.jinja",
    "custom_generate/@(generate.py|requirements.txt)",
    "language_model/@(attrs.json|unigrams.txt|*.arpa|*.bin?(ary))",
    "speaker_embeddings/*.npy",
    "*/model*.safetensors?(.index.json)",
    "*/pytorch_model.bin",
    NULL,
};

/* Whoever names them, these are weights that the output replaces, or names that it needs. */
static const char *const replaced[] = {
    "@(?(pytorch_|tf_|flax_)model|consolidated)*.@(safetensors|bin|h5|msgpack|pth|index.json)",
    "@(globals|tower|layer+([0-9]))?(-+([0-9])).safetensors",
    "adapter_@(config.json|model.*)",
    "@(manifest|drama).json",
    "*.gguf",
    NULL,
};

/* In any letter case. */
static const char *const secrets[] = {
    "?(@(api|hf|access|auth|licen[cs]e)?([-_.]))@(key?(s)|token)?(.*)",
    "*@(secret|credential|passw|wandb)*",
    "*.pem",
    NULL,
};

struct survey {
    const char *directory;
    rq_arena *arena;
    rq_file_choice *choice;
    rq_names code;   /* the Python files among the chosen */
    rq_names quoted; /* in that code */
};

/* Not code, which is often named after the tokens or keys that it works on. */
static const char *const secret_data[] = {"?(*[-_.])@(key?(s)|apikey|token|serial)?(.*)", NULL};

static bool matches(const char *name, const char *const *patterns, int flags) {
    while (*patterns && fnmatch(*patterns, name, FNM_EXTMATCH | flags) != 0)
        patterns++;
    return *patterns;
}

static bool suggests_a_secret(const char *name) {
    return matches(name, secrets, FNM_CASEFOLD) ||
           (!rq_ends_with(name, ".py") && matches(name, secret_data, FNM_CASEFOLD));
}

bool rq_is_licence(const char *name) {
    return matches(rq_path_name(name), licences, 0);
}

static bool may_carry(const char *name) {
    return rq_is_inner_path(name) && *name != '.' && !strstr(name, "/.") &&
           rq_utf8_valid_prefix(name, strlen(name)) == strlen(name) &&
           !matches(name, replaced, FNM_PATHNAME) && !suggests_a_secret(rq_path_name(name));
}

static const char *path_of(const struct survey *survey, const char *name, rq_error *error) {
    return rq_path_join(survey->arena, survey->directory, name, error);
}

static bool add_code(struct survey *survey, const char *name, rq_error *error) {
    for (size_t i = 0; i < survey->code.count; i++)
        if (strcmp(survey->code.names[i], name) == 0)
            return true;
    if (survey->code.count == MAX_CODE_FILES)
        return rq_fail(error, "%s: its code is past the limit of %d files", survey->directory,
                       MAX_CODE_FILES);
    return rq_names_add(&survey->code, survey->arena, name, error);
}

/* Chooses the file if it is there. A link to nothing counts, so that copying it says why not. */
static bool take(struct survey *survey, const char *name, rq_error *error) {
    const char *path = path_of(survey, name, error);
    if (!path || !rq_exists(path) || rq_is_directory(path) || !may_carry(name))
        return path;
    return rq_names_add(&survey->choice->chosen, survey->arena, name, error) &&
           (!rq_ends_with(name, ".py") || add_code(survey, name, error));
}

static bool take_all(struct survey *survey, rq_names *names, rq_error *error) {
    rq_names_sort(names);
    for (size_t i = 0; i < names->count; i++)
        if (!take(survey, names->names[i], error))
            return false;
    return true;
}

/* Beside safetensors, a module's loader has no use for the pickle. */
static bool is_read(const char *name, const rq_names *neighbours) {
    if (rq_ends_with(name, "/pytorch_model.bin") &&
        rq_names_contain(neighbours, "model.safetensors"))
        return false;
    return matches(rq_path_name(name), read_by_name, 0) || matches(name, read_by_path, 0) ||
           rq_is_licence(name);
}

/* `folder` is empty or ends with a slash. The folders in it that loaders enter go to `queue`. */
static bool enter(struct survey *survey, const char *folder, rq_names *queue, rq_error *error) {
    rq_arena *arena = survey->arena;
    const char *directory = *folder ? path_of(survey, folder, error) : survey->directory;
    rq_names entries;
    if (!directory || !rq_list_directory(&entries, arena, directory, error))
        return false;
    for (size_t i = 0; i < entries.count; i++) {
        const char *entry = entries.names[i];
        if (*entry == '.')
            continue;
        const char *path = rq_path_join(arena, directory, entry, error);
        const bool is_directory = path && rq_is_directory(path);
        const char *name =
            path ? rq_arena_printf(arena, error, "%s%s%s", folder, entry, is_directory ? "/" : "")
                 : NULL;
        if (!name)
            return false;
        /* Below the top, links are not entered: they could lead in a circle. */
        const bool is_entered =
            *folder ? rq_is_folder(path) : is_directory && matches(entry, entered_folders, 0);
        if (!rq_names_add(is_entered ? queue : &survey->choice->others, arena, name, error) ||
            (!is_directory && is_read(name, &entries) && !take(survey, name, error)))
            return false;
    }
    return true;
}

/* "module.Class", perhaps after "org/name--". */
static bool take_class(struct survey *survey, const char *folder, const cJSON *reference,
                       rq_error *error) {
    const char *module = cJSON_GetStringValue(reference);
    if (module && strstr(module, "--"))
        module = strstr(module, "--") + 2;
    const char *dot = module ? strrchr(module, '.') : NULL;
    rq_names paths = {0};
    return !dot ||
           (rq_module_paths(&paths, folder, module, (size_t)(dot - module), survey->arena, error) &&
            take_all(survey, &paths, error));
}

static bool take_module(struct survey *survey, const cJSON *module, rq_names *queue,
                        rq_error *error) {
    const char *given = rq_json_string(module, "path");
    if (!given)
        return rq_fail(error, "a module has no path");
    while (rq_starts_with(given, "./"))
        given += 2;
    const int length = (int)strlen(given) - (*given != '/' && rq_ends_with(given, "/"));
    char *name = rq_arena_printf(survey->arena, error, "%.*s", length, given);
    if (!name || !take_class(survey, "", rq_json_get(module, "type"), error))
        return false;
    if (!*name || strcmp(name, ".") == 0)
        return true;
    if (!rq_is_inner_path(name))
        return rq_fail(error, "the module '%s' is not inside the directory", given);
    const char *folder = rq_path_join(survey->arena, name, "", error);
    const char *path = folder ? path_of(survey, folder, error) : NULL;
    /* A module with nothing to save often has no folder. */
    return path && (!rq_is_directory(path) || rq_names_add(queue, survey->arena, folder, error));
}

static bool take_modules(struct survey *survey, rq_names *queue, rq_error *error) {
    const char *path = path_of(survey, MODULES, error);
    if (!path || !rq_exists(path))
        return path;
    size_t size;
    const char *text = rq_read_whole(survey->arena, path, RQ_MAX_JSON_BYTES, &size, error);
    cJSON *modules = text ? rq_json_parse_array(text, size, path, error) : NULL;
    bool ok = modules;
    for (const cJSON *module = ok ? modules->child : NULL; ok && module; module = module->next)
        ok = take_module(survey, module, queue, error) || rq_fail_in(error, "%s", path);
    cJSON_Delete(modules);
    return ok;
}

static bool take_folders(struct survey *survey, rq_error *error) {
    rq_names queue = {0};
    bool ok = enter(survey, "", &queue, error) && take_modules(survey, &queue, error);
    rq_names_sort(&queue);
    for (size_t i = 0; ok && i < queue.count; i++)
        ok = enter(survey, queue.names[i], &queue, error);
    return ok;
}

/* The values of `auto_map` are classes or lists of them, and a pipeline has its class as `impl`.
 * Sections, such as a vision tower's, may have maps of their own. */
static bool take_classes(struct survey *survey, const char *folder, const cJSON *item, bool in_map,
                         rq_error *error) {
    in_map |=
        item->string && rq_matches_any(item->string, (const char *[]){"auto_map", "impl", NULL});
    if (in_map && !take_class(survey, folder, item, error))
        return false;
    for (const cJSON *child = item->child; child; child = child->next)
        if (!take_classes(survey, folder, child, in_map, error))
            return false;
    return true;
}

/* The code may open the files that its config names. */
static bool take_code_in(struct survey *survey, const char *name, const rq_file *file,
                         const char *text, rq_error *error) {
    const char *folder =
        rq_arena_printf(survey->arena, error, "%.*s", (int)(rq_path_name(name) - name), name);
    cJSON *json = folder ? rq_json_parse(text, file->size, file->path, error) : NULL;
    const bool ok = json && take_classes(survey, folder, json, false, error) &&
                    rq_quoted_names(&survey->quoted, text, survey->arena, error);
    cJSON_Delete(json);
    return ok;
}

/* Most configs name no code, and a tokenizer's can be large, so the text is searched first. One
 * that is no readable file is left to whatever needs it. MLX names its code as a file. */
static bool search_config(struct survey *survey, const char *name, rq_error *error) {
    const char *path = path_of(survey, name, error);
    rq_file file;
    if (!path || !rq_file_stat(&file, path, &(rq_error){0}) || file.size > RQ_MAX_JSON_BYTES)
        return path;
    rq_arena scratch = {0};
    const char *text = rq_read_whole(&scratch, path, RQ_MAX_JSON_BYTES, &file.size, error);
    const bool names_code =
        text && (strstr(text, "\"auto_map\"") || strstr(text, "\"custom_pipelines\"") ||
                 strstr(text, "\"model_file\""));
    const bool ok = text && (!names_code || take_code_in(survey, name, &file, text, error));
    rq_arena_free(&scratch);
    return ok;
}

static bool follow_code(struct survey *survey, const char *name, rq_error *error) {
    rq_arena scratch = {0};
    rq_names imported = {0};
    const char *path = path_of(survey, name, error);
    const char *code =
        path ? rq_read_whole(&scratch, path, MAX_CODE_BYTES, &(size_t){0}, error) : NULL;
    const bool ok = code && rq_imported_paths(&imported, name, code, &scratch, error) &&
                    take_all(survey, &imported, error) &&
                    rq_quoted_names(&survey->quoted, code, survey->arena, error);
    rq_arena_free(&scratch);
    return ok;
}

/* Code may open any file that it names: a vocabulary, a filter bank, a voice, or more code. */
static bool take_quoted(struct survey *survey, rq_error *error) {
    const rq_names *others = &survey->choice->others;
    bool ok = take_all(survey, &survey->quoted, error);
    for (size_t i = 0; ok && survey->quoted.count && i < others->count; i++)
        if (rq_names_contain(&survey->quoted, rq_path_name(others->names[i])))
            ok = take(survey, others->names[i], error);
    survey->quoted = (rq_names){0};
    return ok;
}

static bool take_code(struct survey *survey, rq_error *error) {
    const rq_names *chosen = &survey->choice->chosen;
    bool ok = true;
    for (size_t i = 0; ok && i < chosen->count; i++)
        if (rq_ends_with(chosen->names[i], "config.json"))
            ok = search_config(survey, chosen->names[i], error);
    for (size_t next = 0; ok && (next < survey->code.count || survey->quoted.count);)
        ok = next < survey->code.count ? follow_code(survey, survey->code.names[next++], error)
                                       : take_quoted(survey, error);
    return ok;
}

/* Whether a sorted list has the file, or something in the folder. */
static bool reaches(const rq_names *sorted, const char *name) {
    if (!rq_ends_with(name, "/"))
        return rq_names_contain(sorted, name);
    size_t first = 0;
    for (size_t end = sorted->count; first < end;) {
        const size_t middle = (first + end) / 2;
        if (strcmp(sorted->names[middle], name) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    return first < sorted->count && rq_starts_with(sorted->names[first], name);
}

bool rq_choose_carried(rq_file_choice *choice, const char *directory, rq_arena *arena,
                       rq_error *error) {
    *choice = (rq_file_choice){0};
    struct survey survey = {directory, arena, .choice = choice};
    if (!take_folders(&survey, error) || !take_code(&survey, error))
        return false;
    rq_names_sort(&choice->chosen);
    rq_names_sort(&choice->others);
    size_t kept = 0;
    for (size_t i = 0; i < choice->others.count; i++)
        if (!reaches(&choice->chosen, choice->others.names[i]))
            choice->others.names[kept++] = choice->others.names[i];
    choice->others.count = kept;
    return true;
}

bool rq_list_carried(rq_names *names, const char *directory, rq_arena *arena, rq_error *error) {
    rq_arena scratch = {0};
    rq_file_choice choice;
    bool ok = rq_choose_carried(&choice, directory, &scratch, error);
    for (size_t i = 0; ok && i < choice.chosen.count; i++)
        ok = rq_names_add(names, arena, choice.chosen.names[i], error);
    rq_names_sort(names);
    rq_arena_free(&scratch);
    return ok;
}
