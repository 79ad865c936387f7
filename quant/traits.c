#include "quant/traits.h"

#include <stdarg.h>
#include <stdio.h>

#include "quant/codec.h"

/* Each is the name of a row, after its "rq_". Of two that serve equally well, the first is taken.
 */
/* clang-format off */
#define CODECS(X)                                                                      \
    X(int2) X(int3) X(int4) X(int5) X(int6) X(int8) X(int8_offset)                     \
    X(int4_symmetric) X(int4_asymmetric)                                               \
    X(int2_bf16) X(int3_bf16) X(int4_bf16) X(int5_bf16) X(int6_bf16) X(int8_bf16)      \
    X(int8_offset_bf16) X(int4_symmetric_bf16)                                         \
    X(fp8) X(fp8_channel) X(nvfp4) X(mxfp4) X(unary) X(plain)                          \
    X(trellis2) X(trellis3) X(trellis4) X(trellis5) X(trellis6)                        \
    X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(q8_0) X(q8_1) X(q1_0) X(q2_0) X(tq1_0) X(tq2_0)  \
    X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k) X(q8_k)                                    \
    X(iq1_s) X(iq1_m) X(iq2_xxs) X(iq2_xs) X(iq2_s) X(iq3_xxs) X(iq3_s)                \
    X(iq4_nl) X(iq4_xs) X(gguf_mxfp4) X(gguf_nvfp4)
/* clang-format on */

#define DECLARATION(name) extern const rq_codec rq_##name;
#define ADDRESS(name) &rq_##name,

CODECS(DECLARATION)
const rq_codec *const rq_codecs[] = {CODECS(ADDRESS) NULL};

rq_candidates rq_candidates_for(rq_purpose purpose) {
    rq_candidates all = {0};
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        const rq_offer *offer = &(*codec)->offers[purpose];
        for (size_t i = 0; i < offer->count && all.count < RQ_MAX_CANDIDATES; i++)
            all.encodings[all.count++] = (rq_encoding){*codec, offer->options[i]};
    }
    return all;
}

bool rq_has_grouped_integers(rq_encoding encoding) {
    return encoding.codec->option_kind == RQ_GROUP_OPTION && rq_encoding_is_writable(encoding);
}

double rq_encoding_bits(rq_encoding encoding) {
    const rq_shape shape = {2, {4096, 4096}};
    return 8 * (double)rq_encoded_bytes(encoding, &shape) / (double)rq_shape_count(&shape);
}

RQ_PRINTF(2) static void append(rq_encoding_names *names, const char *format, ...) {
    const size_t used = strlen(names->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(names->text + used, sizeof names->text - used, format, arguments);
    va_end(arguments);
}

static void append_codec(rq_encoding_names *names, const rq_codec *codec) {
    const bool is_dtype = codec->option_kind == RQ_DTYPE_OPTION;
    const char *option = codec->option_kind == RQ_GROUP_OPTION       ? "[:gN]"
                         : codec->option_kind == RQ_MAGNITUDE_OPTION ? "[:M]"
                                                                     : "";
    for (unsigned dtype = 0; dtype < (is_dtype ? RQ_DTYPE_COUNT : 1); dtype++) {
        const rq_encoding encoding = {codec, dtype};
        if (rq_encoding_is_writable(encoding) && codec->spared_digits != RQ_BF16_SPARES)
            append(names, "%s%s%s%s, ", is_dtype ? rq_encoding_label(encoding).text : codec->name,
                   option, codec->variant ? codec->variant : "", codec->for_bf16 ? "[:bf16]" : "");
    }
}

rq_encoding_names rq_writable_names(void) {
    rq_encoding_names names = {0};
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++)
        append_codec(&names, *codec);
    append(&names, "where N is %d, %d or %d and M is 1 to %d", RQ_MIN_GROUP, 2 * RQ_MIN_GROUP,
           RQ_MAX_GROUP, RQ_MAX_MAGNITUDE);
    return names;
}
