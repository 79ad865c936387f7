#include "verify/tensors.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/parallel.h"
#include "formats/names.h"
#include "formats/packed/settings.h"
#include "model/family.h"
#include "runtime/model.h"

/* What members of a team tell each other of a tensor. */
struct measurement {
    rq_stats stats, worst;
    size_t worst_expert;
    bool differs; /* in integers */
};

struct job {
    rq_report *report;
    const rq_checkpoint *source;
    rq_progress progress;
    size_t first; /* of this member's tensors */
    struct measurement *measurements;
};

static rq_failure failure_of(const char *check, const rq_tensor *tensor) {
    return (rq_failure){check, rq_path_name(rq_tensor_path(tensor)), .tensor = tensor->name};
}

static void keep_worst(struct measurement *found, size_t expert, const rq_stats *stats) {
    if (!expert || rq_largest_first(-rq_sqnr_db(stats), -rq_sqnr_db(&found->worst)) < 0) {
        found->worst_expert = expert;
        found->worst = *stats;
    }
}

static bool measure(const rq_tensor_error *entry, struct measurement *found, rq_error *error) {
    const rq_tensor *const pair[] = {entry->original, entry->tensor};
    const rq_tiling tiling = rq_tiling_of(&pair[0]->shape, pair[0]->encoding, pair[1]->encoding);
    const size_t strip_rows = rq_min(rq_strip_rows(rq_plain_encoding(RQ_F32)), tiling.matrix_rows);
    const rq_isa isa = rq_isa_best();
    rq_scratch stored[2] = {0}, values[2] = {0};
    rq_stats matrix_stats = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        rq_band bands[2];
        for (int side = 0; ok && side < 2; side++)
            ok = rq_read_band(pair[side], &window, &stored[side], &bands[side], error) &&
                 rq_scratch_reserve(&values[side], strip_rows * window.cols * sizeof(float), error);
        rq_stats band_stats = {0};
        for (size_t row = 0; ok && row < window.rows; row += strip_rows) {
            rq_band strip;
            for (int side = 0; side < 2; side++) {
                strip = rq_band_slice(&bands[side], row, strip_rows);
                rq_decode(&strip, values[side].data, isa);
            }
            rq_measure(&band_stats, values[0].data, values[1].data, strip.rows, strip.cols, isa);
        }
        rq_stats_add(&found->stats, &band_stats);
        rq_stats_add(&matrix_stats, &band_stats);
        if (window.first_row + window.rows == window.matrix_rows) {
            keep_worst(found, window.matrix, &matrix_stats);
            matrix_stats = (rq_stats){0};
        }
    }
    for (int side = 0; side < 2; side++) {
        rq_scratch_free(&stored[side]);
        rq_scratch_free(&values[side]);
    }
    return ok;
}

/* Floats cannot compare large integers or the infinities of a mask, so bytes settle those. */
static bool compare_tensor(void *context, size_t index, rq_error *error) {
    struct job *job = context;
    const rq_tensor_error *entry = &job->report->tensors[job->first + index];
    struct measurement *found = &job->measurements[job->first + index];
    const rq_tensor *tensor = entry->tensor, *original = entry->original;
    const bool real = rq_encoding_is_real(tensor->encoding);
    bool identical = false;
    if ((!real || rq_may_be_infinite(tensor)) &&
        !rq_tensors_identical(original, tensor, &identical, error))
        return false;
    if (!identical && !measure(entry, found, error))
        return false;
    found->differs = !real && !identical && rq_encoding_equal(original->encoding, tensor->encoding);
    return rq_progress_add(&job->progress, rq_tensor_bytes(tensor), error);
}

static bool judge(struct job *job, rq_tensor_error *entry, const struct measurement *found,
                  rq_error *error) {
    const rq_tensor *tensor = entry->tensor;
    rq_stats *stats = &entry->stats;
    *stats = found->stats;
    entry->worst = found->worst;
    entry->worst_expert = found->worst_expert;
    if (found->differs) {
        stats->noise = NAN;
        return rq_report_failure(job->report, failure_of("values", tensor), error,
                                 "%s holds other values than the source's", tensor->name);
    }
    return isfinite(stats->noise) ||
           rq_report_failure(job->report, failure_of("finite", tensor), error,
                             "%s holds NaN or infinity%s", tensor->name,
                             job->source ? ", in the model or in the source" : "");
}

/* Llama 3's rope scaling is a tensor in a GGUF, and part of the config elsewhere. Where the source
 * runs, comparing the settings holds the two to the same frequencies. */
static bool is_a_setting(const rq_tensor *tensor, const rq_model *running) {
    return running && strcmp(tensor->name, RQ_ROPE_DIVISORS_NAME) == 0;
}

/* Calibration gives compressed-tensors its scales for activations anew, and only the KL judges
 * them. */
static bool is_compared(const rq_checkpoint *model, const rq_checkpoint *source,
                        const rq_tensor *tensor, const rq_model *running) {
    if (rq_is_activation_scale(model, tensor) && rq_compressed_settings(model))
        return false;
    return !is_a_setting(tensor, running) || rq_checkpoint_find_logical(source, tensor->name);
}

static const rq_tensor *counterpart(const rq_checkpoint *other, const char *name) {
    const rq_tensor *found = rq_checkpoint_find_tied(other, name);
    found = found ? found : rq_checkpoint_find_any_prefix(other, name);
    /* A stack of fused experts is a module's weight in some forms, and in others a parameter. */
    const rq_address address = rq_parse_name(rq_naming_of(other->config), name);
    if (found || rq_module_role(address.module) != RQ_EXPERT)
        return found;
    return rq_checkpoint_find_at(
        other, (rq_address){address.module, address.layer, *address.suffix ? "" : ".weight"});
}

static bool pair_up(rq_report *report, const rq_tensor *tensor, const rq_checkpoint *source,
                    rq_error *error) {
    const rq_tensor *original = source ? counterpart(source, tensor->name) : tensor;
    if (source && !original)
        return rq_report_failure(report, failure_of("missing", tensor), error,
                                 "%s is not in the source", tensor->name);
    if (!rq_shape_equal(&tensor->shape, &original->shape))
        return rq_report_failure(report, failure_of("shape", tensor), error,
                                 "%s is %s, and %s in the source", tensor->name,
                                 rq_shape_label(&tensor->shape).text,
                                 rq_shape_label(&original->shape).text);
    report->tensors[report->tensor_count++] = (rq_tensor_error){tensor, .original = original};
    return true;
}

static bool is_run(const rq_model *model, const rq_tensor *tensor) {
    for (size_t i = 0; i < model->weights.slot_count; i++)
        if (model->weights.slots[i].tensor == tensor)
            return true;
    return false;
}

/* A tie stands in for one of the source's tensors only where the source has the two alike. */
static bool holds(const rq_checkpoint *model, const rq_checkpoint *source, const rq_tensor *tensor,
                  bool *held, rq_error *error) {
    const rq_tensor *found = counterpart(model, tensor->name);
    const rq_tensor *twin = found ? rq_checkpoint_find_logical(source, found->name) : NULL;
    *held = found;
    return !twin || twin == tensor || rq_tensors_identical(twin, tensor, held, error);
}

/* GGUF and MLX hold only the language model. Transformers keeps a vision tower, but drops tables
 * that it computes, and the layers that only speed up decoding. Exports drop activations' scales.
 */
static bool may_lack(const rq_checkpoint *model, const rq_checkpoint *source,
                     const rq_model *running, const rq_tensor *tensor) {
    static const char *const language_only[] = {"gguf", "mlx", NULL};
    static const char *const dropped[] = {
        "*.inv_freq",    "*.position_ids",
        "*.masked_bias", "*.EncDecAttention.relative_attention_bias.*",
        "mtp.*",         NULL};
    const bool is_causal_mask = tensor->shape.rank == 4 && rq_ends_with(tensor->name, ".bias");
    if (strcmp(model->format, "requant") == 0)
        return false;
    if (is_causal_mask || rq_is_activation_scale(source, tensor) ||
        rq_matches_any(tensor->name, dropped))
        return true;
    return rq_matches_any(model->format, language_only) && running && !is_run(running, tensor);
}

static bool find_missing(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                         const rq_model *running, rq_error *error) {
    const rq_tensor *first_idle = NULL;
    size_t idle = 0;
    bool ok = true, held;
    for (size_t i = 0; ok && i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if (is_a_setting(tensor, running) || !(ok = holds(model, source, tensor, &held, error)) ||
            held)
            continue;
        if (may_lack(model, source, running, tensor))
            first_idle = idle++ ? first_idle : tensor;
        else
            ok =
                rq_report_failure(report, (rq_failure){.check = "missing", .tensor = tensor->name},
                                  error, "%s is in the source, and not in the model", tensor->name);
    }
    return ok && (!first_idle || rq_report_gap(report, error,
                                               "%zu of the source's tensors, such as %s, which the "
                                               "model lacks and text does not need",
                                               idle, first_idle->name));
}

static uint64_t tensor_bytes(const void *entries, size_t index) {
    return rq_tensor_bytes(((const rq_tensor_error *)entries)[index].tensor);
}

static bool compare_tensors(rq_report *report, const rq_checkpoint *source,
                            const rq_observer *observer, rq_error *error) {
    const size_t count = report->tensor_count;
    const rq_portion own = rq_team_portion(report->team, count, tensor_bytes, report->tensors);
    struct job job = {
        report, source, rq_progress_begin(observer, source ? "comparing" : "scanning", own.weight),
        own.first, rq_arena_alloc(&report->arena, count, sizeof *job.measurements, error)};
    bool ok =
        job.measurements && rq_parallel_for(own.end - own.first, compare_tensor, &job, error) &&
        rq_team_merge(report->team, job.measurements, count * sizeof *job.measurements, error);
    for (size_t i = 0; ok && i < count; i++)
        ok = judge(&job, &report->tensors[i], &job.measurements[i], error);
    return ok;
}

bool rq_verify_tensors(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                       const rq_observer *observer, rq_error *error) {
    report->tensors =
        rq_arena_alloc(&report->arena, model->tensor_count, sizeof *report->tensors, error);
    rq_model *running = source ? rq_model_open(source, 0, &(rq_error){0}) : NULL;
    bool ok = report->tensors && (!source || find_missing(report, model, source, running, error));
    for (size_t i = 0; ok && i < model->tensor_count; i++)
        if (!source || is_compared(model, source, &model->tensors[i], running))
            ok = pair_up(report, &model->tensors[i], source, error);
    rq_model_close(running);
    ok = ok && compare_tensors(report, source, observer, error);
    if (!source)
        report->tensor_count = 0;
    return ok;
}

bool rq_verify_min_sqnr(rq_report *report, double limit, rq_error *error) {
    report->gates_sqnr = true;
    for (size_t i = 0; i < report->tensor_count; i++) {
        const rq_tensor_error *entry = &report->tensors[i];
        const bool stack = rq_is_expert_stack(entry->tensor);
        char expert[48] = "";
        if (stack)
            snprintf(expert, sizeof expert, " in expert %zu", entry->worst_expert);
        rq_failure failure = failure_of("min-sqnr", entry->tensor);
        failure.measured = true;
        failure.value = rq_sqnr_db(stack ? &entry->worst : &entry->stats);
        failure.limit = limit;
        if (!(failure.value >= limit) &&
            !rq_report_failure(report, failure, error, "%s has %.2f dB%s, below the limit of %g",
                               failure.tensor, failure.value, expert, limit))
            return false;
    }
    return true;
}
