/* Usage: runner MODEL [ROLE CONTENT]...
 *
 * Answers a conversation through the public interface, with up to 20 greedy tokens. A first try is
 * cancelled, and the third finds the prompt in the cache; the last two answers are printed as ids.
 */
#include <stdio.h>
#include <string.h>

#include <requant.h>

static bool cancel(void *context, rq_event event, const char *text, uint64_t done, uint64_t total) {
    (void)context, (void)event, (void)text;
    return done < total;
}

static bool is_cancelled(rq_runner *runner, const int32_t *ids, size_t count, rq_error *error) {
    int32_t token;
    return !rq_runner_start(runner, ids, count, NULL, cancel, NULL, error) &&
           error->status == RQ_CANCELLED && !rq_runner_next(runner, &token, error);
}

static bool answer(rq_runner *runner, const int32_t *ids, size_t count, rq_error *error) {
    const char *const greedy[] = {"temperature=0", NULL};
    bool ok = rq_runner_start(runner, ids, count, greedy, NULL, NULL, error);
    int32_t token;
    for (int i = 0; ok && i < 20 && (ok = rq_runner_next(runner, &token, error)) && token >= 0; i++)
        printf("%d ", token);
    printf("\n");
    return ok;
}

int main(int argc, char **argv) {
    if (argc < 2)
        return RQ_BAD_USAGE;
    const char *const options[] = {"device=cpu", NULL};
    rq_error error = {RQ_CHECK_FAILED, "it was not cancelled"};
    rq_checkpoint *checkpoint = rq_checkpoint_open(argv[1], &error);
    rq_runner *runner = checkpoint ? rq_runner_open(checkpoint, options, NULL, NULL, &error) : NULL;
    char *text = runner ? rq_runner_chat_prompt(runner, (const char **)argv + 2, &error) : NULL;
    size_t count;
    int32_t *ids =
        text ? rq_runner_tokenize(runner, text, strlen(text), false, &count, &error) : NULL;
    const bool ok = ids && is_cancelled(runner, ids, count, &error) &&
                    answer(runner, ids, count, &error) && answer(runner, ids, count, &error);
    rq_free(ids);
    rq_free(text);
    rq_runner_close(runner);
    rq_checkpoint_close(checkpoint);
    if (ok)
        return RQ_OK;
    fprintf(stderr, "%s\n", error.message);
    return error.status;
}
