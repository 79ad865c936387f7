#include "runtime/cuda/upload.h"

#include <new>

#include "runtime/cuda/planes.h"

namespace rq {

static void pad_rows(uint8_t *to, size_t pitch, const uint8_t *from, size_t row_bytes,
                     size_t rows) {
    for (size_t row = 0; row < rows; row++, to += pitch, from += row_bytes) {
        memcpy(to, from, row_bytes);
        memset(to + row_bytes, 0, pitch - row_bytes);
    }
}

/* One loading thread's way to the GPU. Rows are padded into pinned memory, and copied from there
 * while the thread reads and hashes the next. */
struct channel {
    static constexpr size_t capacity = RQ_MAX_COLS * sizeof(float); /* the widest row */
    channel *next_idle;
    cudaStream_t stream;
    uint8_t *pinned;
    size_t used;

    bool open(rq_error *error) {
        return (stream || succeeded(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
                                    "create a stream", error)) &&
               (pinned || succeeded(cudaMallocHost(reinterpret_cast<void **>(&pinned), capacity),
                                    "pin memory", error));
    }

    bool drain(rq_error *error) {
        used = 0;
        return succeeded(cudaStreamSynchronize(stream), "upload", error);
    }

    bool send(void *to, size_t pitch, const void *from, size_t row_bytes, size_t rows,
              rq_error *error) {
        for (size_t done = 0, count; done < rows; done += count) {
            if (used + pitch > capacity && !drain(error))
                return false;
            count = rq_min(rows - done, (capacity - used) / pitch);
            uint8_t *staged = pinned + used;
            pad_rows(staged, pitch, static_cast<const uint8_t *>(from) + done * row_bytes,
                     row_bytes, count);
            used += count * pitch;
            if (!succeeded(cudaMemcpyAsync(static_cast<uint8_t *>(to) + done * pitch, staged,
                                           count * pitch, cudaMemcpyHostToDevice, stream),
                           "upload", error))
                return false;
        }
        return true;
    }
};

/* Lends a channel to `job`, and waits for what it sent. */
template <class Job> static bool with_channel(weight_store &store, rq_error *error, Job job) {
    channel *lent;
    {
        const std::lock_guard guard(store.lock);
        if ((lent = store.idle_channels))
            store.idle_channels = lent->next_idle;
    }
    if (!lent && !(lent = new (std::nothrow) channel{}))
        return rq_fail_memory(error);
    bool ok = lent->open(error);
    if (ok) {
        rq_error later;
        ok = job(*lent);
        ok &= lent->drain(ok ? error : &later);
    }
    const std::lock_guard guard(store.lock);
    lent->next_idle = store.idle_channels;
    store.idle_channels = lent;
    return ok;
}

static bool allocate_parts(matrix &weights, const rq_gpu_matrix &layout, size_t count,
                           gpu_arena &memory, const char *name, rq_error *error) {
    weights.encoding = find_encoding(layout.kernel);
    if (weights.encoding < 0)
        return rq_fail(error, "%s: the CUDA back end lacks its kernel for %s", name,
                       library->encoding_label(layout.encoding).text);
    weights.group_shift = layout.group_shift;
    weights.trellis = layout.encoding.codec->trellis;
    for (int p = 0; p < matrix::max_parts && layout.parts[p].rows; p++) {
        matrix::part &part = weights.parts[p];
        part.rows = int(layout.parts[p].rows);
        part.pitch = int(layout.parts[p].pitch);
        part.row_shift = __builtin_ctzl(layout.parts[p].rows_shared);
        if (!memory.allocate(&part.data, count * part.rows * part.pitch, name, error))
            return false;
    }
    return true;
}

struct matrix_upload {
    const rq_matrix &weights;
    const rq_gpu_matrix &layout;
    channel &way;
    rq_scratch changed; /* a band that is decoded, or parted into planes */
};

/* Points the band's parts at what the GPU keeps of it. */
static bool prepare_band(matrix_upload &upload, rq_band &band, rq_error *error) {
    const rq_gpu_matrix &layout = upload.layout;
    const rq_band stored = band;
    if (!layout.blocks.kernel && rq_encoding_equal(layout.encoding, stored.encoding))
        return true;
    if (!rq_scratch_reserve(&upload.changed, band.rows * (layout.bytes / layout.parts[0].rows),
                            error))
        return false;
    auto *place = static_cast<uint8_t *>(upload.changed.data);
    for (int p = 0; p < matrix::max_parts; place += band.rows * layout.parts[p++].row_bytes)
        band.parts[p] = place;
    if (layout.blocks.kernel)
        part_into_planes(stored, layout.blocks, band.parts);
    else
        library->decode(&stored, static_cast<float *>(band.parts[0]), library->isa_best());
    return true;
}

static bool send_band(void *context, const rq_window *window, const rq_band *stored,
                      rq_error *error) {
    auto &upload = *static_cast<matrix_upload *>(context);
    rq_band band = *stored;
    if (!prepare_band(upload, band, error))
        return false;
    for (int p = 0; p < matrix::max_parts && upload.weights.parts[p].data; p++) {
        const matrix::part &part = upload.weights.parts[p];
        const size_t row_bytes = upload.layout.parts[p].row_bytes;
        const size_t first = band.first_row >> part.row_shift;
        const size_t rows = ((band.first_row + band.rows - 1) >> part.row_shift) + 1 - first;
        const auto *from = static_cast<const uint8_t *>(band.parts[p]);
        uint8_t *to = part.data + (window->matrix * part.rows + first) * part.pitch;
        if (upload.weights.on_host)
            pad_rows(to, part.pitch, from, row_bytes, rows);
        else if (!upload.way.send(to, part.pitch, from, row_bytes, rows, error))
            return false;
    }
    return true;
}

static void warn_of_decoding(weight_store &store, const rq_observer *observer,
                             rq_encoding encoding) {
    const rq_label label = library->encoding_label(encoding);
    const std::lock_guard guard(store.lock);
    if (strcmp(store.warned_of, label.text) != 0)
        library->warn(observer, "the CUDA back end has no kernel for %s, so it decodes that to f32",
                      strcpy(store.warned_of, label.text));
}

const rq_stack *weight_store::load(const rq_tensor &tensor, bool on_host,
                                   const rq_observer *observer, rq_error *error) {
    constexpr size_t max_rows = RQ_GPU_MAX_ROWS;
    const size_t rows = rq_tensor_rows(&tensor), cols = rq_tensor_cols(&tensor);
    const size_t count = tensor.shape.rank == 3 ? tensor.shape.dims[0] : 1;
    if (count * rows > max_rows || cols > RQ_MAX_COLS) {
        rq_fail(error, "%s: %s is %s, and the CUDA back end takes at most [%zu, %d]",
                rq_tensor_path(&tensor), tensor.name, library->shape_label(&tensor.shape).text,
                max_rows, RQ_MAX_COLS);
        return nullptr;
    }
    auto *weights = new (std::nothrow) rq_stack{};
    if (!weights) {
        rq_fail_memory(error);
        return nullptr;
    }
    weights->older = __atomic_exchange_n(&newest, weights, __ATOMIC_RELAXED);
    weights->rows = int(rows);
    weights->cols = int(cols);
    weights->on_host = on_host;

    const rq_gpu_matrix layout = library->gpu_matrix_for(tensor.encoding, rows, cols);
    if (!rq_encoding_equal(layout.encoding, tensor.encoding))
        warn_of_decoding(*this, observer, tensor.encoding);
    const bool ok = allocate_parts(*weights, layout, count, on_host ? host_memory : memory,
                                   tensor.name, error) &&
                    with_channel(*this, error, [&](channel &way) {
                        matrix_upload upload = {*weights, layout, way, {}};
                        const bool sent =
                            library->stream_tensor(&tensor, send_band, &upload, error);
                        rq_scratch_free(&upload.changed);
                        return sent;
                    });
    return ok ? weights : nullptr;
}

bool weight_store::send_floats(float *to, const float *values, size_t count, rq_error *error) {
    constexpr size_t piece = channel::capacity / sizeof(float);
    return with_channel(*this, error, [&](channel &way) {
        bool sent = true;
        for (size_t done = 0; sent && done < count; done += piece) {
            const size_t bytes = rq_min(count - done, piece) * sizeof(float);
            sent = way.send(to + done, bytes, values + done, bytes, 1, error);
        }
        return sent;
    });
}

const float *weight_store::load_vector(const rq_tensor &tensor, rq_error *error) {
    const size_t count = library->shape_count(&tensor.shape);
    auto *loaded = static_cast<float *>(
        memory.allocate_bytes(library->gpu_vector_bytes(count), tensor.name, error));
    rq_scratch values = {};
    const bool ok = loaded && rq_scratch_reserve(&values, count * sizeof(float), error) &&
                    library->decode_tensor(&tensor, static_cast<float *>(values.data),
                                           library->isa_best(), error) &&
                    send_floats(loaded, static_cast<float *>(values.data), count, error);
    rq_scratch_free(&values);
    return ok ? loaded : nullptr;
}

void weight_store::unload() {
    memory.release();
    host_memory.release();
    while (rq_stack *weights = newest) {
        newest = weights->older;
        delete weights;
    }
}

void weight_store::close() {
    unload();
    while (channel *idle = idle_channels) {
        idle_channels = idle->next_idle;
        if (idle->stream)
            cudaStreamDestroy(idle->stream);
        cudaFreeHost(idle->pinned);
        delete idle;
    }
}

} // namespace rq
