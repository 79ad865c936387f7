/* The end of the pass: logits, and the tokens that are chosen from them. */
#include <algorithm>

#include "runtime/cuda/linear.h"

namespace rq {

choice send_choice(rq_device &device, const rq_segment &segment, int row) {
    choice sent = {segment.sampling, segment.draw};
    if (segment.sampling.seen) {
        const size_t bytes = rq_gpu_seen_bytes(device.architecture->candidates);
        uint32_t *seen = device.work.seen + row * bytes / sizeof *seen;
        device.gpu.copy(seen, segment.sampling.seen, bytes);
        sent.sampling.seen = seen;
    }
    return sent;
}

static void cap_logits(rq_device &device, const rq_matrix &head, int rows) {
    if (const float cap = device.architecture->logit_cap; cap != 0)
        apply_cap(device.gpu, device.work.logits, cap, rows, head.rows);
}

static void find_token_logits(rq_device &device, rq_norm norm, const rq_matrix &head, int token) {
    project_token(device, "head", device.work.stream + token * padded(head.cols), norm,
                  matvec_job::store, {{{&head, nullptr}, device.work.logits}});
    cap_logits(device, head, 1);
}

/* From rows of `narrow`. */
static void find_logits(rq_device &device, const rq_matrix &head, int first, int rows) {
    device.gemm.multiply(device.gpu, head, device.work.narrow + first * padded(head.cols), rows,
                         device.work.logits, false);
    cap_logits(device, head, rows);
}

static void send_all_logits(rq_device &device, const rq_matrix &head) {
    const size_t pitch = padded(head.rows) * sizeof(float), row_bytes = head.rows * sizeof(float);
    const int count = token_count(device);
    for (int first = 0; first < count; first += RQ_GPU_LOGIT_ROWS) {
        const int rows = std::min<int>(count - first, RQ_GPU_LOGIT_ROWS);
        find_logits(device, head, first, rows);
        device.gpu.copy_rows(device.batch->logits + size_t(first) * head.rows, row_bytes,
                             device.work.logits, pitch, row_bytes, rows);
    }
}

/* Samples after the `count` tokens of the batch that `last_tokens` numbers. Their choices and their
 * results are in pinned memory from `first` on. */
static void sample_after(rq_device &device, rq_norm norm, const rq_matrix &head,
                         const int *last_tokens, int first, int count) {
    const activations &work = device.work;
    gpu &gpu = device.gpu;
    if (count == 1) {
        find_token_logits(device, norm, head, last_tokens[0]);
    } else {
        for (int row = 0; row < count; row++)
            normalize(gpu, work.stream + last_tokens[row] * padded(head.cols), norm,
                      device.architecture->norm_epsilon, 1, head.cols,
                      {nullptr, work.narrow + row * padded(head.cols)});
        find_logits(device, head, 0, count);
    }
    gpu.copy(work.choices, device.pinned->choices + first, count * sizeof(choice));
    sample(gpu, {work.logits, head.rows, work.choices, work.next, work.meetings}, count);
    gpu.copy(device.pinned->next + first, work.next, count * sizeof(int32_t));
}

static void sample_segments(rq_device &device, rq_norm norm, const rq_matrix &head) {
    const rq_batch &batch = *device.batch;
    int last_tokens[RQ_GPU_LOGIT_ROWS], done = 0, waiting = 0, end = 0;
    for (size_t s = 0; s < batch.segment_count; s++) {
        const rq_segment &segment = batch.segments[s];
        end += int(segment.count);
        if (segment.next) {
            device.pinned->choices[done + waiting] = send_choice(device, segment, waiting);
            last_tokens[waiting++] = end - 1;
        }
        if (waiting == RQ_GPU_LOGIT_ROWS || (waiting && s + 1 == batch.segment_count)) {
            sample_after(device, norm, head, last_tokens, done, waiting);
            done += waiting;
            waiting = 0;
        }
    }
    device.sampled = true;
}

void predict(rq_device *device, const rq_norm *norm, const rq_matrix *head) {
    if (!device->batch) {
        find_token_logits(*device, *norm, *head, 0);
        const activations &work = device->work;
        sample(device->gpu,
               {work.logits, head->rows, &device->state->lone, work.next, work.meetings}, 1);
        return;
    }
    if (device->batch->logits && begin_block(*device, *norm, {{{head}}}))
        send_all_logits(*device, *head);
    if (!device->ended)
        sample_segments(*device, *norm, *head);
}

} // namespace rq
