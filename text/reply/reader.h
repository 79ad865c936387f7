/* Parts a reply into its reasoning, its content and its tool calls, while it is being written. The
 * parts are the same however the text arrives. */
#pragma once

#include "text/reply/syntax.h"

/* Bytes that grow, with a zero after them once there are any. It starts zeroed. */
typedef struct rq_growing_text {
    char *data;
    size_t size, capacity;
} rq_growing_text;

bool rq_text_append(rq_growing_text *text, const char *bytes, size_t size, rq_error *error);

/* The reply so far. It is UTF-8 with no zeros, and once it is over a zero follows it. */
typedef struct rq_reply_text {
    const char *data;
    /* For each byte, whether an added token starts there. Where the model has a token for a marker,
     * the same letters spelt out are only text, such as it may quote from a user or a web page. */
    const char *token_starts;
    size_t size;
    enum { RQ_REPLY_GOES_ON, RQ_REPLY_CUT, RQ_REPLY_WHOLE } state;
} rq_reply_text;

typedef struct rq_marker {
    const char *text;
    enum { RQ_OPENS_REASONING, RQ_CLOSES_REASONING, RQ_FRAMES_CONTENT, RQ_OPENS_CALLS } role;
    bool is_token;
} rq_marker;

typedef struct rq_reply_reader {
    rq_growing_text content, reasoning;
    cJSON *calls; /* NULL, or as from rq_take_calls; they are read when the reply is over */

    const rq_tokenizer *tokenizer;
    const rq_call_syntax *call_syntax;
    const cJSON *tools;
    rq_marker markers[2 + RQ_MAX_FRAMES + RQ_MAX_CALL_FORMS];
    size_t marker_count;
    size_t at, spaces; /* how far it has read, and how many spaces wait just before that */
    bool is_reasoning, follows_marker;
} rq_reply_reader;

/* Without `tools`, nothing is a call. A zeroed reader takes all text for content. */
rq_reply_reader rq_reply_reader_for(const rq_reply_syntax *syntax, const cJSON *tools,
                                    rq_tokens prompt);
/* Reads on, as far as the meaning is certain. A call that is not well formed stays content. */
bool rq_reply_read(rq_reply_reader *reader, const rq_reply_text *text, rq_error *error);
void rq_reply_reader_free(rq_reply_reader *reader);
