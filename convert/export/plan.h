/* What an export will write. A target lays it out, without reading a matrix; stream.c writes it.
 *
 * A band is first put in one of our own encodings, by the converter's transcoder, which carries
 * codes over and measures what changed. A packer then only rearranges its bits. */
#pragma once

#include "convert/export/arrangement.h"
#include "convert/export/export.h"
#include "formats/hf/safetensors.h"
#include "formats/side_files/carried_plan.h"

typedef struct rq_export_file {
    const char *name;
    const void *head; /* the bytes that it starts with */
    size_t head_bytes;
    uint64_t bytes;
    const rq_side_file *copy_of; /* NULL, or the side file that it is, for rq_side_copy */
    bool is_shard;
} rq_export_file;

enum { RQ_MAX_PIECES = 5 };

/* One of the arrays that hold a tensor. */
typedef struct rq_piece {
    rq_entry entry;
    size_t file;
    size_t rows_shared;   /* 0, or how many rows of weights a packer puts in one of its rows */
    const void *constant; /* NULL, or all its bytes */
    enum { RQ_FROM_WEIGHTS, RQ_INPUT_SCALE, RQ_CACHE_SCALE } origin; /* the last two: one number */
} rq_piece;

typedef struct rq_item rq_item;

/* Writes a row's share of each piece, which starts as zeros if rows share it. Codes are a byte
 * each, and below the item's `levels`. False where a number is too large for f16. */
typedef bool rq_packer(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                       uint8_t *const *shares);

/* The reverse, for all but the codes. */
typedef void rq_unpacker(const rq_item *item, const rq_band *band, size_t row,
                         uint8_t *const *shares);

struct rq_item {
    rq_tensor tensor; /* a view of the source's, with the target's name and order */
    rq_outcome *outcome;
    rq_outcome *partner; /* NULL, or the other half of a fused tensor */
    rq_encoding encoding;
    rq_piece pieces[RQ_MAX_PIECES];
    int piece_count;
    bool tiled;       /* see tiles.h */
    bool is_fallback; /* floats, where a target that has codes has none that suit */

    /* Without a packer, the first pieces are the encoding's own parts. */
    rq_packer *pack;
    rq_unpacker *unpack; /* NULL unless a conversion may have to read it back */
    int copied_parts;    /* so many of them are even with one, which then gets no codes */
    bool has_stream;     /* the first piece is the codes as bits, which are not the packer's job */
    unsigned levels;     /* int8's codes are centred among them */
    unsigned group;      /* of the pieces, whose scales may repeat those of the encoding */
    unsigned type;       /* GGUF's */
    size_t heads;        /* 0, or the matrices that a GGUF lists its rows as */
    const uint32_t *columns; /* NULL, or where each comes from; they move in whole GGUF blocks */

    /* For a conversion, which may give it another encoding. */
    rq_arrangement arrangement;
    bool is_one_expert; /* the items of the stack's other matrices follow it */
    bool may_quantize;
    bool has_gguf_columns; /* in the order of an importance matrix's */
    bool is_rescaled;      /* its sources' values are its own times another tensor */
};

typedef struct rq_export_plan {
    const rq_checkpoint *source;
    rq_carried carried;   /* read side files through its `source`, if their text is to be written */
    rq_encoding floats;   /* from --dtype; its codec is NULL without that */
    uint64_t shard_bytes; /* zero leaves it to the target */
    bool is_exact;        /* codes that do not carry become floats, and are not rounded again */
    const rq_observer *observer;
    rq_arena *arena;

    /* A conversion to safetensors sets these. The first is by the source's tensors. */
    const rq_encoding *encodings;
    bool rounds_inputs, rounds_cache; /* compressed-tensors: to NVFP4, and to FP8 */

    rq_outcome *outcomes; /* by the source's tensors */
    rq_item *items;
    size_t item_count;
    const size_t
        *holders; /* a conversion's, by the source's tensors: the first item that holds it */
    rq_export_file *files;
    size_t file_count;
    struct rq_gguf_metadata *gguf; /* NULL for other targets */
} rq_export_plan;

typedef bool rq_layout_step(rq_export_plan *plan, rq_error *error);
rq_layout_step rq_lay_out_gguf, rq_lay_out_hf, rq_lay_out_mlx, rq_lay_out_compressed,
    rq_lay_out_packed, rq_lay_out_tiles;

/* Has a target lay out a plan that has its source, settings, observer and arena. */
bool rq_export_lay_out(rq_export_plan *plan, rq_layout_step *target, rq_error *error);

/* Of all its files. */
uint64_t rq_export_bytes(const rq_export_plan *plan);

/* What one of the source's own tensors is converted to, or else what it has. */
static inline rq_encoding rq_export_encoding(const rq_export_plan *plan, const rq_tensor *tensor) {
    return plan->encodings ? plan->encodings[tensor - plan->source->tensors] : tensor->encoding;
}

static inline bool rq_export_has_codes(const rq_export_plan *plan, const rq_tensor *tensor) {
    return plan->encodings ? rq_export_encoding(plan, tensor).codec != &rq_plain
                           : rq_tensor_is_quantized(tensor);
}

/* For one of the source's own tensors. */
rq_item rq_item_of(const rq_export_plan *plan, const rq_tensor *tensor);

/* Adds a piece, named `stem` and then `suffix`. */
bool rq_add_piece(const rq_export_plan *plan, rq_item *item, const char *stem, const char *suffix,
                  rq_dtype dtype, rq_shape shape, rq_error *error);

/* Stores the item as an encoding's own parts. */
bool rq_store_as(const rq_export_plan *plan, rq_item *item, rq_encoding encoding, rq_error *error);

/* Adds a finished item. A NULL `form` stands for its encoding's name. */
bool rq_export_add_item(rq_export_plan *plan, const rq_item *item, const char *form,
                        rq_error *error);

/* The result lasts until the next file is added. */
rq_export_file *rq_export_add_file(rq_export_plan *plan, const char *name, const void *head,
                                   size_t head_bytes, rq_error *error);

/* Frees the document either way. */
bool rq_export_add_json(rq_export_plan *plan, const char *name, rq_json_builder *json,
                        rq_error *error);

/* Copies the side files, but for those that describe the source's weights, as its config does. */
bool rq_export_add_side_files(rq_export_plan *plan, rq_error *error);

/* The floats that were asked for, else the tensor's own, else `otherwise`. Integers and masks
 * always stay as they are. The tensor is one of the source's own. */
rq_encoding rq_floats_for(const rq_export_plan *plan, const rq_tensor *tensor, rq_dtype otherwise);

bool rq_export_add_floats(rq_export_plan *plan, rq_item *item, rq_dtype otherwise, rq_error *error);

/* Refuses two pieces of one name. */
bool rq_check_names(const rq_export_plan *plan, rq_error *error);

/* Refuses a GGUF whose architecture we have no other names for. */
bool rq_refuse_gguf_names(const rq_export_plan *plan, rq_error *error);

/* For targets that take only the tensors that run: they would make a classifier a language model.
 */
bool rq_refuse_classifier(const rq_export_plan *plan, rq_error *error);

/* Settles the outcomes of the tensors that the config will stand for: a head that repeats the
 * embedding, and a GGUF's rope divisors. */
bool rq_skip_implied(const rq_export_plan *plan, rq_error *error);
