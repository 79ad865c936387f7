/* Sampling by slices and by one block, against rq_sample and against each other. */
#include "bench/gpu/check.h"

struct sampling_memory {
    static constexpr int rows = 2; /* the second has the first's logits in reverse */
    float logits[rows << 18];
    uint32_t seen[(1 << 18) / 32];
    rq::choice choices[rows];
    int32_t next[rows];
};

/* The two sides round their weights differently, which moves each boundary a little. */
static bool is_the_references(int32_t token, const std::vector<float> &logits, rq::choice choice) {
    for (const float nudge : {0.0f, -1e-6f, 1e-6f})
        if (std::vector<float> copy = logits;
            token == rq_sample(copy.data(), copy.size(), &choice.sampling, choice.draw + nudge))
            return true;
    return false;
}

static int count_wrong_tokens(session &run, rq_device &device, sampling_memory *memory,
                              const std::vector<float> &logits) {
    static const rq_sampling settings[] = {
        {0, 0, 1},           {1, 0, 1},         {0.7f, 40, 1},
        {1.3f, 0, 0.9f},     {2, 300, 0.55f},   {1, 1, 1},
        {1, 0, 0},           {1e-30f, 0, 0.5f}, {0.5f, 1u << 31, 1},
        {1.5f, 0, 1, 0.05f}, {0, 0, 1, 0, 3},   {1.1f, 50, 0.9f, 0.02f, 1.3f},
        {0.6f, 3, 0.5f},     {1.2f, 2000, 1},   {3, 0, 0.99f, 0.3f},
        {0.8f, 9000, 0.8f}};
    constexpr int rows = sampling_memory::rows;
    rq::gpu &gpu = device.gpu;
    const int size = int(logits.size());
    const std::vector<float> each_row[rows] = {logits, {logits.rbegin(), logits.rend()}};
    for (int row = 0; row < rows; row++)
        gpu.copy(memory->logits + row * rq::padded(size), each_row[row].data(),
                 size * sizeof(float));
    rq_random random = {logits.size()};
    std::vector<uint32_t> seen(rq_ceil_div(logits.size(), 32));
    for (uint32_t &word : seen)
        word = uint32_t(rq_random_bits(&random));
    gpu.copy(memory->seen, seen.data(), seen.size() * sizeof(uint32_t));

    int wrong = 0;
    const size_t count = std::size(settings) * (run.quick ? 1 : 8);
    for (size_t turn = 0; turn < count; turn += rows) {
        rq::choice choices[rows];
        for (int row = 0; row < rows; row++) {
            choices[row] = {settings[(turn + row) % std::size(settings)],
                            float(rq_random_uniform(&random))};
            choices[row].sampling.seen = memory->seen;
        }
        gpu.copy(memory->choices, choices, sizeof choices);
        int32_t next[2][rows];
        for (const bool by_slices : {false, true}) {
            gpu.samples_by_slices = by_slices;
            std::fill_n(next[by_slices], rows, -2);
            gpu.copy(memory->next, next[by_slices], sizeof memory->next);
            rq::sample(gpu,
                       {memory->logits, size, memory->choices, memory->next, device.work.meetings},
                       rows);
            gpu.copy(next[by_slices], memory->next, sizeof memory->next);
            run.require(gpu.finish(&run.error));
        }
        for (int row = 0; row < rows; row++) {
            choices[row].sampling.seen = seen.data();
            wrong += next[true][row] != next[false][row] ||
                     !is_the_references(next[true][row], each_row[row], choices[row]);
        }
    }
    return wrong;
}

void check_sampling(session &run) {
    const device_handle device = open_bare_device(run, *run.backend);
    sampling_memory *memory = nullptr;
    rq::buffer_taker take = {device->memory, &run.error};
    take(memory, sizeof *memory, "a check");
    take(device->work.meetings, rq_gpu_meetings_bytes(1 << 18), "a check");
    run.require(take.ok);
    const auto check = [&](const char *name, size_t size,
                           std::function<float(size_t, float)> logit) {
        rq_random random = {size};
        std::vector<float> logits(size);
        for (size_t i = 0; i < size; i++)
            logits[i] = logit(i, 3 * rq_random_normal(&random));
        run.record(std::string("sample ") + name, count_wrong_tokens(run, *device, memory, logits),
                   0);
    };
    check("one token", 1, [](size_t, float x) { return x; });
    check("many tokens", run.quick ? 20011 : 262144, [](size_t, float x) { return x; });
    check("ties", 9001, [](size_t, float x) { return fminf(rintf(x), 6) - 6; });
    check("negative", 523, [](size_t, float x) { return x - 100; });
    check("masked", 523, [](size_t i, float x) { return i % 50 == 7 ? x : -INFINITY; });
    check("all masked", 77, [](size_t, float) { return -INFINITY; });
    check("NaN", 523, [](size_t i, float x) { return i == 522 ? NAN : x; });
    check("infinity", 523, [](size_t i, float x) { return i == 9 ? INFINITY : x; });
    constexpr size_t sliced = RQ_GPU_SLICE + 1;
    check("a lone best in its slice", sliced,
          [](size_t i, float x) { return i < RQ_GPU_SLICE ? x : 14; });
    check("a masked slice", sliced + 99,
          [](size_t i, float x) { return i < RQ_GPU_SLICE ? -INFINITY : x; });
    check("NaN in a slice", sliced, [](size_t i, float x) { return i == RQ_GPU_SLICE ? NAN : x; });
    check("more ties than a list holds", sliced + 500,
          [](size_t, float x) { return x > 7 ? 1 : 0; });
}
