#include "verify/input_rounding.h"

#include <math.h>

#include "quant/gguf/gguf.h"
#include "quant/stats.h"

/* Rounding to a step loses a twelfth of its square. */
static double rounding_energy(rq_dense inputs, size_t block) {
    double energy = 0;
    for (size_t first = 0; first < inputs.rows * inputs.cols; first += block) {
        const double step = rq_peak(inputs.values + first, block, rq_isa_best()) / INT8_MAX;
        energy += (double)block * step * step / 12;
    }
    return energy;
}

/* Rounded inputs meet every weight, while a calibrated weight's error meets only what the
 * surrogate's directions leave of the inputs. */
bool rq_add_input_noise(rq_curve *curve, size_t points, const rq_surrogate *surrogate,
                        rq_dense inputs, rq_error *error) {
    double lost[RQ_MAX_CANDIDATES + 1] = {0}, left = 0;
    for (size_t i = 0; i < points; i++) {
        const rq_point *point = &curve->points[i];
        if (isfinite(point->noise) && point->encoding.codec->gguf)
            lost[i] = rounding_energy(inputs, point->encoding.codec->gguf->values);
    }
    rq_scratch scratch = {0};
    if (!rq_scratch_reserve(&scratch, inputs.rows * inputs.rows * sizeof(float), error))
        return false;
    rq_surrogate_project(surrogate, inputs, scratch.data);
    rq_scratch_free(&scratch);
    for (size_t i = 0; i < inputs.rows * inputs.cols; i++)
        left += (double)inputs.values[i] * inputs.values[i];
    for (size_t i = 0; isnormal(left) && i < points; i++)
        curve->points[i].noise += lost[i] / left;
    return true;
}
