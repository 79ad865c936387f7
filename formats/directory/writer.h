/* Writes one safetensors file of a converted directory, band by band, hashing as it goes. */
#pragma once

#include "formats/directory/manifest.h"
#include "formats/tiling.h"

typedef struct rq_writer rq_writer;

/* Creates or empties the file, and writes its header. Hashes will be stored in `tensors`. */
rq_writer *rq_writer_open(const char *path, rq_listed_tensor *tensors, size_t count, bool compress,
                          rq_error *error);

/* Each band is first put, on any thread and in any order, and then hashed, in the order of the
 * tensors and their rows. */
bool rq_writer_put(rq_writer *writer, size_t tensor, const rq_window *window, const rq_band *band,
                   rq_error *error);
bool rq_writer_hash(rq_writer *writer, size_t tensor, const rq_band *band, rq_error *error);

/* After the last band: compresses the file if that was asked for, and gives its size and hash. */
bool rq_writer_finish(rq_writer *writer, rq_listed_file *file, rq_error *error);

/* Sets the disk to work on the end of the file. */
void rq_writer_write_back(rq_writer *writer);
/* Waits until the file is on the disk. Writing has been under way since the first band. */
bool rq_writer_sync(rq_writer *writer, rq_error *error);

/* Takes NULL. */
void rq_writer_close(rq_writer *writer);
