/* gpu-check: holds the CUDA back end to the reference, and measures it. */
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/cuda/device.h"

extern "C" {
#include "base/random.h"
#include "runtime/forward.h"
}

struct session {
    const rq_backend *backend;
    bool quick;              /* sizes for an emulator or a sanitizer */
    const char *report_path; /* or NULL */
    const char *wanted;      /* a regular expression for the benchmarks to run, or NULL for all */
    rq_error error;
    rq_json_builder json;
    cJSON *checks;
    int failures;

    /* Throws the error. */
    void require(bool ok) const;
    void require_cuda(cudaError_t status);
    /* Adds a check to the report. A NaN fails. */
    void record(const std::string &name, double measured, double tolerance);
    /* Writes the report so far, so that a run that is cut short leaves what it found. */
    void save();
};

/* While it lives, REQUANT_CUDA_WHOLE_ROUNDS and REQUANT_CUDA_SMALL_BATCHES are as if off. */
class plain_products {
  public:
    explicit plain_products(rq::gpu &of) : gpu(of) {}
    plain_products(const plain_products &) = delete;
    ~plain_products() {
        gpu.takes_whole_rounds = whole_rounds;
        gpu.fuses_small_batches = small_batches;
    }

  private:
    rq::gpu &gpu;
    bool whole_rounds = std::exchange(gpu.takes_whole_rounds, false);
    bool small_batches = std::exchange(gpu.fuses_small_batches, false);
};

/* An fp8 or GGUF matrix of random codes with this many rows has a NaN in some of them. */
constexpr size_t nan_rows = 11;

/* A checkpoint of generated tensors, in a temporary file. */
class generated_checkpoint {
  public:
    explicit generated_checkpoint(session &run);
    generated_checkpoint(const generated_checkpoint &) = delete;
    ~generated_checkpoint();

    /* Encodes normal values. From `distinct_rows` on, the rows repeat. */
    rq_tensor store_normal(const rq_shape &shape, rq_encoding encoding, float mean, float deviation,
                           size_t distinct_rows);
    /* Random bits for codes, which reaches the ones that our encoders never write. */
    rq_tensor store_any_codes(size_t rows, size_t cols, rq_encoding encoding);
    void add(const std::string &name, rq_tensor tensor);
    /* Nothing can be stored afterwards. */
    const rq_checkpoint *finish(const std::string &config);

  private:
    rq_tensor store(const rq_shape &shape, const rq_band &band);

    session &run;
    FILE *stream = tmpfile();
    std::string path;
    rq_file file = {};
    uint64_t size = 0;
    rq_random random = {1};
    rq_checkpoint checkpoint = {};
};

struct model_shape {
    const char *name, *family;
    size_t layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary;
    bool biased, tied;
    rq_mixture_sizes mixture; /* in every layer, if it has experts */
    rq_delta_sizes delta;     /* in a hybrid's layers but every `interval`th; with no totals */
    size_t interval;
    size_t window;        /* of every other layer, from the first */
    const char *settings; /* further members of the config, or NULL */
    size_t positions;     /* the longest context, where that must be more than the usual 2,304 */

    model_shape with(const char *members) const {
        model_shape shape = *this;
        shape.settings = members;
        return shape;
    }

    model_shape sliding(size_t positions) const {
        model_shape shape = *this;
        shape.window = positions;
        return shape;
    }

    model_shape routed(size_t experts, size_t routes, size_t width, size_t shared_width = 0,
                       bool renormalize = true) const {
        model_shape shape = *this;
        shape.mixture = {experts, routes, width, shared_width, renormalize};
        return shape;
    }

    model_shape hybrid(size_t key_heads, size_t value_heads, size_t key_dim, size_t value_dim,
                       size_t taps, size_t every = 2) const {
        model_shape shape = *this;
        shape.delta = {0, key_heads, value_heads, key_dim, value_dim, taps};
        shape.interval = every;
        return shape;
    }
};

inline const std::vector<const char *> gguf_types = {
    "gguf:Q2_K", "gguf:Q3_K", "gguf:Q4_K",   "gguf:Q5_K", "gguf:Q6_K", "gguf:IQ4_XS",
    "gguf:Q4_0", "gguf:Q5_0", "gguf:IQ4_NL", "gguf:Q4_1", "gguf:Q5_1", "gguf:Q8_0"};

inline const std::vector<const char *> trellises = {"trellis2", "trellis3", "trellis4", "trellis5",
                                                    "trellis6"};

struct model_recipe {
    std::vector<const char *> linear; /* encodings that the linear weights take in turn */
    const char *ends;                 /* of the embedding and the head */
    bool repeats;                     /* layers share their weights, to save time and disk */
    const char *experts;              /* or NULL, where they take turns with the linear weights */
    float head_gain = 1;   /* of keys and values; queries and the output projection undo it */
    float score_gain = 1;  /* of queries on top of that, or of a LayerNorm's bias */
    float stream_gain = 1; /* of all that a Gemma adds to its stream, before and after its norm */
};

const rq_checkpoint *generate_model(session &run, generated_checkpoint &generated,
                                    const model_shape &shape, const model_recipe &recipe);

using model_handle = std::unique_ptr<rq_model, void (*)(rq_model *)>;
using cache_handle = std::unique_ptr<rq_cache, std::function<void(rq_cache *)>>;
using device_handle = std::unique_ptr<rq_device, void (*)(rq_device *)>;

model_handle open_model(session &run, const rq_checkpoint *checkpoint, size_t context);
void load_model(session &run, rq_model *model, const rq_backend *backend);
cache_handle open_cache(session &run, rq_model *model);
device_handle open_bare_device(session &run, const rq_backend &backend);
rq_encoding encoding_named(session &run, const char *name);
std::vector<int32_t> random_tokens(size_t count, size_t vocabulary);

rq_batch batch_of(const int32_t *tokens, const std::vector<rq_segment> &segments, float *logits);

/* A pass through some of a model. It counts how often the back end calls it. */
struct model_part {
    const rq_model *model;
    std::function<void(rq_device *, const rq_model *)> steps;
    mutable size_t calls = 0;

    void run_on(session &run, const rq_batch &batch) const;
};

model_part layer_of(const rq_model *model, size_t layer, rq_blocks blocks);

/* Squared errors in the worst token's logits. Single tokens round the cache to f16, and batches
 * also round the operands of products to bf16. */
constexpr double token_tolerance = 1e-5, batch_tolerance = 2e-3;

/* A delta net norms each head's result, which magnifies rounding in the odd token whose result is
 * near zero. Nine tokens in ten are held to those limits, and the worst to this multiple. */
constexpr double delta_allowance = 25;

/* The larger error, or NaN if either is. */
inline double worse(double a, double b) {
    return std::isnan(a) || a > b ? a : b;
}

/* A quantile over rows of Σ (actual − expected)² / Σ expected², or NaN if either side has one. */
double row_error(const std::vector<float> &expected, const std::vector<float> &actual, size_t cols,
                 double quantile = 1);

/* How many values differ in a bit, or are NaN. */
double count_differences(const std::vector<float> &expected, const std::vector<float> &actual);

/* Feeds one segment of a sequence to the whole model. */
void run_segment(session &run, rq_model *model, const int32_t *tokens, const rq_segment &segment,
                 float *logits);

/* The size of each batch in turn. */
using schedule = std::vector<size_t>;
/* Returns the logits. */
std::vector<float> feed(session &run, rq_model *model, const std::vector<int32_t> &tokens,
                        const schedule &batches);

/* Holds a model's logits to the reference's. */
void check_model(session &run, const model_shape &shape, const model_recipe &recipe,
                 size_t single_tokens, size_t all_tokens);

/* Rounding then decides which position wins, so the logits need only be finite. */
void check_huge_scores(session &run, const model_shape &shape);

/* The least --vram that keeps the experts of `layers` layers on the device. */
uint64_t vram_for(session &run, rq_model *model, size_t layers);

/* The same bits with the experts of all layers, of one and of none on the device. */
void check_placements(session &run, model_shape shape, const model_recipe &recipe, size_t count);

/* Holds each part of a model, and what its watcher sees, to the reference. */
void check_parts(session &run, const model_shape &shape, size_t count);

void check_products(session &run);
void check_sampling(session &run);
void check_attention(session &run);
void check_models(session &run);
void check_families(session &run);
void check_features(session &run);
void check_sequences(session &run);
void check_watching(session &run);
void check_mixtures(session &run);
void check_hosting(session &run);
void check_calibration(session &run);
void time_calibration(session &run);
/* `peak` is the memory's bandwidth in bytes a second. */
void benchmark(session &run, double peak);
