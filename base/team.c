#include "base/team.h"

#include "base/arith.h"

rq_portion rq_team_portion(const rq_team *team, size_t count, rq_weigher *weigh,
                           const void *context) {
    double total = 1, before = 0;
    for (size_t i = 0; i < count; i++)
        total += (double)weigh(context, i);
    const size_t rank = team ? team->rank : 0, size = team ? team->size : 1;
    rq_portion portion = {0};
    for (size_t i = 0; i < count; i++) {
        const uint64_t weight = weigh(context, i);
        const double middle = (before + (double)weight / 2) / total;
        const size_t owner = rq_min((size_t)(middle * (double)size), size - 1);
        portion.first += owner < rank;
        portion.end += owner <= rank;
        portion.weight += owner == rank ? weight : 0;
        before += (double)weight;
    }
    return portion;
}
