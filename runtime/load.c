#include "runtime/load.h"

#include <string.h>

#include "base/parallel.h"
#include "formats/view.h"
#include "quant/carry.h"

rq_encoding rq_resident_encoding(rq_storage *storage, rq_encoding encoding) {
    const rq_encoding stored = storage(encoding);
    return rq_encoding_equal(stored, encoding) ? stored : storage(rq_fitting_encoding(encoding));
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

/* Its values, in its form. */
static bool read_vector(const rq_slot *slot, float *values, rq_error *error) {
    const size_t count = rq_shape_count(&slot->tensor->shape);
    const size_t cols = slot->form == RQ_TRANSPOSED ? rq_tensor_cols(slot->tensor) : 1;
    rq_scratch scratch = {0};
    const bool ok = rq_scratch_reserve(&scratch, count * sizeof(float), error) &&
                    rq_decode_tensor(slot->tensor, scratch.data, rq_isa_best(), error);
    const float *stored = scratch.data;
    for (size_t i = 0; ok && i < count; i++)
        values[i % cols * (count / cols) + i / cols] = stored[i] + (slot->form == RQ_PLUS_ONE);
    rq_scratch_free(&scratch);
    return ok;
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
    const size_t count = rq_shape_count(&slot->tensor->shape);
    rq_scratch values = {0};
    const float *vector = NULL;
    if (rq_scratch_reserve(&values, count * sizeof(float), error) &&
        read_vector(slot, values.data, error)) {
        const rq_band band = {rq_plain_encoding(RQ_F32), 0, 1, count, {values.data}};
        rq_tensor tensor = rq_tensor_in_memory(slot->tensor, &band);
        tensor.shape = (rq_shape){1, {count}};
        vector = loading->backend->load_vector(loading->device, &tensor, error);
    }
    rq_scratch_free(&values);
    return vector;
}

static const rq_stack *load_stack(const struct loading *loading, const rq_slot *slot,
                                  rq_error *error) {
    const rq_backend *backend = loading->backend;
    const rq_tensor *view = carried(backend, slot->tensor, loading->arena);
    if (view && !rq_check_tensor(slot->tensor, error))
        return NULL;
    const size_t resident = slot->on_host ? 0 : slot->resident;
    const rq_stack *stack =
        view ? backend->load_stack(loading->device, view, resident, error) : NULL;
    return stack ? stack : backend->load_stack(loading->device, slot->tensor, resident, error);
}

static bool load_whole(const struct loading *loading, const rq_slot *slot, rq_error *error) {
    const rq_backend *backend = loading->backend;
    if (slot->stack)
        return (*slot->stack = load_stack(loading, slot, error));
    if (slot->vector)
        return (*slot->vector = load_vector(loading, slot, error));
    matrix_loader *load = slot->on_host ? backend->memory.load_host_table : backend->load_matrix;
    return (*slot->matrix = load_matrix(backend, load, loading->device, slot->tensor, error));
}

/* A slice has no hashes, so the first one checks the whole tensor. */
static bool load_slice(const struct loading *loading, const rq_slot *slot, rq_error *error) {
    if (!slot->first_row && !rq_check_tensor(slot->tensor, error))
        return false;
    rq_arena arena = {0};
    rq_tensor slice = *slot->tensor;
    rq_slot sliced = *slot;
    sliced.tensor = &slice;
    const bool ok = rq_view_slice(&slice, slot->first_row, slot->rows, &arena, error) &&
                    load_whole(loading, &sliced, error);
    rq_arena_free(&arena);
    return ok;
}

static bool load_slot(void *context, size_t index, rq_error *error) {
    struct loading *loading = context;
    const rq_slot *slot = &loading->slots[index];
    const bool ok =
        slot->rows ? load_slice(loading, slot, error) : load_whole(loading, slot, error);
    return ok && rq_progress_add(&loading->progress, rq_slot_bytes(slot), error);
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
