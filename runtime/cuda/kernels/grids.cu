/* Rounding to evenly spaced grids, with a thread for each row. Neighbouring threads read
 * neighbouring values, and none reads what another writes.
 *
 * The arithmetic is that of quant/grid/rounder.c, which gives the reasons for it. */
#include "runtime/cuda/kernels/calibration.h"
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* Few, so that a few thousand rows reach most processors. */
constexpr int grid_threads = 64;
constexpr float largest_f16 = 65504;

static launch_shape grid_shape(const rq_grid_rows &rows, size_t tasks = 1) {
    return {dim3(unsigned(tasks), unsigned(rq_ceil_div(rows.target.cols, grid_threads))),
            grid_threads};
}

RQ_DEVICE float nearest_code(float place, float top) {
    return rintf(fminf(fmaxf(place, 0), top));
}

RQ_DEVICE float storable_offset(float value, unsigned spared) {
    const unsigned unit = 1U << (13 + spared);
    return __uint_as_float((__float_as_uint(unpack<f16>(pack<f16>(value, 0), 0)) + unit / 2) &
                           -unit);
}

RQ_DEVICE float storable_scale(float scale, unsigned spared) {
    return storable_offset(scale < 0x1p-14f ? ceilf(scale * 0x1p24f) * 0x1p-24f : scale, spared);
}

RQ_DEVICE float inverse_or_zero(float scale) {
    return 0 < fabsf(scale) ? 1 / scale : 0;
}

/* This thread's row. */
struct grid_row {
    rq_grid_rows all;

    RQ_DEVICE size_t index() const {
        return size_t(blockIdx.y) * grid_threads + threadIdx.x;
    }
    RQ_DEVICE bool exists() const {
        return index() < all.target.cols;
    }
    template <class T> RQ_DEVICE T &at(T *array, size_t line) const {
        return array[line * all.target.stride + index()];
    }
    RQ_DEVICE float &target(size_t col) const {
        return at(all.target.values, col);
    }
    RQ_DEVICE float &scale(size_t col) const {
        return at(all.scales, unsigned(col) / unsigned(all.group) * 2);
    }
    RQ_DEVICE float &lowest(size_t col) const {
        return at(all.scales, unsigned(col) / unsigned(all.group) * 2 + 1);
    }
    /* Gives a column the code nearest to `value`, and returns its error. */
    RQ_DEVICE float round(size_t col, float value) const {
        const float step = scale(col), start = lowest(col), wanted = target(col);
        const float code = at(all.codes, col) = nearest_code((value - start) / step, all.top);
        return at(all.errors, col) = code * step + start - wanted;
    }
};

__global__ void move_kernel(grid_row row, const float *moves, float share, float largest) {
    if (!row.exists())
        return;
    const float moved = row.target(blockIdx.x) + share * row.at(moves, blockIdx.x);
    if (fabsf(moved) <= largest)
        row.target(blockIdx.x) = moved;
}

void move_target(gpu &gpu, rq_grid_rows rows, const float *moves, float share, float largest) {
    launch(gpu, "move", move_kernel, grid_shape(rows, rows.target.rows), grid_row{rows}, moves,
           share, largest);
}

/* A group's weights, which add up to 1. */
struct group_weights {
    const float *pivots;
    float unit, share = 1;

    RQ_DEVICE group_weights(const float *of_group, int size) : pivots(of_group) {
        float lightest = INFINITY, total = 0;
        for (int k = 0; k < size; k++)
            lightest = fminf(lightest, pivots[k]);
        unit = 1 / lightest;
        for (int k = 0; k < size; k++)
            total += (*this)[k];
        share = 1 / total;
    }
    RQ_DEVICE float operator[](int k) const {
        constexpr float max_ratio = 4096;
        const float ratio = pivots[k] * unit;
        return fminf(ratio * ratio, max_ratio) * share;
    }
};

/* How many steps within an extreme a trial's end lies. */
constexpr int trial_ends = 5;
RQ_DEVICE float trial_end(int i) {
    return i == 0 ? -0.3f : i == 1 ? 0 : i == 2 ? 0.25f : i == 3 ? 0.55f : 0.9f;
}

/* A block for each group. */
__global__ void fit_kernel(grid_row row, const float *pivots) {
    if (!row.exists())
        return;
    const size_t first = blockIdx.x * row.all.group;
    const int size = min(int(row.all.group), int(row.all.target.rows - first));
    const group_weights weights(pivots + first, size);
    const float top = row.all.top;
    float low = INFINITY, high = -INFINITY, mean = 0;
    for (int k = 0; k < size; k++) {
        const float x = row.target(first + k);
        low = fminf(low, x);
        high = fmaxf(high, x);
        mean += weights[k] * x;
    }

    float scale = (high - low) / top, centre = (mean - low) * inverse_or_zero(scale), merit = 0;
    for (int trial = 0; trial < trial_ends * trial_ends; trial++) {
        const float below = trial_end(trial % trial_ends), above = trial_end(trial / trial_ends);
        const float step = (high - low) / (top + below + above), inverse = inverse_or_zero(step);
        const float lowest = low + below * step, middle = (mean - lowest) * inverse;
        float q1 = 0, qq = 0, qx = 0;
        for (int k = 0; k < size; k++) {
            const float x = row.target(first + k), weight = weights[k];
            const float q = nearest_code((x - lowest) * inverse, top) - middle;
            q1 += weight * q;
            qq += weight * q * q;
            qx += weight * q * (x - mean);
        }
        const float fitted = qx / (qq - q1 * q1);
        if (fitted * qx > merit && fitted < 2 * step) {
            scale = fitted;
            centre = middle + q1;
            merit = fitted * qx;
        }
    }
    row.scale(first) = scale = storable_scale(scale, row.all.spared_digits);
    const float lowest = mean - centre * scale;
    row.lowest(first) =
        storable_offset(fabsf(lowest) <= largest_f16 ? lowest : low, row.all.spared_digits);
}

void fit_grids(gpu &gpu, rq_grid_rows rows, const float *pivots) {
    launch(gpu, "fit", fit_kernel, grid_shape(rows, rq_ceil_div(rows.target.rows, rows.group)),
           grid_row{rows}, pivots);
}

__global__ void feed_kernel(grid_row row, const uint32_t *columns, rq_dense corner, float *terms,
                            bool has_terms) {
    if (!row.exists())
        return;
    const int count = int(corner.rows);
    for (int i = count - 1; i >= 0; i--) {
        float term = has_terms ? row.at(terms, i) : 0;
        for (int j = i + 1; j < count; j++)
            term += corner.values[j * corner.stride + i] * row.at(terms, j);
        const float pivot = corner.values[i * corner.stride + i];
        row.at(terms, i) = row.round(columns[i], row.target(columns[i]) - term / pivot);
    }
}

void feed_errors(gpu &gpu, rq_grid_rows rows, const uint32_t *columns, rq_dense corner,
                 float *terms, bool has_terms) {
    launch(gpu, "feed", feed_kernel, grid_shape(rows), grid_row{rows}, columns, corner, terms,
           has_terms);
}

/* The block first shares out the sums of the corner's rows, which are also its columns'. */
__global__ void refit_kernel(grid_row row, size_t first, rq_dense corner, const float *pulled,
                             float *slopes) {
    const int count = int(corner.rows);
    float *sums = shared_memory<float>();
    for (int k = int(threadIdx.x); k < count; k += grid_threads) {
        float sum = 0;
        for (int j = 0; j < count; j++)
            sum += corner.values[j * corner.stride + k];
        sums[k] = sum;
    }
    __syncthreads();
    if (!row.exists())
        return;

    float total = 0, qq = 0, q1 = 0, qs = 0, s1 = 0;
    for (int k = 0; k < count; k++) {
        const float code = row.at(row.all.codes, first + k);
        total += sums[k];
        qq += code * row.at(pulled, k);
        q1 += row.at(pulled, k);
        qs += code * row.at(slopes, k);
        s1 += row.at(slopes, k);
    }
    const float scale = row.scale(first), lowest = row.lowest(first), mean = q1 / total;
    const unsigned spared = row.all.spared_digits;
    const float new_scale = storable_offset(scale - (qs - mean * s1) / (qq - mean * q1), spared);
    const float a = new_scale - scale;
    const float new_lowest = storable_offset(lowest - s1 / total - mean * a, spared);
    const float b = new_lowest - lowest;
    const bool pays =
        fabsf(a) < scale / 2 && a * (a * qq + 2 * (b * q1 + qs)) + b * (b * total + 2 * s1) < 0;
    if (!pays)
        return;
    row.scale(first) = new_scale;
    row.lowest(first) = new_lowest;
    for (int k = 0; k < count; k++) {
        row.at(row.all.errors, first + k) += a * row.at(row.all.codes, first + k) + b;
        row.at(slopes, k) += a * row.at(pulled, k) + b * sums[k];
    }
}

void refit_grids(gpu &gpu, rq_grid_rows rows, size_t first, rq_dense corner, const float *pulled,
                 float *slopes) {
    launch_shape shape = grid_shape(rows);
    shape.shared_bytes = corner.rows * sizeof(float);
    launch(gpu, "refit", refit_kernel, shape, grid_row{rows}, first, corner, pulled, slopes);
}

__global__ void descend_kernel(grid_row row, size_t first, rq_dense corner, const float *slopes,
                               float *changes) {
    if (!row.exists())
        return;
    for (int k = 0; k < int(corner.rows); k++) {
        const float *energies = corner.values + k * corner.stride;
        float slope = row.at(slopes, k);
        for (int j = 0; j < k; j++)
            slope += energies[j] * row.at(changes, j);
        const float error = row.at(row.all.errors, first + k);
        const float best = row.target(first + k) + (error - slope / energies[k]);
        row.at(changes, k) = row.round(first + k, best) - error;
    }
}

void descend_codes(gpu &gpu, rq_grid_rows rows, size_t first, rq_dense corner, const float *slopes,
                   float *changes) {
    launch(gpu, "descend", descend_kernel, grid_shape(rows), grid_row{rows}, first, corner, slopes,
           changes);
}

} // namespace rq
