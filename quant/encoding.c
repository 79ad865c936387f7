#include "quant/encoding.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "quant/trellis/trellis.h"

static rq_label bare_label(const rq_codec *codec) {
    rq_label label;
    snprintf(label.text, sizeof label.text, "%s%s", codec->name,
             codec->variant ? codec->variant : "");
    return label;
}

rq_label rq_encoding_label(rq_encoding encoding) {
    const rq_codec *codec = encoding.codec;
    rq_label label = {0};
    switch (codec->option_kind) {
    case RQ_NO_OPTION:
        return bare_label(codec);
    case RQ_DTYPE_OPTION:
        for (size_t i = 0; rq_dtype_name(encoding.option)[i]; i++)
            label.text[i] = (char)tolower(rq_dtype_name(encoding.option)[i]);
        return label;
    default:
        snprintf(label.text, sizeof label.text, "%s:%s%u%s", codec->name,
                 codec->option_kind == RQ_GROUP_OPTION ? "g" : "", encoding.option,
                 codec->variant ? codec->variant : "");
        return label;
    }
}

rq_label rq_encoding_short_label(rq_encoding encoding) {
    const rq_codec *codec = encoding.codec;
    return codec->option_kind != RQ_DTYPE_OPTION && encoding.option == codec->default_option
               ? bare_label(codec)
               : rq_encoding_label(encoding);
}

/* The one option that could give a codec this name. */
static bool find_option(const rq_codec *codec, const char *name, unsigned *option) {
    if (codec->option_kind == RQ_DTYPE_OPTION) {
        rq_dtype dtype;
        const bool found = rq_dtype_parse(name, &dtype) && !rq_dtype_is_code(dtype);
        *option = dtype;
        return found;
    }
    const char *digits = name + strcspn(name, ":");
    digits += strspn(digits, ":gG");
    if (!isdigit((unsigned char)*digits) || codec->option_kind == RQ_NO_OPTION) {
        *option = codec->default_option;
        return true;
    }
    const unsigned long number = strtoul(digits, NULL, 10);
    *option = (unsigned)number;
    if (codec->option_kind == RQ_MAGNITUDE_OPTION)
        return number >= 1 && number <= RQ_MAX_MAGNITUDE;
    return number >= RQ_MIN_GROUP && number <= RQ_MAX_GROUP && !(number & (number - 1));
}

static bool is_named(rq_encoding encoding, const char *name) {
    return strcasecmp(name, rq_encoding_label(encoding).text) == 0 ||
           strcasecmp(name, rq_encoding_short_label(encoding).text) == 0;
}

/* A manifest names an encoding for each tensor, so most rows are passed over at a glance. */
static bool may_be_named(const rq_codec *codec, const char *name) {
    return codec->option_kind == RQ_DTYPE_OPTION ||
           strncasecmp(name, codec->name, strlen(codec->name)) == 0;
}

bool rq_encoding_parse(const char *name, rq_encoding *encoding, rq_error *error) {
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        encoding->codec = *codec;
        if (may_be_named(*codec, name) && find_option(*codec, name, &encoding->option) &&
            is_named(*encoding, name))
            return true;
    }
    return rq_fail(error, "unknown encoding '%s' (known: %s)", name, rq_writable_names().text);
}

bool rq_encoding_is_real(rq_encoding encoding) {
    return encoding.codec != &rq_plain || rq_dtype_is_float(encoding.option);
}

bool rq_encoding_is_writable(rq_encoding encoding) {
    if (encoding.codec == &rq_plain)
        return encoding.option <= RQ_BF16;
    return encoding.codec->trellis || encoding.codec->kernels[RQ_ISA_SCALAR]->round;
}

bool rq_encoding_is_rotated(rq_encoding encoding) {
    return encoding.codec->trellis;
}

bool rq_encoding_takes_width(rq_encoding encoding, size_t cols) {
    return !encoding.codec->block || cols % encoding.codec->block == 0;
}

int rq_part_count(rq_encoding encoding) {
    int count = 1;
    while (count < RQ_MAX_PARTS && encoding.codec->parts[count].suffix)
        count++;
    return count;
}

static rq_part_layout layout_of(rq_encoding encoding, int part) {
    if (encoding.codec == &rq_plain)
        return (rq_part_layout){"", encoding.option, RQ_PER_WEIGHT, rq_dtype_bits(encoding.option)};
    return encoding.codec->parts[part];
}

/* The axes that take the place of K. */
static rq_shape row_shape(rq_encoding encoding, rq_part_layout layout, size_t cols) {
    switch (layout.kind) {
    case RQ_PER_WEIGHT:
        return (rq_shape){1, {rq_ceil_div(cols * layout.size, rq_dtype_bits(layout.dtype))}};
    case RQ_PER_GROUP:
        return (rq_shape){layout.size > 1 ? 2 : 1,
                          {rq_ceil_div(cols, rq_group_in(encoding.option)), layout.size}};
    case RQ_PER_TILE:
        return (rq_shape){1, {rq_ceil_div(cols, layout.size)}};
    case RQ_PER_BLOCK:
        return (rq_shape){1, {cols / encoding.codec->block * layout.size}};
    case RQ_PER_STREAM:
        return (rq_shape){2, {rq_ceil_div(cols, RQ_STREAM), layout.size}};
    case RQ_PER_COLUMN:
        return (rq_shape){1, {cols}};
    default:
        return (rq_shape){0};
    }
}

rq_part rq_part_of(rq_encoding encoding, int part, size_t cols) {
    const rq_part_layout layout = layout_of(encoding, part);
    const rq_shape row = row_shape(encoding, layout, cols);
    return (rq_part){
        .suffix = layout.suffix,
        .dtype = layout.dtype,
        .row_bytes = rq_shape_count(&row) * rq_dtype_bits(layout.dtype) / 8,
        .rows_shared = layout.kind == RQ_PER_TILE     ? layout.size
                       : layout.kind == RQ_PER_COLUMN ? RQ_ALL_ROWS
                                                      : 1,
    };
}

rq_shape rq_part_shape(rq_encoding encoding, int part, const rq_shape *tensor) {
    rq_shape shape = *tensor;
    if (encoding.codec == &rq_plain)
        return shape;
    const size_t cols = shape.dims[--shape.rank];
    uint64_t *rows = &shape.dims[shape.rank - 1];
    *rows = rq_ceil_div(*rows, rq_part_of(encoding, part, cols).rows_shared);
    const rq_shape row = row_shape(encoding, layout_of(encoding, part), cols);
    for (int axis = 0; axis < row.rank; axis++)
        shape.dims[shape.rank++] = row.dims[axis];
    return shape;
}

uint64_t rq_part_bytes(rq_encoding encoding, int part, const rq_shape *tensor) {
    const rq_shape shape = rq_part_shape(encoding, part, tensor);
    return rq_shape_count(&shape) * rq_dtype_bits(layout_of(encoding, part).dtype) / 8;
}

uint64_t rq_encoded_bytes(rq_encoding encoding, const rq_shape *tensor) {
    uint64_t bytes = 0;
    for (int part = 0; part < rq_part_count(encoding); part++)
        bytes += rq_part_bytes(encoding, part, tensor);
    return bytes;
}
