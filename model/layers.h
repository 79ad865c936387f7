/* The parts of a config that say which kind each layer is, and give those kinds' sizes. */
#pragma once

#include "model/architecture.h"

bool rq_read_mixtures(rq_architecture *architecture, const cJSON *config, bool hybrid,
                      rq_error *error);
bool rq_read_delta_nets(rq_architecture *architecture, const cJSON *config, rq_error *error);
