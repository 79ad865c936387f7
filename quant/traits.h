/* The list of codecs, and what is derived from their rows of traits. */
#pragma once

#include "quant/encoding.h"

/* Ends with NULL. */
extern const rq_codec *const rq_codecs[];

/* Those who choose an encoding on the user's behalf. */
typedef enum rq_purpose {
    RQ_FOR_BUDGETS,
    RQ_FOR_ADVICE,
    RQ_FOR_CARRYING, /* to hold another format's codes */
    RQ_PURPOSES,
} rq_purpose;

enum { RQ_MAX_CANDIDATES = 64 };

typedef struct rq_candidates {
    size_t count;
    rq_encoding encodings[RQ_MAX_CANDIDATES];
} rq_candidates;

/* In the order of the list, and each codec's smallest first. All are writable, but a matrix can
 * take only those that pass rq_encoding_takes_width. */
rq_candidates rq_candidates_for(rq_purpose purpose);

/* int2 to int8, in all their variants. */
bool rq_has_grouped_integers(rq_encoding encoding);

/* For each weight, with its share of the scales. */
double rq_encoding_bits(rq_encoding encoding);

/* The names of the writable encodings, as one phrase for the help and for errors. */
typedef struct rq_encoding_names {
    char text[640];
} rq_encoding_names;

rq_encoding_names rq_writable_names(void);
