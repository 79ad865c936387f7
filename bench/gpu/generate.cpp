/* Tensors and models from a seed, so that nothing is downloaded. */
#include "bench/gpu/check.h"

extern "C" {
#include "quant/gguf/gguf.h"
}

rq_encoding encoding_named(session &run, const char *name) {
    rq_encoding encoding;
    run.require(rq_encoding_parse(name, &encoding, &run.error));
    return encoding;
}

std::vector<int32_t> random_tokens(size_t count, size_t vocabulary) {
    rq_random random = {count};
    std::vector<int32_t> tokens(count);
    for (int32_t &token : tokens)
        token = int32_t(rq_random_bits(&random) % vocabulary);
    return tokens;
}

generated_checkpoint::generated_checkpoint(session &owner) : run(owner) {
    run.require(stream || rq_fail_errno(&run.error, "a temporary file", "create"));
    path = "/proc/self/fd/" + std::to_string(fileno(stream));
    checkpoint.path = checkpoint.directory = "a generated checkpoint";
}

generated_checkpoint::~generated_checkpoint() {
    cJSON_Delete(checkpoint.config);
    rq_arena_free(&checkpoint.arena);
    fclose(stream);
}

/* Of either sign, and about 1. */
static void draw_column_scales(const rq_band &band, rq_random &random) {
    for (size_t k = 0; k < band.cols; k++) {
        const auto size = float(0.5 + rq_random_uniform(&random));
        rq_trellis_column_scales(&band)[k] =
            rq_float_to_bf16(rq_random_bits(&random) % 2 ? size : -size);
    }
}

/* Each part is the band's, over and over, but each matrix has column scales of its own. */
rq_tensor generated_checkpoint::store(const rq_shape &shape, const rq_band &band) {
    rq_tensor tensor = {};
    tensor.shape = shape;
    tensor.encoding = band.encoding;
    for (int part = 0; part < rq_part_count(band.encoding); part++) {
        tensor.parts[part] = {&file, size};
        for (uint64_t left = rq_part_bytes(band.encoding, part, &shape); left;) {
            const size_t bytes = rq_min(left, rq_band_part_bytes(&band, part));
            if (rq_part_of(band.encoding, part, band.cols).rows_shared == RQ_ALL_ROWS)
                draw_column_scales(band, random);
            run.require(rq_write_at(fileno(stream), "a temporary file", size, bytes,
                                    band.parts[part], &run.error));
            size += bytes;
            left -= bytes;
        }
    }
    return tensor;
}

rq_tensor generated_checkpoint::store_normal(const rq_shape &shape, rq_encoding encoding,
                                             float mean, float deviation, size_t distinct_rows) {
    const size_t rows =
        shape.rank == 1
            ? 1
            : rq_min(rq_shape_count(&shape) / shape.dims[shape.rank - 1], distinct_rows);
    rq_band band = {encoding, 0, rows, shape.dims[shape.rank - 1], {}};
    std::vector<float> values(band.rows * band.cols);
    for (float &value : values)
        value = mean + deviation * rq_random_normal(&random);
    std::vector<uint4> memory(rq_band_bytes(&band) / sizeof(uint4));
    rq_band_place(&band, memory.data());
    rq_encode(&band, values.data(), RQ_RTN, rq_isa_best());
    return store(shape, band);
}

/* Of either sign, and finite. One in sixteen is small enough for a subnormal f16. */
static float float_of(uint64_t bits) {
    return float(int32_t(bits)) * (bits >> 60 ? 0x1p-34f : 0x1p-46f);
}

static void fill_part(void *data, size_t bytes, rq_dtype dtype, rq_random &random) {
    const size_t size = rq_dtype_is_float(dtype) ? rq_dtype_bits(dtype) / 8 : 1;
    for (size_t i = 0; i < bytes / size; i++) {
        const uint64_t bits = rq_random_bits(&random);
        const float value = float_of(bits);
        if (dtype == RQ_F64)
            static_cast<double *>(data)[i] = value * 1.1;
        else if (dtype == RQ_F32)
            static_cast<float *>(data)[i] = value;
        else if (size == 2)
            static_cast<uint16_t *>(data)[i] =
                dtype == RQ_F16 ? rq_float_to_f16(value) : rq_float_to_bf16(value);
        else
            static_cast<uint8_t *>(data)[i] =
                uint8_t(dtype == RQ_F8_E4M3 && (bits & 0x7F) == 0x7F ? bits - 1 : bits);
    }
}

/* Every field takes its whole range. */
static void fill_blocks(const rq_band &band, rq_random &random) {
    const rq_gguf_type &type = *band.encoding.codec->gguf;
    const auto between = [&](int low, int high) {
        return low + int(rq_random_bits(&random) % unsigned(high - low + 1));
    };
    for (size_t at = 0; at < band.rows * band.cols; at += type.values) {
        uint8_t codes[RQ_GGUF_MAX_BLOCK];
        rq_gguf_fields fields = {};
        fields.d = at == 0 && band.rows == nan_rows ? NAN : float_of(rq_random_bits(&random));
        fields.dmin = float_of(rq_random_bits(&random));
        fields.codes = codes;
        for (size_t group = 0; group < type.values / type.lattice.group; group++) {
            fields.multiples[group] = int8_t(between(type.lowest_multiple, type.highest_multiple));
            fields.mins[group] = int8_t(between(0, type.highest_multiple));
        }
        for (size_t i = 0; i < type.values; i++)
            codes[i] = uint8_t(between(0, int(type.levels) - 1));
        type.pack(&fields, rq_gguf_block_at(&band, at / band.cols, at % band.cols));
    }
}

/* Powers of two stay near 1, so that products are finite, except for the two subnormal ones. */
static void temper_fp4_scales(const rq_band &band) {
    auto *scales = static_cast<uint8_t *>(band.parts[1]);
    const size_t per_row = band.cols / band.encoding.codec->block;
    for (size_t i = 0; band.encoding.codec == &rq_mxfp4 && i < band.rows * per_row; i++)
        scales[i] = uint8_t(i % per_row % 7 == 6 ? scales[i] % 2 : 112 + scales[i] % 16);
    if (band.rows == nan_rows)
        scales[per_row + 1] = 0xFF; /* NaN in both types */
    if (band.rows == nan_rows && band.encoding.codec == &rq_mxfp4)
        scales[2 * per_row] = 245; /* as large as leaves a block's sum finite */
}

rq_tensor generated_checkpoint::store_any_codes(size_t rows, size_t cols, rq_encoding encoding) {
    rq_band band = {encoding, 0, rows, cols, {}};
    std::vector<uint4> memory(rq_band_bytes(&band) / sizeof(uint4));
    rq_band_place(&band, memory.data());
    if (encoding.codec->gguf)
        fill_blocks(band, random);
    else
        for (int part = 0; part < rq_part_count(encoding); part++)
            fill_part(band.parts[part], rq_band_part_bytes(&band, part),
                      rq_part_of(encoding, part, cols).dtype, random);
    if (encoding.codec == &rq_nvfp4 || encoding.codec == &rq_mxfp4)
        temper_fp4_scales(band);
    if (encoding.codec->trellis && rows == nan_rows)
        rq_trellis_row_scales(&band)[2] = rq_float_to_bf16(NAN);
    if (rq_part_of(encoding, 0, cols).dtype == RQ_F8_E4M3 && rows == nan_rows)
        for (size_t row = 0; row < 8; row++)
            static_cast<uint8_t *>(band.parts[0])[row * cols + row % cols] = row < 4 ? 0x7F : 0xFF;
    return store({2, {rows, cols}}, band);
}

void generated_checkpoint::add(const std::string &name, rq_tensor tensor) {
    tensor.name = rq_arena_strdup(&checkpoint.arena, name.c_str(), &run.error);
    run.require(tensor.name && rq_checkpoint_add(&checkpoint, &tensor, &run.error));
}

const rq_checkpoint *generated_checkpoint::finish(const std::string &config) {
    checkpoint.config = rq_json_parse(config.data(), config.size(), checkpoint.path, &run.error);
    run.require(checkpoint.config && rq_file_stat(&file, path.c_str(), &run.error) &&
                rq_checkpoint_sort(&checkpoint, &run.error));
    return &checkpoint;
}

model_handle open_model(session &run, const rq_checkpoint *checkpoint, size_t context) {
    model_handle model(rq_model_open(checkpoint, context, &run.error), rq_model_close);
    run.require(model != nullptr);
    return model;
}

void load_model(session &run, rq_model *model, const rq_backend *backend) {
    run.require(rq_model_load(model, backend, nullptr, &run.error));
}

cache_handle open_cache(session &run, rq_model *model) {
    cache_handle cache(
        model->backend->open_cache(model->device, &run.error),
        [model](rq_cache *done) { model->backend->close_cache(model->device, done); });
    run.require(cache != nullptr);
    return cache;
}

rq_batch batch_of(const int32_t *tokens, const std::vector<rq_segment> &segments, float *logits) {
    rq_batch batch = {};
    batch.tokens = tokens;
    batch.logits = logits;
    batch.segments = segments.data();
    batch.segment_count = segments.size();
    for (const rq_segment &segment : segments)
        batch.count += segment.count;
    return batch;
}

void model_part::run_on(session &run, const rq_batch &batch) const {
    const auto pass = [](rq_device *device, const void *context) {
        const auto &part = *static_cast<const model_part *>(context);
        part.calls++;
        part.steps(device, part.model);
    };
    run.require(model->backend->run(model->device, &batch, pass, this, &run.error));
}

model_part layer_of(const rq_model *model, size_t layer, rq_blocks blocks) {
    return {model, [=](rq_device *device, const rq_model *whole) {
                rq_forward_layer(device, whole, layer, blocks);
            }};
}

device_handle open_bare_device(session &run, const rq_backend &backend) {
    device_handle device(backend.open(nullptr, 0, nullptr, &run.error), backend.close);
    run.require(device != nullptr);
    return device;
}
