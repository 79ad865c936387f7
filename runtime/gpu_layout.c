#include "runtime/gpu_layout.h"

#include <string.h>

#include "quant/float/fp8.h"
#include "quant/gguf/gguf.h"

enum { OCTET = 8, CHUNK = 32, ROW_ALIGNMENT = 32 };

bool rq_gpu_accepts(const rq_architecture *a, size_t context, rq_error *error) {
    const struct {
        const char *name;
        size_t value, limit;
    } sizes[] = {{"hidden_size", a->hidden, RQ_GPU_MAX_HIDDEN},
                 {"linear_key_head_dim", a->delta.key_dim, RQ_GPU_MAX_DELTA_DIM},
                 {"context", context, RQ_GPU_MAX_CONTEXT},
                 {"vocab_size", a->candidates, RQ_GPU_MAX_VOCABULARY}};
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        if (sizes[i].value > sizes[i].limit)
            return rq_fail(error, "the CUDA back end takes a %s of at most %zu, and this is %zu",
                           sizes[i].name, sizes[i].limit, sizes[i].value);
    return true;
}

bool rq_gpu_bounds_heads(const rq_architecture *a) {
    for (const rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++)
        if (kind->kv.count != a->kv_heads || kind->kv.dim != a->head_dim || kind->borrows ||
            kind->keys_are_values)
            return false;
    return a->head_dim <= RQ_GPU_MAX_BOUNDED_DIM && a->head_dim % 2 == 0 && !a->latent.rank &&
           !a->raw_inputs && !a->whole_norms && !a->value_norms && !a->int8_cache;
}

/* A row of the plain kernels ends in an octet that holds its scale. */
uint64_t rq_gpu_place_caches(const rq_architecture *a, size_t context, rq_gpu_cache *caches) {
    const bool bounded = rq_gpu_bounds_heads(a);
    uint64_t end = 0;
    for (size_t i = 0; i < a->attention_layers; i++) {
        const rq_heads kv = rq_cached_heads(a, i);
        const size_t plain = (rq_round_up(kv.dim, OCTET) + OCTET) / (a->int8_cache ? 2 : 1);
        const size_t width = bounded ? (size_t)rq_gpu_head_width(kv.dim) : plain; /* in f16s */
        const uint64_t size = kv.count * context * width;
        caches[i] = (rq_gpu_cache){end, a->latent.rank ? end : end + size};
        end = caches[i].values + size;
    }
    return end * sizeof(uint16_t);
}

static size_t floats(size_t cols) {
    return rq_round_up(cols, OCTET) * sizeof(float);
}

static size_t halves(size_t cols) {
    return floats(cols) / 2;
}

static void size_attention(rq_gpu_buffers *to, const rq_architecture *a, size_t context,
                           size_t rows) {
    const rq_latent_sizes *l = &a->latent;
    rq_gpu_cache caches[RQ_MAX_LAYERS];
    size_t width = rq_round_up(a->widest.head_dim, OCTET);
    if (rq_gpu_bounds_heads(a)) {
        width = (size_t)rq_gpu_head_width(a->head_dim);
        to->bounds = a->attention_layers * 3 * sizeof(float);
        to->turned = rows * a->heads * halves(width);
    }
    to->cache = rq_gpu_place_caches(a, context, caches);
    for (size_t i = 0; i < RQ_MAX_ROPES; i++)
        to->turns[i] = context * a->ropes[i].dim * sizeof(float);
    to->partials = a->heads * RQ_GPU_SPLITS * (width + 4) * sizeof(float);
    to->arrivals = a->kv_heads * sizeof(unsigned);
    to->keys = to->values = rows * floats(a->widest.keys);
    to->query_latents = rows * floats(l->query_rank);
    to->plain_heads = rows * floats(a->heads * (l->plain_dim + l->rope_dim));
}

/* What a first block gives to a projection, or shows, after its normed stream. */
static size_t widest_mixed(const rq_architecture *a) {
    const rq_latent_sizes *l = &a->latent;
    if (l->rank)
        return rq_max(a->heads * l->value_dim, rq_max(l->query_rank, a->head_dim));
    return rq_max(a->heads * a->widest.head_dim, a->delta.value_heads * a->delta.value_dim);
}

static void size_delta_nets(rq_gpu_buffers *to, const rq_delta_sizes *d, size_t rows) {
    const size_t heads = 2 * d->key_heads + d->value_heads;
    to->history = d->layers * d->taps * d->channels * sizeof(float);
    to->states = d->layers * d->value_heads * d->value_dim * floats(d->key_dim);
    to->gates = to->recalled = rows * floats(d->value_heads * d->value_dim);
    to->rates = to->strengths = rows * floats(d->value_heads);
    to->convolved = rows * heads * floats(rq_max(d->key_dim, d->value_dim));
    to->factors = rows * heads * 2 * sizeof(float);
}

static void size_mixtures(rq_gpu_buffers *to, const rq_architecture *a, size_t rows) {
    const rq_mixture_sizes *m = &a->mixture;
    const size_t result = rq_max(rows * halves(a->hidden), floats(a->hidden));
    to->router_logits = rows * floats(m->experts);
    to->routes = rows * m->routes * sizeof(rq_route);
    to->loads = m->experts * sizeof(int);
    to->members = m->experts * rows * sizeof(int);
    to->results = m->routes * result;
    to->shares = m->shared_gate && m->shared_width ? rows * floats(1) : 0;
    to->shared_results = m->beside_dense ? rows * floats(a->hidden) : m->shared_width ? result : 0;
}

rq_gpu_buffers rq_gpu_buffers_for(const rq_architecture *a, size_t context) {
    const rq_mixture_sizes *m = &a->mixture;
    const size_t rows = RQ_GPU_BATCH; /* several sequences may fill them at any context */
    const size_t layer_inputs = a->layers * a->layer_input, mixed = widest_mixed(a);
    const size_t projected = rq_max(a->heads * rq_query_stride(a, a->widest.head_dim),
                                    rq_max(a->delta.channels, layer_inputs));
    const size_t dense = rq_max(rq_max(a->widest.intermediate, m->shared_width), a->layer_input);
    const size_t expanded = rq_max(dense, m->routes * rq_round_up(m->width, OCTET));
    const size_t largest =
        rq_round_up(rq_max(rq_max(projected, mixed), dense), CHUNK) * rq_round_up(a->hidden, CHUNK);
    rq_gpu_buffers buffers = {
        .batch_state = RQ_GPU_BATCH_STATE_BYTES,
        .dequantized = halves(rq_min(largest, RQ_GPU_MAX_DEQUANTIZED)),
        .stream = rows * floats(a->hidden),
        .carried = rows * floats(a->carried),
        .looked_up = rows * floats(layer_inputs),
        .queries = rows * floats(projected),
        .normed = a->norm_type == RQ_LAYER_NORM ? floats(a->hidden) : 0,
        .unnormed = a->post_norms ? rows * floats(a->hidden) : 0,
        .inner = floats(rq_max(mixed, expanded)),
        .narrow = rows * halves(rq_max(a->hidden, mixed)),
        .gate = rows * halves(expanded),
        .up = rows * halves(expanded),
        .logits = RQ_GPU_LOGIT_ROWS * floats(a->candidates),
        .choices = (uint64_t)RQ_GPU_LOGIT_ROWS * RQ_GPU_CHOICE_BYTES,
        .seen = RQ_GPU_LOGIT_ROWS * rq_gpu_seen_bytes(a->candidates),
        .next = RQ_GPU_LOGIT_ROWS * sizeof(int32_t),
        .meetings = rq_gpu_meetings_bytes(a->candidates),
    };
    size_attention(&buffers, a, context, rows);
    size_delta_nets(&buffers, &a->delta, rows);
    size_mixtures(&buffers, a, rows);
    return buffers;
}

static rq_gpu_blocks blocks_of(const rq_gguf_type *type) {
    static const struct {
        const char *type;
        rq_gpu_blocks blocks;
    } served[] = {
        {"Q2_K", {"Q2_K", .in_lanes = true}},      {"Q3_K", {"Q3_K", .in_lanes = true}},
        {"Q4_K", {"Q4_K", .in_lanes = true}},      {"Q4_0", {"Q4_0", .in_lanes = true}},
        {"Q5_K", {"Q5_K", .in_lanes = true}},      {"Q5_0", {"Q5_0", .in_lanes = true}},
        {"Q6_K", {"Q6_K", .in_lanes = true}},      {"IQ4_XS", {"IQ4_XS", .in_lanes = false}},
        {"IQ4_NL", {"IQ4_NL", .in_lanes = false}}, {"Q4_1", {"int4", .in_lanes = false}},
        {"Q5_1", {"int5", .in_lanes = false}},     {"Q8_0", {"int8", .in_lanes = false}},
    };
    for (size_t i = 0; type && i < RQ_COUNT(served); i++) {
        if (strcmp(served[i].type, type->name) != 0)
            continue;
        const bool has_min = type->lattice.anchor == RQ_OFFSET;
        rq_gpu_blocks blocks = served[i].blocks;
        blocks.bits = (unsigned)__builtin_ctz(type->levels);
        blocks.head_words = !blocks.in_lanes ? blocks.bits : blocks.bits < 4 ? 2 : 4;
        blocks.factor_bytes = has_min ? 4 : 2;
        if (type->highest_multiple)
            blocks.group_bytes = has_min && type->highest_multiple > 15 ? 2 : 1;
        return blocks;
    }
    return (rq_gpu_blocks){0};
}

/* The name of a struct in runtime/cuda/kernels/encodings.cuh, or NULL. */
static const char *kernel_of(rq_encoding encoding) {
    static const rq_codec *const named_alike[] = {&rq_int3,  &rq_int4, &rq_int5,        &rq_int6,
                                                  &rq_int8,  &rq_fp8,  &rq_fp8_channel, &rq_nvfp4,
                                                  &rq_mxfp4, &rq_unary};
    static const char *const plain[RQ_DTYPE_COUNT] = {
        [RQ_F32] = "f32", [RQ_F16] = "f16", [RQ_BF16] = "bf16"};
    const rq_codec *codec =
        encoding.codec->decodes_as ? encoding.codec->decodes_as : encoding.codec;
    for (size_t i = 0; i < RQ_COUNT(named_alike); i++)
        if (codec == named_alike[i])
            return codec->name;
    if (codec->trellis)
        return codec->name;
    if (codec == &rq_int8_offset)
        return "int8:offset";
    return codec == &rq_plain ? plain[encoding.option] : blocks_of(codec->gguf).kernel;
}

rq_encoding rq_gpu_encoding_for(rq_encoding encoding) {
    return kernel_of(encoding) ? encoding : rq_plain_encoding(RQ_F32);
}

static int group_shift_of(rq_encoding encoding) {
    enum { WHOLE_ROW = 31 };
    if (encoding.codec->option_kind == RQ_GROUP_OPTION)
        return __builtin_ctz(encoding.option);
    if (encoding.codec == &rq_fp8)
        return __builtin_ctz(RQ_FP8_BLOCK);
    return encoding.codec->block ? __builtin_ctz(encoding.codec->block) : WHOLE_ROW;
}

/* With no bytes, where the matrix lacks it. */
static rq_part part_of(const rq_gpu_matrix *matrix, int part, size_t cols) {
    const rq_gpu_blocks *blocks = &matrix->blocks;
    if (!blocks->kernel)
        return part < rq_part_count(matrix->encoding) ? rq_part_of(matrix->encoding, part, cols)
                                                      : (rq_part){0};
    const rq_gguf_type *type = matrix->encoding.codec->gguf;
    const size_t row_bytes[RQ_GPU_MAX_PARTS] = {
        cols / CHUNK * blocks->head_words * sizeof(uint32_t),
        cols / type->values * blocks->factor_bytes +
            cols / type->lattice.group * blocks->group_bytes,
        cols / CHUNK * (blocks->bits - blocks->head_words) * sizeof(uint32_t)};
    return (rq_part){.row_bytes = row_bytes[part], .rows_shared = 1};
}

/* Its row scales lie side by side, and its column scales serve as many rows as a GPU takes. */
static rq_gpu_part trellis_part(rq_gpu_part part) {
    if (part.rows_shared == RQ_ALL_ROWS) {
        part.rows_shared = RQ_GPU_MAX_ROWS;
    } else if (part.row_bytes == sizeof(uint16_t)) {
        part.pitch = part.row_bytes;
        part.rows = rq_round_up(part.rows, ROW_ALIGNMENT / part.pitch);
    }
    return part;
}

rq_gpu_matrix rq_gpu_matrix_for(rq_encoding encoding, size_t rows, size_t cols) {
    rq_gpu_matrix matrix = {.encoding = rq_gpu_encoding_for(encoding)};
    matrix.kernel = kernel_of(matrix.encoding);
    matrix.group_shift = group_shift_of(matrix.encoding);
    matrix.blocks = blocks_of(matrix.encoding.codec->gguf);
    for (int p = 0; p < RQ_GPU_MAX_PARTS; p++) {
        const rq_part part = part_of(&matrix, p, cols);
        if (!part.row_bytes)
            break;
        const size_t padded = part_of(&matrix, p, rq_round_up(cols, CHUNK)).row_bytes;
        matrix.parts[p] = (rq_gpu_part){rq_ceil_div(rows, part.rows_shared), part.rows_shared,
                                        part.row_bytes, rq_round_up(padded, ROW_ALIGNMENT)};
        if (matrix.encoding.codec->trellis)
            matrix.parts[p] = trellis_part(matrix.parts[p]);
        matrix.bytes += matrix.parts[p].rows * matrix.parts[p].pitch;
    }
    return matrix;
}

uint64_t rq_gpu_vector_bytes(size_t count) {
    return floats(count);
}

/* Small allocations share a page of 2 MiB, and the others take whole ones. */
uint64_t rq_gpu_footprint(uint64_t bytes) {
    enum { PAGE = 2 << 20, SMALL_UNIT = 512 };
    return rq_round_up(bytes, bytes > PAGE / 2 ? PAGE : SMALL_UNIT);
}
