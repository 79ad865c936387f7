/* Passes through each part of a model, and what their watchers see, against the reference. */
#include "bench/gpu/check.h"

namespace {

/* A projection, in terms that are the same on every back end. */
struct sighting {
    std::vector<size_t> form; /* its count, its expert and its flags, then its readers' slots */
    std::vector<float> inputs, shares;
    size_t cols;
};

struct outcome {
    const rq_model *model;
    size_t limit; /* the watcher ends the pass when it has seen this many */
    std::vector<float> stream, logits;
    std::vector<rq_route> routes;
    std::vector<sighting> sightings;

    size_t slot_of(const void *reader) const {
        const rq_slot *slots = model->weights.slots;
        const auto holds = [&](const rq_slot &slot) {
            return (slot.matrix && *slot.matrix == reader) || (slot.stack && *slot.stack == reader);
        };
        return std::find_if(slots, slots + model->weights.slot_count, holds) - slots;
    }

    static bool watch(void *context, const rq_projection *shown) {
        auto &self = *static_cast<outcome *>(context);
        sighting &seen = self.sightings.emplace_back();
        seen.form = {shown->count, shown->expert, shown->adds_to_stream, shown->shares != nullptr};
        for (const void *reader : shown->readers)
            if (reader)
                seen.form.push_back(self.slot_of(reader));
        seen.cols = rq_tensor_cols(self.model->weights.slots[self.slot_of(*shown->readers)].tensor);
        for (size_t row = 0; row < shown->count; row++) {
            const float *inputs = shown->inputs + row * shown->stride;
            seen.inputs.insert(seen.inputs.end(), inputs, inputs + seen.cols);
        }
        if (shown->shares)
            seen.shares.assign(shown->shares, shown->shares + shown->count);
        return self.sightings.size() < self.limit;
    }
};

/* Two sequences on one back end, of which the second is a lone token. */
struct watched_model {
    session &run;
    model_handle model;
    std::vector<int32_t> tokens = random_tokens(model->context, model->architecture.vocabulary);
    cache_handle first = open_cache(run, model.get()), second = open_cache(run, model.get());

    outcome pass(model_part part, const std::vector<float> &stream, size_t limit = SIZE_MAX) const {
        const rq_architecture &a = model->architecture;
        const size_t count = tokens.size();
        outcome result = {model.get(), limit, stream, std::vector<float>(count * a.vocabulary),
                          std::vector<rq_route>(count * a.mixture.routes)};
        const std::vector<rq_segment> segments = {{first.get(), count - 1}, {second.get(), 1}};
        rq_batch batch = batch_of(tokens.data(), segments, result.logits.data());
        batch.stream = stream.empty() ? nullptr : result.stream.data();
        batch.routes = result.routes.data();
        batch.watch = outcome::watch;
        batch.watch_context = &result;
        part.model = model.get();
        part.run_on(run, batch);
        return result;
    }
};

struct verdict {
    double misshown = 0, normed = 0, inputs = 0, results = 0, bad_endings = 0;

    void compare_sightings(const outcome &expected, const outcome &actual) {
        misshown += expected.sightings.size() != actual.sightings.size();
        for (size_t i = 0; i < rq_min(expected.sightings.size(), actual.sightings.size()); i++) {
            const sighting &theirs = expected.sightings[i], &ours = actual.sightings[i];
            if (theirs.form != ours.form) {
                misshown++;
                continue;
            }
            double &worst = i == 0 ? normed : inputs;
            worst = worse(worst, row_error(theirs.inputs, ours.inputs, theirs.cols));
            if (!theirs.shares.empty())
                inputs = worse(inputs, row_error(theirs.shares, ours.shares, 1));
        }
    }

    /* Wherever the watcher stops, it sees no more and nothing comes out but a mixture's routes. */
    void try_endings(const watched_model &gpu, const model_part &part,
                     const std::vector<float> &stream, const outcome &whole) {
        const auto same = [](rq_route a, rq_route b) { return a.expert == b.expert; };
        const size_t last = whole.sightings.size();
        for (size_t limit = 1; limit <= last; limit++) {
            if (limit > 3 && limit + 1 < last)
                continue;
            const outcome ended = gpu.pass(part, stream, limit);
            bad_endings += ended.sightings.size() != limit || ended.stream != stream ||
                           ended.logits != std::vector<float>(ended.logits.size());
            bad_endings += limit > 1 && !std::equal(ended.routes.begin(), ended.routes.end(),
                                                    whole.routes.begin(), same);
        }
    }
};

} // namespace

static watched_model load_watched(session &run, const rq_checkpoint *checkpoint, size_t count,
                                  const rq_backend *backend) {
    model_handle model = open_model(run, checkpoint, count);
    load_model(run, model.get(), backend);
    for (size_t i = 0; i < model->architecture.layers; i++) {
        const rq_layer_kind &kind = model->architecture.kinds[i];
        model->weights.layers[i].attention.carries = kind.lends || kind.borrows;
    }
    return {run, std::move(model)};
}

/* Each part starts from the reference's stream, so its first inputs have met no rounding. */
void check_parts(session &run, const model_shape &shape, size_t count) {
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint =
        generate_model(run, generated, shape, {{"int8", "bf16", "int4:g32"}, "int8", false});
    const watched_model reference = load_watched(run, checkpoint, count, &rq_reference_backend);
    const watched_model gpu = load_watched(run, checkpoint, count, run.backend);
    std::vector<model_part> parts = {{nullptr, rq_forward_embed}};
    for (size_t layer = 0; layer < shape.layers; layer++)
        for (const rq_blocks block : {RQ_FIRST_BLOCK, RQ_SECOND_BLOCK})
            parts.push_back(layer_of(nullptr, layer, block));
    parts.push_back({nullptr, rq_forward_predict});

    verdict found;
    const size_t width = rq_stream_width(&gpu.model->architecture);
    std::vector<float> stream(count * width);
    for (const model_part &part : parts) {
        const outcome expected = reference.pass(part, stream), actual = gpu.pass(part, stream);
        found.compare_sightings(expected, actual);
        found.results = worse(found.results, row_error(expected.stream, actual.stream, width));
        if (&part == &parts.back())
            found.results =
                worse(found.results, row_error(expected.logits, actual.logits, shape.vocabulary));
        found.try_endings(gpu, part, stream, actual);
        stream = expected.stream;
    }
    if (!shape.mixture.experts) {
        const model_part whole = {nullptr, rq_forward};
        const outcome actual = gpu.pass(whole, {});
        found.compare_sightings(reference.pass(whole, {}), actual);
        found.try_endings(gpu, whole, {}, actual);
    }
    const std::string name = shape.name;
    run.record("what is shown " + name, found.misshown, 0);
    run.record("normed inputs " + name, found.normed, 1e-11);
    run.record("other inputs " + name, found.inputs, batch_tolerance);
    run.record("parts " + name, found.results, batch_tolerance);
    run.record("endings " + name, found.bad_endings, 0);
}

void check_watching(session &run) {
    /* So few tokens leave some experts without any. */
    const model_shape hybrid = {"qwen3_5_moe", "qwen3_5_moe", 2, 41, 0, 1, 1, 24, 67};
    check_parts(run, hybrid.routed(11, 2, 19, 10).hybrid(1, 2, 13, 19, 4), 5);
    const model_shape ragged[] = {
        model_shape{"qwen3_moe", "qwen3_moe", 1, 41, 0, 2, 1, 8, 67}.routed(2, 2, 19),
        {"llama", "llama", 1, 43, 33, 3, 1, 22, 67, true},
        {"gpt2", "gpt2", 1, 22, 33, 1, 1, 22, 67, true, true},
        model_shape{"gemma2", "gemma2", 1, 27, 19, 1, 1, 22, 67, false, true}.sliding(3),
    };
    for (const model_shape &shape : ragged)
        check_parts(run, shape, run.quick ? 6 : 300);
    if (!run.quick)
        check_parts(run, {"1.7B layer", "llama", 1, 2048, 8192, 32, 32, 64, 250}, 300);
}
