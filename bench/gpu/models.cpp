/* Whole models against the reference back end, by their logits on the same tokens. */
#include "bench/gpu/check.h"

void run_segment(session &run, rq_model *model, const int32_t *tokens, const rq_segment &segment,
                 float *logits) {
    const std::vector<rq_segment> segments = {segment};
    const rq_batch batch = batch_of(tokens, segments, logits);
    run.require(rq_model_run(model, &batch, &run.error));
}

std::vector<float> feed(session &run, rq_model *model, const std::vector<int32_t> &tokens,
                        const schedule &batches) {
    const size_t vocabulary = model->architecture.vocabulary;
    std::vector<float> logits(tokens.size() * vocabulary, NAN);
    const cache_handle cache = open_cache(run, model);
    for (size_t position = 0, turn = 0; position < tokens.size(); turn++) {
        const size_t count = rq_min(batches[turn % batches.size()], tokens.size() - position);
        run_segment(run, model, &tokens[position], {cache.get(), count, position},
                    &logits[position * vocabulary]);
        position += count;
    }
    return logits;
}

/* How far below the reference's best the greedy token after a prompt is, with and without the
 * prompt's logits, which take different kernels. */
static double greedy_shortfall(session &run, rq_model *model, const std::vector<int32_t> &tokens,
                               size_t count, const std::vector<float> &expected) {
    const size_t vocabulary = model->architecture.vocabulary;
    const float *last = &expected[(count - 1) * vocabulary];
    std::vector<float> logits(count * vocabulary);
    const cache_handle cache = open_cache(run, model);
    double shortfall = 0;
    for (float *wanted : {logits.data(), static_cast<float *>(nullptr)}) {
        int32_t next = -1;
        run_segment(run, model, tokens.data(), {cache.get(), count, 0, &next, {0, 0, 1}}, wanted);
        shortfall += *std::max_element(last, last + vocabulary) - last[next];
    }
    return shortfall;
}

struct layer_result {
    std::vector<float> stream;
    std::vector<rq_route> routes;
};

/* The last layer alone, as verification and calibration run it. */
static layer_result run_layer(session &run, rq_model *model, size_t count) {
    layer_result result = {std::vector<float>(count * rq_stream_width(&model->architecture)),
                           std::vector<rq_route>(count * model->architecture.mixture.routes)};
    rq_random random = {1};
    for (float &value : result.stream)
        value = rq_random_normal(&random);
    const cache_handle cache = open_cache(run, model);
    const std::vector<rq_segment> segments = {{cache.get(), count}};
    rq_batch batch = batch_of(nullptr, segments, nullptr);
    batch.stream = result.stream.data();
    batch.routes = result.routes.data();
    const size_t last = model->architecture.layers - 1;
    rq_attention &attention = model->weights.layers[last].attention;
    attention.carries = model->architecture.kinds[last].borrows;
    layer_of(model, last, RQ_BOTH_BLOCKS).run_on(run, batch);
    attention.carries = false;
    return result;
}

/* At the worst token that takes the reference's experts, which most must do. */
static void check_layer(session &run, rq_model *reference, rq_model *model,
                        const model_shape &shape, const std::string &name) {
    const size_t per_token = shape.mixture.routes,
                 count = rq_min(per_token || shape.interval ? 40 : 6, model->context);
    const layer_result expected = run_layer(run, reference, count);
    layer_result actual = run_layer(run, model, count);
    const size_t width = rq_stream_width(&model->architecture);
    size_t rerouted = 0;
    for (size_t token = 0; token < count; token++) {
        const rq_route *ours = actual.routes.data() + token * per_token;
        if (std::is_permutation(ours, ours + per_token, expected.routes.data() + token * per_token,
                                [](rq_route a, rq_route b) { return a.expert == b.expert; }))
            continue;
        rerouted++;
        std::copy_n(&expected.stream[token * width], width, &actual.stream[token * width]);
    }
    if (per_token)
        run.record("rerouted " + name, double(rerouted) / double(count), 0.25);
    run.record("layer " + name, row_error(expected.stream, actual.stream, width), batch_tolerance);
}

void check_model(session &run, const model_shape &shape, const model_recipe &recipe,
                 size_t single_tokens, size_t all_tokens) {
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint = generate_model(run, generated, shape, recipe);
    const model_handle reference = open_model(run, checkpoint, all_tokens);
    const model_handle model = open_model(run, checkpoint, all_tokens);
    load_model(run, reference.get(), &rq_reference_backend);
    load_model(run, model.get(), run.backend);
    std::vector<int32_t> tokens = random_tokens(all_tokens, shape.vocabulary);
    std::vector<float> expected =
        feed(run, reference.get(), tokens, {rq_reference_backend.max_batch});

    const std::string name = std::string(shape.name) + " " + recipe.linear[0] +
                             (recipe.linear.size() > 1 ? " and others" : "");
    /* Where two experts all but tie, rounding picks the other, and that token strays. Such a
     * model has one layer, so that the later tokens do not. */
    const bool tips = shape.mixture.routes < shape.mixture.experts;
    const auto compare = [&](const std::string &kind, const schedule &batches, double tolerance) {
        const std::vector<float> actual = feed(run, model.get(), tokens, batches);
        const double quantile = tips ? 0.75 : shape.interval ? 0.9 : 1;
        run.record(kind + name, row_error(expected, actual, shape.vocabulary, quantile), tolerance);
        if (shape.interval && !tips)
            run.record("worst of " + kind + name, row_error(expected, actual, shape.vocabulary),
                       delta_allowance * tolerance);
    };

    /* Batches start and end inside tiles, and single tokens read the cache that they leave. */
    compare("batches ", {7, 1, 131, 3, 1, run.backend->max_batch - 1, 1}, batch_tolerance);
    if (!tips)
        run.record("greedy " + name, greedy_shortfall(run, model.get(), tokens, 9, expected), 0.05);
    check_layer(run, reference.get(), model.get(), shape, name);

    tokens.resize(single_tokens);
    expected.resize(single_tokens * shape.vocabulary);
    compare("tokens ", {1}, token_tolerance);
}

void check_huge_scores(session &run, const model_shape &shape) {
    constexpr size_t count = 70;
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint =
        generate_model(run, generated, shape, {{"bf16"}, "bf16", false, nullptr, 1, 1e12f});
    const model_handle model = open_model(run, checkpoint, count);
    load_model(run, model.get(), run.backend);
    const std::vector<float> logits = feed(
        run, model.get(), random_tokens(count, model->architecture.vocabulary), {count - 2, 1});
    const auto is_lost = [](float logit) { return !std::isfinite(logit); };
    run.record(std::string("finite at ") + shape.name,
               double(std::count_if(logits.begin(), logits.end(), is_lost)), 0);
}

void check_models(session &run) {
    /* Between them: each width of head, and 1, 3 and 18 query heads to a KV head. */
    static const model_shape ragged[] = {
        {"biased llama", "llama", 2, 75, 101, 3, 1, 22, 131, true, false},
        {"qwen2", "qwen2", 1, 64, 48, 2, 2, 128, 67, false, true},
        {"qwen3", "qwen3", 1, 40, 33, 1, 1, 130, 67, false, false},
        {"crowded llama", "llama", 1, 40, 33, 18, 1, 2, 67, false, false},
    };
    const model_recipe assorted = {
        {"int4:g32", "int4:g128", "fp8", "unary", "int8:g32", "f16", "bf16", "f32"}, "int4", false};
    for (const auto &[name, gain] :
         {std::pair{"heads above f16", 1e7f}, {"heads below f16", 1e-7f}})
        check_model(run, {name, "llama", 1, 40, 9, 2, 1, 8, 31},
                    {{"bf16", "fp8"}, "bf16", false, nullptr, gain}, 9, 18);
    check_huge_scores(run, {"huge scores", "llama", 1, 40, 9, 2, 1, 8, 31});
    /* Each matrix has its own type, and so its own launch. */
    const model_shape blocked = {"GGUF llama", "llama", 2, 256, 256, 2, 1, 128, 31, true, false};
    const model_recipe types = {{"gguf:Q4_K", "gguf:Q6_K", "gguf:Q4_0", "gguf:Q2_K", "gguf:IQ4_NL",
                                 "gguf:IQ4_XS", "gguf:Q3_K", "gguf:Q5_0", "gguf:Q4_1", "gguf:Q8_0",
                                 "gguf:Q5_1", "gguf:Q5_K", "gguf:Q3_K", "gguf:Q6_K"},
                                "gguf:Q6_K",
                                false};
    check_model(run, blocked, types, run.quick ? 3 : 300, run.quick ? 12 : 300);
    /* Trellises share their launches in the first, and have their own in the second. */
    check_model(run, {"trellis llama", "llama", 1, 141, 300, 2, 1, 24, 31, true, true},
                {{"trellis4"}, "trellis6", false}, run.quick ? 3 : 300, run.quick ? 12 : 300);
    check_model(run, {"trellis gpt2", "gpt2", 1, 48, 130, 2, 2, 24, 31, true, true},
                {trellises, "trellis5", false}, run.quick ? 3 : 300, run.quick ? 12 : 300);
    if (run.quick) {
        check_model(run, ragged[0], assorted, 35, 145);
        check_model(run, ragged[1], {{"int8", "int3", "int5", "int6"}, "fp8", false}, 35, 145);
        check_model(run, ragged[2], {{"fp8"}, "unary", false}, 35, 75);
        check_model(run, ragged[3], {{"bf16"}, "f16", false}, 35, 35);
        check_model(run, {"wide llama", "llama", 1, 4203, 9, 1, 1, 8, 11, true, true},
                    {{"int4"}, "int8", false}, 2, 9);
        check_model(run, {"deep llama", "llama", 1, 8, 16400, 1, 1, 8, 11, true, true},
                    {{"int8"}, "bf16", false}, 1, 9);
        return;
    }
    for (const model_shape &shape : ragged) {
        check_model(run, shape, assorted, 2300, 2300);
        for (const char *encoding :
             {"int8", "int6", "int5", "int4", "int3", "fp8", "unary", "f16", "bf16"})
            check_model(run, shape, {{encoding}, encoding, false}, 300, 300);
    }
    /* Kernels overlap the most, and fill the GPU, at a real model's widths. */
    for (const char *encoding : {"int8", "int4", "fp8", "nvfp4", "mxfp4", "gguf:Q4_K", "gguf:Q6_K",
                                 "gguf:IQ4_XS", "trellis3", "trellis4"})
        check_model(run, {"8B layers", "llama", 2, 4096, 14336, 32, 8, 128, 250, false, false},
                    {{encoding}, "int8", true}, 200, 200);
}
