#include "verify/heads.h"

#include <string.h>

#include "base/parallel.h"
#include "formats/view.h"
#include "runtime/cpu/kernels.h"
#include "runtime/host.h"
#include "runtime/load.h"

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
    const rq_tensor *head;
    const struct side *owner; /* the first side with this head and back end; it has the next two */
    rq_device *device;
    const rq_matrix *slice;
    float *norm;
    struct sums *sums;
};

struct pass {
    struct side *sides;
    size_t count, positions;
    const rq_cpu_kernels *kernels;
    size_t *target_rows;
    size_t first_row, rows; /* of the slice */

    /* Of a tile. */
    float *normed, *logits, *source_logits, *source_weights;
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
    const rq_backend *backend = side->ending->backend;
    const rq_architecture *a = &side->ending->model->architecture;
    float *logits = side == pass->sides ? pass->source_logits : pass->logits;
    rq_norm_rows(a, pass->normed, side->ending->stream + first * a->hidden, side->norm, count);
    for (size_t t = 0; t < count; t += backend->max_batch)
        if (!backend->multiply(side->owner->device, side->owner->slice,
                               pass->normed + t * a->hidden, rq_min(count - t, backend->max_batch),
                               logits + t * pass->rows, error))
            return false;
    rq_parallel_each(count, add_position, &(struct tile){pass, side, first});
    return true;
}

static bool load_slice(const struct pass *pass, struct side *side, rq_arena *arena,
                       rq_error *error) {
    rq_tensor *slice = rq_arena_alloc(arena, 1, sizeof *slice, error);
    if (!slice)
        return false;
    *slice = *side->head;
    side->ending->backend->unload(side->device);
    return rq_view_slice(slice, pass->first_row, pass->rows, arena, error) &&
           (side->slice = rq_load_matrix(side->ending->backend, side->device, slice, error));
}

static bool pass_slice(struct pass *pass, rq_arena *arena, rq_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < pass->count; i++)
        ok = !pass->sides[i].device || load_slice(pass, &pass->sides[i], arena, error);
    for (size_t first = 0; first < pass->positions; first += TILE_POSITIONS)
        for (size_t i = 0; ok && i < pass->count; i++)
            ok = add_tile(pass, &pass->sides[i], first,
                          rq_min(pass->positions - first, TILE_POSITIONS), error);
    return ok;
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
    const rq_model *model = ending->model;
    *side = (struct side){
        ending,
        ending->head ? ending->head : model->weights.head_tensor,
        pass->sides,
        .norm = rq_arena_alloc(arena, model->architecture.hidden, sizeof(float), error),
        .sums = rq_arena_alloc(arena, pass->positions, sizeof(struct sums), error),
    };
    const rq_model *source = pass->sides[0].ending->model;
    if (model->architecture.hidden != source->architecture.hidden ||
        !have_same_tokens(model, source))
        return rq_fail(error, "%s: its head has other tokens or another width than that of %s",
                       model->checkpoint->path, source->checkpoint->path);
    if (!side->norm || !side->sums || !rq_read_vector(model->weights.slots, side->norm, error))
        return false;
    for (size_t t = 0; t < pass->positions; t++)
        side->sums[t].largest = side->sums[t].target = -INFINITY;
    while (side->owner->head != side->head || side->owner->ending->backend != ending->backend)
        side->owner++;
    return side->owner != side || (side->device = ending->backend->open(NULL, 0, NULL, error));
}

static bool allocate_tile(struct pass *pass, size_t hidden, rq_arena *arena, rq_error *error) {
    const size_t count = rq_min(pass->positions, TILE_POSITIONS);
    return (pass->normed = rq_arena_buffer(arena, count * hidden, sizeof(float), error)) &&
           (pass->logits = rq_arena_buffer(arena, count * SLICE_ROWS, sizeof(float), error)) &&
           (pass->source_logits =
                rq_arena_buffer(arena, count * SLICE_ROWS, sizeof(float), error)) &&
           (pass->source_weights =
                rq_arena_buffer(arena, count * SLICE_ROWS, sizeof(float), error));
}

static void conclude(const struct pass *pass, const struct side *side) {
    for (size_t t = 0; t < pass->positions; t++) {
        const struct sums *p = &pass->sides[0].sums[t], *q = &side->sums[t];
        const double log_p = p->largest + log(p->total), log_q = q->largest + log(q->total);
        const double kl = q->lead / p->total + (log_q - log_p);
        side->ending->predictions[t] = (rq_prediction){
            !isfinite(kl) ? NAN : fmax(kl, 0), /* rounding can take it below zero */
            q->target - log_q,
            token_of(side->ending->model, q->top),
        };
    }
}

bool rq_compare_heads(const rq_ending *endings, size_t count, const int32_t *targets,
                      size_t positions, const rq_observer *observer, rq_error *error) {
    const rq_model *source = endings[0].model;
    const size_t rows = source->architecture.candidates;
    const uint64_t bytes = rq_tensor_bytes(source->weights.head_tensor);
    rq_arena arena = {0};
    struct pass pass = {rq_arena_alloc(&arena, count, sizeof(struct side), error), count, positions,
                        rq_cpu_kernels_for(rq_isa_best()),
                        .target_rows = rq_arena_alloc(&arena, positions, sizeof(size_t), error)};
    bool ok = pass.sides && pass.target_rows &&
              allocate_tile(&pass, source->architecture.hidden, &arena, error);
    for (size_t i = 0; ok && i < count; i++)
        ok = open_side(&pass, &pass.sides[i], &endings[i], &arena, error);
    for (size_t t = 0; ok && t < positions; t++)
        pass.target_rows[t] = targets ? row_of(source, targets[t]) : SIZE_MAX;

    rq_progress progress = rq_progress_begin(observer, "predicting", bytes);
    for (; ok && pass.first_row < rows; pass.first_row += pass.rows) {
        pass.rows = rq_min(rows - pass.first_row, SLICE_ROWS);
        ok = pass_slice(&pass, &arena, error) &&
             rq_progress_add(&progress,
                             rq_share(bytes, pass.first_row + pass.rows, rows) - progress.done,
                             error);
    }
    for (size_t i = 0; pass.sides && i < count; i++) {
        if (ok)
            conclude(&pass, &pass.sides[i]);
        if (pass.sides[i].device)
            endings[i].backend->close(pass.sides[i].device);
    }
    rq_arena_free(&arena);
    return ok;
}
