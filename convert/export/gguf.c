/* --to gguf: a model that we run, as llama.cpp's converter would write it. */
#include "convert/export/gguf.h"

#include "convert/export/gguf_naming.h"
#include "quant/gguf/gguf.h"

/* Only a label: llama.cpp's number for the type that holds the most weights. */
static unsigned file_type(const rq_export_plan *plan) {
    uint64_t weights[RQ_GGUF_TYPE_COUNT] = {0};
    unsigned most = 0;
    for (size_t i = 0; i < plan->item_count; i++) {
        const rq_item *item = &plan->items[i];
        weights[item->type] += rq_shape_count(&item->tensor.shape);
        most = weights[item->type] > weights[most] ? item->type : most;
    }
    return rq_gguf_type_of(most)->file_type;
}

static bool describe(rq_gguf_export *job, rq_error *error) {
    rq_gguf_add_text(&job->header, "general.type", "model");
    rq_tokenizer *tokenizer;
    if (!rq_gguf_open_tokenizer(job, &tokenizer, error))
        return false;
    job->tokenizer = tokenizer;
    const bool strips = tokenizer && rq_gguf_needs_stripping_name(tokenizer);
    const bool ok = rq_gguf_add_naming(&job->header, job->plan->source, strips, error) &&
                    rq_gguf_add_settings(job, error) && rq_gguf_add_tokenizer(job, error) &&
                    rq_gguf_add_behaviour(job, error) && rq_gguf_lay_out_tensors(job, error);
    rq_tokenizer_close(tokenizer);
    return ok;
}

static bool list(rq_export_plan *plan, const rq_model *model, rq_error *error) {
    rq_gguf_export job = {plan, model, .family = &model->architecture.family->gguf,
                          .sides = plan->carried.source};
    if (!job.family->architecture)
        return rq_fail(error, "%s: llama.cpp does not run %s; " RQ_OTHER_TARGETS,
                       plan->source->path, model->architecture.family->model_type);
    if (!(plan->gguf = rq_arena_alloc(plan->arena, 1, sizeof *plan->gguf, error)) ||
        !rq_chat_templates_read(&job.sides, plan->arena, &job.templates, error) ||
        !rq_gguf_begin(&job.header, job.family->architecture, error))
        return false;
    plan->gguf->alignment = job.header.alignment;
    const bool described = describe(&job, error);
    return rq_gguf_finish_keys(&job.header, &plan->gguf->keys, plan->arena, error) && described;
}

bool rq_gguf_list(rq_export_plan *plan, rq_error *error) {
    rq_model *model = rq_model_open(plan->source, 0, error);
    const bool ok =
        model
            ? list(plan, model, error)
            : rq_fail_in(
                  error,
                  "--to gguf takes only a model that requant runs, or in requant-convert any GGUF");
    rq_model_close(model);
    return ok;
}

bool rq_lay_out_gguf(rq_export_plan *plan, rq_error *error) {
    if (!rq_gguf_list(plan, error))
        return false;
    plan->gguf->file_type = file_type(plan);
    plan->gguf->recipe = (rq_gguf_recipe){.tool = "requant-export", .source = plan->source->name};
    if (plan->floats.codec && !(plan->gguf->recipe.dtype = rq_arena_strdup(
                                    plan->arena, rq_encoding_label(plan->floats).text, error)))
        return false;
    return rq_gguf_place(plan, error);
}
