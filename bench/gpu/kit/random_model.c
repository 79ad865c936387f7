/* random-model DIR [--quick]: writes a Llama in the shape of SmolLM2-1.7B, or a tiny one, as
 * transformers would, with random bf16 weights and a tokenizer of single bytes. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/half.h"
#include "base/parallel.h"
#include "base/random.h"
#include "formats/hf/safetensors.h"
#include "formats/names.h"

enum { MAX_LAYERS = 24, LAYER_TENSORS = 9, BYTES = 256 };

struct model {
    uint64_t layers, hidden, intermediate, heads, vocabulary;
    const char *directory, *weights_path;
    int weights;
    uint64_t header_size, data_size;
    rq_entry entries[MAX_LAYERS * LAYER_TENSORS + 2];
    size_t count;
    rq_arena arena;
};

static bool write_json(struct model *model, const char *name, rq_json_builder *json,
                       rq_error *error) {
    const char *text = rq_json_finish(json, true, &model->arena, error);
    const char *path = text ? rq_path_join(&model->arena, model->directory, name, error) : NULL;
    return path && rq_write_new(path, text, strlen(text), error);
}

static bool write_config(struct model *model, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "model_type", "llama");
    rq_json_add_uint(&json, json.root, "num_hidden_layers", model->layers);
    rq_json_add_uint(&json, json.root, "hidden_size", model->hidden);
    rq_json_add_uint(&json, json.root, "intermediate_size", model->intermediate);
    rq_json_add_uint(&json, json.root, "num_attention_heads", model->heads);
    rq_json_add_uint(&json, json.root, "vocab_size", model->vocabulary);
    rq_json_add_uint(&json, json.root, "max_position_embeddings", 8192);
    rq_json_add_bool(&json, json.root, "tie_word_embeddings", true);
    return write_json(model, "config.json", &json, error);
}

static bool write_tokenizer(struct model *model, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *decoder = rq_json_add_object(&json, json.root, "decoder");
    rq_json_add_string(&json, decoder, "type", "ByteFallback");
    cJSON *bpe = rq_json_add_object(&json, json.root, "model");
    rq_json_add_string(&json, bpe, "type", "BPE");
    rq_json_add_bool(&json, bpe, "byte_fallback", true);
    rq_json_add_array(&json, bpe, "merges");
    cJSON *vocabulary = rq_json_add_object(&json, bpe, "vocab");
    for (unsigned byte = 0; byte < BYTES; byte++) {
        char token[8];
        snprintf(token, sizeof token, "<0x%02X>", byte);
        rq_json_add_uint(&json, vocabulary, token, byte);
    }
    return write_json(model, "tokenizer.json", &json, error);
}

static void list_tensor(struct model *model, const char *name, rq_shape shape) {
    const uint64_t bytes = rq_shape_count(&shape) * sizeof(uint16_t);
    model->entries[model->count++] = (rq_entry){name, RQ_BF16, shape, model->data_size, bytes};
    model->data_size += bytes;
}

static bool list_tensors(struct model *model, rq_error *error) {
    const uint64_t hidden = model->hidden, wide = model->intermediate;
    const rq_shape norm = {1, {hidden}}, square = {2, {hidden, hidden}};
    const struct {
        const char *module;
        rq_shape shape;
    } layer[LAYER_TENSORS] = {
        {"input_layernorm", norm},
        {"self_attn.q_proj", square},
        {"self_attn.k_proj", square},
        {"self_attn.v_proj", square},
        {"self_attn.o_proj", square},
        {"post_attention_layernorm", norm},
        {"mlp.gate_proj", {2, {wide, hidden}}},
        {"mlp.up_proj", {2, {wide, hidden}}},
        {"mlp.down_proj", {2, {hidden, wide}}},
    };
    list_tensor(model, RQ_EMBEDDING_NAME, (rq_shape){2, {model->vocabulary, hidden}});
    list_tensor(model, "model.norm.weight", norm);
    for (size_t i = 0; i < model->layers * LAYER_TENSORS; i++) {
        const char *name = rq_arena_printf(&model->arena, error, RQ_LAYER_PREFIX "%zu.%s.weight",
                                           i / LAYER_TENSORS, layer[i % LAYER_TENSORS].module);
        if (!name)
            return false;
        list_tensor(model, name, layer[i % LAYER_TENSORS].shape);
    }
    return true;
}

/* The sum of four uniform numbers is near enough to normal, and ten times as quick. */
static float bell(rq_random *random) {
    const uint64_t bits = rq_random_bits(random);
    const int sum =
        (int16_t)bits + (int16_t)(bits >> 16) + (int16_t)(bits >> 32) + (int16_t)(bits >> 48);
    return (float)sum * (sqrtf(3) / 65536);
}

/* Norms are near one, and a matrix keeps the size of its input. */
static bool write_tensor(void *context, size_t index, rq_error *error) {
    const struct model *model = context;
    const rq_entry *entry = &model->entries[index];
    const bool is_norm = entry->shape.rank == 1;
    const float deviation = is_norm ? 0.1f : 1 / sqrtf((float)entry->shape.dims[1]);
    rq_random random = {index};
    uint16_t values[1 << 15];
    for (uint64_t done = 0; done < entry->bytes; done += sizeof values) {
        for (size_t i = 0; i < RQ_COUNT(values); i++)
            values[i] = rq_float_to_bf16(is_norm + deviation * bell(&random));
        if (!rq_write_at(model->weights, model->weights_path,
                         model->header_size + entry->offset + done,
                         rq_min(entry->bytes - done, sizeof values), values, error))
            return false;
    }
    return true;
}

static bool write_header(struct model *model, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    for (size_t i = 0; i < model->count; i++)
        rq_entry_to_json(&json, &model->entries[i], model->entries[i].offset);
    const char *path = model->weights_path;
    const char *text = rq_json_finish(&json, false, &model->arena, error);
    if (!text)
        return false;
    model->header_size = rq_header_size(text);
    const char *header = rq_header_bytes(text, model->header_size, path, &model->arena, error);
    return header && rq_write_new(path, header, model->header_size, error);
}

static bool write_weights(struct model *model, rq_error *error) {
    model->weights_path = rq_path_join(&model->arena, model->directory, "model.safetensors", error);
    if (!model->weights_path || !list_tensors(model, error) || !write_header(model, error))
        return false;
    if ((model->weights = open(model->weights_path, O_WRONLY)) < 0)
        return rq_fail_errno(error, model->weights_path, "open");
    const bool ok = rq_parallel_for(model->count, write_tensor, model, error);
    close(model->weights);
    return ok;
}

int main(int argc, char **argv) {
    const bool quick = argc == 3 && strcmp(argv[2], "--quick") == 0;
    if (argc != 2 + quick)
        return fputs("usage: random-model DIR [--quick]\n", stderr), RQ_BAD_USAGE;
    struct model model =
        quick ? (struct model){1, 256, 256, 4, BYTES, .directory = argv[1]}
              : (struct model){MAX_LAYERS, 2048, 8192, 32, 49152, .directory = argv[1]};
    rq_error error;
    const bool ok =
        (mkdir(model.directory, 0777) == 0 || rq_fail_errno(&error, model.directory, "create")) &&
        write_config(&model, &error) && write_tokenizer(&model, &error) &&
        write_weights(&model, &error);
    if (!ok)
        fprintf(stderr, "random-model: %s\n", error.message);
    rq_arena_free(&model.arena);
    return ok ? RQ_OK : (int)error.status;
}
