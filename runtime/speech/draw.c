#include "runtime/speech/draw.h"

#include <math.h>
#include <stdlib.h>

static const double least_temperature = 1e-5;

static int likelier_first(const void *left, const void *right) {
    const rq_candidate *a = left, *b = right;
    return a->weight == b->weight ? a->row - b->row : a->weight < b->weight ? 1 : -1;
}

int32_t rq_speech_draw(const float *logits, size_t count, const rq_sampling *sampling,
                       double uniform, rq_candidate *scratch) {
    rq_candidate *ranked = scratch;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(logits[i]))
            return -1;
        ranked[i] = (rq_candidate){logits[i], (int32_t)i};
    }
    qsort(ranked, count, sizeof *ranked, likelier_first);

    /* From here on, a weight includes those before it. */
    const double largest = ranked[0].weight;
    const double temperature = fmax(sampling->temperature, least_temperature);
    double total = 0;
    for (size_t i = 0; i < count; i++)
        ranked[i].weight = total += exp((ranked[i].weight - largest) / temperature);

    size_t kept = 1, chosen = 0;
    while (kept < count && kept != sampling->top_k &&
           ranked[kept].weight <= sampling->top_p * total)
        kept++;
    while (chosen + 1 < kept && ranked[chosen].weight <= uniform * ranked[kept - 1].weight)
        chosen++;
    return ranked[chosen].row;
}
