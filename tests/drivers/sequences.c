/* Usage: sequences MODEL DEVICE FOLDER [STEP LENGTH SEED TOKENS]...
 *
 * Continues several prompts in shared batches. Each joins at its step, and is greedy where its seed
 * is 0. A line of JSON gives each one's reply and the steps of its first and last token, and
 * FOLDER/N gets the logits of all its positions as f32. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/engine.h"

enum { MAX_SEQUENCES = 8, MAX_PROMPT = 1024, WORDS = 4 };

typedef struct text {
    rq_request request;
    int32_t prompt[MAX_PROMPT];
    size_t start, first, last; /* steps */
} text;

static text texts[MAX_SEQUENCES];
static rq_sequence *sequences[MAX_SEQUENCES];

static void save_logits(void *file, const float *logits, size_t count) {
    fwrite(logits, sizeof *logits, count, file);
}

static bool read_text(text *self, char **words, const char *path, rq_error *error) {
    const uint64_t seed = strtoull(words[2], NULL, 10);
    self->start = strtoull(words[0], NULL, 10);
    self->request = (rq_request){
        .prompt = {self->prompt, 0},
        .max_tokens = strtoull(words[1], NULL, 10),
        .sampling = {seed ? 0.9f : 0, .top_k = 40, .top_p = 1,
                     .repetition_penalty = seed ? 1.25f : 1},
        .seed = seed,
        .logit_rows = SIZE_MAX,
        .on_logits = save_logits,
        .context = fopen(path, "wb"),
    };
    for (char *at = words[3]; *at && self->request.prompt.count < MAX_PROMPT; at += *at == ',')
        self->prompt[self->request.prompt.count++] = (int32_t)strtol(at, &at, 10);
    return self->request.context || rq_fail_errno(error, path, "open");
}

static bool advance(size_t count, size_t step, bool *is_done, rq_error *error) {
    size_t before[MAX_SEQUENCES];
    for (size_t i = 0; i < count; i++) {
        if (texts[i].start == step && !rq_sequence_start(sequences[i], &texts[i].request, error))
            return false;
        before[i] = rq_sequence_reply(sequences[i]).count;
    }
    if (!rq_sequences_step(sequences, count, error))
        return false;
    *is_done = true;
    for (size_t i = 0; i < count; i++) {
        if (rq_sequence_reply(sequences[i]).count > before[i])
            *(before[i] ? &texts[i].last : &texts[i].first) = step;
        *is_done &= step >= texts[i].start && sequences[i]->end != RQ_NOT_ENDED;
    }
    return true;
}

static bool run(rq_model *model, const char *folder, char **words, size_t count, rq_error *error) {
    for (size_t i = 0; i < count; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%zu", folder, i);
        if (!read_text(&texts[i], words + WORDS * i, path, error) ||
            !(sequences[i] = rq_sequence_open(model, error)))
            return false;
    }
    bool is_done = false;
    for (size_t step = 0; !is_done; step++)
        if (!advance(count, step, &is_done, error))
            return false;
    for (size_t i = 0; i < count; i++) {
        const rq_tokens reply = rq_sequence_reply(sequences[i]);
        printf("{\"steps\":[%zu,%zu],\"tokens\":[", texts[i].first, texts[i].last);
        for (size_t t = 0; t < reply.count; t++)
            printf("%s%d", t ? "," : "", reply.ids[t]);
        puts("]}");
    }
    return true;
}

int main(int argc, char **argv) {
    const size_t count = (size_t)argc / WORDS - 1;
    if (argc % WORDS || count > MAX_SEQUENCES)
        return RQ_BAD_USAGE;
    static rq_engine engine;
    static const rq_observer observer;
    rq_error error;
    rq_checkpoint *checkpoint = rq_checkpoint_open(argv[1], &error);
    const bool ok = checkpoint &&
                    rq_engine_open(&engine, checkpoint, &(rq_load_choices){0}, &error) &&
                    rq_engine_load(&engine, argv[2], &observer, &error) &&
                    run(engine.model, argv[3], argv + WORDS, count, &error);
    for (size_t i = 0; i < count; i++) {
        rq_sequence_close(sequences[i]);
        if (texts[i].request.context)
            fclose(texts[i].request.context);
    }
    rq_engine_close(&engine);
    rq_checkpoint_close(checkpoint);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return ok ? RQ_OK : (int)error.status;
}
