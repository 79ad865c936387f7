/* Usage: corpus MODEL WINDOW MAX_TOKENS TEXT...
 *
 * Prints the tokens that calibration would take. The TEXT "self" is the model's own. */
#include <stdio.h>
#include <string.h>

#include "convert/evidence/texts.h"

int main(int argc, char **argv) {
    if (argc < 5)
        return RQ_BAD_USAGE;
    rq_error error = {0};
    rq_arena arena = {0};
    rq_texts texts = {.context = strtoul(argv[2], NULL, 10),
                      .max_tokens = strtoul(argv[3], NULL, 10)};
    texts.model_writes = strcmp(argv[argc - 1], "self") == 0;
    texts.paths = (rq_names){(const char **)argv + 4, (size_t)(argc - 4 - texts.model_writes)};
    rq_checkpoint *source = rq_checkpoint_open(argv[1], &error);
    const rq_text_use use = {source, .destination = argv[1]};
    const bool ok = source && rq_texts_gather(&texts, &use, NULL, &arena, &error);
    for (size_t i = 0; ok && i < texts.corpus.tokens.count; i++)
        printf("%d ", texts.corpus.tokens.ids[i]);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    rq_checkpoint_close(source);
    rq_arena_free(&arena);
    return ok ? 0 : (int)error.status;
}
