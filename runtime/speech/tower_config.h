/* The tower's part of a config. */
#pragma once

#include "runtime/speech/tower.h"

#define RQ_TOWER_CONFIG "audio_decoder_config"

/* Fills in the architecture, the tokens and the sizes, once the tower has its backbone. */
bool rq_tower_read_config(rq_tower *tower, const cJSON *config, rq_error *error);
