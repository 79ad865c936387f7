#include "quant/encoding.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "quant/gguf/gguf.h"

/* Plain and GGUF types are not here: they go by the type's name. */
static const rq_codec *const codecs[] = {&rq_int3, &rq_int4, &rq_int5,  &rq_int6,
                                         &rq_int8, &rq_fp8,  &rq_unary, &rq_int4_symmetric};

static bool option_is_valid(const rq_codec *codec, unsigned long option) {
    switch (codec->option_kind) {
    case RQ_GROUP_OPTION:
        return option == 32 || option == 64 || option == 128;
    case RQ_MAGNITUDE_OPTION:
        return option >= 1 && option <= 255;
    default:
        return false;
    }
}

static const char *variant_of(const rq_codec *codec) {
    return codec->variant ? codec->variant : "";
}

static bool parse_as(const rq_codec *codec, const char *name, rq_encoding *encoding) {
    *encoding = (rq_encoding){codec, codec->default_option};
    if (strncasecmp(name, codec->name, strlen(codec->name)) == 0 &&
        strcasecmp(name + strlen(codec->name), variant_of(codec)) == 0)
        return true;
    const char *digits = strchr(name, ':');
    if (!digits)
        return false;
    const unsigned long option = strtoul(digits + strspn(digits, ":gG"), NULL, 10);
    encoding->option = (unsigned)option;
    return option_is_valid(codec, option) &&
           strcasecmp(name, rq_encoding_label(*encoding).text) == 0;
}

static bool parse_gguf(const char *name, rq_encoding *encoding) {
    if (strncasecmp(name, rq_gguf.name, strlen(rq_gguf.name)) != 0)
        return false;
    for (unsigned id = 0; id < RQ_GGUF_TYPE_COUNT; id++) {
        *encoding = rq_gguf_type_of(id) ? rq_gguf_encoding(id) : rq_plain_encoding(RQ_F32);
        if (strcasecmp(name, rq_encoding_label(*encoding).text) == 0)
            return true;
    }
    return false;
}

bool rq_encoding_parse(const char *name, rq_encoding *encoding, rq_error *error) {
    for (size_t i = 0; i < RQ_COUNT(codecs); i++)
        if (parse_as(codecs[i], name, encoding))
            return true;
    if (parse_gguf(name, encoding))
        return true;
    rq_dtype dtype;
    if (rq_dtype_parse(name, &dtype) && !rq_dtype_is_code(dtype)) {
        *encoding = rq_plain_encoding(dtype);
        return true;
    }
    return rq_fail(
        error,
        "unknown encoding '%s' (known: int3, int4, int5, int6 and int8, each with :g32, "
        ":g64 or :g128; int4 with :sym after that; fp8; unary, with :1 to :255; f32, f16, bf16)",
        name);
}

rq_label rq_encoding_label(rq_encoding encoding) {
    const rq_codec *codec = encoding.codec;
    rq_label label = {0};
    if (codec == &rq_plain) {
        const char *name = rq_dtype_name(encoding.option);
        for (size_t i = 0; name[i]; i++)
            label.text[i] = (char)tolower(name[i]);
    } else if (codec->option_kind == RQ_NO_OPTION) {
        snprintf(label.text, sizeof label.text, "%s", codec->name);
    } else if (codec->option_kind == RQ_GGUF_OPTION) {
        snprintf(label.text, sizeof label.text, "%s:%s", codec->name,
                 rq_gguf_type_of(encoding.option)->name);
    } else {
        snprintf(label.text, sizeof label.text, "%s:%s%u%s", codec->name,
                 codec->option_kind == RQ_GROUP_OPTION ? "g" : "", encoding.option,
                 variant_of(codec));
    }
    return label;
}

bool rq_encoding_is_real(rq_encoding encoding) {
    return encoding.codec != &rq_plain || rq_dtype_is_float(encoding.option);
}

bool rq_encoding_is_writable(rq_encoding encoding) {
    if (encoding.codec == &rq_plain)
        return encoding.option <= RQ_BF16;
    return encoding.codec->kernels[RQ_ISA_SCALAR]->round;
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
    case RQ_PER_BLOCK:
        return (rq_shape){1, {rq_ceil_div(cols, layout.size)}};
    case RQ_GGUF_BLOCKS: {
        const rq_gguf_type *type = rq_gguf_type_of(encoding.option);
        return (rq_shape){1, {cols / type->values * type->bytes}};
    }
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
        .rows_shared = layout.kind == RQ_PER_BLOCK ? layout.size : 1,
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
