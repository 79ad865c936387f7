/* Dequantization and products in every encoding, on ragged shapes. */
#include <cstring>

#include "bench/gpu/check.h"

/* Squared errors: one input is rounded to 16-bit integers at most, and a batch to bf16. */
constexpr double matvec_tolerance = 1e-7, matmul_tolerance = 5e-5;
/* A rotated input is rounded again, so three errors can add up in place of two. */
constexpr double rotated_matmul_tolerance = matmul_tolerance * 9 / 4;
constexpr size_t batch = 5;
/* More tokens: they end inside a tile, fill the small batches' kernel, and go to cuBLAS. */
constexpr size_t larger_batches[] = {19, rq::max_small_batch, rq::max_small_batch + 1};

/* The matrices that take those too have a block of rows and part of another. */
constexpr size_t ragged_rows = 139;

double row_error(const std::vector<float> &expected, const std::vector<float> &actual, size_t cols,
                 double quantile) {
    std::vector<double> errors;
    for (size_t start = 0; start < expected.size(); start += cols) {
        double signal = 0, noise = 0;
        for (size_t i = start; i < start + cols; i++) {
            const double miss = double(actual[i]) - expected[i];
            signal += double(expected[i]) * expected[i];
            noise += miss * miss;
        }
        if (std::isnan(errors.emplace_back(noise / signal)))
            return NAN;
    }
    std::sort(errors.begin(), errors.end());
    return errors[size_t(std::ceil(quantile * double(errors.size() - 1)))];
}

double count_differences(const std::vector<float> &expected, const std::vector<float> &actual) {
    size_t count = 0;
    for (size_t i = 0; i < expected.size(); i++)
        count += std::isnan(actual[i]) || memcmp(&actual[i], &expected[i], sizeof(float)) != 0;
    return double(count);
}

struct errors {
    double dequantize, matvec, matmul, hidden_nans, swayed;
};

/* A matrix on the device, and its values by the reference decoder. */
struct subject {
    session &run;
    rq_device *device;
    const rq_matrix *loaded;
    size_t rows, cols;
    std::vector<float> weights;

    subject(session &owner, rq_device *on, const rq_tensor &tensor)
        : run(owner), device(on), loaded(run.backend->load_matrix(device, &tensor, &run.error)),
          rows(tensor.shape.dims[0]), cols(tensor.shape.dims[1]), weights(rows * cols) {
        run.require(loaded && rq_decode_tensor(&tensor, weights.data(), RQ_ISA_SCALAR, &run.error));
    }

    /* How many values differ in a bit, or in being NaN. It takes two calls, to try an offset. */
    double count_misread() const {
        std::vector<float> values(rows * cols, 12345);
        const size_t split = rows / 3;
        run.require(
            run.backend->checks.dequantize(device, loaded, 0, split, values.data(), &run.error) &&
            run.backend->checks.dequantize(device, loaded, split, rows - split,
                                           &values[split * cols], &run.error));
        size_t count = 0;
        for (size_t i = 0; i < values.size(); i++)
            count += std::isnan(weights[i]) ? !std::isnan(values[i])
                                            : memcmp(&weights[i], &values[i], sizeof(float)) != 0;
        return double(count);
    }

    /* These need no decoding, so cuBLAS takes every batch. */
    bool is_bf16() const {
        return loaded->encoding == rq::find_encoding("bf16");
    }

    std::vector<float> multiply(const std::vector<float> &inputs) const {
        std::vector<float> outputs(inputs.size() / cols * rows);
        run.require(run.backend->checks.multiply(device, loaded, inputs.data(),
                                                 inputs.size() / cols, outputs.data(), &run.error));
        return outputs;
    }

    std::vector<float> random_inputs(size_t count, float gain) const {
        rq_random random = {rows + cols};
        std::vector<float> inputs(count * cols);
        for (float &input : inputs)
            input = gain * rq_random_normal(&random);
        return inputs;
    }

    /* How many of two tokens' outputs change in a bit at the end of a batch, after a NaN. */
    double count_swayed() const {
        std::vector<float> inputs = random_inputs(2, 1);
        const std::vector<float> alone = multiply(inputs);
        inputs.insert(inputs.begin(), 9 * cols, NAN);
        const std::vector<float> outputs = multiply(inputs);
        return count_differences(alone, {outputs.end() - ptrdiff_t(alone.size()), outputs.end()});
    }

    /* Against the sum of the squared terms, since an output may be small by chance. */
    double product_error(size_t count, float gain) const {
        const std::vector<float> inputs = random_inputs(count, gain), outputs = multiply(inputs);
        double signal = 0, noise = 0;
        for (size_t i = 0; i < outputs.size(); i++) {
            const float *x = &inputs[i / rows * cols], *w = &weights[i % rows * cols];
            double miss = outputs[i];
            for (size_t k = 0; k < cols; k++) {
                const double term = double(x[k]) * w[k];
                miss -= term;
                signal += term * term;
            }
            noise += miss * miss;
        }
        return noise == 0 ? 0 : noise / signal;
    }

    /* How many outputs hide a NaN weight or a NaN input, or are not finite without one. */
    double count_hidden_nans(size_t count, bool nan_input) const {
        std::vector<float> inputs(count * cols, 1);
        for (size_t i = 0; nan_input && i < count; i++)
            inputs[i * cols + cols / 2] = NAN;
        const std::vector<float> outputs = multiply(inputs);
        size_t wrong = 0;
        for (size_t i = 0; i < outputs.size(); i++) {
            bool expected = nan_input;
            for (size_t k = 0; k < cols; k++)
                expected |= std::isnan(weights[i % rows * cols + k]);
            wrong += expected ? !std::isnan(outputs[i]) : !std::isfinite(outputs[i]);
        }
        return double(wrong);
    }
};

static void check_matrix(const subject &matrix, errors &worst) {
    if (matrix.rows == nan_rows) {
        for (const bool nan_input : {false, true})
            worst.hidden_nans +=
                matrix.count_hidden_nans(1, nan_input) + matrix.count_hidden_nans(batch, nan_input);
        return;
    }
    /* Small matrices also get inputs far outside the range of f16. */
    for (const float gain : {1.0f, 1e9f, 1e-12f, 0.0f}) {
        worst.matvec = worse(worst.matvec, matrix.product_error(1, gain));
        worst.matmul = worse(worst.matmul, matrix.product_error(batch, gain));
        if (matrix.weights.size() > 10000)
            break;
    }
    if (matrix.rows != ragged_rows || !matrix.device->gpu.fuses_small_batches)
        return;
    for (const size_t count : larger_batches)
        worst.matmul = worse(worst.matmul, matrix.product_error(count, 1));
    if (!matrix.is_bf16())
        worst.swayed += matrix.count_swayed();
}

static void check_encoding(session &run, rq_device *device, const std::string &name) {
    /* They end inside an octet, a chunk, a group and a block, and take several rounds of a warp,
     * several rounds of the grid, and several launches. */
    std::vector<std::pair<size_t, size_t>> shapes = {{1, 1},         {2, 7},     {3, 33},
                                                     {nan_rows, 45}, {259, 131}, {ragged_rows, 267},
                                                     {5, 4353},      {3, 16421}};
    if (!run.quick)
        shapes.insert(shapes.end(), {{4500, 4096}, {1025, 14336}, {4100, 16421}});
    else if (name == "int4:g64")
        shapes.push_back({67, 16421});         /* two slices of a small GPU's scratch */
    if (name == "int4:g32" || name == "nvfp4") /* a warp takes over 15 pairs of rows */
        shapes.push_back({size_t(device->gpu.processors) * 530 + 1, 7});
    if (name == "trellis4" || (!run.quick && name == "trellis3"))
        shapes.insert(shapes.end(), {{4, 2048}, {35, 28672}}); /* one span; past shared memory */

    const rq_encoding encoding = encoding_named(run, name.c_str());
    const size_t block = rq_max(encoding.codec->block, 1);
    generated_checkpoint generated(run);
    for (const auto &[rows, cols] : shapes)
        generated.add(std::to_string(rows) + " by " + std::to_string(cols),
                      generated.store_any_codes(rows, rq_round_up(cols, block), encoding));
    const rq_checkpoint *checkpoint = generated.finish("{}");
    errors worst = {}, plain = {};
    rq::gpu &gpu = device->gpu;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const subject matrix(run, device, checkpoint->tensors[i]);
        worst.dequantize += matrix.count_misread();
        check_matrix(matrix, worst);
        const plain_products switched_off(gpu);
        check_matrix(matrix, plain);
        run.backend->unload(device);
    }
    run.record("dequantize " + name, worst.dequantize, 0);
    for (const auto &[title, found] : {std::pair{name, worst}, {name + ", plain", plain}}) {
        run.record("matvec " + title, found.matvec, matvec_tolerance);
        run.record("matmul " + title, found.matmul,
                   encoding.codec->trellis ? rotated_matmul_tolerance : matmul_tolerance);
        run.record("NaN " + title, found.hidden_nans, 0);
    }
    if (gpu.fuses_small_batches && name != "bf16")
        run.record("neighbours " + name, worst.swayed, 0);
}

/* In one array: a product for each way round of its factors, whose rows do not follow one another,
 * and a Gram matrix. The first of them replaces what was there, and the others add to it. */
static void apply_algebra(const rq_algebra &algebra, float *values, size_t side) {
    constexpr size_t rows = 13, cols = 37, inner = 29;
    const auto square = [&](size_t i) { return rq_dense_of(values + i * side * side, side, side); };
    const auto factor = [&](size_t i, bool turned, size_t height, size_t width) {
        return rq_dense_part(turned ? rq_transposed(square(i)) : square(i), 1, 2, height, width);
    };
    for (unsigned form = 0; form < 4; form++)
        algebra.gemm(algebra.device, factor(2 + form, false, rows, cols), 3,
                     factor(0, form & 1, rows, inner), factor(1, form & 2, inner, cols), form);
    algebra.add_gram(algebra.device, rq_dense_part(square(6), 0, 0, side - 2, side - 2), -2,
                     factor(0, true, side - 2, inner));
}

static void check_algebra(session &run, rq_device *device) {
    constexpr size_t side = 40, count = 7 * side * side;
    rq_random random = {1};
    std::vector<float> expected(count), actual(count);
    for (float &value : expected)
        value = rq_random_normal(&random);
    const rq_algebra algebra = run.backend->algebra(device);
    float *buffer = algebra.allocate(algebra.device, count, &run.error);
    run.require(buffer);
    algebra.copy(algebra.device, buffer, expected.data(), count * sizeof(float));
    apply_algebra(algebra, buffer, side);
    algebra.copy(algebra.device, actual.data(), buffer, count * sizeof(float));
    run.require(algebra.finish(algebra.device, &run.error));
    algebra.release(algebra.device);

    apply_algebra(rq_openblas, expected.data(), side);
    for (size_t i = count - side * side; i < count; i++)
        if (i % side > i / side % side) /* above the Gram matrix's diagonal */
            actual[i] = expected[i];
    run.record("algebra", row_error(expected, actual, side), 1e-10);
}

void check_products(session &run) {
    const device_handle device = open_bare_device(run, *run.backend);
    for (const char *name : {"int8:g32",
                             "int8:g64",
                             "int8:g128",
                             "int4:g32",
                             "int4:g64",
                             "int4:g128",
                             "int3:g32",
                             "int3:g128",
                             "int5:g64",
                             "int6:g32",
                             "int6:g64",
                             "int8:g32:offset",
                             "int8:g128:offset",
                             "int8:bf16",
                             "int4:asym",
                             "int4:sym:bf16",
                             "fp8",
                             "fp8:channel",
                             "nvfp4",
                             "mxfp4",
                             "unary:255",
                             "f16",
                             "bf16",
                             "f32",
                             "f64"})
        check_encoding(run, device.get(), name);
    for (const char *name : gguf_types)
        check_encoding(run, device.get(), name);
    for (const char *name : trellises)
        check_encoding(run, device.get(), name);
    check_algebra(run, device.get());
}
