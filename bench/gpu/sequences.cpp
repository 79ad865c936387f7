/* Several sequences on one device, each against what it gives alone on the reference. */
#include <cstring>

#include "bench/gpu/check.h"

namespace {

struct sequence {
    cache_handle cache;
    std::vector<int32_t> tokens;
    std::vector<float> expected, logits; /* the second, so far */
    std::vector<uint32_t> seen;
    rq_sampling sampling;
    int32_t next;
};

/* So many more tokens of a sequence. */
struct share {
    size_t sequence, count;
    bool samples = true;
};

struct sequence_group {
    session &run;
    const rq_checkpoint *checkpoint;
    size_t context;
    model_handle reference = open_model(run, checkpoint, context);
    model_handle model = open_model(run, checkpoint, context);
    size_t vocabulary = model->architecture.vocabulary;
    model_part whole = {model.get(), rq_forward};
    std::vector<sequence> sequences = {};
    rq_random random = {1};
    size_t wrong_tokens = 0;

    /* Each has its own text, and samples in its own way. */
    void open(size_t count) {
        load_model(run, reference.get(), &rq_reference_backend);
        load_model(run, model.get(), run.backend);
        const rq_sampling settings[] = {{0, 0, 1, 0, 9}, {1, 0, 1}, {0.8f, 20, 0.9f, 0, 1.5f}};
        sequences.resize(count);
        for (size_t i = 0; i < count; i++) {
            sequence &each = sequences[i];
            each.cache = open_cache(run, model.get());
            for (size_t t = 0; t < context; t++)
                each.tokens.push_back(int32_t(rq_random_bits(&random) % vocabulary));
            while (32 * each.seen.size() < vocabulary)
                each.seen.push_back(uint32_t(rq_random_bits(&random)));
            each.expected =
                feed(run, reference.get(), each.tokens, {rq_reference_backend.max_batch});
            each.sampling = settings[i % RQ_COUNT(settings)];
            each.sampling.seen = each.seen.data();
        }
    }

    void step(const std::vector<share> &shares) {
        std::vector<int32_t> tokens;
        std::vector<rq_segment> segments;
        for (const auto &[index, count, samples] : shares) {
            sequence &each = sequences[index];
            const size_t position = each.logits.size() / vocabulary;
            tokens.insert(tokens.end(), &each.tokens[position], &each.tokens[position] + count);
            each.next = -2;
            segments.push_back({each.cache.get(), count, position, samples ? &each.next : nullptr,
                                each.sampling, float(rq_random_uniform(&random))});
        }
        std::vector<float> logits(tokens.size() * vocabulary, NAN);
        whole.run_on(run, batch_of(tokens.data(), segments, logits.data()));

        float *end = logits.data();
        for (size_t s = 0; s < shares.size(); s++) {
            sequence &each = sequences[shares[s].sequence];
            float *const begin = std::exchange(end, end + shares[s].count * vocabulary);
            each.logits.insert(each.logits.end(), begin, end);
            if (shares[s].samples)
                wrong_tokens += each.next != rq_sample(end - vocabulary, vocabulary, &each.sampling,
                                                       segments[s].draw);
        }
    }

    void record(const std::string &name) {
        std::vector<float> expected, actual;
        for (const sequence &each : sequences) {
            expected.insert(expected.end(), each.expected.data(),
                            each.expected.data() + each.logits.size());
            actual.insert(actual.end(), each.logits.begin(), each.logits.end());
        }
        const bool is_hybrid = model->architecture.delta.layers;
        run.record("sequences " + name,
                   row_error(expected, actual, vocabulary, is_hybrid ? 0.9 : 1), batch_tolerance);
        if (is_hybrid)
            run.record("worst of sequences " + name, row_error(expected, actual, vocabulary),
                       delta_allowance * batch_tolerance);
        run.record("their samples " + name, double(wrong_tokens), 0);
    }
};

} // namespace

/* The first batch is longer than the context. At the end, two sequences take turns alone. */
static void check_together(session &run, const model_shape &shape, size_t scale) {
    generated_checkpoint generated(run);
    const model_recipe recipe = {{"int4:g32", "int8", "bf16"}, "int8", false};
    sequence_group group = {run, generate_model(run, generated, shape, recipe), 19 * scale + 5};
    group.open(3);
    group.step({{0, 19 * scale}, {1, 1}, {2, 11 * scale}});
    group.step({{1, 1}, {0, 1}});
    group.step({{2, 1}, {1, 9 * scale, false}, {0, 1}});
    group.step({{0, 1}});
    group.step({{2, 2}});
    const size_t recorded = group.whole.calls;
    for (const size_t index : {0, 2, 0, 2})
        group.step({{index, 1}});
    run.record(std::string("recorded anew ") + shape.name, double(group.whole.calls - recorded), 0);
    group.record(shape.name);
}

/* More of them sample than there are rows of logits. */
static void check_crowd(session &run) {
    generated_checkpoint generated(run);
    const model_shape shape = {"in a crowd", "llama", 1, 16, 9, 1, 1, 8, 37};
    sequence_group group = {run, generate_model(run, generated, shape, {{"bf16"}, "bf16", false}),
                            2};
    std::vector<share> shares;
    for (size_t i = 0; i < RQ_GPU_LOGIT_ROWS + 2; i++)
        shares.push_back({i, 2});
    group.open(shares.size());
    group.step(shares);
    group.record(shape.name);
}

/* A budget with room for two caches refuses a third, until one of them is closed. */
static void check_budget(session &run, const model_shape &shape) {
    generated_checkpoint generated(run);
    const model_handle model =
        open_model(run, generate_model(run, generated, shape, {{"int8"}, "int8", false}), 40);
    model->vram = vram_for(run, model.get(), shape.layers);
    model->vram += 2 * (model->placement.cache + model->placement.state) - 1;
    load_model(run, model.get(), run.backend);
    cache_handle first = open_cache(run, model.get());
    const cache_handle second = open_cache(run, model.get());
    const bool refused = !run.backend->open_cache(model->device, &run.error) &&
                         strstr(run.error.message, "too little GPU memory for another sequence");
    run.record("a cache past the budget is refused", !refused, 0);
    first.reset();
    first = open_cache(run, model.get());
}

void check_sequences(session &run) {
    /* Every expert takes every token, so that no route can tip. The window hides just one key from
     * the first warp's queries. */
    const model_shape ragged[] = {
        {"llama", "llama", 2, 43, 33, 3, 1, 22, 67, true},
        model_shape{"qwen3_moe", "qwen3_moe", 1, 41, 0, 2, 1, 8, 67}.routed(3, 3, 19),
        model_shape{"qwen3_5_moe", "qwen3_5_moe", 2, 41, 0, 1, 1, 24, 67}
            .routed(2, 2, 9, 10)
            .hybrid(1, 2, 13, 19, 4),
        {"gpt2", "gpt2", 1, 22, 33, 1, 1, 22, 67, true, true},
        model_shape{"gemma2", "gemma2", 2, 24, 9, 1, 1, 22, 67, false, true}.sliding(15),
    };
    for (const model_shape &shape : ragged)
        check_together(run, shape, run.quick ? 1 : 7);
    check_crowd(run);
    check_budget(run, ragged[2]);
    if (!run.quick)
        check_together(run, {"8B layers", "llama", 2, 4096, 14336, 32, 8, 128, 250}, 7);
}
