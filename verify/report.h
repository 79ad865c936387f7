/* What the checks found. A check that finds a fault still succeeds: it records a failure here. */
#pragma once

#include <math.h>

#include "base/arena.h"
#include "base/team.h"
#include "base/text.h"
#include "formats/checkpoint.h"
#include "formats/gguf/record.h"
#include "quant/stats.h"

typedef struct rq_failure {
    const char *check;         /* "hash", "min-sqnr" and so on */
    const char *file, *tensor; /* either may be NULL */
    bool measured;             /* whether the next two mean anything */
    double value, limit;
    const char *message;
} rq_failure;

typedef struct rq_tensor_error {
    const rq_tensor *tensor, *original;
    rq_stats stats;
    size_t worst_expert;
    rq_stats worst; /* that expert's, in a stack */
} rq_tensor_error;

/* What a tensor does to the source on a text, when it alone is swapped in. */
typedef struct rq_tensor_effect {
    const rq_tensor *tensor;
    rq_stats output;     /* of its product */
    double stream_error; /* as rq_relative_error, right after its block */
    double kl_share;     /* an estimate; the shares add up to 1 */
} rq_tensor_effect;

typedef struct rq_kernel_error {
    rq_label name;
    double error, tolerance; /* the worst tensor's squared error, over its squared values */
} rq_kernel_error;

typedef struct rq_estimate {
    double value, standard_error; /* one position has no error: that is NaN */
} rq_estimate;

/* Of the cosines between a model's outputs and its source's. */
typedef struct rq_agreement {
    rq_estimate mean;
    double worst;
} rq_agreement;

typedef struct rq_layer_error {
    double drift; /* of the residual stream after it, as a fraction of each token's norm */
    bool routed;
    double rerouted; /* the fraction of tokens that reach another set of experts */
} rq_layer_error;

/* A place where the two models disagree, as text. */
typedef struct rq_position {
    size_t index; /* of the last token read */
    double kl;
    const char *before, *next, *after, *source_choice, *model_choice;
    double source_probability, model_probability; /* of the next token */
} rq_position;

/* The scored positions of one window. */
typedef struct rq_window_error {
    size_t positions;
    double kl_mean;
} rq_window_error;

typedef struct rq_advice {
    const char *rule; /* GLOB=ENCODING, with no quote in it */
    uint64_t added_bytes;
    double kl_saved; /* an estimate */
} rq_advice;

enum { RQ_KL_BINS = 40, RQ_WORST_POSITIONS = 8, RQ_MAX_ADVICE = 5 };

/* Where a bin of the histogram starts. The first and the last bin also take what lies beyond. */
static inline double rq_kl_bin_start(size_t bin) {
    return pow(10, (double)bin / 4 - 8);
}

/* How the model's predictions of a text differ from the source's. */
typedef struct rq_model_error {
    const char *path, *device;
    const char *precision; /* of the products, where the weights alone are measured; else NULL */
    bool int8_cache;
    bool rounds_activations; /* too, as its config asks of an engine */
    size_t text_tokens, context, skip, sampled_tokens;
    size_t tokens;            /* that are scored */
    bool replies_only;        /* of its conversations are scored */
    rq_window_error *windows; /* those with a scored position, in the text's order */
    size_t window_count;
    rq_estimate kl_mean, kl_median, kl_p99, top1_agreement, perplexity, source_perplexity;
    size_t embeddings; /* 0 unless it is an encoder, which has the next two in place of the KL */
    rq_agreement token_cosine, embedding_cosine;
    size_t histogram[RQ_KL_BINS];
    rq_position worst[RQ_WORST_POSITIONS];
    size_t worst_count;
    rq_layer_error *layers;
    size_t layer_count;
    rq_tensor_effect *effects;  /* for each of the report's tensors; zeros where none is ranked */
    rq_tensor_effect **ranking; /* those with a share, largest first */
    size_t ranked_count;
    rq_advice advice[RQ_MAX_ADVICE]; /* for the worst text alone */
    size_t advice_count;
} rq_model_error;

typedef struct rq_verdict {
    const char *text;
    bool is_good;                    /* no check failed, and no figure without a gate is bad */
    rq_names measured, not_measured; /* each is a phrase */
} rq_verdict;

/* Starts zeroed. Release it with rq_arena_free. */
typedef struct rq_report {
    rq_arena arena;
    const rq_team *team;   /* shares out the files and the tensors; each member gets all findings */
    size_t file_count;     /* whose hashes were checked */
    rq_gguf_record record; /* a GGUF's */
    const char *changes;   /* NULL, or how a GGUF differs from its record, if not by plain damage */
    rq_failure *failures;
    size_t failure_count;
    rq_tensor_error *tensors; /* in the model's order */
    size_t tensor_count;
    rq_kernel_error *kernels;
    size_t kernel_count;
    rq_model_error *texts; /* in the order given */
    size_t text_count;
    rq_model_error *model; /* that of the text with the highest KL; NULL unless one was measured */
    const char *evaluator; /* NULL, or what ran the texts in the library's place */
    bool has_source;
    bool gates_sqnr, gates_kl, gates_cosine; /* the user has said how much of a loss will do */
    bool is_as_deployed;   /* its predictions have all the rounding that its config asks for */
    size_t other_settings; /* how many of the failures are differences in settings */
    rq_names seen_texts;   /* the paths of those that it was calibrated on */
    rq_verdict verdict;
} rq_report;

/* One of the models that are being verified. */
typedef struct rq_candidate {
    const char *path;
    rq_checkpoint *checkpoint; /* NULL where its files are damaged */
    rq_report report;
} rq_candidate;

/* Safe on any number of threads. The failure's strings must outlive the report. */
RQ_PRINTF(4)
bool rq_report_failure(rq_report *report, rq_failure failure, rq_error *error, const char *format,
                       ...);

/* Records something that the checks could not measure, for the verdict to say. */
RQ_PRINTF(3) bool rq_report_gap(rq_report *report, rq_error *error, const char *format, ...);

/* Whether a failure of this check is recorded. */
bool rq_report_has_failed(const rq_report *report, const char *check);

/* The names of the checks that failed, with commas between them. It follows rq_report_sort. */
rq_label rq_failed_checks(const rq_report *report);

/* Puts the failures in an order that does not depend on which thread found them. */
void rq_report_sort(rq_report *report);

/* The entry of one of the model's tensors, or NULL if it was not compared. */
rq_tensor_error *rq_report_find(const rq_report *report, const rq_tensor *tensor);

/* For qsort. A NaN counts as the largest of all. */
static inline int rq_largest_first(double a, double b) {
    return isnan(a) || isnan(b) ? !isnan(a) - !isnan(b) : (a < b) - (a > b);
}
