#include "tools/answer.h"

#include "tools/terminal.h"

static void show_text(cli_answer *answer, bool last) {
    if (fflush(answer->stream) == 0 && !answer->is_silent)
        answer->shown += cli_text(answer->text + answer->shown, answer->size - answer->shown, last);
}

static void show_token(void *self, int32_t token) {
    cli_answer *answer = self;
    size_t size;
    if (answer->tokenizer) {
        const char *bytes = (answer->starts_text ? rq_first_token_bytes
                                                 : rq_token_bytes)(answer->tokenizer, token, &size);
        answer->starts_text = false;
        fwrite(bytes, 1, size, answer->stream);
    } else {
        fprintf(answer->stream, answer->size ? ",%d" : "%d", token);
    }
    show_text(answer, false);
}

bool cli_answer_generate(cli_answer *answer, rq_sequence *sequence, const rq_request *request,
                         rq_error *error) {
    if (!(answer->stream = open_memstream(&answer->text, &answer->size)))
        return rq_fail_memory(error);
    const rq_listener listener = {show_token, answer->is_stopped, answer};
    const bool ok = rq_generate(sequence, request, &listener, &answer->rates, error);
    show_text(answer, true);
    if (answer->shown)
        cli_text("\n", 1, true);
    if (fclose(answer->stream) != 0 || !answer->text)
        return rq_fail_memory(error);
    for (size_t i = 0; i < answer->size; i++)
        if (!answer->text[i])
            answer->text[i] = '?'; /* it would end the string */
    rq_utf8_scrub(answer->text);
    return ok;
}
