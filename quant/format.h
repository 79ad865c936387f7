/* What each format that a conversion writes can hold. */
#pragma once

#include "quant/traits.h"

typedef enum rq_format {
    RQ_DIRECTORY_FORMAT,
    RQ_GGUF_FORMAT,
    RQ_COMPRESSED_FORMAT, /* compressed-tensors */
    RQ_MLX_FORMAT,
} rq_format;

/* Those two, which are a Hugging Face directory with codes in its safetensors. */
static inline bool rq_format_is_folder(rq_format format) {
    return format == RQ_COMPRESSED_FORMAT || format == RQ_MLX_FORMAT;
}

/* For a message: "a GGUF". */
const char *rq_format_noun(rq_format format);

/* Whether it stores a writable encoding's very codes and scales. */
bool rq_format_holds(rq_format format, rq_encoding encoding);

/* What an encoding stands for in a format: compressed-tensors has no offsets, and MLX's have too
 * few digits for a zero point. It is the encoding itself if the format has none of the same bits
 * and group. */
rq_encoding rq_counterpart(rq_format format, rq_encoding encoding);

/* Engines have no ragged groups. */
bool rq_format_takes_width(rq_format format, rq_encoding encoding, size_t width);

/* The encoding with the largest group, up to its own, that the format takes at this width. The
 * codec is NULL if there is none. */
rq_encoding rq_narrowed(rq_format format, rq_encoding encoding, size_t width);

uint64_t rq_bytes_in(rq_format format, rq_encoding encoding, const rq_shape *shape);

/* A GGUF offers all that it holds, up to 16 bits. The others have so many encodings that each row
 * offers some. */
rq_candidates rq_candidates_in(rq_format format, rq_purpose purpose);

/* The smallest of a format's candidates that takes the width, and has no fewer bits than `wanted`
 * if any has. */
rq_encoding rq_substitute(rq_encoding wanted, rq_format format, size_t width);
