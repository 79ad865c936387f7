/* Usage: fuzz --directory=DIR --file=NAME [--file=NAME]... [libFuzzer's arguments]
 *
 * Cuts each input at its first zero bytes into those files of a model, and then does to DIR what
 * the tools would. campaign.py says which files make up each target. */
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <string.h>

#include "formats/gguf/imatrix.h"
#include "runtime/model.h"
#include "text/chat/chat.h"
#include "text/tokenizer/check.h"
#include "verify/integrity.h"

enum { MAX_BANDS = 12, MAX_BAND_VALUES = 1 << 22, TOKENS_SPELT = 600 };

static const char *directory;
static rq_names files;
static rq_arena settings;

void require(bool condition, const char *what) {
    if (condition)
        return;
    fprintf(stderr, "fuzz: %s\n", what);
    abort();
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    rq_error error;
    for (int i = 1; i < *argc; i++) {
        const char *word = (*argv)[i];
        if (rq_starts_with(word, "--directory="))
            directory = strchr(word, '=') + 1;
        if (rq_starts_with(word, "--file="))
            require(rq_names_add(&files, &settings, strchr(word, '=') + 1, &error), "no memory");
    }
    require(directory && files.count, "give --directory=DIR and --file=NAME");
    return 0;
}

/* A mutation that moves the end of a safetensors header would seldom mend its length too. So a
 * header may come without one, and end at a zero byte. */
static void write_file(const char *name, const uint8_t *data, size_t size, rq_arena *arena) {
    const char *path = rq_path_join(arena, directory, name, &(rq_error){0});
    require(path, "no memory");
    remove(path);
    FILE *file = fopen(path, "wb");
    require(file, "cannot write to the directory");
    const uint8_t *zero = memchr(data, 0, size);
    if (rq_ends_with(name, ".safetensors") && zero && *data == '{') {
        const uint64_t length = (uint64_t)(zero - data);
        fwrite(&length, sizeof length, 1, file);
        fwrite(data, 1, length, file);
        data += length + 1;
        size -= length + 1;
    }
    fwrite(data, 1, size, file);
    require(fclose(file) == 0, "cannot write to the directory");
}

static void read_tensor(const rq_tensor *tensor, rq_error *error) {
    const rq_tiling tiling = rq_tiling_of(&tensor->shape, tensor->encoding, tensor->encoding);
    rq_scratch stored = {0}, values = {0};
    for (size_t i = 0; i < rq_min(tiling.count, MAX_BANDS); i++) {
        const rq_window window = rq_tiling_window(&tiling, tiling.count - 1 - i);
        const size_t count = window.rows * window.cols;
        rq_band band;
        if (count <= MAX_BAND_VALUES && rq_read_band(tensor, &window, &stored, &band, error) &&
            rq_scratch_reserve(&values, count * sizeof(float), error))
            rq_decode(&band, values.data, rq_isa_best());
    }
    rq_scratch_free(&stored);
    rq_scratch_free(&values);
}

static void use_tokenizer(const rq_side_source *sides, rq_arena *arena, rq_error *error) {
    static const char text[] =
        "It's  12345 o'clock\r\n\n<|im_end|><s> e\xcc\x81\xf0\x9f\x99\x82 the ";
    rq_tokenizer_check(sides, &(rq_token_counts){0}, error);
    rq_tokenizer *tokenizer = rq_tokenizer_open(sides, error);
    if (!tokenizer)
        return;
    rq_tokens tokens;
    rq_conversation conversation = {0};
    rq_string prompt;
    rq_tokenize(tokenizer, text, sizeof text - 1, true, arena, &tokens, error);
    rq_chat chat;
    if (rq_chat_open(&chat, sides, tokenizer, error) &&
        rq_conversation_add(&conversation, "user", text, error) &&
        rq_chat_render(&chat, &conversation, arena, &prompt, error))
        rq_tokenize_prompt(tokenizer, prompt.data, prompt.size, false, arena, &tokens, error);
    rq_conversation_free(&conversation);
    rq_chat_close(&chat);
    for (int32_t id = 0; id < TOKENS_SPELT; id++) {
        size_t size;
        const char *bytes = rq_token_bytes(tokenizer, id, &size);
        require(!size || !bytes[size], "a token does not end with a zero");
    }
    rq_tokenizer_close(tokenizer);
}

static void use_template(rq_arena *arena, rq_error *error) {
    const rq_side_source sides = {.path = directory};
    rq_side_file json;
    static rq_tokenizer *tokenizer; /* it is no part of the input */
    if (!tokenizer)
        tokenizer = rq_tokenizer_open(&sides, error);
    require(tokenizer && rq_side_read(&sides, files.names[1], SIZE_MAX, arena, &json, error),
            "the files do not open");
    rq_chat chat;
    rq_conversation conversation = {0};
    rq_string prompt;
    *error->message = '\0';
    if (rq_chat_open(&chat, &sides, tokenizer, error) &&
        rq_conversation_parse(&conversation, (rq_string){json.data, json.size}, json.path, error) &&
        rq_chat_render(&chat, &conversation, arena, &prompt, error))
        require(rq_check_utf8(prompt, "", error) && !prompt.data[prompt.size],
                "a prompt is not UTF-8 with a zero after it");
    else
        require(*error->message, "a refusal has no message");
    rq_conversation_free(&conversation);
    rq_chat_close(&chat);
}

static void use_checkpoint(rq_arena *arena, rq_error *error) {
    rq_require_intact(NULL, directory, NULL, error);
    *error->message = '\0';
    rq_checkpoint *checkpoint = rq_checkpoint_open(directory, error);
    require(checkpoint || *error->message, "a refusal has no message");
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        read_tensor(&checkpoint->tensors[i], error);
    rq_model_close(rq_model_open(checkpoint, 0, error));
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    rq_side_file file;
    for (size_t i = 0; i < checkpoint->side_files.count; i++)
        rq_side_read(&sides, checkpoint->side_files.names[i], SIZE_MAX, arena, &file, error);
    use_tokenizer(&sides, arena, error);
    rq_checkpoint_close(checkpoint);
}

static void use_imatrix(rq_arena *arena, rq_error *error) {
    const char *path = rq_path_join(arena, directory, files.names[0], error);
    rq_checkpoint *checkpoint = rq_checkpoint_open(directory, error);
    require(path && checkpoint, "the model does not open");
    rq_imatrix imatrix;
    if (rq_imatrix_open(&imatrix, path, arena, error) &&
        rq_imatrix_match(&imatrix, checkpoint, NULL, arena, error))
        for (size_t i = 0; i < imatrix.count; i++) {
            const rq_imatrix_entry *entry = &imatrix.entries[i];
            float *sums = rq_arena_alloc(arena, entry->cols, sizeof *sums, error);
            require(sums && rq_imatrix_read(&imatrix, entry, entry->values / entry->cols - 1, sums,
                                            error),
                    "an entry that was accepted cannot be read");
        }
    rq_checkpoint_close(checkpoint);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    rq_arena arena = {0};
    rq_error error;
    const uint8_t *end = data + size;
    for (size_t i = 0; i < files.count; i++) {
        const uint8_t *zero = i + 1 < files.count ? memchr(data, 0, (size_t)(end - data)) : NULL;
        write_file(files.names[i], data, (size_t)((zero ? zero : end) - data), &arena);
        data = zero ? zero + 1 : end;
    }
    if (rq_starts_with(files.names[0], "tokenizer"))
        use_tokenizer(&(rq_side_source){.path = directory}, &arena, &error);
    else if (rq_starts_with(files.names[0], "chat_template"))
        use_template(&arena, &error);
    else if (rq_starts_with(files.names[0], "imatrix"))
        use_imatrix(&arena, &error);
    else if (rq_starts_with(files.names[0], "request"))
        use_request(directory, &arena);
    else
        use_checkpoint(&arena, &error);
    rq_arena_free(&arena);
    return 0;
}
