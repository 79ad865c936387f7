#include "verify/allocation.h"

#include <math.h>

#include "base/parallel.h"
#include "quant/carry.h"
#include "quant/gguf/gguf.h"
#include "quant/stats.h"
#include "quant/trellis/trellis.h"

bool rq_allocation_begin(rq_allocation *allocation, rq_format format, rq_purpose purpose,
                         size_t capacity, rq_arena *arena, rq_error *error) {
    const rq_candidates candidates = rq_candidates_in(format, purpose);
    const size_t each = candidates.count + 1;
    rq_curve *curves = rq_arena_alloc(arena, capacity, sizeof *curves, error);
    rq_point *points = rq_arena_alloc(arena, capacity, each * sizeof *points, error);
    if (!curves || !points)
        return false;
    for (size_t i = 0; i < capacity; i++)
        curves[i].points = points + i * each;
    *allocation = (rq_allocation){format, candidates, curves, .points = each};
    return true;
}

/* GGUF's small blocks below 8 bits hold weights no better than a K-quant of their size or less,
 * where the width takes one. */
static bool is_outclassed(rq_encoding candidate, size_t width) {
    const rq_gguf_type *type = candidate.codec->gguf;
    return type && type->values < RQ_GGUF_MAX_BLOCK && rq_encoding_bits(candidate) < 8 &&
           width % RQ_GGUF_MAX_BLOCK == 0;
}

/* One that is no smaller than the tensor as it is kept could only widen it for nothing. */
static bool is_worth_trying(const rq_allocation *allocation, const rq_curve *curve,
                            rq_encoding candidate, rq_encoding kept) {
    const rq_shape *shape = &curve->tensor->shape;
    return rq_format_takes_width(allocation->format, candidate, curve->width) &&
           (curve->weighs_inputs || !is_outclassed(candidate, curve->width)) &&
           (allocation->format == RQ_DIRECTORY_FORMAT || !kept.codec ||
            rq_bytes_in(allocation->format, candidate, shape) < rq_encoded_bytes(kept, shape));
}

rq_curve *rq_allocation_add(rq_allocation *allocation, const rq_tensor *tensor, size_t width,
                            rq_encoding kept, bool weighs_inputs) {
    rq_curve *curve = &allocation->curves[allocation->count++];
    curve->tensor = tensor;
    curve->width = width;
    curve->weighs_inputs = weighs_inputs;
    for (size_t i = 0; i < allocation->points; i++) {
        rq_point *point = &curve->points[i];
        const bool is_candidate = i < allocation->candidates.count;
        point->encoding = is_candidate ? allocation->candidates.encodings[i] : kept;
        if (is_candidate ? is_worth_trying(allocation, curve, point->encoding, kept)
                         : kept.codec != NULL)
            point->bytes = rq_bytes_in(allocation->format, point->encoding, &tensor->shape);
        else
            point->noise = INFINITY;
    }
    return curve;
}

struct estimating {
    const rq_allocation *allocation;
    size_t rows;
    rq_method method;
};

/* Rows from all over a tensor. */
struct sample {
    const rq_tensor *tensor;
    size_t rows, cols;
    float *values, *decoded;
    rq_scratch encoded;
    const float *column_weights;
};

static rq_stats measure_weighted(const struct sample *sample) {
    rq_stats stats = {0};
    for (size_t row = 0; row < sample->rows; row++)
        for (size_t k = 0, i = row * sample->cols; k < sample->cols; k++, i++) {
            const double value = sample->values[i], miss = value - sample->decoded[i];
            stats.signal += sample->column_weights[k] * value * value;
            stats.noise += sample->column_weights[k] * miss * miss;
        }
    return stats;
}

/* Its search would take long, and its errors are known: a rotated row is near a Gaussian, whatever
 * it held. So each value gets an error of the size that it would have on average. */
static void imitate_trellis(const struct sample *sample, const rq_band *band) {
    const size_t cols = sample->cols;
    const uint16_t *scales = rq_trellis_column_scales(band);
    rq_trellis_fit_columns(band, sample->column_weights, NULL);
    for (size_t at = 0; at < sample->rows * cols; at += cols) {
        double squares = 0;
        for (size_t k = 0; k < cols; k++) {
            const double scaled = (double)sample->values[at + k] / rq_bf16_to_float(scales[k]);
            squares += scaled * scaled;
        }
        const float miss =
            (float)sqrt(band->encoding.codec->trellis->noise * squares / (double)cols);
        for (size_t k = 0; k < cols; k++)
            sample->decoded[at + k] = sample->values[at + k] + miss * rq_bf16_to_float(scales[k]);
    }
}

static bool try_encoding(struct sample *sample, rq_method method, rq_point *point,
                         rq_error *error) {
    const rq_isa isa = rq_isa_best();
    rq_band band = {point->encoding, 0, sample->rows, sample->cols, {0}};
    if (!rq_scratch_reserve(&sample->encoded, rq_band_bytes(&band), error))
        return false;
    rq_stats stats = {0};
    rq_band_place(&band, sample->encoded.data);
    if (rq_encoding_is_rotated(point->encoding)) {
        imitate_trellis(sample, &band);
    } else {
        rq_encode(&band, sample->values, method, isa);
        rq_decode(&band, sample->decoded, isa);
    }
    if (sample->column_weights)
        stats = measure_weighted(sample);
    else
        rq_measure(&stats, sample->values, sample->decoded, band.rows, band.cols, isa);
    const rq_encoding own = sample->tensor->encoding;
    const bool exact = stats.noise == 0 || rq_carries(own, point->encoding) ||
                       (rq_encoding_is_rotated(own) && rq_encoding_equal(own, point->encoding));
    point->noise = exact ? 0 : fmin(stats.noise / stats.signal, 1);
    return true;
}

static bool estimate_from(struct sample *sample, const struct estimating *work, rq_curve *curve,
                          rq_error *error) {
    const size_t all = rq_shape_count(&curve->tensor->shape) / sample->cols;
    for (size_t i = 0; i < sample->rows; i++)
        if (!rq_tensor_read(curve->tensor, rq_share(all, i, sample->rows), 1,
                            sample->values + i * sample->cols, error))
            return false;
    if (!isfinite(rq_peak(sample->values, sample->rows * sample->cols, rq_isa_best())))
        return true;
    for (size_t i = 0; i < work->allocation->candidates.count; i++) {
        rq_point *point = &curve->points[i];
        if (isinf(point->noise) || point->bytes < curve->min_bytes)
            continue;
        if (!try_encoding(sample, work->method, point, error))
            return false;
    }
    return !curve->baseline.encoding.codec ||
           try_encoding(sample, work->method, &curve->baseline, error);
}

static bool estimate_curve(void *context, size_t index, rq_error *error) {
    const struct estimating *work = context;
    rq_curve *curve = &work->allocation->curves[index];
    if (curve->min_bytes == UINT64_MAX)
        return true;
    const size_t cols = rq_tensor_cols(curve->tensor);
    const size_t rows = rq_min(work->rows, rq_shape_count(&curve->tensor->shape) / cols);
    rq_arena arena = {0};
    struct sample sample = {curve->tensor,
                            rows,
                            cols,
                            .column_weights = curve->column_weights,
                            .values = rq_arena_buffer(&arena, rows * cols, sizeof(float), error),
                            .decoded = rq_arena_buffer(&arena, rows * cols, sizeof(float), error)};
    const bool ok = sample.values && sample.decoded && estimate_from(&sample, work, curve, error);
    rq_scratch_free(&sample.encoded);
    rq_arena_free(&arena);
    return ok;
}

bool rq_estimate_noise(const rq_allocation *allocation, size_t rows, rq_method method,
                       rq_error *error) {
    return rq_parallel_for(allocation->count, estimate_curve,
                           &(struct estimating){allocation, rows, method}, error);
}

void rq_join_followers(const rq_allocation *allocation) {
    for (rq_curve *curve = allocation->curves; curve < allocation->curves + allocation->count;
         curve++) {
        rq_curve *leader = curve->follows;
        if (!leader)
            continue;
        const double share = curve->sensitivity / (curve->sensitivity + leader->sensitivity);
        for (size_t i = 0; i < allocation->points; i++) {
            rq_point *own = &curve->points[i], *joint = &leader->points[i];
            joint->bytes += own->bytes;
            joint->noise = share * own->noise + (1 - share) * joint->noise;
            *own = (rq_point){.encoding = own->encoding};
        }
        leader->sensitivity += curve->sensitivity;
    }
}

static void follow(const rq_allocation *allocation) {
    for (size_t i = 0; i < allocation->count; i++)
        if (allocation->curves[i].follows)
            allocation->curves[i].choice = allocation->curves[i].follows->choice;
}

uint64_t rq_chosen_bytes(const rq_allocation *allocation) {
    uint64_t total = 0;
    for (size_t i = 0; i < allocation->count; i++)
        total += allocation->curves[i].points[allocation->curves[i].choice].bytes;
    return total;
}

uint64_t rq_choose_smallest(const rq_allocation *allocation) {
    for (rq_curve *curve = allocation->curves; curve < allocation->curves + allocation->count;
         curve++) {
        curve->choice = allocation->candidates.count;
        for (size_t i = 0; i < allocation->candidates.count; i++)
            if (isfinite(curve->points[i].noise) &&
                curve->points[i].bytes < curve->points[curve->choice].bytes)
                curve->choice = i;
    }
    follow(allocation);
    return rq_chosen_bytes(allocation);
}

/* Each curve takes the point with the least KL plus `price` for each byte. */
static uint64_t choose_at(const rq_allocation *allocation, double price) {
    uint64_t total = 0;
    for (size_t c = 0; c < allocation->count; c++) {
        rq_curve *curve = &allocation->curves[c];
        double least = INFINITY;
        for (size_t i = 0; i < allocation->points; i++) {
            const rq_point *point = &curve->points[i];
            const double cost = curve->sensitivity * point->noise + price * (double)point->bytes;
            if (cost < least) {
                least = cost;
                curve->choice = i;
            }
        }
        total += curve->points[curve->choice].bytes;
    }
    return total;
}

/* From a curve's choice to another of its points. */
struct move {
    rq_trade trade;
    rq_curve *curve;
    size_t point;
};

static const struct move no_move = {.trade.bytes = 1};

/* Moves are numbered through the curves' points. */
static struct move move_at(const rq_allocation *allocation, size_t index) {
    rq_curve *curve = &allocation->curves[index / allocation->points];
    const size_t point = index % allocation->points;
    return (struct move){
        rq_trade_between(curve, &curve->points[curve->choice], &curve->points[point]), curve,
        point};
}

static void take(struct move move, uint64_t *left) {
    *left += move.curve->points[move.curve->choice].bytes - move.curve->points[move.point].bytes;
    move.curve->choice = move.point;
}

static struct move better(struct move a, struct move b) {
    return b.trade.kl_saved / b.trade.bytes > a.trade.kl_saved / a.trade.bytes ? b : a;
}

/* Enters the curve's move that saves most for each byte, among those that fit. In the tournament,
 * curve i's is at count + i, and the winner at 1. */
static void enter(const rq_allocation *allocation, struct move *tournament, size_t curve,
                  uint64_t left) {
    struct move best = no_move;
    for (size_t point = 0; point < allocation->points; point++) {
        const struct move move = move_at(allocation, curve * allocation->points + point);
        if (move.trade.bytes > 0 && move.trade.bytes <= (double)left)
            best = better(best, move);
    }
    tournament[allocation->count + curve] = best;
    for (size_t node = (allocation->count + curve) / 2; node; node /= 2)
        tournament[node] = better(tournament[2 * node], tournament[2 * node + 1]);
}

/* Takes the best move again and again. One that has ceased to fit gives way to its curve's next. */
static void upgrade(const rq_allocation *allocation, struct move *tournament, uint64_t *left) {
    for (size_t node = 0; node < 2 * allocation->count; node++)
        tournament[node] = no_move;
    for (size_t curve = 0; curve < allocation->count; curve++)
        enter(allocation, tournament, curve, *left);
    while (allocation->count && tournament[1].curve) {
        const struct move best = tournament[1];
        if (best.trade.bytes <= (double)*left)
            take(best, left);
        enter(allocation, tournament, (size_t)(best.curve - allocation->curves), *left);
    }
}

static bool leaves_a_trellis(struct move move) {
    const rq_encoding encoding = move.curve->points[move.curve->choice].encoding;
    return encoding.codec && rq_encoding_is_rotated(encoding);
}

/* Pays for a move that is too large with a move down elsewhere, where the two together save KL or
 * leave no more than `slack`. Each such move is larger than the slack, so there are few. A trellis
 * is so much better than a grid of its size that none is given up just to fill the budget. */
static bool exchange_one(const rq_allocation *allocation, uint64_t *left, uint64_t slack) {
    const size_t moves = allocation->count * allocation->points;
    struct move best_up = {.trade.kl_saved = -INFINITY}, best_down = {0};
    for (size_t i = 0; i < moves; i++) {
        const struct move up = move_at(allocation, i);
        for (size_t j = 0; up.trade.kl_saved > 0 && j < moves; j++) {
            const struct move down = move_at(allocation, j);
            const double bytes = up.trade.bytes + down.trade.bytes;
            const double saved = up.trade.kl_saved + down.trade.kl_saved;
            const bool fills = bytes >= (double)(*left - slack) && !leaves_a_trellis(up) &&
                               !leaves_a_trellis(down);
            if (down.curve != up.curve && bytes > 0 && bytes <= (double)*left &&
                (saved > 0 || fills) && saved > best_up.trade.kl_saved + best_down.trade.kl_saved) {
                best_up = up;
                best_down = down;
            }
        }
    }
    if (best_up.curve) {
        take(best_down, left);
        take(best_up, left);
    }
    return best_up.curve;
}

/* Finds the lowest price of a byte that fits, and then spends what that leaves. */
bool rq_allocate(const rq_allocation *allocation, uint64_t budget, rq_error *error) {
    rq_arena arena = {0};
    struct move *tournament =
        rq_arena_alloc(&arena, 2 * allocation->count, sizeof *tournament, error);
    if (!tournament)
        return false;
    double cheap = 1e-40, dear = 1e20;
    for (int step = 0; step < 60; step++) {
        const double price = sqrt(cheap * dear);
        *(choose_at(allocation, price) <= budget ? &dear : &cheap) = price;
    }
    uint64_t left = budget - choose_at(allocation, dear);
    const uint64_t slack = budget / 100;
    do
        upgrade(allocation, tournament, &left);
    while (left > slack && exchange_one(allocation, &left, slack));
    follow(allocation);
    rq_arena_free(&arena);
    return true;
}
