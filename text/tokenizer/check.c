#include "text/tokenizer/check.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/text.h"
#include "text/tokenizer/rank_file.h"

/* A parsed tokenizer.json takes ten times its bytes, more than all the rest of a conversion. So its
 * large lists are walked here, and cJSON parses one entry at a time. */
typedef struct walker {
    const char *at, *end;
    rq_token_counts *counts;
} walker;

/* Moves over one value. `key` is NULL in an array. */
typedef bool member_reader(walker *in, const char *key);

static char peek(walker *in) {
    in->at += strspn(in->at, " \t\r\n");
    return *in->at;
}

static bool accept(walker *in, char wanted) {
    const bool found = peek(in) == wanted;
    in->at += found;
    return found;
}

static cJSON *parse_value(walker *in) {
    return cJSON_ParseWithLengthOpts(in->at, (size_t)(in->end - in->at), &in->at, false);
}

static bool skip_value(walker *in, const char *key) {
    (void)key;
    cJSON *value = parse_value(in);
    const bool ok = value;
    cJSON_Delete(value);
    return ok;
}

static bool read_member(walker *in, member_reader *read) {
    cJSON *key = parse_value(in);
    const bool ok = cJSON_IsString(key) && accept(in, ':') && read(in, key->valuestring);
    cJSON_Delete(key);
    return ok;
}

/* Moves over any value, and has `read` take the members of an object or an array. */
static bool walk(walker *in, member_reader *read) {
    const bool is_object = accept(in, '{');
    if (!is_object && !accept(in, '['))
        return skip_value(in, NULL);
    const char close = is_object ? '}' : ']';
    if (accept(in, close))
        return true;
    do {
        if (!(is_object ? read_member(in, read) : read(in, NULL)))
            return false;
    } while (accept(in, ','));
    return accept(in, close);
}

static void count_id(uint64_t *count, const cJSON *item) {
    uint64_t id;
    if (rq_json_uint(item, &id))
        *count = rq_max(*count, id + 1);
}

/* A vocabulary maps tokens to ids, or as in Unigram lists them in order. */
static bool read_own_token(walker *in, const char *key) {
    cJSON *value = parse_value(in);
    const bool ok = value;
    if (key)
        count_id(&in->counts->own, value);
    else
        in->counts->own++;
    cJSON_Delete(value);
    return ok;
}

/* As <pad>, [PAD] and <|pad|> are. */
static bool is_padding(const char *content) {
    return content && fnmatch("[<[]*pad*", content, FNM_CASEFOLD) == 0;
}

static bool read_added_token(walker *in, const char *key) {
    cJSON *value = parse_value(in);
    const bool ok = value;
    if (!is_padding(key ? key : rq_json_string(value, "content")))
        count_id(&in->counts->added, key ? value : rq_json_get(value, "id"));
    cJSON_Delete(value);
    return ok;
}

static bool is_key(const char *key, const char *wanted) {
    return key && strcmp(key, wanted) == 0;
}

static bool read_model_member(walker *in, const char *key) {
    return walk(in, is_key(key, "vocab") ? read_own_token : skip_value);
}

static bool read_tokenizer_member(walker *in, const char *key) {
    return walk(in, is_key(key, "model")          ? read_model_member
                    : is_key(key, "added_tokens") ? read_added_token
                                                  : skip_value);
}

static bool check_json(const rq_side_file *file, member_reader *read, rq_token_counts *counts,
                       rq_error *error) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    walker in = {file->data, file->data + file->size, counts};
    in.at += rq_starts_with(in.at, byte_order_mark) ? strlen(byte_order_mark) : 0;
    errno = 0;
    if (peek(&in) == '{' && walk(&in, read) && !peek(&in) && in.at == in.end)
        return true;
    if (errno == ENOMEM)
        return rq_fail_memory(error);
    /* The whole parser names the cause, and takes what only Python writes, such as NaN. */
    cJSON *json = rq_json_parse(file->data, file->size, file->path, error);
    const bool ok = json;
    cJSON_Delete(json);
    return ok;
}

static bool read_varint(walker *in, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        const uint8_t byte = (uint8_t)*in->at++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* A SentencePiece model is a protocol buffer of messages: one for each piece, then its settings. */
static bool check_pieces(const rq_side_file *file, rq_token_counts *counts, rq_error *error) {
    enum { PIECE = 0x0A, WIRE_TYPE = 7, MESSAGE = 2 };
    if (file->size && *file->data != PIECE) /* a kind that we do not know */
        return true;
    walker in = {file->data, file->data + file->size, counts};
    uint64_t tag = PIECE, size;
    bool is_whole = true;
    while (is_whole && in.at < in.end) {
        is_whole = read_varint(&in, &tag) && (tag & WIRE_TYPE) == MESSAGE &&
                   read_varint(&in, &size) && size <= (size_t)(in.end - in.at);
        in.at += is_whole ? size : 0;
        counts->own += tag == PIECE;
    }
    return (is_whole && tag != PIECE) ||
           rq_fail(error, "%s: it is cut short, or is no SentencePiece model", file->path);
}

typedef struct ranking {
    uint64_t count, last;
} ranking;

static bool count_rank(void *context, rq_string bytes, uint32_t rank, rq_error *error) {
    (void)bytes, (void)error;
    ranking *seen = context;
    *seen = (ranking){rq_max(seen->count, rank + 1), rank};
    return true;
}

static bool check_ranks(const rq_side_file *file, rq_token_counts *counts, rq_error *error) {
    ranking seen = {0};
    if (!rq_read_ranks(file, count_rank, &seen, error))
        return rq_fail_in(error, "%s", file->path);
    counts->own = seen.count;
    /* A file that ends inside a number ends with a small rank. */
    return !isdigit((uint8_t)file->data[file->size - 1]) || seen.last + 1 == seen.count ||
           rq_fail(error, "%s: it is cut short", file->path);
}

static bool check_model(const rq_side_file *file, const char *name, rq_token_counts *counts,
                        rq_error *error) {
    if (rq_starts_with(file->data, "version https://git-lfs"))
        return rq_fail(error, "%s: a Git LFS pointer: the file was not downloaded (git lfs pull)",
                       file->path);
    const bool has_ranks = strcmp(name, RQ_RANK_FILE) == 0 || rq_is_rank_file(file);
    return (has_ranks ? check_ranks : check_pieces)(file, counts, error);
}

/* Without a reader, it is a SentencePiece model or a rank file. */
static bool check_file(const rq_side_source *files, const char *name, member_reader *read,
                       bool *exists, rq_token_counts *counts, rq_error *error) {
    rq_arena scratch = {0};
    rq_side_file file;
    const bool ok = rq_side_read(files, name, RQ_MAX_JSON_BYTES, &scratch, &file, error) &&
                    (!file.data || (read ? check_json(&file, read, counts, error)
                                         : check_model(&file, name, counts, error)));
    *exists = ok && file.data;
    rq_arena_free(&scratch);
    return ok;
}

static bool read_decoder_entry(walker *in, const char *key) {
    cJSON *value = parse_value(in);
    const bool ok = value;
    if (key && !is_padding(rq_json_string(value, "content")))
        in->counts->added = rq_max(in->counts->added, strtoull(key, NULL, 10) + 1);
    cJSON_Delete(value);
    return ok;
}

static bool read_config_member(walker *in, const char *key) {
    return walk(in, is_key(key, "added_tokens_decoder") ? read_decoder_entry : skip_value);
}

bool rq_tokenizer_check(const rq_side_source *files, rq_token_counts *counts, rq_error *error) {
    /* Of the files that hold a vocabulary, transformers reads only the first that is there. */
    static const struct {
        const char *name;
        member_reader *read;
    } vocabularies[] = {{"tokenizer.json", read_tokenizer_member},
                        {RQ_RANK_FILE, NULL},
                        {"tokenizer.model", NULL},
                        {"spiece.model", NULL},
                        {"vocab.json", read_own_token}},
      others[] = {{"tokenizer_config.json", read_config_member},
                  {"added_tokens.json", read_added_token},
                  {"special_tokens_map.json", skip_value},
                  {"chat_template.json", skip_value}};
    *counts = (rq_token_counts){0};
    if (files->generate)
        return true;
    bool exists = false;
    for (size_t i = 0; i < RQ_COUNT(vocabularies) && !exists; i++)
        if (!check_file(files, vocabularies[i].name, vocabularies[i].read, &exists, counts, error))
            return false;
    for (size_t i = 0; i < RQ_COUNT(others); i++)
        if (!check_file(files, others[i].name, others[i].read, &exists, counts, error))
            return false;
    return true;
}
