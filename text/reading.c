#include "text/reading.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"
#include "text/chat/chat.h"
#include "text/json_string.h"
#include "text/tokenizer/pipeline.h"

enum { FIRST_READ = 1 << 20, MAX_READ = 256 << 20 };
/* How far past its last wanted token a text is taken at least, and a guess of a token's size. */
enum { MARGIN = 64 << 10, BYTES_PER_TOKEN = 5 };

/* The start of a file, made plain. */
typedef struct prefix {
    rq_file file;
    rq_arena arena;
    rq_string text;
    size_t bytes_read;
} prefix;

typedef struct reader {
    const rq_reading *reading;
    prefix prefix;
    rq_chat chat; /* opened for the first conversation */
    rq_arena scratch;
    rq_tokens tokens;
} reader;

static bool is_whole(const prefix *start) {
    return start->bytes_read == start->file.size;
}

/* Reads twice as much. The text that it had stays at the same offsets. */
static bool read_more(prefix *start, rq_error *error) {
    const char *path = start->file.path;
    if (start->bytes_read >= MAX_READ)
        return rq_fail(error, "%s: past the limit of %d MiB that is read of a text", path,
                       MAX_READ >> 20);
    size_t size = rq_min(rq_max(2 * start->bytes_read, FIRST_READ), start->file.size);
    start->bytes_read = size;
    rq_arena_free(&start->arena);
    char *text = rq_arena_alloc(&start->arena, size + 1, 1, error);
    if (!text || !rq_file_read(&start->file, 0, size, text, error) ||
        !rq_text_make_plain(text, &size, path, error))
        return false;
    start->text = (rq_string){text, size};
    return true;
}

static size_t count_wanted(const reader *job) {
    return job->reading->max_tokens - job->tokens.count;
}

static bool add_tokens(reader *job, rq_tokens tokens, rq_error *error) {
    return rq_tokens_append(&job->tokens, tokens.ids, rq_min(tokens.count, count_wanted(job)),
                            &job->scratch, error);
}

/* Before the character that `size` bytes would cut, or that would be their last. */
static rq_string cut(rq_string text, size_t size) {
    for (int i = 0; i < 4 && size && (text.data[--size] & 0xC0) == 0x80;)
        i++;
    return rq_string_slice(text, 0, size);
}

static bool start_alike(rq_tokens a, rq_tokens b, size_t count) {
    return a.count > count && b.count > count && memcmp(a.ids, b.ids, count * sizeof *a.ids) == 0;
}

typedef struct passage {
    rq_string text;
    bool is_whole, is_chat;
} passage;

static bool tokenize(const reader *job, passage part, rq_arena *arena, rq_tokens *tokens,
                     rq_error *error) {
    return (part.is_chat ? rq_tokenize_prompt : rq_tokenize)(job->reading->tokenizer,
                                                             part.text.data, part.text.size,
                                                             !part.is_chat, arena, tokens, error);
}

/* A cut changes the tokens before it, and need not fall between words, since a text may be one
 * word. So longer and longer starts are taken, until more text no longer changes the wanted tokens.
 * `*is_done` is false where the passage, which is then not whole, ends before that. */
static bool add_passage(reader *job, passage all, bool *is_done, rq_error *error) {
    const size_t wanted = count_wanted(job);
    size_t size = rq_min(wanted, MAX_READ) * BYTES_PER_TOKEN + MARGIN;
    rq_arena scratch = {0};
    rq_tokens shorter = {0}, longer = {0};
    bool ok = true;
    for (*is_done = false; ok && !*is_done && (all.is_whole || size <= all.text.size);) {
        passage part = all;
        const bool is_last = all.is_whole && size + MARGIN >= all.text.size;
        if (!is_last)
            part.text = cut(all.text, size);
        ok = tokenize(job, part, &scratch, &longer, error);
        *is_done = is_last || start_alike(shorter, longer, wanted);
        size = longer.count > wanted && shorter.count <= wanted ? size + MARGIN : 2 * size;
        shorter = longer;
    }
    ok = ok && (!*is_done || add_tokens(job, longer, error));
    rq_arena_free(&scratch);
    return ok;
}

static bool read_plain(reader *job, rq_error *error) {
    prefix *start = &job->prefix;
    for (;;) {
        bool is_done;
        if (!add_passage(job, (passage){start->text, is_whole(start), false}, &is_done, error))
            return rq_fail_in(error, "%s", start->file.path);
        if (is_done)
            return true;
        if (!read_more(start, error))
            return false;
    }
}

static bool add_whole(reader *job, rq_string text, bool is_chat, rq_error *error) {
    return add_passage(job, (passage){text, true, is_chat}, &(bool){false}, error);
}

/* A blank line keeps two texts apart, where the tokenizer puts nothing around them. */
static bool add_text(reader *job, rq_string text, rq_error *error) {
    const rq_tokenizer *tokenizer = job->reading->tokenizer;
    const bool needs_gap =
        job->tokens.count && !tokenizer->prefix.count && !tokenizer->suffix.count;
    return !text.size || ((!needs_gap || add_whole(job, rq_string_of("\n\n"), false, error)) &&
                          add_whole(job, text, false, error));
}

static bool add_conversation(reader *job, const cJSON *record, rq_error *error) {
    const rq_reading *reading = job->reading;
    if (!job->chat.path && !rq_chat_open(&job->chat, reading->files, reading->tokenizer, error))
        return false;
    if (!job->chat.templates.count)
        return rq_fail(error, "a conversation needs a chat template, and %s has none",
                       job->chat.path);
    rq_conversation conversation;
    rq_arena scratch = {0};
    rq_string text;
    const bool ok = rq_conversation_of_record(&conversation, record, error) &&
                    rq_chat_render(&job->chat, &conversation, &scratch, &text, error) &&
                    add_whole(job, text, true, error);
    if (!ok)
        error->status = RQ_BAD_INPUT; /* a conversation that is refused came from a file */
    rq_conversation_free(&conversation);
    rq_arena_free(&scratch);
    return ok;
}

static bool add_record(reader *job, rq_string line, size_t number, rq_error *error) {
    char place[sizeof error->message];
    snprintf(place, sizeof place, "%s: line %zu", job->reading->path, number);
    if (!rq_check_utf8(line, "the text", error))
        return rq_fail_in(error, "%s", place);
    cJSON *record = rq_json_parse_verbatim(line.data, line.size, place, error);
    if (!record) {
        if (rq_ends_with(error->message, " at line 1")) /* of the record, which would mislead */
            rq_fail(error, "%s: not valid JSON", place);
        return false;
    }
    const cJSON *messages = rq_json_get(record, "messages");
    char *text = cJSON_GetStringValue(rq_json_get(record, "text"));
    bool ok;
    if (cJSON_IsArray(messages))
        ok = !messages->child || add_conversation(job, record, error);
    else if (text)
        ok = add_text(job, rq_json_restore_zeros(text), error);
    else
        ok = rq_fail(error, "a record needs a \"text\", or a list of \"messages\"");
    cJSON_Delete(record);
    return ok || rq_fail_in(error, "%s", place);
}

static bool read_line(prefix *start, size_t offset, rq_string *line, rq_error *error) {
    const char *end;
    while (!(end = strchr(start->text.data + offset, '\n')) && !is_whole(start))
        if (!read_more(start, error))
            return false;
    *line = rq_string_slice(start->text, offset,
                            end ? (size_t)(end - start->text.data) : start->text.size);
    return true;
}

static bool read_records(reader *job, rq_error *error) {
    size_t offset = 0;
    for (size_t number = 1; count_wanted(job) && offset <= job->prefix.text.size; number++) {
        rq_string line;
        if (!read_line(&job->prefix, offset, &line, error) ||
            (strspn(line.data, " \t") < line.size && !add_record(job, line, number, error)))
            return false;
        offset += line.size + 1;
    }
    return true;
}

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

static bool has_record_key(rq_string text) {
    return memmem(text.data, text.size, "\"text\"", strlen("\"text\"")) ||
           memmem(text.data, text.size, "\"messages\"", strlen("\"messages\""));
}

/* By its name, or else by its first line. Other JSON that holds records would be scored as syntax,
 * so it is refused. */
static bool holds_records(prefix *start, bool *found, rq_error *error) {
    const char *path = start->file.path;
    const size_t offset = strspn(start->text.data, " \t\n");
    *found = has_extension(path, ".jsonl") || has_extension(path, ".ndjson");
    const bool is_json = has_extension(path, ".json");
    if (*found || !strspn(start->text.data + offset, "{[") ||
        !(is_json || has_record_key(start->text)))
        return true;
    rq_string line;
    if (!read_line(start, offset, &line, error))
        return false;
    errno = 0;
    cJSON *first = *line.data == '{' ? rq_json_parse(line.data, line.size, path, error) : NULL;
    if (!first && errno == ENOMEM)
        return false;
    *found = cJSON_IsArray(rq_json_get(first, "messages")) || rq_json_string(first, "text");
    cJSON_Delete(first);
    return *found || !is_json ||
           rq_fail(error,
                   "%s: records must be JSONL, each on a line of its own with a \"text\" or "
                   "\"messages\"; to score the JSON itself, name it .txt",
                   path);
}

bool rq_read_tokens(const rq_reading *reading, rq_arena *arena, rq_tokens *tokens, uint64_t *xxh3,
                    rq_error *error) {
    reader job = {.reading = reading};
    bool is_jsonl;
    bool ok = rq_file_stat(&job.prefix.file, reading->path, error) &&
              read_more(&job.prefix, error) && holds_records(&job.prefix, &is_jsonl, error) &&
              (is_jsonl ? read_records : read_plain)(&job, error);
    *tokens = (rq_tokens){.count = job.tokens.count};
    ok = ok && (tokens->ids = rq_arena_alloc(arena, tokens->count, sizeof(int32_t), error));
    if (ok && tokens->count)
        memcpy(tokens->ids, job.tokens.ids, tokens->count * sizeof(int32_t));
    *xxh3 = ok ? XXH3_64bits(job.prefix.text.data, job.prefix.text.size) : 0;
    rq_chat_close(&job.chat);
    rq_arena_free(&job.prefix.arena);
    rq_arena_free(&job.scratch);
    return ok;
}
