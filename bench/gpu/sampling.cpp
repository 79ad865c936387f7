/* The sampling kernel against rq_sample. */
#include "bench/gpu/check.h"

struct sampling_memory {
    float logits[1 << 18];
    uint32_t seen[(1 << 18) / 32];
    rq::choice choice;
    int32_t next;
};

static int count_wrong_tokens(session &run, rq::gpu &gpu, sampling_memory *memory,
                              const std::vector<float> &logits) {
    static const rq_sampling settings[] = {
        {0, 0, 1},           {1, 0, 1},           {0.7f, 40, 1},   {1.3f, 0, 0.9f},
        {2, 300, 0.55f},     {1, 1, 1},           {1, 0, 0},       {1e-30f, 0, 0.5f},
        {0.5f, 1u << 31, 1}, {1.5f, 0, 1, 0.05f}, {0, 0, 1, 0, 3}, {1.1f, 50, 0.9f, 0.02f, 1.3f}};
    rq_random random = {logits.size()};
    gpu.copy(memory->logits, logits.data(), logits.size() * sizeof(float));
    std::vector<uint32_t> seen(rq_ceil_div(logits.size(), 32));
    for (uint32_t &word : seen)
        word = uint32_t(rq_random_bits(&random));
    gpu.copy(memory->seen, seen.data(), seen.size() * sizeof(uint32_t));
    int wrong = 0;
    for (rq_sampling sampling : settings)
        for (int i = 0; i < (run.quick ? 1 : 8); i++) {
            sampling.seen = memory->seen;
            const rq::choice choice = {sampling, float(rq_random_uniform(&random))};
            int32_t next = -2;
            gpu.copy(&memory->choice, &choice, sizeof choice);
            gpu.copy(&memory->next, &next, sizeof next);
            rq::sample(gpu, memory->logits, 1, int(logits.size()), &memory->choice, &memory->next);
            gpu.copy(&next, &memory->next, sizeof next);
            run.require(gpu.finish(&run.error));

            /* The two sides round their weights differently, which moves each boundary a little. */
            sampling.seen = seen.data();
            bool matches = false;
            for (const float nudge : {0.0f, -1e-6f, 1e-6f}) {
                std::vector<float> copy = logits;
                matches = matches || next == rq_sample(copy.data(), copy.size(), &sampling,
                                                       choice.draw + nudge);
            }
            wrong += !matches;
        }
    return wrong;
}

void check_sampling(session &run) {
    const device_handle device = open_bare_device(run, *run.backend);
    sampling_memory *memory;
    run.require(device->memory.allocate(&memory, 1, "a check", &run.error));
    const auto check = [&](const char *name, size_t size,
                           std::function<float(size_t, float)> logit) {
        rq_random random = {size};
        std::vector<float> logits(size);
        for (size_t i = 0; i < size; i++)
            logits[i] = logit(i, 3 * rq_random_normal(&random));
        run.record(std::string("sample ") + name,
                   count_wrong_tokens(run, device->gpu, memory, logits), 0);
    };
    check("one token", 1, [](size_t, float x) { return x; });
    check("many tokens", run.quick ? 20011 : 262144, [](size_t, float x) { return x; });
    check("ties", 9001, [](size_t, float x) { return fminf(rintf(x), 6) - 6; });
    check("negative", 523, [](size_t, float x) { return x - 100; });
    check("masked", 523, [](size_t i, float x) { return i % 50 == 7 ? x : -INFINITY; });
    check("all masked", 77, [](size_t, float) { return -INFINITY; });
    check("NaN", 523, [](size_t i, float x) { return i == 522 ? NAN : x; });
    check("infinity", 523, [](size_t i, float x) { return i == 9 ? INFINITY : x; });
}
