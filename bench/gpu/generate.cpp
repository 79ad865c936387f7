/* Tensors and models from a seed, so that nothing is downloaded. */
#include <map>

#include "bench/gpu/check.h"

extern "C" {
#include "formats/names.h"
#include "quant/codec.h"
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

/* Each part is the band's, over and over. */
rq_tensor generated_checkpoint::store(const rq_shape &shape, const rq_band &band) {
    rq_tensor tensor = {};
    tensor.shape = shape;
    tensor.encoding = band.encoding;
    for (int part = 0; part < rq_part_count(band.encoding); part++) {
        tensor.parts[part] = {&file, size};
        for (uint64_t left = rq_part_bytes(band.encoding, part, &shape); left;) {
            const size_t bytes = rq_min(left, rq_band_part_bytes(&band, part));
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
    const size_t rows = shape.rank == 1 ? 1 : rq_min(shape.dims[0], distinct_rows);
    rq_band band = {encoding, 0, rows, shape.dims[shape.rank - 1], {}};
    std::vector<float> values(band.rows * band.cols);
    for (float &value : values)
        value = mean + deviation * rq_random_normal(&random);
    std::vector<uint4> memory(rq_band_bytes(&band) / sizeof(uint4));
    rq_band_place(&band, memory.data());
    rq_encode(&band, values.data(), RQ_RTN, rq_isa_best());
    return store(shape, band);
}

/* Floats are of either sign and finite. One in sixteen is small enough for a subnormal f16. */
static void fill_part(void *data, size_t bytes, rq_dtype dtype, rq_random &random) {
    const size_t size = rq_dtype_is_float(dtype) ? rq_dtype_bits(dtype) / 8 : 1;
    for (size_t i = 0; i < bytes / size; i++) {
        const uint64_t bits = rq_random_bits(&random);
        const float value = float(int32_t(bits)) * (bits >> 60 ? 0x1p-34f : 0x1p-46f);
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

rq_tensor generated_checkpoint::store_any_codes(size_t rows, size_t cols, rq_encoding encoding) {
    rq_band band = {encoding, 0, rows, cols, {}};
    std::vector<uint4> memory(rq_band_bytes(&band) / sizeof(uint4));
    rq_band_place(&band, memory.data());
    for (int part = 0; part < rq_part_count(encoding); part++)
        fill_part(band.parts[part], rq_band_part_bytes(&band, part),
                  rq_part_of(encoding, part, cols).dtype, random);
    if (encoding.codec == &rq_fp8 && rows == nan_rows)
        for (size_t row = 0; row < 8; row++)
            static_cast<uint8_t *>(band.parts[0])[row * cols + row % cols] = row < 4 ? 0x7F : 0xFF;
    return store({2, {rows, cols}}, band);
}

void generated_checkpoint::add(const std::string &name, rq_tensor tensor) {
    tensor.name = rq_arena_printf(&checkpoint.arena, &run.error, "%s", name.c_str());
    run.require(tensor.name && rq_checkpoint_add(&checkpoint, &tensor, &run.error));
}

const rq_checkpoint *generated_checkpoint::finish(const std::string &config) {
    checkpoint.config = rq_json_parse(config.data(), config.size(), checkpoint.path, &run.error);
    run.require(checkpoint.config && rq_file_stat(&file, path.c_str(), &run.error) &&
                rq_checkpoint_sort(&checkpoint, &run.error));
    return &checkpoint;
}

static std::string config_of(const model_shape &shape) {
    char text[512];
    const char *biased = shape.biased ? "true" : "false";
    snprintf(text, sizeof text,
             R"({"model_type": "%s", "num_hidden_layers": %zu, "hidden_size": %zu,
                 "intermediate_size": %zu, "num_attention_heads": %zu, "num_key_value_heads": %zu,
                 "head_dim": %zu, "vocab_size": %zu, "attention_bias": %s, "mlp_bias": %s,
                 "tie_word_embeddings": %s, "max_position_embeddings": 8192, "rms_norm_eps": 3e-3})",
             shape.family, shape.layers, shape.hidden, shape.intermediate, shape.heads,
             shape.kv_heads, shape.head_dim, shape.vocabulary, biased, biased,
             shape.tied ? "true" : "false");
    return text;
}

const rq_checkpoint *generate_model(session &run, generated_checkpoint &generated,
                                    const model_shape &shape, const model_recipe &recipe) {
    const auto add_vector = [&](const std::string &name, size_t size, float mean) {
        generated.add(
            name, generated.store_normal({1, {size}}, rq_plain_encoding(RQ_F32), mean, 0.25f, 1));
    };
    std::map<std::pair<size_t, size_t>, rq_tensor> latest; /* of each shape */
    const auto add_matrix = [&](const std::string &name, size_t rows, size_t cols,
                                const char *encoding) {
        rq_tensor &tensor = latest[{rows, cols}];
        if (!recipe.repeats || !tensor.shape.rank)
            tensor = generated.store_normal({2, {rows, cols}}, encoding_named(run, encoding), 0,
                                            1 / sqrtf(float(cols)), recipe.repeats ? 256 : rows);
        generated.add(name, tensor);
    };
    add_matrix(RQ_EMBEDDING_NAME, shape.vocabulary, shape.hidden, recipe.ends);
    if (!shape.tied)
        add_matrix(RQ_HEAD_NAME, shape.vocabulary, shape.hidden, recipe.ends);
    add_vector("model.norm.weight", shape.hidden, 1);

    size_t turn = 0;
    for (size_t layer = 0; layer < shape.layers; layer++) {
        const std::string prefix = RQ_LAYER_PREFIX + std::to_string(layer) + ".";
        const auto add_linear = [&](const char *module, size_t rows, size_t cols) {
            add_matrix(prefix + module + ".weight", rows, cols,
                       recipe.linear[turn++ % recipe.linear.size()]);
            add_vector(prefix + module + ".bias", rows, 0); /* read only where the config says */
        };
        const size_t queries = shape.heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
        add_linear("self_attn.q_proj", queries, shape.hidden);
        add_linear("self_attn.k_proj", keys, shape.hidden);
        add_linear("self_attn.v_proj", keys, shape.hidden);
        add_linear("self_attn.o_proj", shape.hidden, queries);
        add_linear("mlp.gate_proj", shape.intermediate, shape.hidden);
        add_linear("mlp.up_proj", shape.intermediate, shape.hidden);
        add_linear("mlp.down_proj", shape.hidden, shape.intermediate);
        add_vector(prefix + "input_layernorm.weight", shape.hidden, 1);
        add_vector(prefix + "post_attention_layernorm.weight", shape.hidden, 1);
        add_vector(prefix + "self_attn.q_norm.weight", shape.head_dim, 1);
        add_vector(prefix + "self_attn.k_norm.weight", shape.head_dim, 1);
    }
    return generated.finish(config_of(shape));
}

model_handle open_model(session &run, const rq_checkpoint *checkpoint, size_t context) {
    model_handle model(rq_model_open(checkpoint, context, &run.error), rq_model_close);
    run.require(model != nullptr);
    return model;
}

device_handle open_bare_device(session &run, const rq_backend &backend) {
    device_handle device(backend.open(nullptr, 0, nullptr, &run.error), backend.close);
    run.require(device != nullptr);
    return device;
}
