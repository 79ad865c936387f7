#include "text/tokenizer/tiktoken.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "formats/gguf/steps.h"
#include "model/families/others/tokenizers.h"
#include "text/tokenizer/merges.h"
#include "text/tokenizer/rank_file.h"

#define CONFIG "tokenizer_config.json"

enum { MAX_SPECIALS = 1 << 14 };

typedef struct translator {
    cJSON *settings, *config; /* tokenizer_config.json and config.json; each may be NULL */
    const rq_rank_convention *convention;
    rq_json_builder json;
    cJSON *model, *vocab;
    rq_vocabulary vocabulary;
    size_t ranks;
    rq_arena scratch;
} translator;

/* The class in the checkpoint's own code that would read the file, or NULL. */
static const char *own_code(const cJSON *settings) {
    const cJSON *map = rq_json_get(settings, "auto_map");
    const cJSON *classes = cJSON_IsObject(map) ? rq_json_get(map, "AutoTokenizer") : map, *item;
    cJSON_ArrayForEach(item, classes) {
        if (cJSON_IsString(item))
            return item->valuestring;
    }
    return cJSON_GetStringValue(classes);
}

static bool find_convention(translator *job, rq_error *error) {
    const char *code = own_code(job->settings);
    const char *class = rq_json_string(job->settings, "tokenizer_class");
    const char *type = rq_json_string(job->config, "model_type");
    job->convention = rq_rank_convention_of(code, class, type);
    if (job->convention)
        return true;
    const char *named = code ? code : class;
    return rq_fail(error,
                   "a rank file does not say how text is split, and we do not know that for the "
                   "tokenizer class '%.100s' with the model_type '%.100s'; add a tokenizer.json",
                   named ? named : "", type ? type : "");
}

static bool add_rank(void *context, rq_string bytes, uint32_t rank, rq_error *error) {
    translator *job = context;
    char spelling[2 * RQ_MAX_RANKED_BYTES + 1];
    spelling[rq_spell(bytes, spelling).size] = '\0';
    rq_json_add_number(&job->json, job->vocab, spelling, rank);
    job->ranks++;
    return !job->json.failed || rq_fail_memory(error);
}

static bool add_vocabulary(translator *job, const rq_side_file *file, rq_error *error) {
    job->vocab = rq_json_add_object(&job->json, job->model, "vocab");
    if (!rq_read_ranks(file, add_rank, job, error) ||
        !rq_vocabulary_load(&job->vocabulary, job->vocab, RQ_BYTE_LEVEL, MAX_SPECIALS,
                            &job->scratch, error))
        return false;
    for (size_t rank = 0; rank < job->ranks; rank++)
        if (!rq_vocabulary_token(&job->vocabulary, (int64_t)rank))
            return rq_fail(error, "no token has the rank %zu", rank);
    return true;
}

static int compare_sizes(const void *left, const void *right) {
    const rq_token *a = *(const rq_token *const *)left, *b = *(const rq_token *const *)right;
    return (a->bytes.size > b->bytes.size) - (a->bytes.size < b->bytes.size);
}

static bool begin_merges(translator *job, rq_merges *merges, rq_error *error) {
    *merges = (rq_merges){.vocabulary = &job->vocabulary, .unknown_id = -1};
    for (int byte = 0; byte < 256; byte++) {
        const rq_string spelling = rq_spell((rq_string){&(char){(char)byte}, 1}, (char[4]){0});
        if ((merges->byte_ids[byte] = rq_vocabulary_find(&job->vocabulary, spelling)) < 0)
            return rq_fail(error, "the byte 0x%02X has no token", byte);
    }
    merges->merged_ids = rq_arena_alloc(&job->scratch, job->ranks + 1, sizeof(int32_t), error);
    return merges->merged_ids && rq_pairs_init(&merges->ranks, job->ranks, &job->scratch, error);
}

/* tiktoken joins the two neighbours that spell the lowest rank. In any word, a token is therefore
 * made from the same two parts as when it stands alone, and the merges of shorter tokens find them.
 * A token that they leave in more parts is only ever a whole word. */
static bool find_parts(translator *job, int32_t (*parts)[2], rq_error *error) {
    const rq_token *tokens = job->vocabulary.tokens;
    const rq_token **order = rq_arena_alloc(&job->scratch, job->ranks, sizeof(rq_token *), error);
    rq_merges merges;
    if (!order || !begin_merges(job, &merges, error))
        return false;
    for (size_t id = 0; id < job->ranks; id++)
        order[id] = &tokens[id];
    qsort(order, job->ranks, sizeof(rq_token *), compare_sizes);

    rq_merge_space space = {0};
    for (size_t i = 0; i < job->ranks; i++) {
        const int32_t id = (int32_t)(order[i] - tokens);
        rq_tokens found;
        if (!rq_merge_word(&merges, order[i]->bytes, &space, &job->scratch, &found, error))
            return false;
        parts[id][0] = -1;
        if (found.count != 2)
            continue;
        memcpy(parts[id], found.ids, sizeof parts[id]);
        rq_pairs_set(&merges.ranks, found.ids[0], found.ids[1], id + 1);
        merges.merged_ids[id + 1] = id;
    }
    return true;
}

static bool add_merges(translator *job, rq_error *error) {
    int32_t(*parts)[2] = rq_arena_alloc(&job->scratch, job->ranks, sizeof *parts, error);
    if (!parts || !find_parts(job, parts, error))
        return false;
    const rq_token *tokens = job->vocabulary.tokens;
    cJSON *list = rq_json_add_array(&job->json, job->model, "merges");
    for (size_t id = 0; id < job->ranks; id++) {
        char merge[2 * RQ_MAX_RANKED_BYTES + 2];
        if (parts[id][0] < 0)
            continue;
        snprintf(merge, sizeof merge, "%s %s", tokens[parts[id][0]].spelling.data,
                 tokens[parts[id][1]].spelling.data);
        rq_json_add_string(&job->json, list, NULL, merge);
    }
    return true;
}

/* The tokens after the ranks, in order. A NULL is reserved. */
typedef struct specials {
    const char *const *names;
    size_t count;
} specials;

static bool list_declared(translator *job, const cJSON *decoder, specials *found, rq_error *error) {
    const char **names = rq_arena_alloc(&job->scratch, MAX_SPECIALS, sizeof *names, error);
    if (!names)
        return false;
    *found = (specials){names, 0};
    const cJSON *entry;
    cJSON_ArrayForEach(entry, decoder) {
        const uint64_t id = entry->string ? strtoull(entry->string, NULL, 10) : 0;
        if (id < job->ranks || id - job->ranks >= MAX_SPECIALS)
            return rq_fail(error,
                           "the id %.20s in " CONFIG " is not one of the %d after its %zu ranks, "
                           "so it is cut short or is another model's",
                           entry->string ? entry->string : "", MAX_SPECIALS, job->ranks);
        names[id - job->ranks] = rq_json_string(entry, "content");
        found->count = rq_max(found->count, id - job->ranks + 1);
    }
    return names[0] || rq_fail(error,
                               "no token in " CONFIG " follows its %zu ranks, so it is cut short "
                               "or is another model's",
                               job->ranks);
}

static bool list_specials(translator *job, specials *found, rq_error *error) {
    const cJSON *decoder = rq_json_get(job->settings, "added_tokens_decoder");
    if (cJSON_GetArraySize(decoder))
        return list_declared(job, decoder, found, error);
    uint64_t bos;
    *found = (specials){job->convention->specials, job->convention->special_count};
    return (found->count && rq_json_uint(rq_json_get(job->config, "bos_token_id"), &bos) &&
            bos == job->ranks) ||
           rq_fail(error, "a rank file has no special tokens, and there is no "
                          "added_tokens_decoder in " CONFIG " to name them");
}

static bool add_specials(translator *job, rq_error *error) {
    specials found;
    if (!list_specials(job, &found, error))
        return false;
    cJSON *list = rq_json_add_array(&job->json, job->json.root, "added_tokens");
    for (size_t i = 0; i < found.count; i++) {
        char reserved[48];
        snprintf(reserved, sizeof reserved, "<|reserved_token_%zu|>", job->ranks + i);
        const char *name = found.names[i] ? found.names[i] : reserved;
        int32_t id;
        if (!rq_vocabulary_add(&job->vocabulary, rq_string_of(name), &id, &job->scratch, error))
            return false;
        if ((size_t)id != job->ranks + i)
            return rq_fail(error, "the token \"%.100s\" has the ids %d and %zu", name, id,
                           job->ranks + i);
        cJSON *token = rq_json_add_object(&job->json, list, NULL);
        rq_json_add_string(&job->json, token, "content", name);
        /* The entries of added_tokens_decoder say for themselves. */
        rq_json_add_bool(&job->json, token, "special",
                         !found.names[i] || found.names == job->convention->specials);
    }
    return true;
}

/* The BOS is the first token after the ranks. */
static void add_bos(translator *job) {
    rq_json_builder *json = &job->json;
    cJSON *step = rq_add_step(json, json->root, "post_processor", "TemplateProcessing");
    cJSON *pieces = rq_json_add_array(json, step, "single");
    rq_add_template_piece(json, pieces, "SpecialToken", "bos");
    rq_add_template_piece(json, pieces, "Sequence", "A");
    cJSON *bos = rq_json_add_object(json, rq_json_add_object(json, step, "special_tokens"), "bos");
    rq_json_add_number(json, rq_json_add_array(json, bos, "ids"), NULL, (double)job->ranks);
}

static bool translate(translator *job, const rq_side_file *file, rq_error *error) {
    job->model = rq_add_step(&job->json, job->json.root, "model", "BPE");
    rq_json_add_bool(&job->json, job->model, "ignore_merges", true);
    if (!add_vocabulary(job, file, error) || !find_convention(job, error) ||
        !add_merges(job, error) || !add_specials(job, error))
        return false;
    const rq_pre_tokenizer *splitting = rq_find_pre_tokenizer(job->convention->splitting);
    rq_add_byte_level_steps(&job->json, splitting);
    if (splitting->adds_bos && !cJSON_IsFalse(rq_json_get(job->settings, "add_bos_token")))
        add_bos(job);
    return !job->json.failed || rq_fail_memory(error);
}

bool rq_translate_ranks(const rq_side_source *files, const char *name, cJSON **json,
                        rq_error *error) {
    translator job = {.json = rq_json_begin()};
    rq_side_file file;
    const bool ok = rq_side_read(files, name, RQ_MAX_JSON_BYTES, &job.scratch, &file, error) &&
                    rq_side_json(files, CONFIG, false, &job.settings, error) &&
                    rq_side_json(files, "config.json", false, &job.config, error) &&
                    (translate(&job, &file, error) || rq_fail_in_side_file(files, name, error));
    *json = ok ? job.json.root : NULL;
    cJSON_Delete(ok ? NULL : job.json.root);
    cJSON_Delete(job.settings);
    cJSON_Delete(job.config);
    rq_arena_free(&job.scratch);
    return ok;
}
