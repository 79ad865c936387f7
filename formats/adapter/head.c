/* The token embedding and the head, which an adapter may resize, or change one without the other.
 *
 * PEFT runs an adapter of a tied head on the head alone, but merges it into the matrix that the
 * embedding shares, which gives another model. Here the two are merged apart, and stay tied only if
 * they come out the same. */
#include <string.h>

#include "formats/adapter/merging.h"
#include "formats/names.h"
#include "model/config.h"

/* Those of the families whose head is RQ_HEAD_NAME. */
static const char *const embedding_names[] = {
    RQ_EMBEDDING_NAME,
    "wte.weight",
    "transformer.wte.weight",
    "word_embeddings.weight",
    "transformer.word_embeddings.weight",
    "decoder.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "backbone.embeddings.weight",
};

static rq_tensor *find(const rq_merging *work, const char *name) {
    return (rq_tensor *)rq_checkpoint_find_logical(work->base, name);
}

static void find_both(rq_merging *work) {
    work->head = find(work, RQ_HEAD_NAME);
    work->embedding = NULL;
    if (cJSON_IsTrue(rq_json_get(work->base->config, "is_encoder_decoder")))
        return;
    for (size_t i = 0; !work->embedding && i < RQ_COUNT(embedding_names); i++)
        work->embedding = find(work, embedding_names[i]);
}

/* A config leaves the key out where it has its family's usual value. */
static bool may_tie_a_head(const rq_merging *work) {
    static const char *const with_head[] = {"*LM*", "*Generation", "*PreTraining", NULL};
    const cJSON *config = work->base->config;
    const char *class =
        cJSON_GetStringValue(cJSON_GetArrayItem(rq_json_get(config, "architectures"), 0));
    const char *task = rq_json_string(work->adapter.settings.json, "task_type");
    return config && !cJSON_IsFalse(rq_config_get(config, "tie_word_embeddings")) &&
           (!class || rq_matches_any(class, with_head) || (task && rq_ends_with(task, "_LM")));
}

static bool add_twin(rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    rq_tensor twin = work->embedding ? *work->embedding : *work->head;
    const rq_nesting nesting =
        rq_starts_with(twin.stored.name, "language_model.") ? RQ_NESTED_OUTSIDE : RQ_NOT_NESTED;
    twin.name = work->added = work->embedding ? RQ_HEAD_NAME : RQ_EMBEDDING_NAME;
    twin.stored = (rq_stored){.name = rq_stored_name(&base->arena, twin.name, nesting, error)};
    if (!twin.stored.name || !rq_checkpoint_add(base, &twin, error) ||
        !rq_checkpoint_sort(base, error))
        return false;
    find_both(work);
    work->tied = true;
    return true;
}

bool rq_separate_head(rq_merging *work, rq_error *error) {
    uint64_t vocabulary;
    if (rq_json_uint(rq_config_get(work->base->config, "vocab_size"), &vocabulary))
        work->vocabulary = vocabulary;
    find_both(work);
    if (!may_tie_a_head(work))
        return true;
    if (work->embedding && work->head)
        return rq_tensors_identical(work->embedding, work->head, &work->tied, error);
    const bool has_one = work->embedding || rq_checkpoint_find_tied(work->base, RQ_EMBEDDING_NAME);
    return !has_one || add_twin(work, error);
}

bool rq_note_change(rq_merging *work, const rq_tensor *tensor, rq_error *error) {
    if (work->embedding && (tensor == work->embedding || tensor == work->head)) {
        work->head_or_embedding_changed = true;
        return true;
    }
    const bool is_by_token =
        rq_role_of(tensor) == RQ_EMBEDDING && rq_tensor_rows(tensor) == work->vocabulary;
    if (is_by_token && !work->embedding && !work->head && may_tie_a_head(work))
        return rq_fail(error,
                       "%s: it changes %s, which %s ties to a head that merging cannot untie",
                       work->adapter.folder.path, tensor->name, work->base->path);
    return true;
}

static void remove_tensor(rq_checkpoint *base, rq_tensor *tensor) {
    const rq_tensor *end = base->tensors + --base->tensor_count;
    memmove(tensor, tensor + 1, (size_t)(end - tensor) * sizeof *tensor);
}

bool rq_settle_head(rq_merging *work, rq_error *error) {
    const rq_tensor *embedding = work->embedding, *head = work->head;
    bool alike = true;
    if (work->tied && work->head_or_embedding_changed &&
        !rq_tensors_identical(embedding, head, &alike, error))
        return false;
    work->untied = !alike;
    if (alike && work->added)
        remove_tensor(work->base, find(work, work->added));
    return true;
}
