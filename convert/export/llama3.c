#include "convert/export/llama3.h"

#include <math.h>

#include "formats/names.h"
#include "model/rope.h"
#include "runtime/model.h"

/* Only the ratios of the three settings matter, so the context is Llama 3's own where it fits. */
enum { USUAL_CONTEXT = 8192 };

/* Each pair keeps a share of its frequency, which rises along a line as the pair makes from `low`
 * to `high` turns in the original context. */
struct ramp {
    size_t count;
    double turns[RQ_MAX_HEAD_DIM / 2], shares[RQ_MAX_HEAD_DIM / 2];
    double low, high, miss;
};

static void try_line(struct ramp *ramp, size_t fast, size_t slow) {
    const double width =
        (ramp->turns[fast] - ramp->turns[slow]) / (ramp->shares[fast] - ramp->shares[slow]);
    const double low = ramp->turns[slow] - ramp->shares[slow] * width;
    double miss = 0;
    for (size_t i = 0; i < ramp->count; i++)
        miss = fmax(miss, fabs(fmin(fmax((ramp->turns[i] - low) / width, 0), 1) - ramp->shares[i]));
    if (low > 0 && isfinite(width) && width > 0 && miss < ramp->miss) {
        ramp->low = low;
        ramp->high = low + width;
        ramp->miss = miss;
    }
}

static bool add_settings(rq_config_edit *edit, const rq_architecture *a) {
    const size_t context = rq_min(USUAL_CONTEXT, rq_ceil_div(a->max_context, 2));
    struct ramp ramp = {.count = a->ropes[0].dim / 2, .miss = 1e-4};
    double least = 1;
    for (size_t i = 0; i < ramp.count; i++) {
        ramp.turns[i] = (double)context * rq_rope_frequency(&a->ropes[0], i) / (2 * M_PI);
        ramp.shares[i] = (double)a->ropes[0].frequencies[i] / rq_rope_frequency(&a->ropes[0], i);
        least = fmin(least, ramp.shares[i]);
    }
    if (least == 1)
        return true;
    for (size_t i = 0; i < ramp.count; i++)
        ramp.shares[i] = (ramp.shares[i] - least) / (1 - least);
    for (size_t slow = 0; slow < ramp.count; slow++)
        for (size_t fast = 0; fast < slow; fast++)
            try_line(&ramp, fast, slow);

    rq_json_builder *json = &edit->json;
    cJSON *scaling =
        rq_json_add_object(json, edit->language, rq_config_clear(edit->language, "rope_scaling"));
    rq_json_add_string(json, scaling, "rope_type", "llama3");
    rq_json_add_number(json, scaling, "factor", 1 / least);
    rq_json_add_number(json, scaling, "low_freq_factor", ramp.low);
    rq_json_add_number(json, scaling, "high_freq_factor", ramp.high);
    rq_json_add_uint(json, scaling, "original_max_position_embeddings", context);
    return ramp.low > 0 && a->ropes[0].gain == 1;
}

bool rq_restore_llama3(rq_config_edit *edit, const rq_checkpoint *source, rq_error *error) {
    if (!rq_checkpoint_find_logical(source, RQ_ROPE_DIVISORS_NAME))
        return true;
    rq_model *model = rq_model_open(source, 0, error);
    const bool ok = model && (add_settings(edit, &model->architecture) ||
                              rq_fail(error, "%s: no rope_scaling gives its " RQ_ROPE_DIVISORS_NAME,
                                      source->path));
    rq_model_close(model);
    return ok;
}
