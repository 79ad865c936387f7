/* What a chat template is given: the messages, and variables such as `tools`. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* An empty one is zeroed. All its text is UTF-8, and each message is an object with a role. */
typedef struct rq_conversation {
    cJSON *variables; /* numbers are raw items, as from rq_json_parse_verbatim */
    cJSON *messages;  /* one of them */
    size_t count;
} rq_conversation;

/* From a JSON object of the variables, or a list of the messages alone. `path` is for errors. This
 * and the next two leave it empty after a failure. */
bool rq_conversation_parse(rq_conversation *conversation, rq_string json, const char *path,
                           rq_error *error);
/* The same from an object that is already parsed, which it takes over. */
bool rq_conversation_adopt(rq_conversation *conversation, cJSON *variables, rq_error *error);
/* One that is over, from the `messages`, `tools` and `documents` of a data set's record. */
bool rq_conversation_of_record(rq_conversation *conversation, const cJSON *record, rq_error *error);

/* Takes over `value`, which may be NULL for lack of memory. Of one name, the last counts. */
bool rq_conversation_set(rq_conversation *conversation, const char *name, cJSON *value,
                         rq_error *error);

bool rq_conversation_add(rq_conversation *conversation, const char *role, const char *content,
                         rq_error *error);
/* Keeps the first `count` messages. */
void rq_conversation_truncate(rq_conversation *conversation, size_t count);

/* The key of the last message that the model is to go on with, or NULL if it starts a new one. */
const char *rq_continued_field(const rq_conversation *conversation);

/* Leaves it empty. */
void rq_conversation_free(rq_conversation *conversation);
