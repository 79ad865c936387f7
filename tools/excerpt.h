/* requant-inspect --tensor: a part of a tensor, streamed into statistics and a .npy file. */
#pragma once

#include "formats/checkpoint.h"
#include "tools/cli.h"

#define CLI_ALL_EXPERTS UINT64_MAX

typedef struct cli_excerpt {
    const char *tensor, *rows, *tile, *dtype, *out; /* each may be NULL */
    uint64_t expert;
} cli_excerpt;

/* An option that was given and that means nothing without --tensor, or NULL. */
const char *cli_excerpt_flag(const cli_excerpt *excerpt);

bool cli_show_excerpt(cli *tool, const rq_checkpoint *checkpoint, const cli_excerpt *excerpt,
                      rq_error *error);
