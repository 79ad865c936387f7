#include "runtime/load.h"

#include <string.h>

#include "base/parallel.h"
#include "formats/view.h"
#include "quant/carry.h"
#include "quant/gguf/twin.h"

rq_encoding rq_resident_encoding(rq_storage *storage, rq_encoding encoding) {
    const rq_encoding stored = storage(encoding);
    const rq_encoding twin = rq_twin_of(encoding);
    if (rq_encoding_equal(stored, encoding))
        return stored;
    return rq_encoding_equal(storage(twin), twin) ? twin : storage(rq_fitting_encoding(encoding));
}

/* The view, or NULL where the tensor is best taken as it is. A view skips the hashes, so they are
 * checked first. */
static const rq_tensor *carried(const rq_backend *backend, const rq_tensor *tensor,
                                rq_arena *arena) {
    const rq_encoding fitting = rq_resident_encoding(backend->storage, tensor->encoding);
    if (rq_encoding_equal(fitting, backend->storage(tensor->encoding)))
        return NULL;
    rq_tensor *view;
    rq_error ignored;
#pragma omp critical(rq_load)
    if ((view = rq_arena_alloc(arena, 1, sizeof *view, &ignored))) {
        *view = *tensor;
        view = rq_view_carried(view, fitting, arena, &ignored) ? view : NULL;
    }
    return view;
}

typedef const rq_matrix *matrix_loader(rq_device *device, const rq_tensor *tensor, rq_error *error);

static const rq_matrix *load_matrix(const rq_backend *backend, matrix_loader *load,
                                    rq_device *device, const rq_tensor *tensor, rq_error *error) {
    rq_arena arena = {0};
    const rq_tensor *view = carried(backend, tensor, &arena);
    const bool intact = !view || rq_check_tensor(tensor, error);
    const rq_matrix *matrix = view && intact ? load(device, view, error) : NULL;
    rq_arena_free(&arena);
    return matrix || !intact ? matrix : load(device, tensor, error);
}

const rq_matrix *rq_load_matrix(const rq_backend *backend, rq_device *device,
                                const rq_tensor *tensor, rq_error *error) {
    return load_matrix(backend, backend->load_matrix, device, tensor, error);
}

/* Writes each block of `rows` rows column by column. */
static void turn_blocks(float *to, const float *from, size_t count, size_t rows, size_t cols) {
    for (size_t start = 0; start < count; start += rows * cols)
        for (size_t i = 0; i < rows * cols; i++)
            to[start + i % cols * rows + i / cols] = from[start + i];
}

static void pick_elements(const rq_slot *slot, float *to, const float *from, size_t count) {
    const rq_subset *part = &slot->part;
    const size_t cols = rq_tensor_cols(slot->tensor), taken = part->count ? part->count : cols;
    for (size_t i = 0; i < count; i++) {
        const size_t k = part->order ? part->order[i % taken] : part->first + i % taken;
        to[i] = (from[i / taken * cols + k] + slot->addend) * (slot->factor ? slot->factor : 1);
    }
}

/* What the slot makes of `tensor`, as floats in memory. */
static bool rearrange(const rq_slot *slot, const rq_tensor *tensor, rq_band *band, rq_arena *arena,
                      rq_error *error) {
    const size_t count = band->rows * band->cols;
    float *stored = rq_arena_buffer(arena, rq_shape_count(&tensor->shape), sizeof(float), error);
    float *values = band->parts[0] = rq_arena_buffer(arena, count, sizeof(float), error);
    if (!stored || !values || !rq_decode_tensor(tensor, stored, rq_isa_best(), error))
        return false;
    if (slot->turned_rows)
        turn_blocks(values, stored, count, slot->turned_rows, rq_tensor_cols(tensor));
    else
        pick_elements(slot, values, stored, count);
    return true;
}

struct loading {
    const rq_slot *slots;
    const rq_backend *backend;
    rq_device *device;
    rq_arena *arena;
    rq_progress progress;
};

static const float *load_vector(const struct loading *loading, const rq_slot *slot,
                                rq_error *error) {
    const rq_shape shape = rq_slot_shape(slot);
    rq_band band = {rq_plain_encoding(RQ_F32), 0, 1, rq_shape_count(&shape), {0}};
    rq_arena arena = {0};
    const float *vector = NULL;
    if (rearrange(slot, slot->tensor, &band, &arena, error)) {
        rq_tensor tensor = rq_tensor_in_memory(slot->tensor, &band);
        tensor.shape = (rq_shape){1, {band.cols}};
        vector = loading->backend->load_vector(loading->device, &tensor, error);
    }
    rq_arena_free(&arena);
    return vector;
}

static const rq_matrix *load_turned(const struct loading *loading, const rq_slot *slot,
                                    const rq_tensor *part, rq_error *error) {
    const rq_shape shape = rq_slot_shape(slot);
    rq_band band = {rq_plain_encoding(RQ_F32), 0, shape.dims[0], shape.dims[1], {0}};
    rq_arena arena = {0};
    const rq_matrix *matrix = NULL;
    if (rearrange(slot, part, &band, &arena, error)) {
        const rq_tensor tensor = rq_tensor_in_memory(part, &band);
        matrix = loading->backend->load_matrix(loading->device, &tensor, error);
    }
    rq_arena_free(&arena);
    return matrix;
}

static const rq_stack *load_stack(const struct loading *loading, const rq_slot *slot,
                                  const rq_tensor *part, rq_error *error) {
    const rq_backend *backend = loading->backend;
    const rq_tensor *view = carried(backend, part, loading->arena);
    if (view && !rq_check_tensor(part, error))
        return NULL;
    const size_t resident = slot->on_host ? 0 : slot->resident;
    const rq_stack *stack =
        view ? backend->load_stack(loading->device, view, resident, error) : NULL;
    return stack ? stack : backend->load_stack(loading->device, part, resident, error);
}

/* A view has no hashes, so a tensor's first slot checks it whole. */
static const rq_tensor *part_of(const struct loading *loading, const rq_slot *slot,
                                rq_error *error) {
    if (!slot->part.count && !slot->by_heads)
        return slot->tensor;
    if (!slot->repeats && !rq_check_tensor(slot->tensor, error))
        return NULL;
    rq_tensor *view;
#pragma omp critical(rq_load)
    if ((view = rq_arena_alloc(loading->arena, 1, sizeof *view, error))) {
        *view = *slot->tensor;
        view = rq_slot_view(slot, view, loading->arena, error) ? view : NULL;
    }
    return view;
}

static bool fill_slot(const struct loading *loading, const rq_slot *slot, rq_error *error) {
    const rq_backend *backend = loading->backend;
    if (slot->vector)
        return (*slot->vector = load_vector(loading, slot, error));
    const rq_tensor *part = part_of(loading, slot, error);
    if (!part)
        return false;
    if (slot->stack)
        return (*slot->stack = load_stack(loading, slot, part, error));
    if (slot->turned_rows)
        return (*slot->matrix = load_turned(loading, slot, part, error));
    matrix_loader *load = slot->on_host ? backend->memory.load_host_table : backend->load_matrix;
    return (*slot->matrix = load_matrix(backend, load, loading->device, part, error));
}

static bool load_slot(void *context, size_t index, rq_error *error) {
    struct loading *loading = context;
    const rq_slot *slot = &loading->slots[index];
    return fill_slot(loading, slot, error) &&
           rq_progress_add(&loading->progress, rq_slot_bytes(slot), error);
}

bool rq_load_slots(const rq_slot *slots, size_t count, const rq_backend *backend, rq_device *device,
                   const rq_observer *observer, rq_arena *arena, rq_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += rq_slot_bytes(&slots[i]);
    struct loading loading = {slots, backend, device, arena,
                              rq_progress_begin(observer, "loading", total)};
    return rq_parallel_for(count, load_slot, &loading, error);
}
