#include "quant/trellis/search.h"

static void advance(const rq_search_step *step) {
    const rq_trellis *trellis = step->trellis;
    const unsigned bits = trellis->bits, symbols = (1U << bits) - 1;
    const unsigned states = (unsigned)rq_state_count(bits);
    unsigned misses[UINT8_MAX + 1], least = UINT16_MAX;
    for (int level = INT8_MIN; level <= INT8_MAX; level++) {
        const size_t miss = rq_min((size_t)abs(*step->targets - level * trellis->fineness),
                                   (size_t)rq_largest_miss(bits));
        misses[level - INT8_MIN] = (unsigned)(miss * miss >> RQ_MISS_SHIFT << bits);
    }
    for (unsigned state = 0; state < states; state++) {
        unsigned best = UINT16_MAX;
        for (unsigned window = state << bits; window < (state + 1) << bits; window++) {
            const unsigned cost = step->costs[window & (states - 1)] +
                                  misses[rq_window_level(trellis, window) - INT8_MIN];
            best = cost < best ? cost : best;
        }
        step->spare[state] = (uint16_t)best;
        least = best < least ? best : least;
    }
    for (unsigned state = 0; state < states; state++) {
        step->choices[state] = (uint8_t)step->spare[state];
        step->costs[state] =
            (uint16_t)((step->spare[state] & ~symbols) - (least & ~symbols) + (state & symbols));
    }
}

/* As many streams as a kernel takes at once. */
struct pass {
    const rq_search_kernel *kernel;
    rq_search *search;
    size_t first;
    unsigned bits;
    size_t states;
    rq_search_step step;               /* with the choices of the first place */
    unsigned path_states[RQ_SEARCHED]; /* where each stream's path has got to */
};

/* Where `is_pinned`, every state but a path's own starts out of reach. */
static void begin(const struct pass *pass, bool is_pinned) {
    const size_t lanes = pass->kernel->lanes;
    const unsigned symbols = (1U << pass->bits) - 1, start = is_pinned ? UINT16_MAX - symbols : 0;
    for (size_t state = 0; state < pass->states; state++)
        for (size_t lane = 0; lane < lanes; lane++)
            pass->step.costs[state * lanes + lane] = (uint16_t)(start | (state & symbols));
    for (size_t lane = 0; is_pinned && lane < lanes; lane++)
        pass->step.costs[pass->path_states[lane] * lanes + lane] &= (uint16_t)symbols;
}

/* With `keeps`, each place has choices of its own. */
static void run(const struct pass *pass, size_t first, size_t end, bool keeps) {
    rq_search_step step = pass->step;
    for (size_t place = first; place < end; place++) {
        step.targets = pass->search->targets[place] + pass->first;
        pass->kernel->advance(&step);
        step.choices += keeps ? pass->states * pass->kernel->lanes : 0;
    }
}

/* Of several, the first. */
static void take_best_states(struct pass *pass) {
    const size_t lanes = pass->kernel->lanes;
    for (size_t lane = 0; lane < lanes; lane++) {
        unsigned state = 0;
        while (pass->step.costs[state * lanes + lane] >> pass->bits)
            state++;
        pass->path_states[lane] = state;
    }
}

static void trace_back(struct pass *pass, size_t end) {
    const size_t lanes = pass->kernel->lanes;
    for (size_t place = end; place--;)
        for (size_t lane = 0; lane < lanes; lane++) {
            unsigned *state = &pass->path_states[lane];
            const unsigned symbol =
                pass->step.choices[(place * pass->states + *state) * lanes + lane] &
                ((1U << pass->bits) - 1);
            pass->search->symbols[place][pass->first + lane] = (uint8_t)symbol;
            *state = (*state << pass->bits | symbol) & (unsigned)(pass->states - 1);
        }
}

void rq_search_rings(const rq_trellis *trellis, rq_search *search, size_t count, rq_isa isa) {
    static const rq_search_kernel reference = {1, advance};
    static const rq_search_kernel *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(&reference, &rq_search_kernel);
    const size_t states = rq_state_count(trellis->bits), size = states * variants[isa]->lanes;
    struct pass pass = {
        variants[isa],
        search,
        0,
        trellis->bits,
        states,
        .step = {trellis, NULL, search->costs, search->costs + size,
                 (uint8_t *)(search->costs + 2 * size + RQ_SPARE_STATES * variants[isa]->lanes)}};
    for (; pass.first < count; pass.first += pass.kernel->lanes) {
        begin(&pass, false);
        run(&pass, RQ_STREAM - RQ_LEAD, RQ_STREAM, false);
        run(&pass, 0, RQ_LEAD, true);
        take_best_states(&pass);
        trace_back(&pass, RQ_LEAD);

        begin(&pass, true);
        run(&pass, 0, RQ_STREAM, true);
        trace_back(&pass, RQ_STREAM);
    }
}

void rq_store_ring(const rq_trellis *trellis, const rq_search *search, size_t index,
                   uint32_t *words) {
    const size_t size = rq_stream_words(trellis->bits);
    memset(words, 0, size * sizeof *words);
    for (size_t stretch = 0; stretch < RQ_STRETCHES; stretch++) {
        unsigned __int128 bits = 0;
        for (size_t step = RQ_STREAM_STEPS; step--;)
            bits = bits << trellis->bits | search->symbols[stretch * RQ_STREAM_STEPS + step][index];
        for (size_t i = 0; i < size; i++, bits >>= 4)
            words[i] |= (uint32_t)(bits & 15) << 4 * stretch;
    }
}
