/* Reads compressed parts. Each is a run of independent zlib streams, so a few rows cost only the
 * chunks that hold them. docs/format.md specifies the layout. */
#pragma once

#include "formats/hf/safetensors.h"
#include "formats/tensor.h"

#define RQ_ENDS_SUFFIX ".ends"

enum { RQ_CHUNK_BYTES = 1 << 20 };

/* The chunks that were inflated last, since a band is a fraction of one. Threads may share it. */
typedef struct rq_chunk_cache rq_chunk_cache;

rq_chunk_cache *rq_chunk_cache_make(rq_arena *arena, rq_error *error);

/* Finds the parts of a tensor, which has its name, shape and encoding, and gives it a reader. */
bool rq_chunks_attach(rq_tensor *tensor, const rq_safetensors *header, const rq_file *file,
                      rq_chunk_cache *cache, rq_arena *arena, rq_error *error);
