/* The solver on the GPU against the host's, on the same inputs, and its time for a layer. */
#include <chrono>

#include "bench/gpu/check.h"

extern "C" {
#include "convert/calibration/device_trellis.h"
#include "convert/calibration/solve.h"
#include "formats/view.h"
}

namespace solving {

static std::vector<float> normal_values(size_t count, uint64_t seed) {
    rq_random random = {seed};
    std::vector<float> values(count);
    for (float &value : values)
        value = rq_random_normal(&random);
    return values;
}

static rq_tensor matrix_of(const rq_band &floats) {
    rq_tensor like = {};
    like.name = "weight";
    like.shape = {2, {floats.rows, floats.cols}};
    return rq_tensor_in_memory(&like, &floats);
}

enum class drift { none, in_inputs, in_outputs };

/* One window of a text. Columns differ in energy and share much with earlier ones, and the errors
 * follow the inputs, so that there is something to undo. */
struct window {
    size_t count, cols, error_size;
    bool through_weights;
    std::vector<float> inputs, errors;

    window(size_t tokens, size_t rows, size_t width, drift kind)
        : count(tokens), cols(width), error_size(kind == drift::none        ? 0
                                                 : kind == drift::in_inputs ? cols
                                                                            : rows),
          through_weights(kind == drift::in_inputs), inputs(normal_values(count * cols, 1)),
          errors(count * error_size) {
        for (size_t t = 0; t < count; t++) {
            float *x = &inputs[t * cols];
            for (size_t k = 0; k < cols; k++)
                x[k] = x[k] * float(1 + k * 5 % 11) + (k < 7 ? 0 : 0.9f * x[k - 7]) + 3 * x[0];
            for (size_t i = 0; i < error_size; i++)
                errors[t * error_size + i] = (through_weights ? 0.1f : 1) * x[(3 * i + 1) % cols];
        }
    }
};

struct problem {
    session &run;
    const window &text;
    rq_arena memory = {};
    std::unique_ptr<rq_arena, void (*)(rq_arena *)> releaser{&memory, rq_arena_free};
    rq_effort effort = rq_effort_begin(nullptr, "solving", 1, 1);
    rq_hessian hessian;

    problem(session &owner, const rq_algebra &algebra, const window &shown, size_t repeats)
        : run(owner), text(shown) {
        run.require(rq_hessian_begin(&hessian, text.cols, text.error_size, text.through_weights,
                                     algebra, &effort, &memory, &run.error));
        for (size_t i = 0; i < repeats; i++)
            run.require(rq_hessian_add(&hessian, text.inputs.data(), text.errors.data(), text.count,
                                       &run.error));
    }

    rq_band solve(float *weights, size_t rows, rq_encoding encoding) {
        const rq_band floats = {encoding_named(run, "f32"), 0, rows, text.cols, {weights}};
        const rq_tensor matrix = matrix_of(floats);
        rq_band band = {encoding, 0, rows, text.cols};
        void *parts = rq_arena_buffer(&memory, 1, rq_band_bytes(&band), &run.error);
        run.require(parts);
        rq_band_place(&band, parts);
        run.require(rq_solve(&matrix, &hessian, &band, &run.error));
        return band;
    }
};

/* In dB, against outputs that have undone half of the drift, which is the solver's aim. */
static double output_error(const window &text, const std::vector<float> &weights,
                           const rq_band &band) {
    std::vector<float> misses(weights.size()), outputs(text.count * band.rows);
    std::vector<float> drifted = text.errors;
    rq_decode(&band, misses.data(), RQ_ISA_SCALAR);
    for (size_t i = 0; i < misses.size(); i++)
        misses[i] -= weights[i];
    rq_apply_weights(misses.data(), band.rows, band.cols, text.inputs.data(), text.count,
                     outputs.data());
    drifted.resize(outputs.size());
    if (text.through_weights)
        rq_apply_weights(weights.data(), band.rows, band.cols, text.errors.data(), text.count,
                         drifted.data());
    double sum = 0;
    for (size_t i = 0; i < outputs.size(); i++)
        sum += std::pow(outputs[i] - 0.5 * drifted[i], 2);
    return 10 * std::log10(sum);
}

constexpr double tolerance_db = 0.1;

static double gap_to_host(session &run, const rq_algebra &algebra, const char *name, size_t rows,
                          size_t cols, drift kind) {
    const window text(600, rows, cols, kind);
    std::vector<float> weights = normal_values(rows * cols, 2);
    std::fill_n(&weights[cols], cols, 0); /* a row whose grids have no size */
    const auto error_with = [&](const rq_algebra &which) {
        problem solver(run, which, text, 8);
        return output_error(text, weights,
                            solver.solve(weights.data(), rows, encoding_named(run, name)));
    };
    return std::abs(error_with(algebra) - error_with(rq_openblas));
}

static void compare(session &run, const rq_algebra &algebra, const char *name, size_t rows,
                    size_t cols, drift kind) {
    const char *const drifts[] = {"", ", input drift", ", output drift"};
    run.record("solve " + std::string(name) + " " + std::to_string(rows) + " by " +
                   std::to_string(cols) + drifts[int(kind)],
               gap_to_host(run, algebra, name, rows, cols, kind), tolerance_db);
}

/* The comparison is worth something only if it fails where a step is left out. */
static void leave_steps_out(session &run, const rq_algebra &algebra) {
    static const rq_grid_kernels *whole;
    whole = algebra.grids;
    const auto notice = [&](const char *step, auto kernel, auto stand_in, const char *name,
                            drift kind) {
        rq_grid_kernels kernels = *whole;
        kernels.*kernel = stand_in;
        rq_algebra broken = algebra;
        broken.grids = &kernels;
        run.record(std::string("notice a solver without ") + step,
                   tolerance_db / gap_to_host(run, broken, name, 259, 141, kind), 1);
    };
    const auto skip = [](auto...) {};
    const auto feed_nothing = [](void *device, rq_grid_rows rows, const uint32_t *columns,
                                 rq_dense corner, float *terms, bool) {
        whole->feed(device, rows, columns, corner, terms, false);
    };
    notice("drift", &rq_grid_kernels::move, skip, "int4:g64", drift::in_outputs);
    notice("feedback", &rq_grid_kernels::feed, feed_nothing, "int4:g64", drift::none);
    notice("refits", &rq_grid_kernels::refit, skip, "int4:g32", drift::none);
    notice("descent", &rq_grid_kernels::descend, skip, "unary:3", drift::none);
}

/* Without a Hessian, every byte must be the host's. Some values are far past the last level. */
static void compare_searches(session &run, const rq_algebra &algebra, const char *name, size_t rows,
                             size_t cols) {
    std::vector<float> weights = normal_values(rows * cols, 3);
    std::fill_n(&weights[0], cols, 0);
    const rq_band floats = {encoding_named(run, "f32"), 0, rows, cols, {weights.data()}};
    const rq_tensor matrix = matrix_of(floats);
    rq_band band = {encoding_named(run, name), 0, rows, cols};
    std::vector<uint32_t> expected(rq_band_bytes(&band) / sizeof(uint32_t)), actual = expected;
    rq_band_place(&band, expected.data());
    rq_trellis_fit_columns(&band, nullptr, nullptr);
    weights[cols + 5] = 30;
    rq_unrotate(&weights[cols], cols, rq_isa_best());
    for (size_t k = 0; k < cols; k++)
        weights[cols + k] *= rq_bf16_to_float(rq_trellis_column_scales(&band)[k]);
    rq_encode(&band, weights.data(), RQ_SEARCH, rq_isa_best());
    rq_band_place(&band, actual.data());
    run.require(rq_encode_trellis_on_device(&matrix, &algebra, &band, &run.error));
    run.record("search " + std::string(name) + " " + std::to_string(rows) + " by " +
                   std::to_string(cols),
               expected != actual, 0);
}

/* A diagonal matrix that has one entry of `value`, and ones otherwise. */
static bool can_factor(session &run, const rq_algebra &algebra, size_t place, float value) {
    constexpr size_t size = 70;
    std::vector<float> matrix(size * size);
    for (size_t i = 0; i < size; i++)
        matrix[i * (size + 1)] = i == place ? value : 1;
    float *buffer = algebra.allocate(algebra.device, matrix.size(), &run.error);
    run.require(buffer);
    algebra.copy(algebra.device, buffer, matrix.data(), matrix.size() * sizeof(float));
    const bool factored = algebra.cholesky(algebra.device, rq_dense_of(buffer, size, size));
    run.require(algebra.finish(algebra.device, &run.error));
    return factored;
}

struct stopwatch {
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

    double lap() {
        const auto last = std::exchange(start, std::chrono::steady_clock::now());
        return std::chrono::duration<double>(start - last).count();
    }
};

/* The matrices that read one input. */
struct readers {
    size_t cols;
    std::vector<size_t> heights;
    drift kind;
};

static void time_layer(session &run, const rq_algebra &algebra, const char *name) {
    constexpr size_t layers = 32;
    const size_t hidden = run.quick ? 64 : 4096, inner = hidden * 7 / 2;
    const size_t tokens = run.quick ? 32 : 2048, windows = run.quick ? 2 : 16;
    const readers layer[] = {{hidden, {hidden, hidden / 4, hidden / 4}, drift::in_inputs},
                             {hidden, {hidden}, drift::in_outputs},
                             {hidden, {inner, inner}, drift::in_inputs},
                             {inner, {hidden}, drift::in_outputs}};
    std::vector<float> weights = normal_values(hidden * inner, 2);
    double summing = 0, factoring = 0, rounding = 0;
    for (const readers &input : layer) {
        const window text(tokens, hidden, input.cols, input.kind);
        stopwatch watch;
        problem solver(run, algebra, text, windows);
        summing += watch.lap();
        run.require(rq_hessian_factor(&solver.hessian, {0, 1}, &run.error));
        factoring += watch.lap();
        for (const size_t rows : input.heights)
            solver.solve(weights.data(), rows, encoding_named(run, name));
        rounding += watch.lap();
    }
    const double model = layers * (summing + factoring + rounding);
    cJSON *entry =
        rq_json_add_object(&run.json, cJSON_GetObjectItem(run.json.root, "calibration"), nullptr);
    rq_json_add_string(&run.json, entry, "encoding", name);
    rq_json_add_uint(&run.json, entry, "tokens", tokens * windows);
    rq_json_add_number(&run.json, entry, "summing_seconds", summing);
    rq_json_add_number(&run.json, entry, "factoring_seconds", factoring);
    rq_json_add_number(&run.json, entry, "rounding_seconds", rounding);
    rq_json_add_uint(&run.json, entry, "layers", layers);
    rq_json_add_number(&run.json, entry, "model_seconds", model);
    printf("a layer in %s: summing %.2f s, factoring %.2f s, rounding %.2f s; %zu layers %.0f s\n",
           name, summing, factoring, rounding, layers, model);
    run.save();
}

} // namespace solving

void check_calibration(session &run) {
    using namespace solving;
    const device_handle device = open_bare_device(run, *run.backend);
    const rq_algebra algebra = run.backend->algebra(device.get());
    int misjudged = 0;
    for (const size_t place : {0, 40, 69})
        for (const float value : {2.0f, 0.0f, -1.0f, NAN})
            misjudged += can_factor(run, algebra, place, value) != (value > 0);
    run.record("factor only what is definite", misjudged, 0);

    /* They end inside a row block, a group and a chunk. */
    for (const drift kind : {drift::none, drift::in_inputs, drift::in_outputs})
        for (const char *name : {"int4:g64", "int3:g128", "int4:g32:sym", "int8:g128", "unary:7",
                                 "int4:g32:asym", "int4:g64:bf16"})
            compare(run, algebra, name, 259, 141, kind);
    compare(run, algebra, "int4:g32", 300, 7, drift::none);

    leave_steps_out(run, algebra);

    for (const char *name : trellises)
        compare_searches(run, algebra, name, run.quick ? 4 : 700, 300);
    for (const drift kind : {drift::none, drift::in_inputs, drift::in_outputs})
        compare(run, algebra, "trellis5", run.quick ? 24 : 259, 300, kind);

    /* What the host makes of a Hessian that was factored on the GPU. */
    rq_algebra without_rounding = algebra;
    without_rounding.grids = nullptr;
    compare(run, without_rounding, "int5:g64", 259, 141, drift::in_outputs);

    if (!run.quick) {
        compare(run, algebra, "int4:g128", 1025, 4100, drift::in_inputs);
        compare(run, algebra, "int4:g64", 66000, 1030, drift::in_outputs); /* in two slices */
    }
}

void time_calibration(session &run) {
    const device_handle device = open_bare_device(run, *run.backend);
    rq_json_add_array(&run.json, run.json.root, "calibration");
    for (const char *name : {"int4:g64", "int8:g128", "trellis4"})
        solving::time_layer(run, run.backend->algebra(device.get()), name);
}
