/* Finding a model's chat templates. */
#pragma once

#include "formats/side_files/side_files.h"

typedef struct rq_named_template {
    const char *name;   /* "default" for plain turns */
    const char *source; /* UTF-8 */
    const char *path;   /* for messages */
} rq_named_template;

typedef struct rq_chat_templates {
    rq_named_template *items; /* each name once */
    size_t count;
} rq_chat_templates;

/* From the first of these that has any, as in transformers: chat_template.jinja together with
 * additional_chat_templates/, tokenizer_config.json, and a processor's chat_template.json. */
bool rq_chat_templates_read(const rq_side_source *files, rq_arena *arena,
                            rq_chat_templates *templates, rq_error *error);

/* NULL where none has this name. */
const rq_named_template *rq_chat_templates_find(const rq_chat_templates *templates,
                                                const char *name);
