/* Neighbouring positions are not independent, so the unit is the window. The standard error is the
 * jackknife's, which allows for windows of unequal weight. Student's interval then covers too
 * seldom, since a few windows have far more KL than the rest. So its end on the side of the long
 * tail moves out, by the skewness term of the t statistic's Edgeworth expansion. The other end
 * stays, because a few windows give too rough a skewness to shorten an interval by.
 *
 * Neighbouring windows often share a subject. Where they resemble each other, the error grows as
 * that of a first-order autoregression does. */
#include "verify/interval.h"

static const double confidence = 0.95, most_correlation = 0.8;

/* That |t| is below √degrees · tan(angle): Abramowitz and Stegun, 26.7.3 and 26.7.4. */
static double student_probability(double angle, size_t degrees) {
    const bool is_odd = degrees % 2;
    double sum = 0, term = is_odd ? cos(angle) : 1;
    for (size_t power = is_odd; power + 2 <= degrees; power += 2) {
        sum += term;
        term *= pow(cos(angle), 2) * (double)(power + 1) / (double)(power + 2);
    }
    return is_odd ? (angle + sin(angle) * sum) / M_PI_2 : sin(angle) * sum;
}

static double student_quantile(size_t degrees) {
    double low = 0, high = M_PI_2;
    for (int i = 0; i < 40; i++) {
        const double middle = (low + high) / 2;
        *(student_probability(middle, degrees) < confidence ? &low : &high) = middle;
    }
    return sqrt((double)degrees) * tan(high);
}

struct pairing {
    const rq_window_error *first, *second;
    double positions, mean;
};

static double difference_in(const struct pairing *pairs, size_t window) {
    return pairs->second[window].kl_mean - pairs->first[window].kl_mean;
}

/* How far the mean falls when the window is left out. */
static double influence_of(const struct pairing *pairs, size_t window) {
    const double own = (double)pairs->first[window].positions;
    return (difference_in(pairs, window) - pairs->mean) * own / (pairs->positions - own);
}

rq_interval rq_paired_interval(const rq_window_error *first, const rq_window_error *second,
                               size_t count) {
    struct pairing pairs = {first, .second = second};
    for (size_t i = 0; i < count; i++) {
        pairs.positions += (double)first[i].positions;
        pairs.mean += (double)first[i].positions * difference_in(&pairs, i);
    }
    pairs.mean /= pairs.positions;
    if (count < 2)
        return (rq_interval){pairs.mean, NAN, NAN};

    const double n = (double)count;
    double centre = 0, squares = 0, cubes = 0, products = 0, previous = 0;
    for (size_t i = 0; i < count; i++)
        centre += influence_of(&pairs, i) / n;
    for (size_t i = 0; i < count; i++) {
        const double own = influence_of(&pairs, i) - centre;
        squares += own * own;
        cubes += own * own * own;
        products += own * previous;
        previous = own;
    }
    if (squares == 0)
        return (rq_interval){pairs.mean, pairs.mean, pairs.mean};
    const double correlation = fmin(fmax(products / squares, 0), most_correlation);
    const double error = sqrt(squares * (n - 1) / n * (1 + correlation) / (1 - correlation));
    const double t = student_quantile(count - 1);
    const double shift = cubes / pow(squares, 1.5) * (2 * t * t + 1) / 6;
    return (rq_interval){pairs.mean, pairs.mean - error * (t - fmin(shift, 0)),
                         pairs.mean + error * (t + fmax(shift, 0))};
}
