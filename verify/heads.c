#include "verify/heads.h"

#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "runtime/cpu/kernels.h"

/* A tile of logits. Its width is a multiple of RQ_BLOCK, and of the rows that share a scale. */
enum { SLICE_ROWS = 4096, TILE_POSITIONS = 512 };

/* A softmax over the slices so far, with x for its logits and s for the source's. */
struct sums {
    float largest, target;
    size_t top;
    double total; /* Σ exp(x − largest) */
    double lead;  /* Σ exp(s − the source's largest) · (s − x) */
};

struct side {
    const rq_ending *ending;
    struct sums *sums;
};

struct pass {
    struct side *sides;
    size_t count, positions;
    const rq_cpu_kernels *kernels;
    rq_effort *effort;
    size_t *target_rows;
    size_t first_row, rows; /* of the slice */

    /* Of a tile. */
    float *logits, *source_logits, *source_weights;
    struct {
        double earlier, slice;
    } rescale[TILE_POSITIONS]; /* bring sums of the source's weights to its new largest logit */
};

static double sum_of(const float *values, size_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

/* Leaves exp(logit − the slice's largest) in `weights`, and returns that largest. */
static float add_slice(const struct pass *pass, struct sums *sums, const float *logits,
                       float *weights, size_t target_row) {
    const size_t rows = pass->rows, padded = rq_round_up(rows, RQ_BLOCK);
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < rows; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    if (largest > sums->largest) {
        size_t top = 0;
        while (logits[top] != largest)
            top++;
        sums->total *= exp((double)sums->largest - largest);
        sums->largest = largest;
        sums->top = pass->first_row + top;
    }
    if (target_row - pass->first_row < rows)
        sums->target = logits[target_row - pass->first_row];

    memcpy(weights, logits, rows * sizeof(float));
    for (size_t i = rows; i < padded; i++)
        weights[i] = -INFINITY;
    pass->kernels->exponentiate(weights, padded / RQ_BLOCK);
    sums->total += sum_of(weights, rows) * exp((double)largest - sums->largest);
    return largest;
}

static void add_source(struct pass *pass, size_t position, size_t t) {
    struct sums *sums = &pass->sides[0].sums[position];
    const double before = sums->largest;
    const float largest =
        add_slice(pass, sums, pass->source_logits + t * pass->rows,
                  pass->source_weights + t * SLICE_ROWS, pass->target_rows[position]);
    pass->rescale[t].earlier = exp(before - sums->largest);
    pass->rescale[t].slice = exp((double)largest - sums->largest);
}

static void add_other(const struct pass *pass, const struct side *side, size_t position, size_t t) {
    const float *logits = pass->logits + t * pass->rows;
    const float *source = pass->source_logits + t * pass->rows;
    const float *source_weights = pass->source_weights + t * SLICE_ROWS;
    struct sums *sums = &side->sums[position];
    float weights[SLICE_ROWS];
    add_slice(pass, sums, logits, weights, pass->target_rows[position]);
    for (size_t i = 0; i < pass->rows; i++)
        weights[i] = source_weights[i] * (source[i] - logits[i]);
    sums->lead = sums->lead * pass->rescale[t].earlier +
                 sum_of(weights, pass->rows) * pass->rescale[t].slice;
}

struct tile {
    struct pass *pass;
    const struct side *side;
    size_t first;
};

static void add_position(void *context, size_t t) {
    const struct tile *tile = context;
    if (tile->side == tile->pass->sides)
        add_source(tile->pass, tile->first + t, t);
    else
        add_other(tile->pass, tile->side, tile->first + t, t);
}

static bool add_tile(struct pass *pass, const struct side *side, size_t first, size_t count,
                     rq_error *error) {
    const rq_ending *ending = side->ending;
    const size_t hidden = rq_streamer_architecture(ending->model)->hidden;
    const rq_batch batch = {.count = count,
                            .logits = side == pass->sides ? pass->source_logits : pass->logits,
                            .stream =
                                ending->stream +
                                first * rq_stream_width(rq_streamer_architecture(ending->model))};
    if (ending->lender)
        rq_streamer_exchange(ending->model, ending->lender, ending->slot);
    const bool ok = rq_streamer_predict(ending->model, &batch, error);
    if (ending->lender)
        rq_streamer_exchange(ending->model, ending->lender, ending->slot);
    if (!ok)
        return false;
    rq_parallel_each(count, add_position, &(struct tile){pass, side, first});
    return !pass->effort ||
           rq_effort_add(pass->effort, (double)(count * pass->rows * hidden), error);
}

/* Unless a side before this one has. */
static bool load_slice(const struct pass *pass, const struct side *side, rq_streamer *model,
                       rq_error *error) {
    for (const struct side *earlier = pass->sides; earlier < side; earlier++)
        if (earlier->ending->model == model || earlier->ending->lender == model)
            return true;
    return !model || rq_streamer_load_head(model, pass->first_row, pass->rows, error);
}

static bool pass_slice(struct pass *pass, rq_error *error) {
    const struct side *end = pass->sides + pass->count;
    for (const struct side *side = pass->sides; side < end; side++)
        if (!load_slice(pass, side, side->ending->model, error) ||
            !load_slice(pass, side, side->ending->lender, error))
            return false;
    for (size_t first = 0; first < pass->positions; first += TILE_POSITIONS)
        for (const struct side *side = pass->sides; side < end; side++)
            if (!add_tile(pass, side, first, rq_min(pass->positions - first, TILE_POSITIONS),
                          error))
                return false;
    return true;
}

static int32_t token_of(const rq_model *model, size_t row) {
    return model->weights.candidates ? model->weights.candidates[row] : (int32_t)row;
}

/* SIZE_MAX where there is none. */
static size_t row_of(const rq_model *model, int32_t token) {
    if (!model->weights.candidates)
        return (size_t)token;
    for (size_t row = 0; row < model->architecture.candidates; row++)
        if (token_of(model, row) == token)
            return row;
    return SIZE_MAX;
}

static bool have_same_tokens(const rq_model *a, const rq_model *b) {
    bool same = a->architecture.candidates == b->architecture.candidates;
    for (size_t row = 0; same && row < a->architecture.candidates; row++)
        same = token_of(a, row) == token_of(b, row);
    return same;
}

static bool open_side(struct pass *pass, struct side *side, const rq_ending *ending,
                      rq_arena *arena, rq_error *error) {
    *side =
        (struct side){ending, rq_arena_alloc(arena, pass->positions, sizeof(struct sums), error)};
    if (!side->sums)
        return false;
    for (size_t t = 0; t < pass->positions; t++)
        side->sums[t].largest = side->sums[t].target = -INFINITY;
    const rq_model *model = ending->model->model, *source = pass->sides[0].ending->model->model;
    return have_same_tokens(model, source) ||
           rq_fail(error, "%s: its head has other tokens than that of %s", model->checkpoint->path,
                   source->checkpoint->path);
}

static bool begin_pass(struct pass *pass, const rq_ending *endings, const int32_t *targets,
                       rq_arena *arena, rq_error *error) {
    const size_t tile = rq_min(pass->positions, TILE_POSITIONS) * SLICE_ROWS;
    pass->sides = rq_arena_alloc(arena, pass->count, sizeof(struct side), error);
    pass->target_rows = rq_arena_alloc(arena, pass->positions, sizeof(size_t), error);
    pass->logits = rq_arena_buffer(arena, 3 * tile, sizeof(float), error);
    if (!pass->sides || !pass->target_rows || !pass->logits)
        return false;
    pass->source_logits = pass->logits + tile;
    pass->source_weights = pass->logits + 2 * tile;
    for (size_t t = 0; t < pass->positions; t++)
        pass->target_rows[t] = targets ? row_of(endings->model->model, targets[t]) : SIZE_MAX;
    for (size_t i = 0; i < pass->count; i++)
        if (!open_side(pass, &pass->sides[i], &endings[i], arena, error))
            return false;
    return true;
}

static void conclude(const struct pass *pass, const struct side *side) {
    for (size_t t = 0; t < pass->positions; t++) {
        const struct sums *p = &pass->sides[0].sums[t], *q = &side->sums[t];
        const double log_p = p->largest + log(p->total), log_q = q->largest + log(q->total);
        const double kl = q->lead / p->total + (log_q - log_p);
        side->ending->predictions[t] = (rq_prediction){
            !isfinite(kl) ? NAN : fmax(kl, 0), /* rounding can take it below zero */
            q->target - log_q,
            token_of(side->ending->model->model, q->top),
        };
    }
}

bool rq_compare_heads(const rq_ending *endings, size_t count, const int32_t *targets,
                      size_t positions, rq_effort *effort, rq_error *error) {
    const size_t rows = rq_streamer_architecture(endings->model)->candidates;
    struct pass pass = {.count = count,
                        .positions = positions,
                        .kernels = rq_cpu_kernels_for(rq_isa_best()),
                        .effort = effort};
    rq_arena arena = {0};
    bool ok = begin_pass(&pass, endings, targets, &arena, error);
    for (; ok && pass.first_row < rows; pass.first_row += pass.rows) {
        pass.rows = rq_min(rows - pass.first_row, SLICE_ROWS);
        ok = pass_slice(&pass, error);
    }
    for (size_t i = 0; ok && i < count; i++)
        conclude(&pass, &pass.sides[i]);
    rq_arena_free(&arena);
    return ok;
}

double rq_mean_kl(const rq_ending *ending, size_t positions) {
    double sum = 0;
    for (size_t t = 0; t < positions; t++)
        sum += ending->predictions[t].kl;
    return sum / (double)positions;
}
