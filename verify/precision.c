#include "verify/precision.h"

#include "verify/heads.h"

/* Rounding both models' products to bf16 is like an error of about 50 dB in every matrix, and 2% is
 * 17 dB. The rest is room for calibration, which makes an error count for less than its size. */
static const double coarse_sqnr_db = 27.5;

/* A narrower model has too few terms in a sum to average its roundings, and takes no time. */
enum { MIN_HIDDEN = 256 };

/* It goes by the bulk of the layers' weights, since a few coarse tensors may matter little. */
bool rq_errors_dwarf_bf16(const rq_report *report, const rq_model *model) {
    const rq_weights *weights = &model->weights;
    uint64_t all = 0, coarse = 0;
    for (size_t i = weights->layers[0].first_slot; i < weights->slot_count; i++) {
        const rq_slot *slot = &weights->slots[i];
        const rq_tensor_error *entry = rq_report_find(report, slot->tensor);
        const uint64_t count = slot->repeats ? 0 : rq_shape_count(&slot->tensor->shape);
        all += count;
        coarse += entry && rq_sqnr_db(&entry->stats) < coarse_sqnr_db ? count : 0;
    }
    return model->architecture.hidden >= MIN_HIDDEN && coarse > all / 2;
}

bool rq_head_bears_bf16(const rq_lane *source, float *stream, size_t positions, bool *bears,
                        rq_error *error) {
    enum { TRIED_POSITIONS = 32 };
    static const double bearable_kl = 1e-4;
    rq_prediction exact[TRIED_POSITIONS], rounded[TRIED_POSITIONS];
    const rq_ending endings[] = {{source->in_f32, stream, .predictions = exact},
                                 {source->measured, stream, .predictions = rounded}};
    positions = rq_min(positions, TRIED_POSITIONS);
    if (!rq_compare_heads(endings, RQ_COUNT(endings), NULL, positions, NULL, error))
        return false;
    *bears = rq_mean_kl(&endings[1], positions) < bearable_kl;
    return true;
}
