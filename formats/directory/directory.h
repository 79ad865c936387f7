/* The reader of our own converted directory. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/directory/manifest.h"
#include "formats/hf/safetensors.h"

/* Whether a converted directory keeps its tensors under such a name, and so no side file. */
bool rq_is_weights_name(const char *name);

/* Sets `*directory` to the converted directory that `path` is, or is a part of; else to NULL. */
bool rq_directory_locate(const char *path, rq_arena *arena, const char **directory,
                         rq_error *error);

/* Fails, and sets `*name`, at a file that would change the model and is not in the manifest. */
bool rq_directory_check_listing(const char *directory, const rq_manifest *manifest,
                                const char **name, rq_arena *arena, rq_error *error);

/* Refuses a manifest that its files' headers disagree with. Hashes are checked as tensors are
 * streamed, or by rq_verify_files. */
bool rq_directory_read(rq_checkpoint *checkpoint, const char *directory, rq_error *error);

/* Adds to an empty checkpoint the tensors of some of a directory's files, and sorts them. Those of
 * `manifest` must be sorted by file, and outlive the checkpoint. */
bool rq_directory_read_listed(rq_checkpoint *checkpoint, const char *directory,
                              const rq_manifest *manifest, rq_error *error);

/* Finds the parts of a tensor that has its name, shape and encoding. The caller puts the file's
 * path before an error. */
bool rq_locate_parts(rq_tensor *tensor, const rq_safetensors *header, const rq_file *file,
                     rq_error *error);
