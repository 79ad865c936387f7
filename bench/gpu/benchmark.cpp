/* Decode and prefill of generated models, as a whole and kernel by kernel. */
#include <regex.h>

#include "bench/gpu/check.h"

struct workload {
    size_t prefill_tokens, decode_tokens;
    int repeats;
    bool is_long = false; /* it times only the last tokens of a long text */
};

/* Times work on the model's stream by events, and each time from a cold L2. */
class stopwatch {
  public:
    stopwatch(session &owner, rq_device &device, int count)
        : run(owner), gpu(device.gpu), repeats(count) {
        cudaDeviceProp card;
        run.require_cuda(cudaGetDeviceProperties(&card, 0));
        evictor_bytes = 4 * size_t(card.l2CacheSize);
        run.require(device.memory.allocate(&evictor, evictor_bytes, "clearing L2", &run.error));
        run.require_cuda(cudaEventCreate(&start));
        run.require_cuda(cudaEventCreate(&end));
    }

    ~stopwatch() {
        cudaEventDestroy(start);
        cudaEventDestroy(end);
    }

    template <class Work> double median_seconds(Work work) {
        std::vector<float> milliseconds(repeats);
        for (float &taken : milliseconds) {
            run.require_cuda(cudaMemsetAsync(evictor, 1, evictor_bytes, gpu.stream));
            run.require_cuda(cudaEventRecord(start, gpu.stream));
            work();
            run.require_cuda(cudaEventRecord(end, gpu.stream));
            run.require(gpu.finish(&run.error));
            run.require_cuda(cudaEventElapsedTime(&taken, start, end));
        }
        std::sort(milliseconds.begin(), milliseconds.end());
        return milliseconds[repeats / 2] / 1e3;
    }

  private:
    session &run;
    rq::gpu &gpu;
    int repeats;
    uint8_t *evictor;
    size_t evictor_bytes;
    cudaEvent_t start, end;
};

struct measurement {
    session &run;
    rq_model *model;
    workload work;
    cJSON *entry;
    stopwatch watch{run, *model->device, work.repeats};
    cache_handle cache = open_cache(run, model);
    std::vector<int32_t> tokens =
        random_tokens(work.prefill_tokens, model->architecture.vocabulary);

    void add(cJSON *parent, const char *key, double value) {
        rq_json_add_number(&run.json, parent, key, value);
    }

    /* Skips the kernels of every other name. The sample then means nothing, so none is asked for.
     */
    void isolate(const char *kernel) {
        model->device->gpu.only = kernel;
        model->device->generation++;
    }

    using names = std::vector<const char *>;

    names kernels_of(names all, const names &of_mixtures) const {
        if (model->architecture.delta.layers)
            all.insert(all.end(), {"convolve", "recur", "gate_heads"});
        if (model->architecture.mixture.experts) {
            all.insert(all.end(), of_mixtures.begin(), of_mixtures.end());
            all.insert(all.end(), {"route", "add_experts"});
        }
        if (model->placement.host_layers)
            all.push_back("fetch");
        return all;
    }

    /* Each step takes the next token, so that a mixture's routes vary. */
    void step(size_t count, size_t position) {
        int32_t next;
        int32_t *const wanted = model->device->gpu.only ? nullptr : &next;
        run_segment(run, model, tokens.data() + position,
                    {cache.get(), count, position, wanted, {0, 0, 1}}, nullptr);
    }

    /* As a user would see it: the host waits for each token. */
    double decode_rate(size_t first_position) {
        step(1, first_position);
        return double(work.decode_tokens) / watch.median_seconds([&] {
            for (size_t i = 0; i < work.decode_tokens; i++)
                step(1, first_position + i);
        });
    }

    void measure_prefill() {
        const auto prefill = [&] { step(work.prefill_tokens, 0); };
        prefill();
        const double seconds = watch.median_seconds(prefill);
        add(entry, "prefill_tok_s", double(work.prefill_tokens) / seconds);
        add(entry, "decode_after_prefill_tok_s",
            decode_rate(work.prefill_tokens - work.decode_tokens));

        cJSON *kernels = rq_json_add_object(&run.json, entry, "prefill_kernel_ms");
        const auto time_alone = [&](const char *kernel) {
            isolate(kernel);
            const double alone = watch.median_seconds(prefill);
            add(kernels, kernel, alone * 1e3);
            return alone;
        };
        const double cublas = time_alone("gemm"), dequantize = time_alone("dequantize");
        for (const char *kernel :
             kernels_of({"normalize", "prepare_heads", "attention", "activate"}, {"experts"}))
            time_alone(kernel);
        isolate(nullptr);
        add(entry, "prefill_share_of_cublas", cublas / seconds);
        add(entry, "products_share_of_cublas", cublas / (cublas + dequantize));
        printf("; prefill %.0f tokens/s, %.2f of bf16 cuBLAS\n",
               double(work.prefill_tokens) / seconds, cublas / seconds);
    }

    /* A server's step, in which each token is a segment that samples. They share one cache. */
    void time_step(cJSON *way, size_t count, const names &products) {
        std::vector<int32_t> next(count);
        std::vector<rq_segment> segments;
        for (size_t i = 0; i < count; i++)
            segments.push_back({cache.get(), 1, i, &next[i], {0, 0, 1}});
        const model_part whole = {model, rq_forward};
        const auto serve = [&] { whole.run_on(run, batch_of(tokens.data(), segments, nullptr)); };
        serve();
        add(way, "step_ms", 1e3 * watch.median_seconds(serve));
        cJSON *kernels = rq_json_add_object(&run.json, way, "kernel_ms");
        for (const char *kernel : products) {
            isolate(kernel);
            add(kernels, kernel, 1e3 * watch.median_seconds(serve));
        }
        isolate(nullptr);
    }

    void measure_small_batches() {
        cJSON *batches = rq_json_add_array(&run.json, entry, "small_batches");
        for (size_t count = 2; count <= rq_min(rq::max_small_batch, tokens.size()); count *= 2) {
            cJSON *batch = rq_json_add_object(&run.json, batches, nullptr);
            add(batch, "tokens", double(count));
            time_step(rq_json_add_object(&run.json, batch, "fused"), count,
                      {"small_batch", "add_splits"});
            const plain_products switched_off(model->device->gpu);
            time_step(rq_json_add_object(&run.json, batch, "plain"), count, {"dequantize", "gemm"});
        }
    }

    double plain_decode_rate() {
        const plain_products switched_off(model->device->gpu);
        isolate(nullptr); /* so that the token is recorded anew */
        return decode_rate(0);
    }

    /* Of the copy engine, from pinned memory. */
    double bus_rate() {
        const size_t bytes = run.quick ? 1 << 16 : 128 << 20;
        rq::gpu_arena host = {true}, device = {};
        uint8_t *from = nullptr, *to = nullptr;
        run.require(host.allocate(&from, bytes, "timing the bus", &run.error) &&
                    device.allocate(&to, bytes, "timing the bus", &run.error));
        std::fill_n(from, bytes, 1);
        const double seconds =
            watch.median_seconds([&] { model->device->gpu.copy(to, from, bytes); });
        host.release();
        device.release();
        return double(bytes) / seconds;
    }

    /* The bytes of experts as they are stored, over the time of the whole token. */
    void compare_with_bus(double tokens_a_second) {
        const rq_mixture_sizes &m = model->architecture.mixture;
        uint64_t bytes = 0;
        for (size_t i = 0; i < model->weights.slot_count; i++)
            if (const rq_slot &slot = model->weights.slots[i]; slot.stack && slot.on_host)
                bytes += rq_share(rq_tensor_bytes(slot.tensor), m.routes, m.experts);
        const double bus = bus_rate(), rate = tokens_a_second * double(bytes);
        add(entry, "host_bytes_per_token", double(bytes));
        add(entry, "pcie_gb_s", bus / 1e9);
        add(entry, "share_of_pcie", rate / bus);
        printf(", %.0f%% of PCIe's %.1f GB/s", 100 * rate / bus, bus / 1e9);
    }

    /* A kernel's time is that of a graph of its launches in all layers. */
    void measure_decode(double peak) {
        const double rate = decode_rate(0),
                     bytes = double(rq_bytes_per_token(&model->weights, &model->architecture));
        add(entry, "bytes_per_token", bytes);
        add(entry, "decode_tok_s", rate);
        add(entry, "plain_decode_tok_s", plain_decode_rate());
        add(entry, "decode_gb_s", rate * bytes / 1e9);
        add(entry, "share_of_peak", rate * bytes / peak);
        printf("decode %.1f tokens/s, %.0f GB/s, %.0f%% of peak", rate, rate * bytes / 1e9,
               100 * rate * bytes / peak);
        if (model->placement.host_layers)
            compare_with_bus(rate);

        cJSON *kernels = rq_json_add_object(&run.json, entry, "decode_kernel_us");
        for (const char *kernel : kernels_of(
                 {"embed", "qkv", "attention", "output", "gate_up", "down", "head", "sample"},
                 {"router", "experts_gate_up", "experts_down"})) {
            isolate(kernel);
            step(1, work.decode_tokens / 2);
            add(kernels, kernel, 1e6 * replay_seconds());
        }
        isolate(nullptr);
    }

    /* Of the graph that the last lone token ran. */
    double replay_seconds() {
        return watch.median_seconds([&] {
            run.require_cuda(cudaGraphLaunch(cache->token.graph, model->device->gpu.stream));
        });
    }

    /* With the simpler kernel too. The bytes include the cache, as it stands halfway through. */
    void measure_long_context(double peak) {
        const rq_architecture &a = model->architecture;
        const size_t start = work.prefill_tokens - work.decode_tokens,
                     middle = start + work.decode_tokens / 2;
        for (size_t position = 0; position < start; position += RQ_GPU_BATCH)
            step(rq_min(start - position, RQ_GPU_BATCH), position);
        const double cached =
                         double(2 * a.layers * a.kv_heads * a.head_dim * sizeof(rq::f16) * middle),
                     bytes = cached + double(rq_bytes_per_token(&model->weights, &a));
        add(entry, "position", double(start));
        add(entry, "bytes_per_token", bytes);
        add(entry, "cache_bytes_per_token", cached);
        for (const bool by_tiles : {false, true}) {
            const char *name = by_tiles ? "tensor_attention" : "simple_attention";
            cJSON *way = rq_json_add_object(&run.json, entry, name);
            model->device->gpu.attends_by_tiles = by_tiles;
            isolate(nullptr);
            const double rate = decode_rate(start);
            add(way, "decode_tok_s", rate);
            add(way, "share_of_peak", rate * bytes / peak);
            printf("%s %.1f tokens/s, %.0f%% of peak%s", name, rate, 100 * rate * bytes / peak,
                   by_tiles ? "\n" : "; ");
            isolate("attention");
            step(1, middle);
            const double alone = replay_seconds();
            add(way, "attention_us", 1e6 * alone);
            add(way, "attention_share_of_peak", cached / alone / peak);
            step(1, work.decode_tokens / 2);
            add(way, "short_attention_us", 1e6 * replay_seconds());
        }
    }

    /* From normal logits, since a generated model's are nearly level. */
    void measure_sampling() {
        rq_device &device = *model->device;
        std::vector<float> logits(model->architecture.vocabulary);
        rq_random random = {1};
        for (float &logit : logits)
            logit = 3 * rq_random_normal(&random);
        const std::pair<const char *, rq_sampling> settings[] = {
            {"greedy", {0, 0, 1}},
            {"temperature", {0.7f, 0, 1}},
            {"top_p", {0.7f, 0, 0.9f}},
            {"top_k_and_top_p", {0.7f, 40, 0.9f}}};
        for (const bool by_slices : {false, true}) {
            cJSON *way = rq_json_add_object(
                &run.json, entry, by_slices ? "sliced_sampling_us" : "simple_sampling_us");
            device.gpu.samples_by_slices = by_slices;
            isolate("sample");
            step(1, 0);
            device.gpu.copy(device.work.logits, logits.data(), logits.size() * sizeof(float));
            for (const auto &[name, sampling] : settings) {
                const rq::choice choice = {sampling, 0.5f};
                device.gpu.copy(&device.state->lone, &choice, sizeof choice);
                add(way, name, 1e6 * replay_seconds());
            }
        }
    }
};

static bool is_wanted(session &run, const std::string &title) {
    regex_t pattern;
    run.require(regcomp(&pattern, run.wanted ? run.wanted : "", REG_EXTENDED) == 0 ||
                rq_fail_usage(&run.error, "'%s' is not a regular expression", run.wanted));
    const bool found = regexec(&pattern, title.c_str(), 0, nullptr, 0) == 0;
    regfree(&pattern);
    return found;
}

static void measure_model(session &run, cJSON *entries, const model_shape &shape,
                          const model_recipe &recipe, workload work, double peak,
                          bool host_experts = false) {
    const std::string title = std::string(shape.name) + " " + recipe.linear[0] +
                              (host_experts ? ", experts on the host" : "") +
                              (work.is_long ? ", long context" : "");
    if (!is_wanted(run, title))
        return;
    cJSON *entry = rq_json_add_object(&run.json, entries, nullptr);
    rq_json_add_string(&run.json, entry, "shape", shape.name);
    rq_json_add_string(&run.json, entry, "encoding", recipe.linear[0]);
    if (shape.mixture.experts)
        rq_json_add_string(&run.json, entry, "experts", host_experts ? "host" : "device");
    printf("%s: ", title.c_str());
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint = generate_model(run, generated, shape, recipe);
    const model_handle model = open_model(run, checkpoint, work.prefill_tokens);
    const uint64_t spare = run.quick ? 0 : 1 << 30; /* for the measurements' own buffers */
    model->vram = vram_for(run, model.get(), host_experts ? 0 : shape.layers);
    uint64_t available;
    run.require(rq::free_memory(&available, &run.error));
    model->placement.budget = available - rq_min(spare, available);
    if (!rq_placement_check(&model->placement, &run.error)) {
        rq_json_add_string(&run.json, entry, "skipped", run.error.message);
        printf("skipped: %s\n", run.error.message);
        return;
    }
    load_model(run, model.get(), run.backend);
    measurement measured = {run, model.get(), work, entry};
    measured.add(entry, "upload_bytes", double(model->loaded_bytes));
    measured.add(entry, "upload_seconds", model->load_seconds);
    if (work.is_long) {
        measured.measure_long_context(peak);
        measured.measure_sampling();
    } else {
        measured.measure_decode(peak);
        measured.measure_prefill();
        measured.measure_small_batches();
    }
    run.save();
}

void benchmark(session &run, double peak) {
    static const model_shape shapes[] = {
        {"Llama-3.2-1B", "llama", 16, 2048, 8192, 32, 8, 64, 128256, false, true},
        {"SmolLM2-1.7B", "llama", 24, 2048, 8192, 32, 32, 64, 49152, false, true},
        {"Llama-3.1-8B", "llama", 32, 4096, 14336, 32, 8, 128, 128256, false, false},
    };
    /* Eight layers of each, which keeps the pinned memory near 4 GB. */
    const model_shape mixtures[] = {
        model_shape{"Qwen3-30B-A3B, 8 layers", "qwen3_moe", 8, 2048, 0, 32, 4, 128, 151936}.routed(
            128, 8, 768),
        model_shape{"Qwen3.5-35B-A3B, 8 layers", "qwen3_5_moe", 8, 2048, 0, 16, 2, 256, 248320}
            .routed(256, 8, 512, 512)
            .hybrid(16, 32, 128, 128, 4, 4),
    };
    /* The embedding and the head are as the presets leave them. */
    const model_recipe recipes[] = {{{"int8"}, "int8", true},
                                    {{"int4"}, "int8", true},
                                    {{"fp8"}, "bf16", true},
                                    {{"unary"}, "f16", true},
                                    {{"f16"}, "f16", true},
                                    {{"bf16"}, "bf16", true},
                                    {{"int3"}, "int8", true},
                                    {{"int5"}, "int8", true},
                                    {{"int6"}, "int8", true},
                                    {{"trellis3"}, "trellis6", true},
                                    {{"trellis4"}, "int8", true},
                                    {{"nvfp4"}, "int8", true},
                                    {{"mxfp4"}, "int8", true},
                                    {{"gguf:Q4_K"}, "gguf:Q6_K", true},
                                    {{"gguf:Q6_K"}, "gguf:Q6_K", true},
                                    {{"gguf:IQ4_XS"}, "gguf:Q6_K", true}};
    const model_recipe mixed = {{"int8"}, "int8", true, "int4"};
    cJSON *entries = rq_json_add_array(&run.json, run.json.root, "benchmarks");
    cJSON *long_entries = rq_json_add_array(&run.json, run.json.root, "long_contexts");
    if (run.quick) {
        const model_shape wordy = {"tiny", "llama",          1,     8,   8, 2, 1,
                                   32,     RQ_GPU_SLICE + 8, false, true};
        measure_model(run, long_entries, wordy, recipes[0], {132, 2, 1, true}, peak);
        const model_shape dense = {"tiny", "llama", 1, 64, 96, 2, 1, 32, 300, false, true};
        const model_shape hybrid = {"tiny hybrid", "qwen3_5_moe", 2, 32, 0, 2, 1, 16, 30};
        measure_model(run, entries, dense, recipes[0], {8, 2, 1}, peak);
        measure_model(run, entries, hybrid.routed(8, 2, 16, 16).hybrid(1, 2, 8, 8, 4), mixed,
                      {8, 2, 1}, peak, true);
        return;
    }
    model_shape long_8b = shapes[2];
    long_8b.positions = 32768 + 128;
    for (const model_recipe &recipe : {recipes[0], recipes[1], recipes[2]})
        measure_model(run, long_entries, long_8b, recipe, {long_8b.positions, 128, 3, true}, peak);
    for (const model_shape &shape : shapes)
        for (const model_recipe &recipe : recipes)
            measure_model(run, entries, shape, recipe, {2048, 128, 5}, peak);
    for (const model_shape &shape : mixtures)
        for (const bool host_experts : {false, true})
            measure_model(run, entries, shape, mixed, {2048, 128, 3}, peak, host_experts);
}
