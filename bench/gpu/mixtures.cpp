/* Mixtures of experts and hybrids: against the reference, and in each placement. */
#include "bench/gpu/check.h"

extern "C" {
#include "runtime/routing.h"
}

uint64_t vram_for(session &run, rq_model *model, size_t layers) {
    const auto plan = [&](uint64_t budget) {
        run.require(rq_placement_make(&model->placement, &model->weights, &model->architecture,
                                      model->context, budget, &run.error));
        return model->placement.device;
    };
    if (layers == model->architecture.layers)
        return plan(UINT64_MAX);
    const uint64_t least = plan(0);
    return plan(least + layers * model->placement.layers[0].experts);
}

/* Logits of few values, so that many tie. The last token has a NaN among them. */
static std::vector<float> tied_logits(size_t count, size_t pitch) {
    rq_random random = {pitch};
    std::vector<float> logits(count * pitch);
    for (float &logit : logits)
        logit = roundf(4 * rq_random_normal(&random)) / 2;
    logits[(count - 1) * pitch] = NAN;
    return logits;
}

static void check_routing(session &run, rq_device *device, const rq_mixture_sizes &m) {
    constexpr size_t count = 19;
    const size_t pitch = rq::padded(int(m.experts));
    const std::vector<float> logits = tied_logits(count, pitch);
    std::vector<rq_route> routes(count * m.routes), expected(m.routes);
    std::vector<float> biases(m.experts), scales(m.experts);
    for (size_t e = 0; e < m.experts; e++)
        biases[e] = float(e % 3) / 7, scales[e] = 1 + float(e % 5);
    rq_mixture weights = {};
    weights.choice_bias = biases.data();
    weights.expert_scales = scales.data();
    const auto send = [&](const std::vector<float> &values) {
        float *sent;
        run.require(device->memory.allocate(&sent, values.size(), "a check", &run.error));
        device->gpu.copy(sent, values.data(), values.size() * sizeof(float));
        return sent;
    };
    rq::routing routing = {int(m.experts), int(m.routes)};
    run.require(device->memory.allocate(&routing.routes, routes.size(), "a check", &run.error));
    rq::route(device->gpu, routing, {m, send(biases), send(scales)}, send(logits), count);
    device->gpu.copy(routes.data(), routing.routes, routes.size() * sizeof(rq_route));
    run.require(device->gpu.finish(&run.error));

    size_t wrong = 0;
    for (size_t token = 0; token < count; token++) {
        rq_route_token(&m, &weights, &logits[token * pitch], expected.data());
        std::vector<bool> taken(m.experts);
        for (size_t rank = 0; rank < m.routes; rank++) {
            const auto [expert, weight] = routes[token * m.routes + rank];
            if (expert >= m.experts || taken[expert])
                wrong++;
            else if (taken[expert] = true; token == count - 1)
                wrong += !std::isnan(weight);
            else
                wrong += expert != expected[rank].expert ||
                         !(fabsf(weight / expected[rank].weight - 1) < 1e-5f);
        }
    }
    run.record("routes " + std::to_string(m.routes) + " of " + std::to_string(m.experts) +
                   (m.sigmoid ? " by sigmoid" : ""),
               double(wrong), 0);
}

void check_placements(session &run, model_shape shape, const model_recipe &recipe, size_t count) {
    shape.layers = 2;
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint = generate_model(run, generated, shape, recipe);
    const std::vector<int32_t> tokens = random_tokens(count, shape.vocabulary);
    std::vector<float> first;
    for (const size_t layers : {shape.layers, size_t{1}, size_t{0}}) {
        const model_handle model = open_model(run, checkpoint, count);
        model->vram = vram_for(run, model.get(), layers);
        load_model(run, model.get(), run.backend);
        const std::vector<float> logits = feed(run, model.get(), tokens, {5, 1, 2, count - 10, 1});
        if (first.empty()) {
            first = logits;
            continue;
        }
        const rq_placement &placement = model->placement;
        const bool misplaced =
            placement.host_layers != shape.layers - layers || !placement.embedding_on_host;
        run.record(std::string("host experts ") + shape.name + (layers ? ", some" : ", all"),
                   count_differences(first, logits) + misplaced, 0);
    }
}

void check_mixtures(session &run) {
    const device_handle device = open_bare_device(run, *run.backend);
    for (const rq_mixture_sizes &sizes : {rq_mixture_sizes{1, 1, 0, 0, false, 1},
                                          {7, 3, 0, 0, false, 1},
                                          {33, 32, 0, 0, true, 1},
                                          {1024, 10, 0, 0, true, 1},
                                          {7, 3, 0, 0, false, 1.5f, true, 1, 1},
                                          {256, 8, 0, 0, true, 2.5f, true, 8, 4},
                                          {120, 9, 0, 0, true, 1, true, 40, 3}})
        check_routing(run, device.get(), sizes);

    /* Where every expert takes every token, no route can tip, so every token counts. */
    const model_shape ragged[] = {
        model_shape{"all routed", "qwen3_moe", 1, 75, 0, 2, 1, 22, 67}.routed(2, 2, 131),
        model_shape{"qwen3_5", "qwen3_5", 3, 43, 33, 2, 1, 24, 67, true}.hybrid(2, 4, 13, 19, 4),
        model_shape{"long taps", "qwen3_5", 1, 40, 9, 1, 1, 8, 31}.hybrid(1, 1, 130, 35, 8),
        model_shape{"all shared", "qwen3_5_moe", 2, 40, 0, 1, 1, 136, 31}
            .routed(2, 2, 9, 21)
            .hybrid(1, 2, 128, 8, 1),
        model_shape{"qwen3_moe", "qwen3_moe", 1, 41, 0, 2, 1, 8, 67}.routed(11, 2, 19, 0, false),
        model_shape{"qwen3_5_moe", "qwen3_5_moe", 1, 41, 0, 2, 1, 8, 67}
            .routed(11, 3, 19, 10)
            .hybrid(1, 2, 8, 9, 3),
    };
    const model_recipe assorted = {
        {"int4:g32", "fp8", "int3", "unary", "int8:g32", "f16", "int5", "bf16", "f32", "int6"},
        "int8",
        false};
    const model_recipe mixed = {{"int8"}, "int8", false, "int4"};
    /* The six stacks of two layers take each of the kernels that GGUF's types have. */
    const model_shape blocked = {"GGUF experts", "qwen3_moe", 2, 256, 0, 1, 1, 32, 31};
    const model_recipe types = {{"gguf:Q4_K", "gguf:Q4_K", "gguf:Q6_K", "gguf:Q5_0", "gguf:Q2_K",
                                 "gguf:Q3_K", "gguf:Q4_K", "gguf:Q4_K", "gguf:Q4_K", "gguf:Q6_K",
                                 "gguf:Q8_0", "gguf:Q5_K", "gguf:IQ4_XS", "gguf:Q6_K"},
                                "gguf:Q3_K",
                                false};
    check_model(run, blocked.routed(2, 2, 256), types, 2, 40);
    check_placements(run, blocked.routed(4, 1, 256), types, 12);
    /* The six stacks take each of these, and rows end inside a tile. */
    const model_shape floats = {"FP4 experts", "qwen3_moe", 2, 96, 0, 1, 1, 32, 31};
    const model_recipe narrow = {{"nvfp4", "mxfp4", "fp8:channel", "int8:offset"}, "nvfp4", false};
    check_model(run, floats.routed(2, 2, 160), narrow, 2, 40);
    check_placements(run, floats.routed(4, 1, 160), narrow, 12);
    const model_shape rotated = {"trellis experts", "qwen3_moe", 2, 75, 0, 1, 1, 32, 31};
    const model_recipe rings = {trellises, "int8", false};
    check_model(run, rotated.routed(2, 2, 141), rings, 2, 40);
    check_model(run, rotated.routed(2, 2, 33), {{"int8"}, "int8", false, "trellis4"}, 2, 40);
    check_placements(run, rotated.routed(4, 1, 141), rings, 12);
    if (run.quick) {
        check_model(run, ragged[0], mixed, 3, 280);
        for (const model_shape &shape : {ragged[1], ragged[2], ragged[3], ragged[4], ragged[5]})
            check_model(run, shape, assorted, shape.layers > 1 ? 35 : 12, 45);
        check_placements(run, ragged[4], assorted, 16);
        check_placements(run, ragged[5], mixed, 16);
        return;
    }
    for (const model_shape &shape : ragged)
        check_model(run, shape, assorted, 300, 2300);
    for (const char *encoding : assorted.linear) {
        check_model(run, ragged[0], {{encoding}, "int8", false}, 40, 300);
        check_placements(run, ragged[5], {{encoding}, encoding, false}, 300);
    }
    for (const char *type : gguf_types) {
        model_shape shape = blocked;
        shape.name = type;
        check_model(run, shape.routed(2, 2, 512), {{"int8"}, type, false, type}, 40, 300);
        check_placements(run, shape.routed(11, 3, 512), {{"int8"}, type, false, type}, 300);
    }
    /* Real widths, with fewer experts, since the reference decodes each one for every batch. */
    const model_shape real[] = {
        model_shape{"30B-A3B layer", "qwen3_moe", 1, 2048, 0, 32, 4, 128, 250}.routed(32, 8, 768),
        model_shape{"35B-A3B layer", "qwen3_5_moe", 1, 2048, 0, 16, 2, 256, 250}
            .routed(32, 8, 512, 512)
            .hybrid(16, 32, 128, 128, 4),
    };
    for (const model_shape &shape : real) {
        check_model(run, shape, {{"int8"}, "int8", true, "int4"}, 200, 200);
        check_placements(run, shape, {{"int8"}, "int8", true, "int4"}, 200);
    }
}
