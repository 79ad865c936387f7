/* Shows text/ to the tests, as lines of JSON.
 *
 *   tokenize encode|encode-plain DIRECTORY FILE    the ids of each text; 0xFF ends a text
 *   tokenize decode DIRECTORY ID...                their text, as it is
 *   tokenize vocabulary DIRECTORY COUNT            BOS and EOS, then [hex, special] from id -1 on
 *   tokenize chat DIRECTORY [ROLE CONTENT]...      the prompt and its ids
 *   tokenize render DIRECTORY FILE                 for each line of JSON, its prompt or an error
 *   tokenize read DIRECTORY FILE COUNT             the first ids of a text or of JSONL
 *   tokenize replies DIRECTORY FILE COUNT          the same, with -1 for each one of a prompt
 *   tokenize check DIRECTORY                       how many ids the files have: own, and added */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "text/chat/chat.h"
#include "text/reading.h"
#include "text/tokenizer/check.h"
#include "text/tokenizer/pipeline.h"

static void print_tokens(rq_tokens tokens) {
    putchar('[');
    for (size_t i = 0; i < tokens.count; i++)
        printf("%s%d", i ? "," : "", tokens.ids[i]);
    puts("]");
}

static bool print_ids(const rq_tokenizer *tokenizer, const char *path, bool add_specials,
                      rq_arena *arena, rq_error *error) {
    size_t size;
    const char *text = rq_read_whole(arena, path, 1 << 30, &size, error);
    if (!text)
        return false;
    for (const char *end = text + size, *stop; text < end; text = stop + 1) {
        stop = memchr(text, 0xFF, (size_t)(end - text));
        stop = stop ? stop : end;
        rq_tokens tokens;
        if (!rq_tokenize(tokenizer, text, (size_t)(stop - text), add_specials, arena, &tokens,
                         error))
            return false;
        print_tokens(tokens);
    }
    return true;
}

static bool print_vocabulary(const rq_tokenizer *tokenizer, long count) {
    printf("[%d,%d]\n", rq_tokenizer_bos(tokenizer), rq_tokenizer_eos(tokenizer));
    for (int32_t id = -1; id < count; id++) {
        size_t size;
        const char *bytes = rq_token_bytes(tokenizer, id, &size);
        printf("[\"");
        for (size_t i = 0; i < size; i++)
            printf("%02x", (uint8_t)bytes[i]);
        const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
        printf("\",%s]\n", token && token->is_special ? "true" : "false");
    }
    return true;
}

static bool print_text(const rq_tokenizer *tokenizer, char **ids) {
    for (char **word = ids; *word; word++) {
        size_t size;
        const int32_t id = (int32_t)strtol(*word, NULL, 10);
        const char *bytes = word == ids ? rq_first_token_bytes(tokenizer, id, &size)
                                        : rq_token_bytes(tokenizer, id, &size);
        fwrite(bytes, 1, size, stdout);
    }
    return true;
}

/* As hex, since it may hold zeros. */
static void print_rendering(const rq_chat *chat, rq_string json) {
    rq_error error;
    rq_arena arena = {0};
    rq_conversation conversation;
    rq_string text;
    if (rq_conversation_parse(&conversation, json, "a line", &error) &&
        rq_chat_render(chat, &conversation, &arena, &text, &error))
        error.status = RQ_OK;
    else
        text = rq_string_of(error.message);
    printf("[%d,\"", error.status);
    for (size_t i = 0; i < text.size; i++)
        printf("%02x", (uint8_t)text.data[i]);
    puts("\"]");
    rq_conversation_free(&conversation);
    rq_arena_free(&arena);
}

static bool print_renderings(const rq_chat *chat, const char *path, rq_arena *arena,
                             rq_error *error) {
    size_t size;
    const char *line = rq_read_whole(arena, path, 1 << 30, &size, error);
    for (const char *end; line && (end = strchr(line, '\n')); line = end + 1)
        print_rendering(chat, (rq_string){line, (size_t)(end - line)});
    return line;
}

static bool print_prompt(const rq_chat *chat, char **words, rq_arena *arena, rq_error *error) {
    rq_conversation conversation = {0};
    rq_string prompt = {0};
    rq_tokens tokens = {0};
    bool ok = true;
    for (; ok && words[0] && words[1]; words += 2)
        ok = rq_conversation_add(&conversation, words[0], words[1], error);
    if (ok && chat->templates.count)
        ok = rq_chat_render(chat, &conversation, arena, &prompt, error) &&
             rq_tokenize_prompt(chat->controls.tokenizer, prompt.data, prompt.size, false, arena,
                                &tokens, error);
    rq_conversation_free(&conversation);
    if (!ok)
        return false;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "prompt", prompt.data);
    cJSON *ids = rq_json_add_array(&json, json.root, "ids");
    for (size_t i = 0; i < tokens.count; i++)
        rq_json_add_uint(&json, ids, NULL, (uint64_t)tokens.ids[i]);
    const char *line = rq_json_finish(&json, false, arena, error);
    return line && puts(line) >= 0;
}

static bool use_chat(const rq_tokenizer *tokenizer, char **argv, rq_arena *arena, rq_error *error) {
    rq_chat chat;
    const bool ok = rq_chat_open(&chat, &(rq_side_source){.path = argv[2]}, tokenizer, error) &&
                    (strcmp(argv[1], "chat") == 0 ? print_prompt(&chat, argv + 3, arena, error)
                                                  : print_renderings(&chat, argv[3], arena, error));
    rq_chat_close(&chat);
    return ok;
}

static bool print_start(const rq_tokenizer *tokenizer, bool marks, char **words, rq_arena *arena,
                        rq_error *error) {
    bool *is_prompt = NULL;
    const rq_reading text = {words[1], &(rq_side_source){.path = words[0]}, tokenizer,
                             .max_tokens = strtoull(words[2], NULL, 10),
                             .is_prompt = marks ? &is_prompt : NULL};
    rq_tokens tokens;
    const bool ok = rq_read_tokens(&text, arena, &tokens, &(uint64_t){0}, error);
    for (size_t i = 0; ok && is_prompt && i < tokens.count; i++)
        if (is_prompt[i])
            tokens.ids[i] = -1;
    if (ok)
        print_tokens(tokens);
    return ok;
}

static bool print_counts(const rq_side_source *files, rq_error *error) {
    rq_token_counts counts;
    return rq_tokenizer_check(files, &counts, error) &&
           printf("[%" PRIu64 ",%" PRIu64 "]\n", counts.own, counts.added) > 0;
}

static bool run(const rq_tokenizer *tokenizer, char **argv, rq_arena *arena, rq_error *error) {
    if (strcmp(argv[1], "chat") == 0 || strcmp(argv[1], "render") == 0)
        return use_chat(tokenizer, argv, arena, error);
    if (strcmp(argv[1], "read") == 0 || strcmp(argv[1], "replies") == 0)
        return print_start(tokenizer, strcmp(argv[1], "replies") == 0, argv + 2, arena, error);
    if (strcmp(argv[1], "decode") == 0)
        return print_text(tokenizer, argv + 3);
    if (strcmp(argv[1], "vocabulary") == 0)
        return print_vocabulary(tokenizer, strtol(argv[3], NULL, 10));
    return print_ids(tokenizer, argv[3], strcmp(argv[1], "encode") == 0, arena, error);
}

int main(int argc, char **argv) {
    if (argc < 3)
        return RQ_BAD_USAGE;
    rq_error error = {0};
    rq_arena arena = {0};
    const rq_side_source files = {.path = argv[2]};
    rq_tokenizer *tokenizer = NULL;
    const bool ok = strcmp(argv[1], "check") == 0
                        ? print_counts(&files, &error)
                        : (tokenizer = rq_tokenizer_open(&files, &error)) &&
                              run(tokenizer, argv, &arena, &error);
    rq_tokenizer_close(tokenizer);
    rq_arena_free(&arena);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return ok ? RQ_OK : (int)error.status;
}
