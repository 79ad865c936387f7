#include "convert/export/modelfile.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/hash.h"
#include "base/output.h"
#include "convert/export/go_template.h"
#include "formats/gguf/behaviour.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/shards.h"
#include "formats/gguf/vocabulary.h"

/* The first line has the hash of the rest, so that an edit makes the file the user's. */
#define FIRST_LINE "# Written by requant (%016" PRIx64 ").\n"

enum { MAX_BYTES = 16 << 20 };

struct modelfile {
    const char *path;
    const rq_observer *observer;
    rq_arena *arena;
    const rq_gguf_header *header;
    const char **tokens; /* some may be NULL */
    const double *token_types;
    size_t token_count;
    FILE *out;
};

static const char *path_beside(const char *gguf_path, rq_arena *arena, rq_error *error) {
    const char *ending = rq_names_a_shard(rq_path_name(gguf_path)) ? "-00001-of-00002.gguf"
                         : rq_names_a_gguf(gguf_path)              ? ".gguf"
                                                                   : "";
    return rq_arena_printf(arena, error, "%.*s.Modelfile",
                           (int)(strlen(gguf_path) - strlen(ending)), gguf_path);
}

static bool is_unedited(const char *path, rq_arena *arena) {
    size_t size;
    const char *text = rq_read_whole(arena, path, MAX_BYTES, &size, &(rq_error){0});
    const char *body = text ? strchr(text, '\n') : NULL;
    if (!body++)
        return text && !size;
    char line[64];
    snprintf(line, sizeof line, FIRST_LINE, XXH3_64bits(body, size - (size_t)(body - text)));
    return rq_starts_with(text, line);
}

/* A Modelfile's values have no escapes, and its reader drops what is not printable. */
static bool fits_a_line(const char *text) {
    for (const char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7F)
            return false;
    return *text && rq_utf8_valid_prefix(text, strlen(text)) == strlen(text);
}

static const char *check(const char *gguf_path, bool force, rq_arena *arena, rq_error *error) {
    const char *path = path_beside(gguf_path, arena, error);
    if (!path)
        return NULL;
    if (!fits_a_line(rq_path_name(gguf_path)))
        rq_fail(error, "%s: a Modelfile cannot hold this name; choose a plainer one", gguf_path);
    else if (rq_is_directory(path))
        rq_fail(error, "%s: is a directory; move it away", path);
    else if (rq_exists(path) && !force && !is_unedited(path, arena))
        rq_fail(error,
                "%s: exists, and is not as requant wrote it; move it away, or --force to "
                "replace it",
                path);
    else
        return path;
    return NULL;
}

bool rq_modelfile_check(const char *gguf_path, bool force, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = check(gguf_path, force, &arena, error);
    rq_arena_free(&arena);
    return ok;
}

static void put_value(FILE *out, const char *command, const char *prefix, const char *text) {
    const char *quote = strchr(text, '"') ? "\"\"\"" : "\"";
    fprintf(out, "%s %s%s%s%s\n", command, quote, prefix, text, quote);
}

static bool load_vocabulary(struct modelfile *job, rq_error *error) {
    const rq_gguf_value *tokens = rq_gguf_find(job->header, "tokenizer.ggml.tokens");
    const rq_gguf_value *types = rq_gguf_find(job->header, "tokenizer.ggml.token_type");
    if (!tokens || !types)
        return true;
    job->token_count = rq_min(tokens->count, types->count);
    return (job->tokens = rq_gguf_load_strings(job->header, tokens, job->arena, error)) &&
           (job->token_types = rq_gguf_load_numbers(job->header, types, job->arena, error));
}

/* NULL for an id that names no token. */
static const char *token_at(const struct modelfile *job, double id) {
    return id >= 0 && id < (double)job->token_count ? job->tokens[(size_t)id] : NULL;
}

static const char *token_in_role(const struct modelfile *job, const char *role) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", role);
    const rq_gguf_value *id = rq_gguf_find(job->header, key);
    return id ? token_at(job, id->number) : NULL;
}

/* Ollama's tokenizer adds it, so the template's own would be a second. */
static void drop_bos(const struct modelfile *job, rq_chat_form *form) {
    const rq_gguf_value *adds = rq_gguf_find(job->header, "tokenizer.ggml.add_bos_token");
    const char *bos = token_in_role(job, "bos");
    if (!bos || (adds && adds->number == 0))
        return;
    if (rq_starts_with(form->opening, bos))
        form->opening += strlen(bos);
    if (rq_starts_with(form->before_system, bos))
        form->before_system += strlen(bos);
}

static bool put_template(const struct modelfile *job, const rq_chat *chat, rq_chat_form *form,
                         rq_error *error) {
    const rq_named_template *template = rq_chat_templates_find(&chat->templates, "default");
    rq_error why_not;
    if (!template) {
        fputs("# The model has no chat template, so it continues each prompt as it is.\n",
              job->out);
        return true;
    }
    if (!rq_find_chat_form(form, chat, &why_not, job->arena, error))
        return false;
    if (!form->opening) {
        fputs("# The chat template could not be translated. Before Ollama 0.30, add a TEMPLATE.\n",
              job->out);
        rq_warn(job->observer,
                "%s has no TEMPLATE, which Ollama needs before version 0.30, since the model's "
                "could not be translated: %s",
                job->path, why_not.message);
        return true;
    }
    drop_bos(job, form);
    fputs("# The model's own chat template, for plain messages.\nTEMPLATE \"\"\"", job->out);
    rq_write_go_template(job->out, form);
    fputs("\"\"\"\n", job->out);
    return true;
}

static bool add_stop(const struct modelfile *job, rq_names *stops, const char *token,
                     rq_error *error) {
    return !token || !fits_a_line(token) || rq_names_add(stops, job->arena, token, error);
}

/* The control token that the template ends a reply with, which some configs do not list. */
static const char *end_of_reply(const struct modelfile *job, const rq_chat_form *form) {
    const char *text = form->next ? form->next + strspn(form->next, " \n") : "";
    for (size_t id = 0; id < job->token_count; id++)
        if (job->token_types[id] == RQ_GGUF_CONTROL && job->tokens[id] && *job->tokens[id] &&
            rq_starts_with(text, job->tokens[id]))
            return job->tokens[id];
    return NULL;
}

/* These also take the place of those that Ollama guesses with a template. */
static bool put_stops(const struct modelfile *job, const rq_chat_form *form, rq_error *error) {
    const rq_gguf_value *list = rq_gguf_find(job->header, RQ_GGUF_STOPS_KEY);
    const double *ids = list ? rq_gguf_load_numbers(job->header, list, job->arena, error) : NULL;
    rq_names stops = {0};
    bool ok = (ids || !list) && add_stop(job, &stops, end_of_reply(job, form), error);
    if (!list)
        ok = ok && add_stop(job, &stops, token_in_role(job, "eos"), error);
    for (size_t i = 0; ok && list && i < list->count; i++)
        ok = add_stop(job, &stops, token_at(job, ids[i]), error);
    rq_names_sort(&stops);
    for (size_t i = 0; i < stops.count; i++)
        put_value(job->out, "PARAMETER stop", "", stops.names[i]);
    return ok;
}

/* Ollama reads none of these from the file. It would also penalize repeats unasked. */
static void put_sampling(const struct modelfile *job) {
    static const struct {
        const char *parameter, *key;
        double fallback;
    } settings[] = {
        {"temperature", RQ_GGUF_TEMPERATURE_KEY, NAN},
        {"top_k", "general.sampling.top_k", NAN},
        {"top_p", "general.sampling.top_p", NAN},
        {"min_p", "general.sampling.min_p", NAN},
        {"repeat_penalty", "general.sampling.penalty_repeat", 1},
    };
    for (size_t i = 0; i < RQ_COUNT(settings); i++) {
        const rq_gguf_value *value = rq_gguf_find(job->header, settings[i].key);
        const double number = value ? rq_gguf_decimal(value) : settings[i].fallback;
        if (isfinite(number))
            fprintf(job->out, "PARAMETER %s %.10g\n", settings[i].parameter, number);
    }
}

static bool put_body(struct modelfile *job, const char *gguf_path, rq_error *error) {
    rq_checkpoint *model = rq_checkpoint_open(gguf_path, error);
    if (!model)
        return false;
    const rq_side_source sides = rq_checkpoint_sides(model);
    rq_chat chat;
    rq_chat_form form = {0};
    put_value(job->out, "FROM", "./", rq_path_name(job->header->file.path));
    const bool ok = rq_chat_open(&chat, &sides, NULL, error) && load_vocabulary(job, error) &&
                    put_template(job, &chat, &form, error) && put_stops(job, &form, error);
    put_sampling(job);
    rq_chat_close(&chat);
    rq_checkpoint_close(model);
    return ok;
}

static bool save(const char *path, const char *body, size_t size, rq_error *error) {
    rq_output output = {0};
    const bool ok = rq_output_create(&output, path, rq_any_opening, error);
    if (ok)
        fprintf(output.file, FIRST_LINE "%s", XXH3_64bits(body, size), body);
    return rq_output_end(&output, ok, error);
}

static bool write_modelfile(struct modelfile *job, const char *gguf_path, rq_error *error) {
    rq_gguf_shards shards;
    if (!rq_gguf_open_shards(&shards, gguf_path, job->arena, error))
        return false;
    job->header = shards.headers[0];
    if (shards.count > 1)
        rq_warn(job->observer,
                "%s: ollama create takes one file, so merge the shards first, with "
                "llama-gguf-split --merge, and name that file after FROM",
                job->path);
    char *body = NULL;
    size_t size = 0;
    if (!(job->out = open_memstream(&body, &size)))
        return rq_fail_memory(error);
    bool ok = put_body(job, gguf_path, error);
    const bool lost = ferror(job->out);
    if ((fclose(job->out) != 0 || lost || !body) && ok)
        ok = rq_fail_memory(error);
    ok = ok && save(job->path, body, size, error);
    free(body);
    return ok;
}

bool rq_modelfile_write(const char *gguf_path, bool force, const rq_observer *observer,
                        rq_error *error) {
    rq_arena arena = {0};
    struct modelfile job = {check(gguf_path, force, &arena, error), observer, .arena = &arena};
    const bool ok = job.path && write_modelfile(&job, gguf_path, error);
    rq_arena_free(&arena);
    return ok;
}
