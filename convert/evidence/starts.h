/* The beginnings from which a model writes its own calibration text. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct rq_genre {
    const char *const *starts; /* taken in turn */
    size_t count;
    size_t length; /* the most tokens that the model adds to one */
    bool asks;     /* they are a user's messages, to be answered */
} rq_genre;

enum { RQ_GENRES = 4 };

/* Prose, code, chat and other languages. */
extern const rq_genre rq_genres[RQ_GENRES];
