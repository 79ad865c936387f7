/* Experts that do not all fit in memory are read when a batch needs them, into the place of the
 * one that has gone unused longest. */
#include <string.h>

#include "runtime/cpu/device.h"

static void assign_places(const rq_stack *stack, const uint32_t *experts, size_t count,
                          uint64_t now) {
    for (size_t i = 0; i < count; i++) {
        rq_place *place = &stack->place[stack->place_of[experts[i]]];
        if (place->expert == experts[i])
            place->used = now;
    }
    for (size_t i = 0; i < count; i++) {
        if (stack->place[stack->place_of[experts[i]]].expert == experts[i])
            continue;
        uint32_t oldest = 0;
        for (uint32_t other = 1; other < stack->places; other++)
            if (stack->place[other].used < stack->place[oldest].used)
                oldest = other;
        stack->place[oldest] = (rq_place){experts[i], .stale = true, .used = now};
        stack->place_of[experts[i]] = oldest;
    }
}

struct paging {
    const rq_device *device;
    const rq_stack *const *stacks;
    const uint32_t *experts;
    size_t count;
};

static bool refill(void *context, size_t index, rq_error *error) {
    const struct paging *paging = context;
    const rq_stack *stack = paging->stacks[index / paging->count];
    const size_t expert = paging->experts[index % paging->count];
    rq_place *place = &stack->place[stack->place_of[expert]];
    if (!place->stale)
        return true;
    const rq_tensor matrix = rq_tensor_matrix(stack->tensor, expert);
    const rq_panels panels = rq_cpu_expert(stack, expert).panels;
    memset(panels.data, 0, rq_panels_bytes(&panels));
    place->stale = !rq_cpu_pack(paging->device, &panels, &matrix, error);
    return !place->stale;
}

void rq_cpu_page_in(rq_device *device, const rq_stack *const *stacks, size_t stack_count,
                    const uint32_t *experts, size_t count) {
    device->routing.clock++;
    for (size_t i = 0; i < stack_count; i++)
        assign_places(stacks[i], experts, count, device->routing.clock);
    if (!rq_parallel_for(stack_count * count, refill,
                         &(struct paging){device, stacks, experts, count}, device->error))
        device->failed = true;
}
