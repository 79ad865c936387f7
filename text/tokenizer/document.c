#include "text/tokenizer/document.h"

#include "base/arith.h"
#include "text/tokenizer/rank_file.h"
#include "text/tokenizer/tiktoken.h"

#define JSON_FILE "tokenizer.json"

bool rq_find_tokenizer(const rq_side_source *files, const char **name, rq_error *error) {
    static const struct {
        const char *name;
        bool may_be_pieces;
    } places[] = {{JSON_FILE, false}, {RQ_RANK_FILE, false}, {"tokenizer.model", true}};
    rq_arena scratch = {0};
    bool ok = true;
    *name = NULL;
    for (size_t i = 0; ok && !*name && i < RQ_COUNT(places); i++) {
        rq_side_file file;
        ok = places[i].may_be_pieces
                 ? rq_side_read(files, places[i].name, RQ_MAX_JSON_BYTES, &scratch, &file, error)
                 : rq_side_find(files, places[i].name, &scratch, &file, error);
        if (ok && rq_side_is_found(&file) && (!places[i].may_be_pieces || rq_is_rank_file(&file)))
            *name = places[i].name;
    }
    rq_arena_free(&scratch);
    return ok;
}

bool rq_tokenizer_document(const rq_side_source *files, cJSON **json, const char **name,
                           rq_error *error) {
    const char *found;
    /* Looking for a generated file would generate it twice. */
    if (!rq_side_json(files, JSON_FILE, false, json, error))
        return false;
    if (*json)
        found = JSON_FILE;
    else if (!rq_find_tokenizer(files, &found, error))
        return false;
    if (name)
        *name = found ? found : JSON_FILE;
    return *json || (found ? rq_translate_ranks(files, found, json, error)
                           : rq_side_json(files, JSON_FILE, true, json, error));
}
