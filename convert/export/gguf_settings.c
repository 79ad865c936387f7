/* The metadata that describes the model. */
#include <string.h>

#include "convert/export/gguf.h"

static bool is_familys(const rq_gguf_export *job, const char *key) {
    const rq_gguf_entry *entry = job->entries.rows;
    while (entry->key && strcmp(entry->key, key + strlen(".")) != 0)
        entry++;
    return entry->key;
}

void rq_gguf_add_size(rq_gguf_export *job, const char *key, size_t size) {
    if (!is_familys(job, key))
        rq_gguf_add_number(&job->header, key, RQ_GGUF_U32, (double)size);
}

void rq_gguf_add_float(rq_gguf_export *job, const char *key, double value) {
    if (!is_familys(job, key))
        rq_gguf_add_number(&job->header, key, RQ_GGUF_F32, value);
}

static void add_entry(rq_gguf_export *job, const rq_architecture *a, const rq_gguf_entry *entry) {
    static const rq_gguf_kind kinds[] = {
        [RQ_GGUF_COUNT] = RQ_GGUF_U32, [RQ_GGUF_REAL] = RQ_GGUF_F32, [RQ_GGUF_FLAG] = RQ_GGUF_BOOL};
    const rq_gguf_kind kind = kinds[entry->kind];
    const double first = entry->of_layer ? entry->of_layer(a->kinds) : entry->value;
    bool is_list = false;
    for (size_t i = 0; entry->of_layer && i < a->layers; i++)
        is_list |= entry->of_layer(&a->kinds[i]) != first;
    rq_label key;
    snprintf(key.text, sizeof key.text, ".%s", entry->key);
    if (is_list)
        rq_gguf_add_array(&job->header, key.text, kind, a->layers);
    else
        rq_gguf_add_number(&job->header, key.text, kind, first);
    for (size_t i = 0; is_list && i < a->layers; i++)
        rq_gguf_put_number(&job->header, kind, entry->of_layer(&a->kinds[i]));
}

/* Where llama.cpp has no window, it runs the model rightly only within that. */
static size_t context_length(const rq_gguf_export *job, const rq_architecture *a) {
    const size_t window = rq_sliding_window(a);
    return window && !job->family->window_period ? rq_min(window, a->max_context) : a->max_context;
}

static void add_sizes(rq_gguf_export *job, const rq_architecture *a) {
    const struct {
        const char *key;
        size_t size; /* 0 leaves it out */
    } sizes[] = {
        {".context_length", context_length(job, a)},
        {".embedding_length", a->hidden},
        {".feed_forward_length", a->intermediate},
        {".attention.head_count", a->heads},
        {".expert_count", a->mixture.experts},
        {".expert_used_count", a->mixture.routes},
        {".expert_feed_forward_length", a->mixture.width},
        {".expert_shared_feed_forward_length", a->mixture.shared_width},
        {".ssm.conv_kernel", a->delta.taps},
        {".ssm.state_size", a->delta.key_dim},
        {".ssm.group_count", a->delta.key_heads},
        {".ssm.time_step_rank", a->delta.value_heads},
        {".block_count", a->layers},
        {".vocab_size", a->vocabulary},
        {".attention.head_count_kv", a->kv_heads},
        {".attention.key_length", a->head_dim},
        {".attention.value_length", a->head_dim},
        {".attention.sliding_window", job->family->window_period ? rq_sliding_window(a) : 0},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        if (sizes[i].size)
            rq_gguf_add_size(job, sizes[i].key, sizes[i].size);
}

static void add_arithmetic(rq_gguf_export *job, const rq_architecture *a) {
    rq_gguf_add_float(job,
                      a->norm_type == RQ_LAYER_NORM ? ".attention.layer_norm_epsilon"
                                                    : ".attention.layer_norm_rms_epsilon",
                      a->norm_epsilon);
    if (a->attention_cap != 0)
        rq_gguf_add_float(job, ".attn_logit_softcapping", a->attention_cap);
    if (a->logit_cap != 0)
        rq_gguf_add_float(job, ".final_logit_softcapping", a->logit_cap);
}

static void add_delta_net(rq_gguf_export *job, const rq_architecture *a) {
    rq_gguf_add_size(job, ".ssm.inner_size", a->delta.value_heads * a->delta.value_dim);
    if (rq_attention_interval(a)) {
        rq_gguf_add_size(job, ".full_attention_interval", rq_attention_interval(a));
    } else {
        rq_gguf_add_array(&job->header, ".attention.recurrent_layers", RQ_GGUF_BOOL, a->layers);
        for (size_t i = 0; i < a->layers; i++)
            rq_gguf_put_number(&job->header, RQ_GGUF_BOOL, a->kinds[i].delta);
    }
}

/* Only its newer versions read a pattern, so the family's own is the one that we write. */
static bool has_usual_windows(const rq_architecture *a, size_t period) {
    for (size_t i = 0; period && rq_sliding_window(a) && i < a->layers; i++)
        if (!a->kinds[i].window != ((i + 1) % period == 0))
            return false;
    return true;
}

/* What llama.cpp would refuse, or run as another model, or NULL. */
static const char *obstacle(const rq_gguf_export *job, const rq_architecture *a) {
    const rq_gguf_family *family = job->family;
    if (job->model->weights.candidates)
        return "a head for only some of the tokens";
    const bool has_softmax = a->mixture.experts && !a->mixture.sigmoid;
    if (has_softmax && !a->mixture.renormalize)
        return "experts without norm_topk_prob";
    if (has_softmax && a->intermediate && !a->mixture.beside_dense)
        return "dense layers among those with experts";
    if (a->output_bias && !family->output_bias)
        return "attention_bias in this family";
    if (!family->lists_windows && !has_usual_windows(a, family->window_period))
        return "another pattern of sliding layers than the family's";
    const char *own = family->obstacle ? family->obstacle(a) : NULL;
    return own ? own : rq_gguf_rope_obstacle(job);
}

bool rq_gguf_add_settings(rq_gguf_export *job, rq_error *error) {
    const rq_architecture *a = &job->model->architecture;
    if (obstacle(job, a))
        return rq_fail(error, "%s: llama.cpp does not run %s; " RQ_OTHER_TARGETS,
                       job->plan->source->path, obstacle(job, a));
    if (job->family->entries)
        job->entries =
            job->family->entries(&(rq_config_reader){job->plan->source->config, error, false}, a);
    add_sizes(job, a);
    add_arithmetic(job, a);
    if (a->delta.taps)
        add_delta_net(job, a);
    for (const rq_gguf_entry *entry = job->entries.rows; entry->key; entry++)
        add_entry(job, a, entry);
    return !a->ropes[0].dim || rq_gguf_add_rope(job, error);
}
