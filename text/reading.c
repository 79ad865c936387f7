#include "text/reading.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"
#include "text/chat/replies.h"
#include "text/json_string.h"
#include "text/tokenizer/pipeline.h"

enum { FIRST_READ = 1 << 20, MAX_READ = 256 << 20 };
/* How far past its last wanted token a text is taken at least, and a guess of a token's size. */
enum { MARGIN = 64 << 10, BYTES_PER_TOKEN = 5 };
/* Windows are drawn from a file up to the first size in memory, where its line ends are plain, so
 * that they do not move the windows. A window's last tokens need not be exact. */
enum { MAX_HELD = 4 << 20, WINDOW_READ = 16 << 10, WINDOW_MARGIN = 256 };

/* The start of what a file holds from `origin` on, made plain. */
typedef struct prefix {
    rq_file file;
    uint64_t origin;
    rq_arena arena;
    rq_string text;
    size_t bytes_read;
} prefix;

struct marks {
    size_t first, count;
    bool *is_prompt;
};

typedef struct reader {
    const rq_reading *reading;
    prefix prefix;
    rq_chat chat; /* opened for the first conversation */
    rq_arena scratch;
    rq_tokens tokens;
    struct marks *marks; /* of each conversation, if the reading asks for them */
    size_t mark_count;
    size_t limit, margin;
    double skipped; /* the share of the next record's text that is passed over */
    bool is_jsonl;
} reader;

static bool is_whole(const prefix *start) {
    return start->origin + start->bytes_read == start->file.size;
}

/* Reads twice as much. The text that it had stays at the same offsets. */
static bool read_more(prefix *start, rq_error *error) {
    const char *path = start->file.path;
    if (start->bytes_read >= MAX_READ)
        return rq_fail(error, "%s: past the limit of %d MiB that is read of a text", path,
                       MAX_READ >> 20);
    const size_t least = start->origin ? WINDOW_READ : FIRST_READ;
    size_t size = rq_min(rq_max(2 * start->bytes_read, least), start->file.size - start->origin);
    start->bytes_read = size;
    rq_arena_free(&start->arena);
    char *text = rq_arena_alloc(&start->arena, size + 1, 1, error);
    if (!text || !rq_file_read(&start->file, start->origin, size, text, error) ||
        !rq_text_make_plain(text, &size, path, error))
        return false;
    start->text = (rq_string){text, size};
    return true;
}

static size_t count_wanted(const reader *job) {
    return job->limit - job->tokens.count;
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

/* From the first space near `offset`, or else from the first whole character. */
static rq_string from_word(rq_string text, size_t offset) {
    enum { LONGEST_WORD = 32 };
    const char *space = memchr(text.data + offset, ' ', rq_min(text.size - offset, LONGEST_WORD));
    if (space)
        offset = (size_t)(space - text.data);
    while (offset < text.size && (text.data[offset] & 0xC0) == 0x80)
        offset++;
    return rq_string_slice(text, offset, text.size);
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
    size_t size = rq_min(wanted, MAX_READ) * BYTES_PER_TOKEN + job->margin;
    rq_arena scratch = {0};
    rq_tokens shorter = {0}, longer = {0};
    bool ok = true;
    for (*is_done = false; ok && !*is_done && (all.is_whole || size <= all.text.size);) {
        passage part = all;
        const bool is_last = all.is_whole && size + job->margin >= all.text.size;
        if (!is_last)
            part.text = cut(all.text, size);
        ok = tokenize(job, part, &scratch, &longer, error);
        *is_done = is_last || start_alike(shorter, longer, wanted);
        size = longer.count > wanted && shorter.count <= wanted ? size + job->margin : 2 * size;
        shorter = longer;
    }
    ok = ok && (!*is_done || add_tokens(job, longer, error));
    rq_arena_free(&scratch);
    return ok;
}

static bool read_plain(reader *job, size_t offset, rq_error *error) {
    prefix *start = &job->prefix;
    for (;;) {
        bool is_done;
        const rq_string text =
            offset || start->origin ? from_word(start->text, offset) : start->text;
        if (!add_passage(job, (passage){text, is_whole(start), false}, &is_done, error))
            return rq_fail_in(error, "%s", start->file.path);
        if (is_done)
            return true;
        if (!read_more(start, error))
            return false;
    }
}

static bool add_whole(reader *job, rq_string text, bool is_chat, rq_error *error) {
    if (job->skipped)
        text = from_word(text, (size_t)(job->skipped * (double)text.size));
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

/* The conversation's tokens are those from `first` on. */
static bool add_marks(reader *job, const rq_conversation *conversation, size_t first,
                      rq_error *error) {
    if (!job->reading->is_prompt || first == job->tokens.count)
        return true;
    const size_t count = job->tokens.count - first;
    bool *is_prompt = rq_arena_alloc(&job->scratch, count, sizeof(bool), error);
    job->marks =
        rq_arena_grow(&job->scratch, job->marks, job->mark_count, sizeof *job->marks, error);
    if (!is_prompt || !job->marks)
        return false;
    job->marks[job->mark_count++] = (struct marks){first, count, is_prompt};
    return rq_mark_prompts(&job->chat, conversation, count, is_prompt, error);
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
    const size_t first = job->tokens.count;
    const bool ok = rq_conversation_of_record(&conversation, record, error) &&
                    rq_chat_render(&job->chat, &conversation, &scratch, &text, error) &&
                    add_whole(job, text, true, error) &&
                    add_marks(job, &conversation, first, error);
    if (!ok)
        error->status = RQ_BAD_INPUT; /* a conversation that is refused came from a file */
    rq_conversation_free(&conversation);
    rq_arena_free(&scratch);
    return ok;
}

static bool add_record(reader *job, rq_string line, size_t number, rq_error *error) {
    char place[sizeof error->message];
    const prefix *start = &job->prefix;
    if (start->origin)
        snprintf(place, sizeof place, "%s: line %zu from byte %" PRIu64, start->file.path, number,
                 start->origin);
    else
        snprintf(place, sizeof place, "%s: line %zu", start->file.path, number);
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

/* From the record that holds `from`. Where that is far into it, its text is entered as far. */
static bool read_records(reader *job, size_t from, rq_error *error) {
    size_t offset = 0, number = 1;
    for (const char *text = job->prefix.text.data, *end;
         (end = memchr(text + offset, '\n', from - offset)); number++)
        offset = (size_t)(end - text) + 1;
    for (; count_wanted(job) && offset <= job->prefix.text.size; number++) {
        rq_string line;
        if (!read_line(&job->prefix, offset, &line, error))
            return false;
        const bool is_far = from > offset && (from - offset) / 2 > job->limit;
        job->skipped = is_far ? (double)(from - offset) / (double)line.size : 0;
        if (strspn(line.data, " \t") < line.size && !add_record(job, line, number, error))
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

/* Adds tokens up to the limit, from an offset in the prefix. */
static bool read_from(reader *job, size_t offset, rq_error *error) {
    return (job->is_jsonl ? read_records : read_plain)(job, offset, error);
}

static bool read_start(reader *job, const rq_reading *reading, size_t limit, rq_error *error) {
    *job = (reader){reading, .limit = limit, .margin = MARGIN};
    return rq_file_stat(&job->prefix.file, reading->path, error) &&
           read_more(&job->prefix, error) && holds_records(&job->prefix, &job->is_jsonl, error) &&
           read_from(job, 0, error);
}

static void close_reader(reader *job) {
    rq_chat_close(&job->chat);
    rq_arena_free(&job->prefix.arena);
    rq_arena_free(&job->scratch);
}

static bool make_room(rq_tokens *tokens, size_t count, rq_arena *arena, rq_error *error) {
    *tokens = (rq_tokens){rq_arena_alloc(arena, count, sizeof(int32_t), error), count};
    return tokens->ids;
}

static bool hand_over(const reader *job, rq_arena *arena, rq_tokens *tokens, uint64_t *xxh3,
                      rq_error *error) {
    if (!make_room(tokens, job->tokens.count, arena, error))
        return false;
    if (tokens->count)
        memcpy(tokens->ids, job->tokens.ids, tokens->count * sizeof(int32_t));
    *xxh3 = XXH3_64bits(job->prefix.text.data, job->prefix.text.size);
    return true;
}

static bool hand_over_marks(const reader *job, rq_arena *arena, rq_error *error) {
    if (!job->mark_count)
        return true;
    bool *all = rq_arena_alloc(arena, job->tokens.count, sizeof(bool), error);
    for (size_t i = 0; all && i < job->mark_count; i++)
        memcpy(all + job->marks[i].first, job->marks[i].is_prompt, job->marks[i].count);
    return (*job->reading->is_prompt = all);
}

bool rq_read_tokens(const rq_reading *reading, rq_arena *arena, rq_tokens *tokens, uint64_t *xxh3,
                    rq_error *error) {
    reader job;
    const bool ok = read_start(&job, reading, reading->max_tokens, error) &&
                    hand_over(&job, arena, tokens, xxh3, error) &&
                    hand_over_marks(&job, arena, error);
    close_reader(&job);
    return ok;
}

static bool find_line_start(const rq_file *file, uint64_t *offset, rq_error *error) {
    char before[WINDOW_READ];
    while (*offset) {
        size_t size = rq_min(*offset, sizeof before);
        if (!rq_file_read(file, *offset - size, size, before, error))
            return false;
        for (; size; --*offset)
            if (before[--size] == '\n' || before[size] == '\r')
                return true;
    }
    return true;
}

/* The same as read_from, for an offset in the file unless that is held. */
static bool read_at(reader *job, uint64_t offset, rq_error *error) {
    prefix *start = &job->prefix;
    if (start->file.size <= MAX_HELD)
        return read_from(job, offset, error);
    start->origin = offset;
    start->bytes_read = 0;
    if (job->is_jsonl && !find_line_start(&start->file, &start->origin, error))
        return false;
    do {
        if (!read_more(start, error))
            return false;
    } while (!is_whole(start) && start->text.size <= offset - start->origin);
    return read_from(job, rq_min(offset - start->origin, start->text.size), error);
}

/* A step that visits each of so many places once, and each far from the last few: the golden
 * section, or the next one that has no factor in common with their number. */
static size_t scattering_step(size_t places) {
    for (size_t step = rq_share(places, 382, 1000);; step++) {
        size_t a = places, b = step;
        for (size_t rest; b; a = b, b = rest)
            rest = a % b;
        if (a == 1)
            return step;
    }
}

/* From a text whose tokens are all known, so that no two windows overlap. */
static void copy_windows(rq_tokens all, size_t window, rq_tokens drawn) {
    const size_t places = rq_ceil_div(drawn.count, window), step = scattering_step(places);
    const size_t rest = drawn.count - (places - 1) * window, last = (places - 1) * step % places;
    for (size_t i = 0; i < places; i++) {
        const size_t place = i * step % places;
        const size_t gaps = rq_share(all.count - drawn.count, place, places - 1);
        const size_t first = gaps + place * window - (place > last ? window - rest : 0);
        memcpy(drawn.ids + i * window, all.ids + first,
               (place == last ? rest : window) * sizeof *all.ids);
    }
}

/* One that meets the end of the file goes on at its start. */
static bool read_windows(reader *job, size_t window, rq_tokens drawn, rq_error *error) {
    const prefix *start = &job->prefix;
    const uint64_t size = start->file.size <= MAX_HELD ? start->text.size : start->file.size;
    const size_t places = rq_ceil_div(drawn.count, window), step = scattering_step(places);
    job->margin = WINDOW_MARGIN;
    for (size_t i = 0; i < places; i++) {
        rq_arena_free(&job->scratch);
        job->tokens = (rq_tokens){0};
        job->limit = rq_min(window, drawn.count - i * window);
        if (!read_at(job, rq_share(size, i * step % places, places), error) ||
            (count_wanted(job) && !read_at(job, 0, error)))
            return false;
        memcpy(drawn.ids + i * window, job->tokens.ids, job->tokens.count * sizeof *drawn.ids);
    }
    return true;
}

static bool draw(reader *job, size_t window, rq_arena *arena, rq_tokens *tokens, uint64_t *xxh3,
                 rq_error *error) {
    prefix *start = &job->prefix;
    const bool is_held = start->file.size <= MAX_HELD;
    while (is_held && !is_whole(start))
        if (!read_more(start, error))
            return false;
    if (job->tokens.count <= job->reading->max_tokens)
        return hand_over(job, arena, tokens, xxh3, error);

    if (!make_room(tokens, job->reading->max_tokens, arena, error))
        return false;
    if (count_wanted(job))
        copy_windows(job->tokens, window, *tokens);
    else if (!read_windows(job, window, *tokens, error))
        return false;
    *xxh3 = is_held ? XXH3_64bits(start->text.data, start->text.size)
                    : XXH3_64bits(tokens->ids, tokens->count * sizeof *tokens->ids);
    return true;
}

/* Windows that are placed by bytes could overlap in a file that has few tokens to spare. So the
 * start is read until there are twice as many as are wanted. */
bool rq_draw_tokens(const rq_reading *reading, size_t window, rq_arena *arena, rq_tokens *tokens,
                    uint64_t *xxh3, rq_error *error) {
    reader job;
    const bool ok =
        read_start(&job, reading, 2 * rq_min(reading->max_tokens, SIZE_MAX / 2), error) &&
        draw(&job, window, arena, tokens, xxh3, error);
    close_reader(&job);
    return ok;
}
