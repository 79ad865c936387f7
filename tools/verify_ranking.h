/* Prints how several models rank on a text. */
#pragma once

#include "verify/ranking.h"

void cli_print_places(const rq_ranking *ranking);
