/* How a GGUF differs from its record, and whether a program or an accident can have done it.
 *
 * llama-quantize, llama-gguf-split and gguf-py's editors copy the record along. What they leave is
 * added, removed, moved, resized or encoded anew, and no changed byte does any of that. */
#pragma once

#include "formats/gguf/digests.h"
#include "verify/report.h"

/* A lone value that was changed in its place fails this check. gguf-set-metadata does just that. */
#define RQ_EDIT_OR_DAMAGE "metadata"

/* Records damage as failures, and sets the report's `changes` unless the headers are the same. */
bool rq_judge_changes(rq_report *report, const rq_gguf_digests *recorded,
                      const rq_gguf_digests *found, rq_error *error);
