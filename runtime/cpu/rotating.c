/* A trellis's product takes its inputs scaled and rotated for that very matrix. The first of its
 * panels on a thread does that, and the rest find it done. A batch's inputs are better rotated by
 * all threads together, and beforehand. */
#include <stdatomic.h>
#include <string.h>

#include "quant/trellis/rotation.h"
#include "runtime/cpu/device.h"

enum { OWN = 2 }; /* for each thread, since a gate's panels and its partner's take turns */

struct rotated {
    _Alignas(64) const uint8_t *matrix;
    const float *source;
    uint64_t generation;
    rq_inputs inputs;
};

struct rq_rotator {
    _Alignas(64) atomic_uint_fast64_t generation; /* rises whenever an input changes */
    _Alignas(64) size_t cols;
    rq_isa isa;
    struct rotated shared[RQ_MAX_READERS];
    struct rotated own[][OWN]; /* the one that was used last comes first */
};

bool rq_cpu_reserve_rotation(rq_device *device, size_t cols, rq_error *error) {
    if (device->rotator && device->rotator->cols >= cols)
        return true;
    rq_arena *arena = &device->store.arena;
    rq_rotator *rotator =
        rq_arena_buffer(arena, 1, sizeof *rotator + device->threads * sizeof *rotator->own, error);
    if (!rotator)
        return false;
    rotator->cols = cols;
    rotator->isa = rq_isa_best();
    for (size_t i = 0; i < RQ_MAX_READERS; i++)
        if (!rq_cpu_allocate_inputs(&rotator->shared[i].inputs, RQ_CPU_BATCH, cols, arena, error))
            return false;
    for (size_t i = 0; i < device->threads * OWN; i++)
        if (!rq_cpu_allocate_inputs(&rotator->own[i / OWN][i % OWN].inputs, RQ_CPU_BATCH, cols,
                                    arena, error))
            return false;
    device->rotator = rotator;
    return true;
}

void rq_cpu_forget_rotations(const rq_device *device) {
    if (device->rotator)
        atomic_fetch_add_explicit(&device->rotator->generation, 1, memory_order_relaxed);
}

static uint64_t generation_of(const rq_device *device) {
    return atomic_load_explicit(&device->rotator->generation, memory_order_relaxed);
}

static bool holds(const rq_device *device, const struct rotated *entry, const rq_panels *panels,
                  const rq_inputs *inputs) {
    return entry->matrix == panels->data && entry->source == inputs->values &&
           entry->inputs.count == inputs->count && entry->generation == generation_of(device);
}

static void assign(const rq_device *device, struct rotated *entry, const rq_panels *panels,
                   const rq_inputs *inputs) {
    *entry = (struct rotated){panels->data, inputs->values, generation_of(device), entry->inputs};
    entry->inputs.count = inputs->count;
    entry->inputs.stride = panels->blocks;
}

/* Where only the rounded inputs are read, a thread's floats all pass through one row. */
static void rotate_one(const rq_device *device, const struct rotated *entry,
                       const rq_panels *panels, const rq_inputs *inputs, size_t index) {
    rq_inputs to = rq_inputs_from(entry->inputs, index, 1);
    if (device->kernels->rounds)
        to.values = device->rotator->own[rq_thread_index()][0].inputs.values;
    rq_rotate(to.values, rq_inputs_from(*inputs, index, 1).values, rq_panels_column_scales(panels),
              panels->cols, device->rotator->isa);
    memset(to.values + panels->cols, 0, (to.stride * RQ_BLOCK - panels->cols) * sizeof(float));
    device->kernels->round_evenly(&to);
}

const rq_inputs *rq_cpu_rotated(const rq_device *device, const rq_panels *panels,
                                const rq_inputs *inputs) {
    for (size_t i = 0; i < RQ_MAX_READERS; i++)
        if (holds(device, &device->rotator->shared[i], panels, inputs))
            return &device->rotator->shared[i].inputs;
    struct rotated *own = device->rotator->own[rq_thread_index()];
    if (holds(device, own, panels, inputs))
        return &own->inputs;
    const struct rotated older = own[1];
    own[1] = own[0];
    own[0] = older;
    if (!holds(device, own, panels, inputs)) {
        assign(device, own, panels, inputs);
        for (size_t t = 0; t < inputs->count; t++)
            rotate_one(device, own, panels, inputs, t);
    }
    return &own->inputs;
}

struct rotation {
    const rq_device *device;
    const rq_inputs *inputs;
    const rq_panels *panels[RQ_MAX_READERS];
    size_t count;
};

static void rotate_token(void *context, size_t token) {
    const struct rotation *work = context;
    for (size_t i = 0; i < work->count; i++)
        rotate_one(work->device, &work->device->rotator->shared[i], work->panels[i], work->inputs,
                   token);
}

void rq_cpu_rotate_ahead(const rq_device *device, const rq_cpu_target *targets, size_t count,
                         const rq_inputs *inputs) {
    struct rotation work = {device, .inputs = inputs};
    for (size_t i = 0; inputs->count > 1 && i < count && work.count < RQ_MAX_READERS; i++) {
        const rq_matrix *matrix = targets[i].linear.weight;
        if (!matrix || !matrix->panels.trellis)
            continue;
        assign(device, &device->rotator->shared[work.count], &matrix->panels, inputs);
        work.panels[work.count++] = &matrix->panels;
    }
    if (work.count)
        rq_parallel_each(inputs->count, rotate_token, &work);
}
