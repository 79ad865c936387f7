/* Tensors that transformers has whole, and llama.cpp in two parts, each with a type of its own.
 *
 * A checkpoint has them whole, whatever its format. Whoever writes a GGUF, or runs one, parts them
 * again, so that every stored tensor has one that is its own. */
#pragma once

#include "formats/gguf/model.h"

/* For the reader. The logical tensors are sorted before and after. */
bool rq_gguf_join_parts(rq_checkpoint *checkpoint, rq_gguf_model *model, rq_error *error);

/* Parts the tensors that a GGUF has in parts: the checkpoint's own file where it is one, and
 * otherwise the one that llama.cpp's converter would write. `arena` must outlive it. */
bool rq_gguf_part(rq_checkpoint *checkpoint, rq_arena *arena, rq_error *error);

/* Whether it is a GGUF whose reader has joined any. */
bool rq_gguf_has_parts(const rq_checkpoint *checkpoint);

/* Gives the places of the parts that take a whole's inputs, and how many there are. */
size_t rq_gguf_parts_of(const rq_family *family, rq_address whole, rq_address parts[2]);

/* The reverse. It has no module where this is no such part. */
rq_address rq_gguf_whole_of(const rq_family *family, rq_address part);
