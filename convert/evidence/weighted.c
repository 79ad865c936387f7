#include "convert/evidence/weighted.h"

#include <string.h>

#include "quant/stats.h"
#include "quant/trellis/trellis.h"

/* Groups are independent, so a wide band is taken in panels that stay in the cache. */
enum { PANEL_COLS = RQ_COLUMN_STEP, REFITS = 2 };

/* Each column gets this share of the mean on top of its own importance. A text's sums can put
 * nearly all on one column, and the others still count on other text. */
static const double FLOOR = 0.15;
/* In a budget no column counts for more than so many times the mean: few rows are sampled. */
static const double CEILING = 16;

struct panel {
    const rq_rounder *rounder;
    rq_row_block block;
    size_t step;                  /* the columns that are refitted together */
    rq_lanes *target;             /* by column */
    rq_lanes *errors, *slopes;    /* of a step */
    rq_lanes *stretches, *losses; /* by group: the best so far */
    float *weights;               /* by column */
    float *hessian;               /* of a step: its weights on the diagonal */
};

bool rq_can_weigh(rq_encoding encoding) {
    return encoding.codec->rounder;
}

bool rq_tells_columns_apart(const float *importance, size_t cols) {
    for (size_t k = 1; k < cols; k++)
        if (importance[k] != importance[0])
            return true;
    return false;
}

static void temper(float *weights, const float *importance, size_t count, double ceiling) {
    double mean = 0;
    for (size_t k = 0; k < count; k++)
        mean += importance[k] / (double)count;
    for (size_t k = 0; k < count; k++)
        weights[k] = (float)(FLOOR + (mean ? fmin(importance[k] / mean, ceiling) : 0));
}

static bool begin_panel(struct panel *panel, rq_band band, rq_scratch *scratch, rq_error *error) {
    const rq_rounder *rounder = band.encoding.codec->rounder;
    const size_t cols = band.cols, own_group = rq_lattice_of(band.encoding).group;
    const size_t group = own_group ? own_group : cols, groups = rq_ceil_div(cols, group);
    const size_t step = rounder->fit_cols
                            ? rounder->fit_cols
                            : rq_max(rq_min(group, RQ_MAX_GROUP), rounder->round_cols);
    const size_t lanes = 2 * cols + 2 * step + (2 + rounder->scales_per_group) * groups;
    const size_t floats = rq_round_up((band.rows + 1) * cols + step * step, RQ_ROW_BLOCK);
    if (!rq_scratch_reserve(
            scratch, lanes * sizeof(rq_lanes) + floats * sizeof(float) + rq_band_bytes(&band),
            error))
        return false;
    *panel = (struct panel){rounder,
                            {band, group, .algebra = &rq_openblas, .isa = rq_isa_best()},
                            step,
                            .target = scratch->data};
    panel->block.codes = panel->target + cols;
    panel->errors = panel->block.codes + cols;
    panel->slopes = panel->errors + step;
    panel->stretches = panel->slopes + step;
    panel->losses = panel->stretches + groups;
    panel->block.scales = panel->losses + groups;
    panel->block.rows = panel->target[lanes];
    panel->weights = panel->block.rows + band.rows * cols;
    panel->hessian = panel->weights + cols;
    rq_band_place(&panel->block.band, panel->block.rows + floats);
    memset(panel->block.scales, 0, rounder->scales_per_group * groups * sizeof(rq_lanes));
    memset(panel->target, 0, cols * sizeof(rq_lanes));
    memset(panel->hessian, 0, step * step * sizeof(float));
    return true;
}

static void load(const struct panel *panel, const float *values, size_t stride,
                 const float *importance) {
    const rq_row_block *block = &panel->block;
    const size_t cols = block->band.cols;
    for (size_t r = 0; r < block->band.rows; r++)
        for (size_t k = 0; k < cols; k++)
            panel->target[k][r] = block->rows[r * cols + k] = values[r * stride + k];
    for (size_t k = 0; k < cols; k += block->group)
        temper(panel->weights + k, importance + k, rq_min(block->group, cols - k), INFINITY);
}

static void fit(const struct panel *panel) {
    const size_t cols = panel->block.band.cols;
    const size_t count = panel->rounder->fit_cols ? panel->rounder->fit_cols : cols;
    for (size_t k = 0; k < cols; k += count)
        panel->rounder->fit(&panel->block, k, count, panel->target + k, panel->weights + k);
}

/* Rounds the step that starts at `first`, and returns its loss. */
static rq_local_loss round_step(const struct panel *panel, size_t first) {
    const size_t count = rq_min(panel->step, panel->block.band.cols - first);
    memcpy(panel->errors, panel->target + first, count * sizeof(rq_lanes));
    for (size_t k = 0; k < count; k += panel->rounder->round_cols)
        panel->rounder->round(&panel->block, first + k, panel->errors + k);
    for (size_t k = 0; k < count; k++) {
        const float weight = panel->hessian[k * (panel->step + 1)] = panel->weights[first + k];
        const float *target = panel->target[first + k];
        float *restrict errors = panel->errors[k], *restrict slopes = panel->slopes[k];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            errors[r] -= target[r];
            slopes[r] = weight * errors[r];
        }
    }
    const rq_dense square = rq_dense_of(panel->hessian, panel->step, panel->step);
    return (rq_local_loss){first, count, rq_dense_part(square, 0, 0, count, count), panel->errors,
                           panel->slopes};
}

static void fit_stretched(const struct panel *panel, float stretch, const rq_lanes *by_group) {
    const rq_row_block *block = &panel->block;
    const size_t cols = block->band.cols;
    for (size_t k = 0; k < cols; k++) {
        const float *own = by_group ? by_group[k / block->group] : NULL;
        for (size_t r = 0; r < block->band.rows; r++)
            block->rows[r * cols + k] = panel->target[k][r] * (own ? own[r] : stretch);
    }
    fit(panel);
}

static void keep_better(const struct panel *panel, size_t group, float stretch) {
    const size_t end = rq_min((group + 1) * panel->block.group, panel->block.band.cols);
    rq_lanes sums = {0};
    for (size_t first = group * panel->block.group; first < end; first += panel->step) {
        const rq_local_loss loss = round_step(panel, first);
        for (size_t k = 0; k < loss.count; k++)
            for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
                sums[r] += loss.errors[k][r] * loss.slopes[k][r];
    }
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
        if (stretch == 1 || sums[r] < panel->losses[group][r]) {
            panel->losses[group][r] = sums[r];
            panel->stretches[group][r] = stretch;
        }
}

/* A rounder that takes its scales from the rows alone is shown them stretched a
 * little each way, and each group keeps the scale that suits its true values best. */
static void fit_by_trial(const struct panel *panel) {
    static const float steps[] = {0,     -1.5f, -1,
                                  -0.5f, 0.5f,  1}; /* by which the grid's width moves */
    const rq_band *band = &panel->block.band;
    const float levels = (float)rq_max(rq_levels_of(band->encoding), 8);
    for (size_t trial = 0; trial < RQ_COUNT(steps); trial++) {
        const float stretch = 1 + steps[trial] / levels;
        fit_stretched(panel, stretch, NULL);
        for (size_t group = 0; group * panel->block.group < band->cols; group++)
            keep_better(panel, group, stretch);
    }
    fit_stretched(panel, 1, panel->stretches);
}

static void encode_panel(const struct panel *panel) {
    const rq_rounder *rounder = panel->rounder;
    /* One that fits a block at a time has searched its grids under these very weights. */
    const int refits = rounder->refit && !rounder->fit_cols ? REFITS : 0;
    (rounder->ignores_weights ? fit_by_trial : fit)(panel);
    for (size_t first = 0; first < panel->block.band.cols; first += panel->step) {
        rq_local_loss loss = round_step(panel, first);
        for (int i = 0; i < refits; i++) {
            rounder->refit(&panel->block, &loss);
            loss = round_step(panel, first);
        }
    }
    rounder->store(&panel->block);
}

static void copy_columns(const rq_band *to, size_t first_col, const rq_band *from) {
    for (int part = 0; part < rq_part_count(to->encoding); part++) {
        const size_t stride = rq_part_of(to->encoding, part, to->cols).row_bytes;
        const size_t start = rq_part_of(to->encoding, part, first_col).row_bytes -
                             rq_part_of(to->encoding, part, 0).row_bytes;
        const size_t size = rq_part_of(to->encoding, part, from->cols).row_bytes;
        for (size_t r = 0; r < to->rows; r++)
            memcpy((char *)to->parts[part] + r * stride + start,
                   (const char *)from->parts[part] + r * size, size);
    }
}

/* A trellis weighs columns by their scales alone. Those follow even a huge input, so the floor goes
 * by a mean that such inputs hardly move. */
static bool encode_trellis(const rq_band *band, const float *values, const float *importance,
                           rq_scratch *scratch, rq_error *error) {
    rq_scratch floored = {0};
    if (!rq_scratch_reserve(&floored, band->cols * sizeof(float), error))
        return false;
    float *energies = floored.data;
    double root = 0;
    for (size_t k = 0; k < band->cols; k++)
        root += sqrt((double)importance[k]) / (double)band->cols;
    for (size_t k = 0; k < band->cols; k++)
        energies[k] = (float)(FLOOR + importance[k] / (root * root));
    const bool ok = rq_trellis_encode(band, values, energies, scratch, rq_isa_best(), error);
    rq_scratch_free(&floored);
    return ok;
}

bool rq_encode_weighted(const rq_band *band, const float *values, const float *importance,
                        float peak, rq_scratch *scratch, rq_error *error) {
    const rq_encoding encoding = band->encoding;
    const rq_isa isa = rq_isa_best();
    if (rq_encoding_is_rotated(encoding))
        return encode_trellis(band, values, importance, scratch, error);
    /* The codec's own encoder shows whether such values fit at all. */
    const float own_peak = rq_peak(values, band->rows * band->cols, isa);
    if (own_peak > encoding.codec->rounder->largest(encoding)) {
        rq_encode_under(band, values, peak, RQ_SEARCH, isa);
        return true;
    }
    const size_t width = rq_lattice_of(encoding).group ? PANEL_COLS : band->cols;
    for (size_t first = 0; first < band->cols; first += width) {
        struct panel panel;
        const rq_band piece = {encoding, 0, band->rows, rq_min(width, band->cols - first), {0}};
        if (!begin_panel(&panel, piece, scratch, error))
            return false;
        if (rq_needs_peak(encoding))
            encoding.codec->set_peak(&panel.block.band, fmaxf(peak, own_peak));
        load(&panel, values + first, band->cols, importance + first);
        encode_panel(&panel);
        copy_columns(band, first, &panel.block.band);
    }
    return true;
}

const float *rq_noise_weights(const rq_imatrix *imatrix, const rq_imatrix_entry *entry,
                              rq_arena *arena, rq_error *error) {
    const size_t cols = entry->cols, matrices = entry->values / cols;
    float *means = rq_arena_alloc(arena, 2 * cols, sizeof *means, error);
    if (!means)
        return NULL;
    float *sums = means + cols;
    for (size_t matrix = 0; matrix < matrices; matrix++) {
        if (!rq_imatrix_read(imatrix, entry, matrix, sums, error))
            return NULL;
        for (size_t k = 0; k < cols; k++)
            means[k] += sums[k] / (float)(matrices + 1); /* which keeps the sum finite */
    }
    temper(means, means, cols, CEILING);
    return means;
}
