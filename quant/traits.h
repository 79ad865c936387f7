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

/* What a conversion writes. */
typedef enum rq_format { RQ_DIRECTORY_FORMAT, RQ_GGUF_FORMAT } rq_format;

/* Whether it stores a writable encoding's very bytes. */
bool rq_format_holds(rq_format format, rq_encoding encoding);

/* A directory has so many encodings that each row offers some. Any other format offers all that it
 * holds, up to 16 bits. */
rq_candidates rq_candidates_in(rq_format format, rq_purpose purpose);

/* For each weight, with its share of the scales. */
double rq_encoding_bits(rq_encoding encoding);

/* The smallest of a format's candidates that takes the width, and has no fewer bits than `wanted`
 * if any has. */
rq_encoding rq_substitute(rq_encoding wanted, rq_format format, size_t width);

/* The names of the writable encodings, as one phrase for the help and for errors. */
typedef struct rq_encoding_names {
    char text[640];
} rq_encoding_names;

rq_encoding_names rq_writable_names(void);
