#include "verify/scores.h"

#include <stdlib.h>

enum { CONTEXT_TOKENS = 24, FOLLOWING_TOKENS = 8 };

typedef double measurement(const rq_prediction *model, const rq_prediction *source);

static double divergence(const rq_prediction *model, const rq_prediction *source) {
    (void)source;
    return model->kl;
}

static double agreement(const rq_prediction *model, const rq_prediction *source) {
    return isnan(model->kl) ? NAN : (double)(model->top == source->top);
}

static double surprise(const rq_prediction *model, const rq_prediction *source) {
    (void)source;
    return -model->log_likelihood;
}

static rq_estimate mean(measurement *measure, const rq_prediction *model,
                        const rq_prediction *source, size_t count) {
    const double n = (double)count;
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++)
        sum += measure(model + i, source + i);
    for (size_t i = 0; i < count; i++)
        squares += pow(measure(model + i, source + i) - sum / n, 2);
    return (rq_estimate){sum / n, sqrt(squares / (n - 1) / n)};
}

static rq_estimate perplexity(const rq_prediction *predictions, size_t count) {
    const rq_estimate loss = mean(surprise, predictions, predictions, count);
    return (rq_estimate){exp(loss.value), exp(loss.value) * loss.standard_error};
}

/* `sorted` has the largest KL first. Interpolates between neighbours. */
static double kl_at(const rq_prediction *const *sorted, size_t count, double fraction) {
    const double place = (1 - fmin(fmax(fraction, 0), 1)) * (double)(count - 1);
    const double above = sorted[(size_t)place]->kl, below = sorted[(size_t)ceil(place)]->kl;
    return isnan(sorted[0]->kl) ? NAN : above + (below - above) * (place - floor(place));
}

/* The fraction of a sample below the true quantile is binomial, which gives the error. */
static rq_estimate quantile(const rq_prediction *const *sorted, size_t count, double fraction) {
    const double spread = sqrt(fraction * (1 - fraction) / (double)count);
    const double range =
        kl_at(sorted, count, fraction + spread) - kl_at(sorted, count, fraction - spread);
    return (rq_estimate){kl_at(sorted, count, fraction), count > 1 ? range / 2 : NAN};
}

static int by_kl(const void *left, const void *right) {
    const rq_prediction *a = *(const rq_prediction *const *)left;
    const rq_prediction *b = *(const rq_prediction *const *)right;
    const int order = rq_largest_first(a->kl, b->kl);
    return order ? order : (a > b) - (a < b);
}

static const char *spell(const void *tokenizer, const int32_t *ids, size_t count, rq_arena *arena,
                         rq_error *error) {
    const char *text = "";
    for (size_t i = 0; text && i < count; i++)
        text = rq_arena_printf(arena, error, "%s%s", text,
                               rq_token_bytes(tokenizer, ids[i], &(size_t){0}));
    return text;
}

static bool describe(rq_position *position, const rq_scored_text *text, size_t lane, size_t i,
                     rq_speller speller, rq_arena *arena, rq_error *error) {
    const rq_prediction *source = &text->predictions[0][i], *model = &text->predictions[lane][i];
    const size_t index = text->indices[i];
    const size_t seen = rq_min(index % text->corpus.window + 1, CONTEXT_TOKENS);
    const int32_t *next = text->corpus.tokens.ids + index + 1;
    const size_t end =
        rq_min(rq_round_up(index + 2, text->corpus.window), text->corpus.tokens.count);
    const size_t following = rq_min(end - index - 2, FOLLOWING_TOKENS);
    *position = (rq_position){
        index,
        model->kl,
        speller.spell(speller.state, next - seen, seen, arena, error),
        speller.spell(speller.state, next, 1, arena, error),
        speller.spell(speller.state, next + 1, following, arena, error),
        speller.spell(speller.state, &source->top, 1, arena, error),
        speller.spell(speller.state, &model->top, 1, arena, error),
        exp(source->log_likelihood),
        exp(model->log_likelihood),
    };
    return position->before && position->next && position->after && position->source_choice &&
           position->model_choice;
}

static bool sum_windows(rq_model_error *found, const rq_scored_text *text, size_t lane,
                        rq_arena *arena, rq_error *error) {
    const size_t window = text->corpus.window, all = rq_ceil_div(text->corpus.tokens.count, window);
    rq_window_error *sums = found->windows = rq_arena_alloc(arena, all, sizeof *sums, error);
    if (!sums)
        return false;
    for (size_t i = 0; i < text->count; i++) {
        sums[text->indices[i] / window].positions++;
        sums[text->indices[i] / window].kl_mean += text->predictions[lane][i].kl;
    }
    for (size_t i = 0; i < all; i++)
        if (sums[i].positions)
            sums[found->window_count++] =
                (rq_window_error){sums[i].positions, sums[i].kl_mean / (double)sums[i].positions};
    return true;
}

bool rq_score_spelt(rq_model_error *found, const rq_scored_text *text, size_t lane,
                    rq_speller speller, rq_arena *arena, rq_error *error) {
    const rq_prediction *source = text->predictions[0], *model = text->predictions[lane];
    const size_t count = found->tokens = text->count;
    const rq_prediction **sorted = rq_arena_alloc(arena, count, sizeof(rq_prediction *), error);
    if (!sorted || !sum_windows(found, text, lane, arena, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        sorted[i] = model + i;
        size_t bin = 0;
        while (bin + 1 < RQ_KL_BINS && !(sorted[i]->kl < rq_kl_bin_start(bin + 1)))
            bin++;
        found->histogram[bin]++;
    }
    qsort(sorted, count, sizeof(rq_prediction *), by_kl);
    found->kl_mean = mean(divergence, model, source, count);
    found->kl_median = quantile(sorted, count, 0.5);
    found->kl_p99 = quantile(sorted, count, 0.99);
    found->top1_agreement = mean(agreement, model, source, count);
    found->perplexity = perplexity(model, count);
    found->source_perplexity = perplexity(source, count);
    for (size_t i = 0; i < rq_min(count, RQ_WORST_POSITIONS) && sorted[i]->kl != 0; i++)
        if (!describe(&found->worst[found->worst_count++], text, lane, (size_t)(sorted[i] - model),
                      speller, arena, error))
            return false;
    return true;
}

bool rq_score(rq_model_error *found, const rq_scored_text *text, size_t lane,
              const rq_tokenizer *tokenizer, rq_arena *arena, rq_error *error) {
    return rq_score_spelt(found, text, lane, (rq_speller){spell, tokenizer}, arena, error);
}
