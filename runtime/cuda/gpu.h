/* The GPU as host code sees it: a stream of work, and the first error on it. */
#pragma once

#include <cuda_runtime.h>

extern "C" {
#include "base/arith.h"
#include "runtime/plugin.h"
}

namespace rq {

/* Set by find_backend. */
extern const rq_library *library;

/* Turns a status into "CUDA cannot <action>: <the reason>". */
bool succeeded(cudaError_t status, const char *action, rq_error *error);

/* While it lives, this thread's calls go to the first GPU, whichever one the host program chose,
 * and they leave alone a graph that the program is recording on another thread. */
class gpu_scope {
  public:
    gpu_scope();
    gpu_scope(const gpu_scope &) = delete;
    ~gpu_scope();

  private:
    int their_gpu = 0;
    cudaStreamCaptureMode their_mode = cudaStreamCaptureModeRelaxed;
};

struct gpu {
    cudaStream_t stream;
    int processors;
    size_t memory;
    bool chains_launches; /* programmatic dependent launch, for the kernels that have it */
    bool prefetches;
    bool attends_by_tiles;    /* a lone token's attention takes the tensor cores */
    bool samples_by_slices;   /* several blocks share a row of logits */
    bool takes_whole_rounds;  /* a token's products check for a row's end only in its last round */
    bool fuses_small_batches; /* they are multiplied as they are decoded, without cuBLAS */
    float *spill;             /* the end of gemm's scratch, for rows too wide for shared memory */
    size_t spill_values;
    const char *only; /* for profiling: unless NULL, kernels of any other name are skipped */
    rq_error failure; /* queueing work returns nothing, so `finish` reports this */

    bool open(rq_error *error);
    void close();
    /* Whether work of this name is to be queued. */
    bool wants(const char *name) const;
    /* Fails the work where this many values do not fit the room that some scratch has. */
    bool has_room(size_t values, size_t room);
    void note(cudaError_t status, const char *action);
    /* Either side may be host memory, which must stay as it is until `finish`. */
    void copy_rows(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t row_bytes,
                   size_t rows);
    void copy(void *to, const void *from, size_t bytes);
    void clear(void *memory, size_t bytes);
    /* Waits for all the work, and hands over the first error since the last call. */
    bool finish(rq_error *error);
};

/* Memory that is freed together. Starts zeroed. Any number of threads may allocate. */
struct gpu_arena {
    bool on_host; /* pinned, where kernels reach it over the bus */
    struct allocation *newest;

    /* `purpose` is for the message. */
    void *allocate_bytes(size_t bytes, const char *purpose, rq_error *error);
    template <class T>
    bool allocate(T **items, size_t count, const char *purpose, rq_error *error) {
        *items = static_cast<T *>(allocate_bytes(count * sizeof(T), purpose, error));
        return *items;
    }
    void release();
};

/* Takes buffers from an arena until one fails. A size of 0 leaves its pointer NULL. */
struct buffer_taker {
    gpu_arena &memory;
    rq_error *error;
    bool ok = true;

    template <class T>
    void operator()(T *&buffer, uint64_t bytes, const char *purpose = "activations") {
        if (ok && bytes)
            ok = (buffer = static_cast<T *>(memory.allocate_bytes(bytes, purpose, error)));
    }
};

bool free_memory(uint64_t *bytes, rq_error *error);

} // namespace rq
