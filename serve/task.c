#include "serve/task.h"

#include "base/parallel.h"

bool rq_task_allocate(rq_text_task *task, rq_arena *arena, rq_error *error) {
    const rq_request *request = &task->request;
    if (!(task->reply = rq_arena_alloc(arena, request->max_tokens, sizeof *task->reply, error)))
        return false;
    if (!task->first_scored)
        return true;
    const size_t rows = request->prompt.count + request->max_tokens - task->first_scored;
    task->scores =
        rq_arena_alloc(arena, rows * (1 + task->alternatives), sizeof *task->scores, error);
    return task->scores;
}

int32_t rq_task_token(const rq_text_task *task, size_t place) {
    const rq_tokens prompt = task->request.prompt;
    return place < prompt.count ? prompt.ids[place] : task->reply[place - prompt.count];
}

const rq_scored_token *rq_task_scores(const rq_text_task *task, size_t place) {
    if (!task->scores || place < task->first_scored)
        return NULL;
    return task->scores + (place - task->first_scored) * (1 + task->alternatives);
}

/* Of tokens that tie, the one with the lower id comes first, as in greedy sampling. */
static void find_likeliest(const float *logits, size_t vocabulary, rq_scored_token *best,
                           size_t count) {
    for (size_t i = 0; i < count; i++)
        best[i] = (rq_scored_token){-1, -INFINITY};
    for (size_t id = 0; count && id < vocabulary; id++) {
        size_t rank = count;
        for (; rank && logits[id] > best[rank - 1].logprob; rank--)
            if (rank < count)
                best[rank] = best[rank - 1];
        if (rank < count)
            best[rank] = (rq_scored_token){(int32_t)id, logits[id]};
    }
}

static double log_sum_exp(const float *logits, size_t count) {
    float largest = -INFINITY;
    for (size_t i = 0; i < count; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += expf(logits[i] - largest);
    return largest + log(sum);
}

struct scoring {
    const rq_text_task *task;
    const float *logits;
};

static void score_row(void *context, size_t row) {
    const struct scoring *work = context;
    const rq_text_task *task = work->task;
    const rq_sequence *sequence = task->sequence;
    const size_t vocabulary = sequence->model->architecture.vocabulary;
    const size_t place = task->first_scored + task->scored + row;
    const float *logits = work->logits + row * vocabulary;
    const int32_t id =
        place < sequence->tokens.count ? sequence->tokens.ids[place] : sequence->choice;

    rq_scored_token *scores = task->scores + (task->scored + row) * (1 + task->alternatives);
    scores[0] = (rq_scored_token){id, logits[id]};
    find_likeliest(logits, vocabulary, scores + 1, task->alternatives);
    const double total = log_sum_exp(logits, vocabulary);
    for (size_t i = 0; i <= task->alternatives; i++)
        scores[i].logprob = (float)(scores[i].logprob - total);
}

static void score(void *context, const float *logits, size_t count) {
    rq_text_task *task = context;
    const size_t rows = count / task->sequence->model->architecture.vocabulary;
    rq_parallel_each(rows, score_row, &(struct scoring){task, logits});
    task->scored += rows;
}

bool rq_task_start(rq_text_task *task, rq_sequence *sequence, rq_error *error) {
    rq_request request = task->request;
    if (task->scores) { /* a token is scored by the logits of the place before it */
        request.skipped_rows = task->first_scored - 1;
        request.logit_rows = request.prompt.count + request.max_tokens - 1;
        request.on_logits = score;
        request.context = task;
    }
    task->sequence = sequence;
    const bool ok = rq_sequence_start(sequence, &request, error);
    task->reused = sequence->reused;
    return ok;
}

void rq_task_collect(rq_text_task *task) {
    const rq_sequence *sequence = task->sequence;
    if (rq_sequence_reply(sequence).count > task->count || sequence->end == RQ_ENDED_BY_TOKEN) {
        task->reply[task->count] = sequence->choice;
        task->count++;
    }
    task->end = sequence->end;
}
