/* The back end as programs meet it: as a plug-in, with its switches, and beside their own CUDA. */
#include <future>

#include "bench/gpu/check.h"

static std::vector<float> logits_on(session &run, const rq_backend *backend,
                                    const rq_checkpoint *checkpoint, size_t count) {
    const model_handle model = open_model(run, checkpoint, count);
    load_model(run, model.get(), backend);
    return feed(run, model.get(), random_tokens(count, model->architecture.vocabulary),
                {1, 1, 9, 4, 4, 4, 4});
}

/* A program's capture in the global mode is ruined by many a call on any other thread. */
template <class Work> static void during_a_capture(session &run, Work work) {
    cudaStream_t stream;
    cudaGraph_t graph;
    run.require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    run.require_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    std::async(std::launch::async, work).get();
    run.require_cuda(cudaStreamEndCapture(stream, &graph));
    run.require_cuda(cudaGraphDestroy(graph));
    run.require_cuda(cudaStreamDestroy(stream));
}

void check_hosting(session &run) {
    const model_shape small = {"llama", "llama", 1, 40, 33, 2, 1, 8, 31};
    const model_shape wide = {"1.7B layers", "llama", 4, 2048, 8192, 32, 32, 64, 250};
    const size_t count = run.quick ? 12 : 400;
    generated_checkpoint generated(run);
    const rq_checkpoint *checkpoint =
        generate_model(run, generated, run.quick ? small : wide, {{"int4", "int8"}, "int8", true});
    const std::vector<float> expected = logits_on(run, run.backend, checkpoint, count);
    const auto expect_same_bits = [&](const std::string &name, const rq_backend *backend) {
        run.record(name, count_differences(expected, logits_on(run, backend, checkpoint, count)),
                   0);
    };

    const rq_backend *plugin = rq_backend_choose("cuda", nullptr, &run.error);
    run.require(plugin);
    expect_same_bits("the plug-in", plugin);

    for (const char *name :
         {"REQUANT_CUDA_CHAINING", "REQUANT_CUDA_PREFETCHING", "REQUANT_CUDA_WHOLE_ROUNDS"})
        if (!getenv(name)) {
            setenv(name, "off", true);
            expect_same_bits(name + std::string("=off"), run.backend);
            unsetenv(name);
        }

    /* cuBLAS adds in another order, so this switch changes the bits. */
    if (const char *name = "REQUANT_CUDA_SMALL_BATCHES"; !getenv(name)) {
        setenv(name, "off", true);
        const std::vector<float> plain = logits_on(run, run.backend, checkpoint, count);
        run.record("that switch is read",
                   open_bare_device(run, *run.backend)->gpu.fuses_small_batches, 0);
        unsetenv(name);
        run.record(name + std::string("=off"), row_error(expected, plain, plain.size() / count),
                   batch_tolerance);
    }

    during_a_capture(run, [&] { expect_same_bits("beside a program's capture", run.backend); });

    int gpus, chosen;
    run.require_cuda(cudaGetDeviceCount(&gpus));
    if (gpus < 2)
        return;
    run.require_cuda(cudaSetDevice(1));
    expect_same_bits("where a program chose another GPU", run.backend);
    run.require_cuda(cudaGetDevice(&chosen));
    run.record("that choice stands", chosen != 1, 0);
    run.require_cuda(cudaSetDevice(0));
}
