#include "formats/tied.h"

#include "model/family.h"

bool rq_find_second_head(const rq_checkpoint *checkpoint, rq_second_head *head, rq_error *error) {
    const rq_tensor *embedding = rq_checkpoint_find_weight(checkpoint, RQ_TOKEN_TABLE);
    *head = (rq_second_head){0};
    if (embedding && rq_config_ties_embeddings(checkpoint->config))
        head->tensor = rq_checkpoint_find_weight(checkpoint, RQ_HEAD);
    return !head->tensor || rq_tensors_identical(embedding, head->tensor, &head->repeats, error);
}
