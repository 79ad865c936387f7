/* A prompt has enough tokens to repay turning each quantized weight into 16 bits. With AMX those
 * are bf16, for every kind but a trellis. Otherwise they are integers, for the kinds that would be
 * multiplied in f32. Either way, two columns make a word. */
#include <stdlib.h>

#include "runtime/cpu/device.h"

/* The blocks that are made bf16 at once. They then fill two thirds of the first cache. */
enum { STRETCH = 16 };

bool rq_cpu_choose_prefill(rq_device *device, rq_error *error) {
    const char *choice = getenv("REQUANT_PREFILL");
    if (!choice || !*choice)
        choice = rq_has_amx() ? "bf16" : "integer";
    if (strcmp(choice, "bf16") != 0)
        return strcmp(choice, "integer") == 0 ||
               rq_fail_usage(error, "REQUANT_PREFILL must be integer or bf16");
    device->prefill_units = rq_bf16_units();
    return device->prefill_units ||
           rq_fail_usage(error, "REQUANT_PREFILL=bf16 needs AMX or AVX512-BF16");
}

bool rq_cpu_takes_pairs(const rq_device *device, rq_panel_kind kind) {
    if (rq_panel_is_integer(kind))
        return device->prefill_units;
    return rq_panel_is_scaled_float(kind) &&
           (device->prefill_units || device->kernels->multiply_shorts);
}

void rq_cpu_make_pairs(const rq_device *device, const rq_inputs *input) {
    const rq_units *units = device->bf16 ? device->bf16 : device->prefill_units;
    if (units)
        units->line_up(input->pairs, 0, rq_dense_of(input->values, 1, input->stride * RQ_BLOCK));
    else
        device->kernels->round_to_shorts(input);
}

/* Outer scales are applied to the sums, so that fp8 stays exact. */
static void multiply_in_bf16(const rq_device *device, const rq_panels *panels, size_t panel,
                             const rq_inputs *inputs, float *outputs) {
    _Alignas(64) float columns[RQ_BLOCK_VALUES], sums[RQ_CPU_BATCH * RQ_PANEL], scales[RQ_PANEL];
    _Alignas(64) uint32_t words[STRETCH][RQ_BLOCK_VALUES / 2];
    const rq_units *units = device->prefill_units;
    const size_t stretch = panels->kind == RQ_PANEL_FP8 ? panels->group_blocks : STRETCH;
    memset(outputs, 0, inputs->count * RQ_PANEL * sizeof(float));
    for (size_t first = 0; first < panels->blocks; first += stretch) {
        const size_t blocks = rq_min(stretch, panels->blocks - first);
        for (size_t b = 0; b < blocks; b++) {
            device->kernels->dequantize(panels, panel, first + b, columns);
            units->weave(words[b], rq_transposed(rq_dense_of(columns, RQ_BLOCK, RQ_PANEL)));
        }
        units->multiply(words[0], blocks * RQ_LINE_WORDS, inputs->pairs + first * RQ_LINE_WORDS,
                        rq_pitch_of_pairs(inputs->stride), inputs->count, sums, RQ_PANEL);
        const void *header = rq_panels_place(panels, panel * RQ_PANEL, first).header;
        for (size_t lane = 0; lane < RQ_PANEL; lane++)
            scales[lane] = rq_panel_outer_scale(panels->kind, header, lane);
        device->kernels->add_scaled(outputs, sums, scales, inputs->count);
    }
    /* These kinds are otherwise all but exact, and bf16 alone would raise their KL by 4%. */
    if (rq_panel_is_scaled_float(panels->kind) && device->kernels->add_outliers_rests)
        device->kernels->add_outliers_rests(panels, panel, inputs, outputs, RQ_PANEL);
}

void rq_cpu_multiply_pairs(const rq_device *device, const rq_panels *panels, size_t panel,
                           const rq_inputs *inputs, float *outputs) {
    if (device->prefill_units)
        multiply_in_bf16(device, panels, panel, inputs, outputs);
    else
        device->kernels->multiply_shorts(panels, panel, inputs, outputs, RQ_PANEL);
}
