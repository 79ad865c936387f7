#include "runtime/sampler.h"

#include <stdbool.h>

#include "base/half.h"

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

static int32_t first_largest(const float *logits, size_t count) {
    size_t best = 0;
    float largest = -INFINITY;
    for (size_t i = 0; i < count; i++)
        if (!(logits[i] <= largest)) {
            if (isnan(logits[i]))
                return -1;
            largest = logits[best = i];
        }
    return isinf(largest) ? -1 : (int32_t)best;
}

/* The largest weight such that those no smaller reach `target`, in number or else in sum. Weights
 * order as their bits do, so it is found a digit at a time. */
static float threshold(const float *weights, size_t count, double target, bool by_number) {
    uint32_t found = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double amounts[DIGITS] = {0};
        for (size_t i = 0; i < count; i++) {
            const uint32_t bits = rq_float_bits(weights[i]);
            if (bits && (bits & known) == found)
                amounts[bits >> shift & (DIGITS - 1)] += by_number ? 1 : weights[i];
        }
        uint32_t digit = DIGITS - 1;
        for (; digit && (amounts[digit] < target || !amounts[digit]); digit--)
            target -= amounts[digit];
        found |= digit << shift;
        known |= (uint32_t)(DIGITS - 1) << shift;
    }
    return rq_bits_float(found);
}

/* Returns the sum of what is left. */
static double drop_below(float *weights, size_t count, float least) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += weights[i] = weights[i] < least ? 0 : weights[i];
    return total;
}

static void penalize(float *logits, size_t count, const uint32_t *seen, float penalty) {
    for (size_t first = 0; first < count; first += 32)
        for (uint32_t bits = seen[first / 32]; bits; bits &= bits - 1) {
            const size_t i = first + (size_t)__builtin_ctz(bits);
            if (i < count)
                logits[i] = logits[i] < 0 ? logits[i] * penalty : logits[i] / penalty;
        }
}

int32_t rq_sample(float *logits, size_t vocabulary, const rq_sampling *sampling, float draw) {
    if (sampling->seen && sampling->repetition_penalty > 0)
        penalize(logits, vocabulary, sampling->seen, sampling->repetition_penalty);
    const int32_t best = first_largest(logits, vocabulary);
    if (best < 0 || sampling->temperature <= 0)
        return best;

    float *weights = logits;
    const float largest = logits[best];
    for (size_t i = 0; i < vocabulary; i++)
        weights[i] = expf((logits[i] - largest) / sampling->temperature);
    const float least = sampling->top_k ? threshold(weights, vocabulary, sampling->top_k, true) : 0;
    double total = drop_below(weights, vocabulary, least);
    if (sampling->top_p < 1)
        total = drop_below(weights, vocabulary,
                           threshold(weights, vocabulary, sampling->top_p * total, false));
    if (sampling->min_p > 0)
        total = drop_below(weights, vocabulary, sampling->min_p);

    double rest = draw * total;
    for (size_t i = 0; i < vocabulary; i++)
        if ((rest -= weights[i]) < 0)
            return (int32_t)i;
    return best;
}
