#include "verify/json.h"

#include <stdio.h>

#include "formats/names.h"
#include "formats/tensor_json.h"
#include "verify/agreement.h"

static void add_checkpoint(rq_json_builder *json, cJSON *parent, const char *key,
                           const rq_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    cJSON *item = rq_json_add_object(json, parent, key);
    rq_json_add_string(json, item, "name", checkpoint->name);
    rq_json_add_string(json, item, "format", checkpoint->format);
    rq_json_add_uint(json, item, "bytes", rq_checkpoint_bytes(checkpoint));
    rq_json_add_uint(json, item, "parameters", rq_checkpoint_parameters(checkpoint));
}

static void add_failure(rq_json_builder *json, cJSON *item, const rq_failure *failure) {
    rq_json_add_string(json, item, "check", failure->check);
    rq_json_add_string(json, item, "file", failure->file);
    rq_json_add_string(json, item, "tensor", failure->tensor);
    rq_json_add_number(json, item, "value", failure->measured ? failure->value : NAN);
    rq_json_add_number(json, item, "limit", failure->measured ? failure->limit : NAN);
    rq_json_add_string(json, item, "message", failure->message);
}

static void add_tensor(rq_json_builder *json, cJSON *item, const rq_tensor_error *entry) {
    rq_json_add_string(json, item, "name", entry->tensor->name);
    rq_json_add_string(json, item, "encoding", rq_tensor_label(entry->tensor).text);
    rq_json_add_uint(json, item, "bytes", rq_tensor_bytes(entry->tensor));
    rq_json_add_bool(json, item, "exact", entry->stats.noise == 0);
    rq_stats_to_json(json, item, &entry->stats);
    if (rq_is_expert_stack(entry->tensor) && entry->stats.noise != 0) {
        rq_json_add_uint(json, item, "worst_expert", entry->worst_expert);
        rq_json_add_number(json, item, "worst_expert_sqnr_db", rq_sqnr_db(&entry->worst));
    }
}

static void add_effect(rq_json_builder *json, cJSON *item, const rq_tensor_effect *effect) {
    if (effect->output.noise != 0)
        rq_json_add_number(json, item, "output_sqnr_db", rq_sqnr_db(&effect->output));
    if (effect->stream_error != 0)
        rq_json_add_number(json, item, "stream_error", sqrt(effect->stream_error));
    if (effect->kl_share != 0)
        rq_json_add_number(json, item, "kl_share", effect->kl_share);
}

static void add_estimate(rq_json_builder *json, cJSON *parent, const char *key,
                         rq_estimate estimate) {
    char error_key[64];
    snprintf(error_key, sizeof error_key, "%s_se", key);
    rq_json_add_number(json, parent, key, estimate.value);
    rq_json_add_number(json, parent, error_key, estimate.standard_error);
}

static void add_positions(rq_json_builder *json, cJSON *parent, const rq_model_error *found) {
    cJSON *histogram = rq_json_add_array(json, parent, "kl_histogram");
    for (size_t bin = 0; bin < RQ_KL_BINS; bin++) {
        cJSON *item = rq_json_add_object(json, histogram, NULL);
        rq_json_add_number(json, item, "from", rq_kl_bin_start(bin));
        rq_json_add_uint(json, item, "count", found->histogram[bin]);
    }
    cJSON *worst = rq_json_add_array(json, parent, "worst_positions");
    for (const rq_position *at = found->worst; at < found->worst + found->worst_count; at++) {
        cJSON *item = rq_json_add_object(json, worst, NULL);
        rq_json_add_uint(json, item, "index", at->index);
        rq_json_add_number(json, item, "kl", at->kl);
        rq_json_add_string(json, item, "before", at->before);
        rq_json_add_string(json, item, "next", at->next);
        rq_json_add_string(json, item, "after", at->after);
        rq_json_add_string(json, item, "source_choice", at->source_choice);
        rq_json_add_string(json, item, "model_choice", at->model_choice);
        rq_json_add_number(json, item, "source_probability", at->source_probability);
        rq_json_add_number(json, item, "model_probability", at->model_probability);
    }
    cJSON *windows = rq_json_add_array(json, parent, "windows");
    for (size_t i = 0; i < found->window_count; i++) {
        cJSON *item = rq_json_add_object(json, windows, NULL);
        rq_json_add_uint(json, item, "tokens", found->windows[i].positions);
        rq_json_add_number(json, item, "kl_mean", found->windows[i].kl_mean);
    }
}

static void add_causes(rq_json_builder *json, cJSON *parent, const rq_model_error *found) {
    cJSON *layers = rq_json_add_array(json, parent, "layers");
    for (size_t i = 0; i < found->layer_count; i++) {
        cJSON *item = rq_json_add_object(json, layers, NULL);
        rq_json_add_number(json, item, "drift", found->layers[i].drift);
        if (found->layers[i].routed)
            rq_json_add_number(json, item, "rerouted", found->layers[i].rerouted);
    }
    cJSON *ranking = rq_json_add_array(json, parent, "ranking");
    for (size_t i = 0; i < found->ranked_count; i++)
        rq_json_add_string(json, ranking, NULL, found->ranking[i]->tensor->name);
}

static void add_advice(rq_json_builder *json, cJSON *parent, const rq_model_error *found) {
    cJSON *advice = rq_json_add_array(json, parent, "advice");
    for (size_t i = 0; i < found->advice_count; i++) {
        cJSON *item = rq_json_add_object(json, advice, NULL);
        rq_json_add_string(json, item, "rule", found->advice[i].rule);
        rq_json_add_uint(json, item, "added_bytes", found->advice[i].added_bytes);
        rq_json_add_number(json, item, "kl_saved", found->advice[i].kl_saved);
    }
}

static void add_divergence(rq_json_builder *json, cJSON *item, const rq_model_error *found) {
    add_estimate(json, item, "kl_mean", found->kl_mean);
    add_estimate(json, item, "kl_median", found->kl_median);
    add_estimate(json, item, "kl_p99", found->kl_p99);
    add_estimate(json, item, "top1_agreement", found->top1_agreement);
    add_estimate(json, item, "perplexity", found->perplexity);
    add_estimate(json, item, "source_perplexity", found->source_perplexity);
    add_positions(json, item, found);
}

static void add_agreement(rq_json_builder *json, cJSON *item, const rq_model_error *found) {
    rq_json_add_uint(json, item, "embeddings", found->embeddings);
    add_estimate(json, item, "token_cosine_mean", found->token_cosine.mean);
    rq_json_add_number(json, item, "token_cosine_worst", found->token_cosine.worst);
    add_estimate(json, item, "embedding_cosine_mean", found->embedding_cosine.mean);
    rq_json_add_number(json, item, "embedding_cosine_worst", found->embedding_cosine.worst);
}

static void add_text(rq_json_builder *json, cJSON *item, const rq_model_error *found) {
    rq_json_add_string(json, item, "device", found->device);
    rq_json_add_string(json, item, "precision", found->precision);
    if (found->int8_cache)
        rq_json_add_bool(json, item, "int8_cache", true);
    if (found->rounds_activations)
        rq_json_add_bool(json, item, "rounds_activations", true);
    if (found->replies_only)
        rq_json_add_bool(json, item, "replies_only", true);
    rq_json_add_uint(json, item, "tokens", found->tokens);
    rq_json_add_uint(json, item, "text_tokens", found->text_tokens);
    rq_json_add_uint(json, item, "sampled_tokens", found->sampled_tokens);
    rq_json_add_uint(json, item, "context", found->context);
    rq_json_add_uint(json, item, "skip", found->skip);
    (rq_has_agreement(found) ? add_agreement : add_divergence)(json, item, found);
    add_causes(json, item, found);
}

static void add_predictions(rq_json_builder *json, cJSON *parent, const rq_report *report) {
    cJSON *worst = rq_json_add_object(json, parent, "model");
    add_text(json, worst, report->model);
    add_advice(json, worst, report->model);
    if (report->text_count == 1)
        return;
    rq_json_add_string(json, worst, "text", report->model->path);
    cJSON *texts = rq_json_add_array(json, parent, "texts");
    for (size_t i = 0; i < report->text_count; i++) {
        cJSON *item = rq_json_add_object(json, texts, NULL);
        rq_json_add_string(json, item, "text", report->texts[i].path);
        add_text(json, item, &report->texts[i]);
    }
}

static void add_phrases(rq_json_builder *json, cJSON *parent, const char *key,
                        const rq_names *phrases) {
    cJSON *list = rq_json_add_array(json, parent, key);
    for (size_t i = 0; i < phrases->count; i++)
        rq_json_add_string(json, list, NULL, phrases->names[i]);
}

void rq_report_to_json(rq_json_builder *json, cJSON *parent, const rq_candidate *candidate,
                       const rq_checkpoint *source) {
    const rq_report *report = &candidate->report;
    rq_json_add_bool(json, parent, "ok", report->verdict.is_good);
    rq_json_add_string(json, parent, "verdict", report->verdict.text);
    add_phrases(json, parent, "measured", &report->verdict.measured);
    add_phrases(json, parent, "not_measured", &report->verdict.not_measured);
    rq_json_add_uint(json, parent, "hashed_files", report->file_count);
    rq_gguf_record_to_json(json, parent, &report->record);
    if (report->record.version)
        rq_json_add_string(json, parent, "written_by", rq_gguf_record_label(&report->record).text);
    if (report->changes)
        rq_json_add_string(json, parent, "changes", report->changes);
    add_checkpoint(json, parent, "checkpoint", candidate->checkpoint);
    add_checkpoint(json, parent, "source", report->has_source ? source : NULL);
    cJSON *failures = rq_json_add_array(json, parent, "failures");
    for (size_t i = 0; i < report->failure_count; i++)
        add_failure(json, rq_json_add_object(json, failures, NULL), &report->failures[i]);
    cJSON *tensors = rq_json_add_array(json, parent, "tensors");
    for (size_t i = 0; i < report->tensor_count; i++) {
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        add_tensor(json, item, &report->tensors[i]);
        if (report->model)
            add_effect(json, item, &report->model->effects[i]);
    }
    cJSON *kernels = report->kernel_count ? rq_json_add_array(json, parent, "kernels") : NULL;
    for (size_t i = 0; i < report->kernel_count; i++) {
        cJSON *item = rq_json_add_object(json, kernels, NULL);
        rq_json_add_string(json, item, "name", report->kernels[i].name.text);
        rq_json_add_number(json, item, "error", report->kernels[i].error);
        rq_json_add_number(json, item, "tolerance", report->kernels[i].tolerance);
    }
    if (report->model)
        add_predictions(json, parent, report);
}
