#include "formats/tied.h"

#include "formats/names.h"
#include "model/config.h"

bool rq_find_second_head(const rq_checkpoint *checkpoint, rq_second_head *head, rq_error *error) {
    const rq_tensor *embedding = rq_checkpoint_find_logical(checkpoint, RQ_EMBEDDING_NAME);
    *head = (rq_second_head){0};
    if (embedding && rq_config_ties_embeddings(checkpoint->config))
        head->tensor = rq_checkpoint_find_logical(checkpoint, RQ_HEAD_NAME);
    return !head->tensor || rq_tensors_identical(embedding, head->tensor, &head->repeats, error);
}
