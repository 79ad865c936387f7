/* The command that repeats a verification, however that was called for. */
#pragma once

#include "verify/job.h"

/* Adds its words to a list. */
void rq_command_to_json(rq_json_builder *json, cJSON *words, const rq_verify_job *job);
