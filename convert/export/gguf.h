/* What the parts of the GGUF export share. */
#pragma once

#include "convert/export/plan.h"
#include "formats/gguf/builder.h"
#include "formats/gguf/conventions.h"
#include "runtime/model.h"
#include "text/chat/templates.h"
#include "text/tokenizer/tokenizer.h"

typedef struct rq_gguf_export {
    rq_export_plan *plan;
    const rq_model *model;
    const rq_gguf_family *family;
    rq_side_source sides;
    rq_chat_templates templates;
    const rq_tokenizer *tokenizer; /* only within rq_gguf_add_tokenizer */
    rq_gguf_builder header;
} rq_gguf_export;

/* Whether a file is as this export wrote it. */
bool rq_gguf_is_export(const char *path);

/* gguf_settings.c: refuses a model that llama.cpp would run as another. It may add a tensor. */
bool rq_gguf_add_settings(rq_gguf_export *job, rq_error *error);

/* gguf_tokenizer.c */
bool rq_gguf_add_tokenizer(rq_gguf_export *job, rq_error *error);

/* gguf_splitting.c: refuses a tokenizer whose ids llama.cpp would not give. */
bool rq_gguf_add_splitting(rq_gguf_export *job, rq_error *error);

/* gguf_behaviour.c */
bool rq_gguf_add_behaviour(rq_gguf_export *job, rq_error *error);

/* gguf_tensors.c */
bool rq_gguf_lay_out_tensors(rq_gguf_export *job, rq_error *error);
