#include "quant/format.h"

#include "quant/float/fp8.h"
#include "quant/gguf/gguf.h"

const char *rq_format_noun(rq_format format) {
    static const char *const nouns[] = {"a directory", "a GGUF", "compressed-tensors", "MLX"};
    return nouns[format];
}

bool rq_format_holds(rq_format format, rq_encoding encoding) {
    const rq_codec *codec = encoding.codec;
    if (format == RQ_DIRECTORY_FORMAT || codec == &rq_plain)
        return true;
    if (format == RQ_GGUF_FORMAT)
        return codec->gguf;
    if (format == RQ_MLX_FORMAT)
        return (rq_has_grouped_integers(encoding) && codec != &rq_int4_asymmetric) ||
               codec == &rq_mxfp4;
    if (rq_has_grouped_integers(encoding))
        return rq_lattice_of(encoding).anchor != RQ_OFFSET;
    return codec == &rq_fp8 || codec == &rq_fp8_channel || codec == &rq_nvfp4 || codec == &rq_mxfp4;
}

rq_encoding rq_counterpart(rq_format format, rq_encoding encoding) {
    if (!rq_format_is_folder(format) || !rq_has_grouped_integers(encoding))
        return encoding;
    const rq_lattice lattice = rq_lattice_of(encoding);
    if (lattice.bits == 8)
        encoding.codec = format == RQ_MLX_FORMAT ? &rq_int8_offset : &rq_int8;
    else if (lattice.bits == 4 && !rq_format_holds(format, encoding))
        encoding.codec = format == RQ_MLX_FORMAT ? &rq_int4 : &rq_int4_symmetric;
    return encoding;
}

bool rq_format_takes_width(rq_format format, rq_encoding encoding, size_t width) {
    if (rq_format_is_folder(format) && rq_has_grouped_integers(encoding))
        return width % encoding.option == 0;
    if (rq_format_is_folder(format) && encoding.codec == &rq_fp8)
        return width % RQ_FP8_BLOCK == 0;
    return rq_encoding_takes_width(encoding, width);
}

rq_encoding rq_narrowed(rq_format format, rq_encoding encoding, size_t width) {
    while (!rq_format_takes_width(format, encoding, width))
        if (encoding.codec == &rq_fp8)
            encoding.codec = &rq_fp8_channel;
        else if (rq_has_grouped_integers(encoding) && encoding.option > RQ_MIN_GROUP)
            encoding.option /= 2;
        else
            return (rq_encoding){0};
    return encoding;
}

uint64_t rq_bytes_in(rq_format format, rq_encoding encoding, const rq_shape *shape) {
    if (format != RQ_COMPRESSED_FORMAT || rq_part_count(encoding) < 2)
        return rq_encoded_bytes(encoding, shape);
    const uint64_t codes = rq_part_bytes(encoding, 0, shape);
    if (!rq_has_grouped_integers(encoding))
        return codes + rq_part_bytes(encoding, 1, shape);
    const uint64_t groups = rq_shape_count(shape) / encoding.option;
    return codes + 2 * groups + (rq_lattice_of(encoding).anchor == RQ_ZERO_POINT ? groups / 2 : 0);
}

static rq_candidates gguf_candidates(void) {
    rq_candidates all = {2, {rq_plain_encoding(RQ_F16), rq_plain_encoding(RQ_BF16)}};
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        const rq_encoding encoding = {*codec, (*codec)->default_option};
        if ((*codec)->gguf && rq_encoding_is_writable(encoding))
            all.encodings[all.count++] = encoding;
    }
    return all;
}

rq_candidates rq_candidates_in(rq_format format, rq_purpose purpose) {
    if (format == RQ_GGUF_FORMAT)
        return gguf_candidates();
    const rq_candidates offered = rq_candidates_for(purpose);
    rq_candidates held = {0};
    for (size_t i = 0; i < offered.count; i++) {
        const rq_encoding encoding = rq_counterpart(format, offered.encodings[i]);
        if (rq_format_holds(format, encoding))
            held.encodings[held.count++] = encoding;
    }
    return held;
}

/* Of two of one size, a second level of scales loses least, and then a codebook. */
static bool is_preferred(rq_encoding a, rq_encoding b) {
    if (rq_encoding_bits(a) != rq_encoding_bits(b))
        return rq_encoding_bits(a) < rq_encoding_bits(b);
    if (a.codec->block != b.codec->block)
        return a.codec->block > b.codec->block;
    return a.codec->gguf && a.codec->gguf->codebook;
}

rq_encoding rq_substitute(rq_encoding wanted, rq_format format, size_t width) {
    const rq_candidates candidates = rq_candidates_in(format, RQ_FOR_BUDGETS);
    rq_encoding best = rq_plain_encoding(RQ_F16);
    for (size_t i = 0; i < candidates.count; i++) {
        const rq_encoding candidate = candidates.encodings[i];
        if (rq_encoding_takes_width(candidate, width) &&
            rq_encoding_bits(candidate) >= rq_encoding_bits(wanted) &&
            is_preferred(candidate, best))
            best = candidate;
    }
    return best;
}
