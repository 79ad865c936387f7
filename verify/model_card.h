/* A README for the Hub, of a GGUF that requant wrote and has just measured. */
#pragma once

#include "verify/report.h"

/* Before the work: refuses a path that cannot be written, or without `force` that exists. */
bool rq_model_card_check_path(const char *path, bool force, rq_error *error);
/* Once its hashes are checked: refuses a model whose record does not describe it. */
bool rq_model_card_check_model(const rq_candidate *model, rq_error *error);

/* The model's predictions have been measured against this source. */
bool rq_write_model_card(const char *path, bool force, const rq_candidate *model,
                         const rq_checkpoint *source, rq_error *error);
