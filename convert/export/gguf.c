/* --to gguf: one file for llama.cpp. */
#include "convert/export/gguf.h"

#include <string.h>

#include "quant/gguf/gguf.h"

/* llama-quantize copies every key into its own output, so our mark also says how large the
 * tensors were. */
#define MARK_KEY "requant.export.data_bytes"

bool rq_gguf_is_export(const char *path) {
    rq_arena arena = {0};
    const rq_gguf_header *header = rq_gguf_read_header(path, &arena, &(rq_error){0});
    const rq_gguf_value *mark = header ? rq_gguf_find(header, MARK_KEY) : NULL;
    const bool is_export =
        mark && header->tensor_count &&
        mark->number == (double)(header->file.size - header->tensors[0].parts[0].offset);
    rq_arena_free(&arena);
    return is_export;
}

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

static bool add_name(rq_gguf_export *job, rq_error *error) {
    char *name = rq_arena_strdup(job->plan->arena, job->plan->source->name, error);
    if (!name)
        return false;
    rq_utf8_scrub(name);
    /* llama.cpp gives any model of such a name Phi-3's tokens, and fails if it has others. */
    if (!strcasestr(name, "phi3") && !strcasestr(name, "phi-3"))
        rq_gguf_add_text(&job->header, "general.name", name);
    return true;
}

/* Gives the bytes of them all. */
static uint64_t place_tensors(const rq_export_plan *plan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->item_count; i++) {
        rq_entry *entry = &plan->items[i].pieces[0].entry;
        entry->offset = bytes;
        bytes += rq_round_up(entry->bytes, RQ_GGUF_ALIGNMENT);
    }
    return bytes;
}

static bool describe(rq_gguf_export *job, uint64_t *data_bytes, rq_error *error) {
    const rq_export_plan *plan = job->plan;
    if (!add_name(job, error) || !rq_gguf_add_settings(job, error) ||
        !rq_gguf_add_tokenizer(job, error) || !rq_gguf_add_behaviour(job, error) ||
        !rq_gguf_lay_out_tensors(job, error))
        return false;
    *data_bytes = place_tensors(plan);
    rq_gguf_add_text(&job->header, "general.type", "model");
    rq_gguf_add_number(&job->header, "general.file_type", RQ_GGUF_U32, file_type(plan));
    rq_gguf_add_number(&job->header, "general.quantization_version", RQ_GGUF_U32, 2);
    rq_gguf_add_number(&job->header, MARK_KEY, RQ_GGUF_U64, (double)*data_bytes);
    for (const rq_item *item = plan->items; item < plan->items + plan->item_count; item++)
        rq_gguf_add_tensor(&job->header, item->tensor.name, &item->tensor.shape, item->type,
                           item->pieces[0].entry.offset);
    return true;
}

static bool lay_out(rq_export_plan *plan, const rq_model *model, rq_error *error) {
    rq_gguf_export job = {plan, model, .family = &model->architecture.family->gguf,
                          .sides = plan->carried.source};
    if (!job.family->architecture)
        return rq_fail(error, "%s: llama.cpp does not run %s; " RQ_OTHER_TARGETS,
                       plan->source->path, model->architecture.family->model_type);
    if (!rq_chat_templates_read(&job.sides, plan->arena, &job.templates, error) ||
        !rq_gguf_begin(&job.header, job.family->architecture, error))
        return false;
    uint64_t data_bytes = 0;
    size_t size = 0;
    const bool described = describe(&job, &data_bytes, error);
    const void *header = rq_gguf_finish(&job.header, &size, plan->arena, error);
    rq_export_file *file =
        described && header ? rq_export_add_file(plan, "gguf.partial", header, size, error) : NULL;
    if (!file)
        return false;
    file->bytes += data_bytes;
    for (size_t i = 0; i < plan->item_count; i++)
        plan->items[i].pieces[0].entry.offset += size;
    return true;
}

bool rq_lay_out_gguf(rq_export_plan *plan, rq_error *error) {
    rq_model *model = rq_model_open(plan->source, 0, error);
    const bool ok = model ? lay_out(plan, model, error)
                          : rq_fail_in(error, "--to gguf takes only a model that requant runs");
    rq_model_close(model);
    return ok;
}
