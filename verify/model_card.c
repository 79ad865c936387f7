#include "verify/model_card.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

#include "base/output.h"
#include "formats/gguf/digests.h"
#include "formats/identity.h"
#include "formats/side_files/carried.h"
#include "quant/gguf/gguf.h"

struct card {
    FILE *out;
    const rq_report *report;
    const rq_gguf_record *record;
    const char *name; /* of the first file */
    const rq_checkpoint *source;
    rq_identity identity;
};

/* YAML refuses the others, or ends a line at them. */
static bool is_printable(int32_t character) {
    const utf8proc_category_t kind = utf8proc_category(character);
    return kind != UTF8PROC_CATEGORY_CC && kind != UTF8PROC_CATEGORY_ZL &&
           kind != UTF8PROC_CATEGORY_ZP && (character | 1) != 0xFFFF;
}

/* Names come from users and from files, and must stay text wherever they go. */
static void put_escaped(FILE *out, const char *text, const char *special, const char *escape) {
    while (*text) {
        int32_t character;
        const ssize_t bytes = utf8proc_iterate((const uint8_t *)text, -1, &character);
        if (bytes > 0 && is_printable(character))
            fprintf(out, "%s%.*s", strchr(special, *text) ? escape : "", (int)bytes, text);
        else
            fputc('?', out);
        text += bytes > 0 ? bytes : 1;
    }
}

static void put_markdown(FILE *out, const char *text) {
    put_escaped(out, text, "\\`*_[]<>|&#~$", "\\");
}

static void put_yaml(FILE *out, const char *before, const char *text) {
    if (!text)
        return;
    fprintf(out, "%s \"", before);
    put_escaped(out, text, "\\\"", "\\");
    fputs("\"\n", out);
}

static void put_argument(FILE *out, const char *option, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-/:";
    if (!word)
        return;
    const char *quote = *word && !word[strspn(word, plain)] ? "" : "'";
    fprintf(out, "%s%s %s", *option ? " " : "", option, quote);
    put_escaped(out, word, "'", "'\\'");
    fputs(quote, out);
}

static void put_yaml_list(FILE *out, const char *key, const char *const *items, size_t count) {
    if (count)
        fprintf(out, "%s:\n", key);
    for (size_t i = 0; i < count; i++)
        put_yaml(out, "-", items[i]);
}

static void put_front_matter(const struct card *card) {
    const rq_identity *identity = &card->identity;
    FILE *out = card->out;
    fputs("---\n", out);
    if (identity->repository) {
        put_yaml(out, "base_model:", identity->repository);
        fputs("base_model_relation: quantized\n", out);
    } else {
        put_yaml_list(out, "base_model", identity->base_models.names, identity->base_models.count);
    }
    if (identity->license && strchr(identity->license, ',')) {
        fputs("license:\n", out);
        for (const char *at = identity->license; *(at += strspn(at, ",")); at += strcspn(at, ",")) {
            rq_label one;
            snprintf(one.text, sizeof one.text, "%.*s", (int)strcspn(at, ","), at);
            put_yaml(out, "-", one.text);
        }
    } else {
        put_yaml(out, "license:", identity->license);
    }
    put_yaml(out, "license_name:", identity->license_name);
    put_yaml(out, "license_link:", identity->license_link);
    put_yaml_list(out, "language", identity->languages.names, identity->languages.count);
    put_yaml_list(out, "tags", (const char *[]){"gguf", "requant"}, 2);
    fputs("---\n", out);
}

static const char *source_name(const struct card *card) {
    const char *recorded = card->record->recipe.source;
    return card->identity.repository ? card->identity.repository
           : recorded                ? recorded
                                     : card->source->name;
}

static const char *licence_file(const rq_checkpoint *source) {
    for (size_t i = 0; i < source->side_files.count; i++)
        if (rq_is_licence(source->side_files.names[i]))
            return source->side_files.names[i];
    return NULL;
}

static void put_origin(const struct card *card) {
    const rq_identity *identity = &card->identity;
    FILE *out = card->out;
    fputs("\n# ", out);
    put_markdown(out, rq_path_name(source_name(card)));
    fputs(", as a GGUF\n\nThis is ", out);
    if (identity->repository)
        fprintf(out, "[%s](" RQ_HUB_URL "%s)", identity->repository, identity->repository);
    else
        put_markdown(out, source_name(card));
    if (card->record->recipe.adapters)
        fprintf(out, " with %" PRIu64 " adapter%s merged into it", card->record->recipe.adapters,
                card->record->recipe.adapters > 1 ? "s" : "");
    fputs(", converted by requant ", out);
    put_markdown(out, card->record->version);
    if (identity->license) {
        fputs(". Its licence is ", out);
        put_markdown(out, identity->license_name ? identity->license_name : identity->license);
    } else if (licence_file(card->source)) {
        fputs(". Its terms are in its file ", out);
        put_markdown(out, licence_file(card->source));
    } else {
        fputs(". No licence was found in its files", out);
    }
    fputs(".\n", out);
}

static void put_files(const struct card *card) {
    const rq_gguf_shards *shards = &card->record->shards;
    struct {
        uint64_t tensors, weights, bytes;
    } types[RQ_GGUF_TYPE_COUNT] = {0};
    uint64_t bytes = 0, weights = 0;
    FILE *out = card->out;
    fputs("\n## Size\n\n| file | bytes |\n| --- | --- |\n", out);
    for (size_t i = 0; i < shards->count; i++) {
        const rq_gguf_header *header = shards->headers[i];
        fputs("| ", out);
        put_markdown(out, rq_path_name(header->file.path));
        fprintf(out, " | %" PRIu64 " |\n", header->file.size);
        bytes += header->file.size;
        for (const rq_tensor *t = header->tensors; t < header->tensors + header->tensor_count;
             t++) {
            const unsigned id = rq_gguf_id_of(t->encoding);
            types[id].tensors++;
            types[id].weights += rq_shape_count(&t->shape);
            types[id].bytes += rq_gguf_data_bytes(t);
            weights += rq_shape_count(&t->shape);
        }
    }
    fprintf(out, "\nThat is %s, or %.2f bits a weight.\n\n", rq_size_label(bytes).text,
            8 * (double)bytes / (double)weights);
    fputs("| type | tensors | share of the weights | size |\n| --- | --- | --- | --- |\n", out);
    for (unsigned id = 0; id < RQ_GGUF_TYPE_COUNT; id++)
        if (types[id].tensors)
            fprintf(out, "| %s | %" PRIu64 " | %.1f%% | %s |\n", rq_gguf_type_of(id)->name,
                    types[id].tensors, 100 * (double)types[id].weights / (double)weights,
                    rq_size_label(types[id].bytes).text);
}

static bool is_export(const rq_gguf_recipe *recipe) {
    return recipe->tool && strcmp(recipe->tool, "requant-export") == 0;
}

/* Says only what the record can vouch for. */
static const char *independence(const rq_gguf_recipe *recipe) {
    if (is_export(recipe))
        return "The file does not say whether the weights that were exported had been calibrated.";
    if (recipe->imatrix_xxh3)
        return "requant cannot tell which text the importance matrix was made from.";
    if (recipe->calibration_tokens)
        return "None of the passages that the file records of its calibration text is in these.";
    return "The conversion used no calibration text.";
}

static void put_accuracy(const struct card *card) {
    const rq_report *report = card->report;
    FILE *out = card->out;
    fputs("\n## Accuracy\n\nrequant-verify measured how far its predictions lie from those of ",
          out);
    put_markdown(out, card->source->name);
    fprintf(out, ", in windows of %zu tokens", report->model->context);
    if (report->model->skip)
        fprintf(out, " less the first %zu of each", report->model->skip);
    if (report->model->precision)
        fputs(", in float arithmetic", out);
    else
        fprintf(out, ", on the back end %s", report->model->device);
    fprintf(out, ".\nKL is in nats, and lower is closer. %s\n\n",
            independence(&card->record->recipe));
    fputs("| text | positions | mean KL | same top token | perplexity | the source's |\n"
          "| --- | --- | --- | --- | --- | --- |\n",
          out);
    for (const rq_model_error *t = report->texts; t < report->texts + report->text_count; t++) {
        fputs("| ", out);
        put_markdown(out, rq_path_name(t->path));
        fputs(t->replies_only ? ", the assistant's turns" : "", out);
        fprintf(out, " | %zu | %.4g", t->tokens, t->kl_mean.value);
        if (isfinite(t->kl_mean.standard_error))
            fprintf(out, " ± %.2g", t->kl_mean.standard_error);
        fprintf(out, " | %.1f%% | %.4g | %.4g |\n", 100 * t->top1_agreement.value,
                t->perplexity.value, t->source_perplexity.value);
    }
}

/* The record has no paths, so words in capitals stand for the user's files. */
static void put_command(const struct card *card) {
    const rq_gguf_recipe *recipe = &card->record->recipe;
    FILE *out = card->out;
    fputs("\n## How to make it\n\n    ", out);
    fputs(is_export(recipe) ? "requant-export" : "requant-convert", out);
    put_argument(out, "", source_name(card));
    const bool is_split = card->record->shards.count > 1;
    put_argument(out, "", is_split || recipe->fitted ? "MODEL.gguf" : card->name);
    if (is_split)
        fputs(" --shard-size SIZE", out);
    put_argument(out, "--dtype", recipe->dtype);
    for (size_t i = 0; i < rq_min(recipe->adapters, 16); i++)
        fputs(" --lora ADAPTER", out);
    if (recipe->target_bytes)
        fprintf(out, " --target-size %" PRIu64, recipe->target_bytes);
    else if (recipe->fitted) /* only the file itself still has the types, its rules' among them */
        put_argument(out, "--recipe", card->name);
    else
        put_argument(out, "--preset", recipe->preset);
    for (size_t i = 0; !recipe->fitted && i < recipe->rules.count; i++)
        put_argument(out, "--rule", recipe->rules.names[i]);
    fputs(rq_gguf_rounding_options(recipe).text, out);
    fputs("\n\nThe file holds the hashes of its metadata and its tensors, which this checks:\n\n"
          "    requant-verify",
          out);
    put_argument(out, "", card->name);
    fputc('\n', out);
}

/* A file made from a converted directory has lost what only the original's README.md says. */
static bool identify(struct card *card, const rq_checkpoint *model, rq_arena *arena,
                     rq_error *error) {
    rq_identity *own = &card->identity, other;
    if (!rq_identify(own, model, arena, error) || !rq_identify(&other, card->source, arena, error))
        return false;
    if (!own->repository && !card->record->recipe.adapters)
        own->repository = other.repository;
    if (!own->license) {
        own->license = other.license;
        own->license_name = other.license_name;
        own->license_link = other.license_link;
    }
    return true;
}

static bool begin(rq_output *output, const char *path, bool force, rq_error *error) {
    struct stat status;
    if (!force && stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size)
        return rq_fail(error, "%s: exists; choose another path, or --force to replace it", path);
    if (rq_gguf_has_magic(path))
        return rq_fail(error, "%s: is a GGUF; name a file for the card, such as README.md", path);
    return rq_output_create(output, path, rq_any_opening, error);
}

bool rq_model_card_check_path(const char *path, bool force, rq_error *error) {
    rq_output output = {0};
    const bool ok = begin(&output, path, force, error);
    rq_output_end(&output, false, error);
    return ok;
}

bool rq_model_card_check_model(const rq_candidate *model, rq_error *error) {
    const rq_gguf_record *record = &model->report.record;
    return record->is_current ||
           rq_fail(error, "%s: --model-card describes a GGUF from its record, and this %s",
                   model->path,
                   record->version ? "has changed since requant wrote it" : "has none");
}

bool rq_write_model_card(const char *path, bool force, const rq_candidate *model,
                         const rq_checkpoint *source, rq_error *error) {
    const rq_gguf_record *record = &model->report.record;
    struct card card = {.report = &model->report,
                        .record = record,
                        .name = rq_path_name(record->shards.headers[0]->file.path),
                        .source = source};
    rq_arena arena = {0};
    rq_output output = {0};
    const bool ok =
        identify(&card, model->checkpoint, &arena, error) && begin(&output, path, force, error);
    if (ok) {
        card.out = output.file;
        put_front_matter(&card);
        put_origin(&card);
        put_files(&card);
        put_accuracy(&card);
        put_command(&card);
    }
    rq_arena_free(&arena);
    return rq_output_end(&output, ok, error);
}
