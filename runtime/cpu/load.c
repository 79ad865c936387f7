/* Reading tensors into panels. */
#include <sys/mman.h>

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

struct packing {
    const rq_panels *panels;
    bool decodes;
    rq_scratch floats;
};

static bool pack_band(void *context, const rq_window *window, const rq_band *band,
                      rq_error *error) {
    struct packing *packing = context;
    rq_band floats = rq_window_band(window, rq_plain_encoding(RQ_F32));
    if (packing->decodes) {
        if (!rq_scratch_reserve(&packing->floats, rq_band_bytes(&floats), error))
            return false;
        rq_band_place(&floats, packing->floats.data);
        rq_decode(band, floats.parts[0], rq_isa_best());
    }
    rq_panels_pack(packing->panels, packing->decodes ? &floats : band);
    return true;
}

static void warn_of_decoding(rq_device *device, const rq_tensor *tensor) {
#pragma omp critical(rq_cpu_store)
    if (!device->store.warned) {
        device->store.warned = true;
        rq_warn(device->observer, "the cpu back end has no kernel for %s, and decodes it to f32",
                rq_tensor_label(tensor).text);
    }
}

const rq_matrix *rq_cpu_load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    rq_matrix *matrix = take(&device->store, sizeof *matrix, error);
    if (!matrix)
        return NULL;
    rq_panels *panels = &matrix->panels;
    struct packing packing = {panels,
                              .decodes = !rq_panel_kind_of(tensor->encoding, &panels->kind)};
    if (packing.decodes)
        warn_of_decoding(device, tensor);
    *panels = rq_panels_for(packing.decodes ? rq_plain_encoding(RQ_F32) : tensor->encoding,
                            tensor->shape.dims[0], tensor->shape.dims[1]);
    panels->data = take(&device->store, panels->count * panels->panel_bytes, error);
    const bool ok = panels->data && rq_stream_tensor(tensor, pack_band, &packing, error);
    free(packing.floats.data);
    return ok ? matrix : NULL;
}

/* Padded to a whole panel, as the outputs that a bias is added to are. */
const float *rq_cpu_load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    const size_t size = rq_round_up(rq_shape_count(&tensor->shape), RQ_PANEL);
    float *values = take(&device->store, size * sizeof(float), error);
    return values && rq_decode_tensor(tensor, values, rq_isa_best(), error) ? values : NULL;
}
