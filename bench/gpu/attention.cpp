/* Both kernels for one token's attention against plain sums in doubles. The reference reads the
 * same f16 cache, so the limit is near f32's rounding, and any operand that was cut to f16 would
 * show. */
#include "bench/gpu/check.h"

struct attention_case {
    int group, kv_heads, head_dim, position;
    int window = 0; /* 0 for none */
    float cap = 0;
    bool sinks = false;
};

/* Random heads, with no norm and no rope. The cache is stale from the token's position on. */
struct attention_sample : attention_case {
    static constexpr float bound = 16, gain = 1024; /* which takes that bound to 2^14 */
    const int heads = group * kv_heads, width = rq_gpu_head_width(head_dim),
              context = position + 20;
    const float scale = 2 / sqrtf(float(head_dim));
    rq_random random = {uint64_t(position)};
    const std::vector<float> queries = normals(heads * head_dim), sink_scores = normals(heads),
                             keys = normals(kv_heads * head_dim),
                             values = normals(kv_heads * head_dim);
    const std::vector<uint16_t> key_cache = old_rows(), value_cache = old_rows();

    std::vector<float> normals(int count) {
        std::vector<float> drawn(count);
        for (float &value : drawn)
            value = rq_random_normal(&random);
        return drawn;
    }

    size_t row_of(int kv_head, int at) const {
        return (size_t(kv_head) * context + at) * width;
    }

    std::vector<uint16_t> old_rows() {
        std::vector<uint16_t> cache(row_of(kv_heads, 0), rq_float_to_f16(NAN));
        for (int kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int at = 0; at < position; at++)
                for (int i = 0; i < width; i++)
                    cache[row_of(kv_head, at) + i] =
                        i < head_dim ? rq_float_to_f16(gain * rq_random_normal(&random)) : 0;
        return cache;
    }

    double cached(bool is_key, int kv_head, int at, int i) const {
        const float fresh = (is_key ? keys : values)[kv_head * head_dim + i];
        return rq_f16_to_float(at == position
                                   ? rq_float_to_f16(gain * fresh)
                                   : (is_key ? key_cache : value_cache)[row_of(kv_head, at) + i]) /
               gain;
    }

    std::vector<float> expected() const {
        std::vector<float> results;
        for (int head = 0; head < heads; head++) {
            std::vector<double> sums(head_dim);
            double total = sinks ? exp(double{sink_scores[head]}) : 0;
            for (int at = window ? std::max(position + 1 - window, 0) : 0; at <= position; at++) {
                double score = 0;
                for (int i = 0; i < head_dim; i++)
                    score +=
                        cached(true, head / group, at, i) * queries[head * head_dim + i] * scale;
                const double weight = exp(cap != 0 ? cap * tanh(score / cap) : score);
                total += weight;
                for (int i = 0; i < head_dim; i++)
                    sums[i] += weight * cached(false, head / group, at, i);
            }
            for (const double sum : sums)
                results.push_back(float(sum / total));
        }
        return results;
    }

    std::vector<float> actual(session &run, rq_device &device) const {
        const auto sent = [&](const auto &items) {
            std::decay_t<decltype(items[0])> *copy = nullptr;
            run.require(device.memory.allocate(&copy, items.size(), "a check", &run.error));
            device.gpu.copy(copy, items.data(), items.size() * sizeof *copy);
            run.require(device.gpu.finish(&run.error));
            return copy;
        };
        rq::attention_job job = {heads, kv_heads, head_dim, 0, context};
        job.query_stride = head_dim;
        job.window = window ? window : context;
        job.scale = scale;
        job.cap = cap;
        job.sites = sent(std::vector<rq::token_site>{{0, position}});
        job.queries = sent(queries);
        job.keys = sent(keys);
        job.values = sent(values);
        job.sinks = sinks ? sent(sink_scores) : nullptr;
        job.key_cache = reinterpret_cast<rq::f16 *>(sent(key_cache));
        job.value_cache = reinterpret_cast<rq::f16 *>(sent(value_cache));
        job.bounds = sent(std::vector<rq::head_bounds>{{bound, bound, bound}});
        job.prefetches = device.gpu.prefetches;
        const rq::split_scratch scratch = {
            sent(std::vector<float>(size_t(heads) * RQ_GPU_SPLITS * (width + 4), NAN)),
            sent(std::vector<unsigned>(kv_heads))};
        std::vector<float> results(queries.size(), NAN);
        float *out = sent(results);
        rq::attend_token(device.gpu, job, scratch, {out, nullptr});
        device.gpu.copy(results.data(), out, results.size() * sizeof(float));
        run.require(device.gpu.finish(&run.error));
        return results;
    }
};

void check_attention(session &run) {
    /* Each width, with and without a cap; groups on both sides of 8 and of 16; and splits that end
     * inside a tile, that have one position, or that give a warp several tiles. */
    std::vector<attention_case> cases = {{4, 2, 128, 0},
                                         {4, 1, 128, 1190},
                                         {1, 3, 64, 128},
                                         {7, 1, 22, 1700, 0, 0, true},
                                         {8, 1, 256, 333},
                                         {9, 1, 64, 700, 555, 3},
                                         {16, 1, 96, 150, 0, 5, true},
                                         {11, 1, 130, 200, 77, 4},
                                         {17, 1, 8, 140}};
    if (!run.quick)
        cases.insert(cases.end(), {{4, 8, 128, 32768},
                                   {1, 32, 64, 8191},
                                   {16, 4, 128, 9000},
                                   {2, 8, 256, 9000, 4096, 50},
                                   {8, 8, 64, 20000, 0, 0, true}});
    for (const attention_case &each : cases) {
        const attention_sample sample = {each};
        const std::vector<float> expected = sample.expected();
        const device_handle device = open_bare_device(run, *run.backend);
        for (const bool by_tiles : {true, false}) {
            device->gpu.attends_by_tiles = by_tiles;
            char name[80];
            snprintf(name, sizeof name, "%s %dx%dx%d at %d", by_tiles ? "tiles" : "strands",
                     each.kv_heads, each.group, each.head_dim, each.position);
            run.record(name, row_error(expected, sample.actual(run, *device), each.head_dim), 1e-9);
        }
    }
}
