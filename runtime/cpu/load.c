/* Reading tensors into panels. */
#include <sys/mman.h>

#include "quant/grid/unary.h"
#include "runtime/cpu/device.h"

enum { HUGE_PAGE = 2 << 20, SLAB_BYTES = 64 << 20, CACHE_LINE = 64 };

static bool add_slab(rq_store *store, size_t size, rq_error *error) {
    size = rq_round_up(rq_max(size, SLAB_BYTES), HUGE_PAGE);
    uint8_t *slab = rq_arena_alloc(&store->arena, size + HUGE_PAGE, 1, error);
    if (!slab)
        return false;
    store->next = slab + (-(uintptr_t)slab & (HUGE_PAGE - 1));
    store->left = size;
    madvise(store->next, size, MADV_HUGEPAGE);
    return true;
}

/* Zeroed. What is left of a slab is never touched, so it costs no memory. */
static void *take(rq_store *store, size_t size, rq_error *error) {
    void *memory = NULL;
    size = rq_round_up(size, CACHE_LINE);
#pragma omp critical(rq_cpu_store)
    if (size <= store->left || add_slab(store, size, error)) {
        memory = store->next;
        store->next += size;
        store->left -= size;
    }
    return memory;
}

static bool has_kernel(rq_encoding encoding) {
    return rq_encoding_equal(rq_panel_storage(encoding), encoding);
}

struct packing {
    const rq_units *bf16;
    const rq_tensor *tensor;
    const rq_panels *panels;
    size_t matrices; /* that have room; the rest of a stack streams past for its hashes */
    rq_scratch floats;
};

static bool pack_band(void *context, const rq_window *window, const rq_band *band,
                      rq_error *error) {
    struct packing *packing = context;
    if (window->matrix >= packing->matrices)
        return true;
    rq_panels panels = *packing->panels;
    panels.data += window->matrix * rq_panels_bytes(&panels);
    rq_band floats = rq_window_band(window, rq_plain_encoding(RQ_F32));
    if (packing->bf16 || !has_kernel(band->encoding)) {
        if (!rq_scratch_reserve(&packing->floats, rq_band_bytes(&floats), error))
            return false;
        rq_band_place(&floats, packing->floats.data);
        rq_decode(band, floats.parts[0], rq_isa_best());
        band = &floats;
    }
    if (panels.kind == RQ_PANEL_UNARY5 && !rq_unary_is_within_limit(band))
        return rq_fail(error, "%s: %s has a magnitude above the limit of its encoding",
                       rq_tensor_path(packing->tensor), packing->tensor->name);
    if (packing->bf16)
        packing->bf16->weave(
            (uint32_t *)(panels.data + band->first_row / RQ_PANEL * panels.panel_bytes),
            rq_dense_of(band->parts[0], band->rows, band->cols));
    else
        rq_panels_pack(&panels, band);
    return true;
}

static bool pack(const rq_device *device, const rq_panels *panels, const rq_tensor *tensor,
                 size_t matrices, rq_error *error) {
    struct packing packing = {device->bf16, tensor, panels, .matrices = matrices};
    const bool ok = rq_stream_tensor(tensor, pack_band, &packing, error);
    rq_scratch_free(&packing.floats);
    return ok;
}

bool rq_cpu_pack(const rq_device *device, const rq_panels *panels, const rq_tensor *matrix,
                 rq_error *error) {
    return pack(device, panels, matrix, 1, error);
}

static bool is_amd(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

static bool load_panels(rq_device *device, rq_panels *panels, const rq_tensor *tensor,
                        size_t matrices, rq_error *error) {
    const bool decodes = !device->bf16 && !has_kernel(tensor->encoding);
#pragma omp critical(rq_cpu_store)
    if (decodes && !device->store.warned) {
        device->store.warned = true;
        rq_warn(device->observer, "the cpu back end has no kernel for %s, and decodes it to f32",
                rq_tensor_label(tensor).text);
    }
    rq_storage *storage = device->bf16 ? rq_bf16_storage : rq_panel_storage;
    *panels =
        rq_panels_for(storage(tensor->encoding), rq_tensor_rows(tensor), rq_tensor_cols(tensor));
    panels->tuned_for_amd = is_amd();
    const bool takes_pairs = tensor->shape.rank == 2 && rq_cpu_takes_pairs(device, panels->kind);
    bool has_room = true;
#pragma omp critical(rq_cpu_store)
    {
        device->store.takes_pairs |= takes_pairs;
        /* Products in bf16 need the outliers, which rounding to bytes finds. */
        device->store.takes_bytes |=
            rq_panel_is_integer(panels->kind) || (takes_pairs && device->prefill_units);
        has_room =
            !panels->trellis || rq_cpu_reserve_rotation(device, panels->blocks * RQ_BLOCK, error);
    }
    panels->data =
        has_room ? take(&device->store, matrices * rq_panels_bytes(panels), error) : NULL;
    return panels->data && pack(device, panels, tensor, matrices, error);
}

const rq_matrix *rq_cpu_load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    rq_matrix *matrix = take(&device->store, sizeof *matrix, error);
    return matrix && load_panels(device, &matrix->panels, tensor, 1, error) ? matrix : NULL;
}

const rq_stack *rq_cpu_load_stack(rq_device *device, const rq_tensor *tensor, size_t resident,
                                  rq_error *error) {
    rq_stack *stack = take(&device->store, sizeof *stack, error);
    rq_place *place = take(&device->store, resident * sizeof *place, error);
    uint32_t *place_of = take(&device->store, tensor->shape.dims[0] * sizeof *place_of, error);
    if (!stack || !place || !place_of)
        return NULL;
    *stack = (rq_stack){tensor, .places = resident, .place = place, .place_of = place_of};
    for (uint32_t expert = 0; expert < resident; expert++)
        place[expert].expert = place_of[expert] = expert;
    return load_panels(device, &stack->layout, tensor, resident, error) ? stack : NULL;
}

/* Padded to a whole panel, as the outputs that a bias is added to are. */
const float *rq_cpu_load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    const size_t size = rq_round_up(rq_shape_count(&tensor->shape), RQ_PANEL);
    float *values = take(&device->store, size * sizeof(float), error);
    return values && rq_decode_tensor(tensor, values, rq_isa_best(), error) ? values : NULL;
}
