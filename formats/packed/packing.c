#include "formats/packed/packing.h"

#include "quant/fp4/fp4.h"
#include "quant/gguf/bits.h"
#include "quant/grid/affine.h"
#include "quant/grid/offset.h"

/* Twice an E2M1 value is a whole number from −12 to 12, which makes it a signed code of 5 bits. */
enum { FP4_BITS = 5, FP4_ZERO = 16 };

/* Where each of eight outputs lies in one of AWQ's words. */
static const unsigned awq_shifts[8] = {0, 16, 4, 20, 8, 24, 12, 28};

/* The band that is being filled. */
struct job {
    const rq_packing *packing;
    size_t matrix, first_row, rows, cols, groups;
    rq_arena arena;
    rq_error *error;
};

static bool has_integer_codes(const rq_packing *packing) {
    return packing->code_type == RQ_U8 || packing->code_type == RQ_I8 ||
           packing->code_type == RQ_F4;
}

float rq_scale_over_global(float scale, float global) {
    return scale / global;
}

/* NULL unless the parts are those of one of our own. */
static const rq_codec *fp4_codec(const rq_packing *packing) {
    const bool exponents = packing->scale_type == RQ_F8_E8M0;
    const rq_codec *codec = exponents ? &rq_mxfp4 : &rq_nvfp4;
    const bool divides = !packing->global || packing->rescale == rq_scale_over_global;
    return packing->code_type == RQ_F4 && packing->group == codec->block && divides &&
                   rq_packing_cols(packing) % codec->block == 0
               ? codec
               : NULL;
}

rq_encoding rq_packing_encoding(const rq_packing *packing) {
    const bool whole_rows = packing->group >= rq_packing_cols(packing);
    if (fp4_codec(packing))
        return (rq_encoding){fp4_codec(packing), 0};
    if (packing->code_type == RQ_F8_E4M3 && !packing->zeros && !packing->column_groups &&
        (whole_rows || packing->group % RQ_FP8_BLOCK == 0) &&
        (packing->block_rows >= rq_packing_rows(packing) ||
         packing->block_rows % RQ_FP8_BLOCK == 0))
        return (rq_encoding){&rq_fp8, 0};
    if (packing->code_type == RQ_F8_E4M3 && !packing->zeros && !packing->column_groups &&
        whole_rows && packing->block_rows == 1)
        return (rq_encoding){&rq_fp8_channel, 0};
    if (!has_integer_codes(packing) || packing->column_groups)
        return rq_plain_encoding(RQ_F32);
    const bool zero_points = packing->zeros && !packing->centred;
    return rq_affine_encoding((rq_lattice){
        whole_rows ? rq_round_up(rq_packing_cols(packing), RQ_MAX_GROUP) : packing->group,
        packing->code_type == RQ_F4 ? FP4_BITS : packing->bits,
        packing->offsets ? RQ_OFFSET
        : zero_points    ? RQ_ZERO_POINT
                         : RQ_SIGNED,
    });
}

/* Rows of `width` elements from a part that has `height` of them for each matrix. */
static void *read_rows(struct job *job, const rq_tensor *part, size_t height, size_t width,
                       size_t first, size_t rows) {
    const size_t row_bytes = width * rq_dtype_bits(rq_dtype_of(part)) / 8;
    const size_t matrix = rq_shape_count(&part->shape) > height * width ? job->matrix : 0;
    const rq_extent *extent = &part->parts[0];
    /* The slack is for loads of whole words. */
    void *data = rq_arena_buffer(&job->arena, rows * row_bytes + sizeof(uint64_t), 1, job->error);
    const bool ok =
        data &&
        (job->packing->transposer
             ? rq_read_columns(job->packing->transposer, part, 0, first, rows, data, job->error)
             : rq_file_read(extent->file, extent->offset + (matrix * height + first) * row_bytes,
                            rows * row_bytes, data, job->error));
    return ok ? data : NULL;
}

static float *to_floats(struct job *job, void *data, rq_dtype dtype, size_t count) {
    float *values = data ? rq_arena_buffer(&job->arena, count, sizeof *values, job->error) : NULL;
    if (values)
        rq_decode(&(rq_band){rq_plain_encoding(dtype), 0, 1, count, {data}}, values, rq_isa_best());
    return values;
}

/* Which of the band's rows of blocks holds one of its rows. */
static size_t block_row(const struct job *job, size_t row) {
    const size_t height = job->packing->block_rows;
    return (job->first_row + row) / height - job->first_row / height;
}

static size_t block_count(const struct job *job) {
    return (block_row(job, job->rows - 1) + 1) * job->groups;
}

/* The band's share of a part that has a value for each block. */
static float *read_blocks(struct job *job, const rq_tensor *part, rq_dtype dtype) {
    const size_t height = job->packing->block_rows, count = block_count(job);
    void *data = read_rows(job, part, rq_ceil_div(rq_packing_rows(job->packing), height),
                           job->groups, job->first_row / height, count / job->groups);
    return to_floats(job, data, dtype, count);
}

static const float *read_global(struct job *job) {
    static const float one = 1;
    const rq_tensor *part = job->packing->global;
    return part ? to_floats(job, read_rows(job, part, 1, 1, 0, 1), rq_dtype_of(part), 1) : &one;
}

static const float *read_scales(struct job *job) {
    const rq_packing *packing = job->packing;
    float *scales = read_blocks(job, packing->scales, packing->scale_type);
    if (!scales || !packing->rescale)
        return scales;
    const float *global = read_global(job);
    for (size_t i = 0, count = block_count(job); global && i < count; i++)
        scales[i] = packing->rescale(scales[i], *global);
    return global ? scales : NULL;
}

/* The band's fields from a part that packs them down its rows, `width` to a row. */
static bool read_down(struct job *job, const rq_tensor *part, size_t width, uint8_t *fields) {
    const rq_packing *packing = job->packing;
    const unsigned bits = packing->bits, mask = (1U << bits) - 1;
    const size_t top = job->first_row * bits / 32;
    const uint32_t *words =
        read_rows(job, part, rq_words_for(rq_packing_rows(packing), bits), width, top,
                  rq_words_for(job->first_row + job->rows, bits) - top);
    /* GPTQModel takes the ones off whole words, so a zero of 0 borrows from its neighbour. Only
     * fields that straddle words are on their own. */
    const bool by_word = packing->zeros_less_one && 32 % bits == 0;
    const uint32_t word_ones = by_word ? UINT32_MAX / mask : 0;
    const uint32_t one = packing->zeros_less_one && !by_word;
    for (size_t row = job->first_row; words && row < job->first_row + job->rows; row++) {
        const unsigned shift = packing->interleaved ? awq_shifts[row % 8] : row * bits % 32;
        const uint32_t *low = words + (row * bits / 32 - top) * width, *high = low + width;
        uint8_t *restrict to = fields + (row - job->first_row) * width;
        if (shift + bits <= 32)
            for (size_t i = 0; i < width; i++)
                to[i] = (uint8_t)((((low[i] + word_ones) >> shift) + one) & mask);
        else
            for (size_t i = 0; i < width; i++)
                to[i] = (uint8_t)(((low[i] >> shift | high[i] << (32 - shift)) + one) & mask);
    }
    return words;
}

static void unpack_row(const uint8_t *restrict stream, unsigned bits, size_t count,
                       uint8_t *restrict codes) {
    size_t k = 0;
    if (bits == 8)
        memcpy(codes, stream, k = count);
    for (; bits == 4 && k + 2 <= count; k += 2) {
        codes[k] = stream[k / 2] & 15;
        codes[k + 1] = stream[k / 2] >> 4;
    }
    for (uint64_t word; k + 8 <= count; k += 8) {
        memcpy(&word, stream + k / 8 * bits, sizeof word);
        word = rq_spread_codes(word, bits);
        memcpy(codes + k, &word, sizeof word);
    }
    for (; k < count; k++) {
        const uint8_t *pair = stream + k * bits / 8;
        codes[k] = (uint8_t)((pair[0] | pair[1] << 8) >> k * bits % 8 & ((1 << bits) - 1));
    }
}

/* A byte for each code. Signed and FP4 codes come out unsigned, around the zero of read_grids. */
static bool read_codes(struct job *job, uint8_t *codes) {
    const rq_packing *packing = job->packing;
    if (packing->interleaved)
        return read_down(job, packing->codes, job->cols, codes);
    const size_t element_bits = rq_dtype_bits(rq_dtype_of(packing->codes));
    const size_t width = rq_ceil_div(job->cols * packing->bits, element_bits);
    const uint8_t *streams =
        read_rows(job, packing->codes, rq_packing_rows(packing), width, job->first_row, job->rows);
    if (!streams)
        return false;
    for (size_t row = 0; row < job->rows; row++)
        unpack_row(streams + row * width * element_bits / 8, packing->bits, job->cols,
                   codes + row * job->cols);
    const size_t count = job->rows * job->cols;
    if (packing->code_type == RQ_I8)
        for (size_t i = 0; i < count; i++)
            codes[i] ^= 0x80;
    if (packing->code_type == RQ_F4)
        for (size_t i = 0; i < count; i++)
            codes[i] = (uint8_t)(FP4_ZERO + rq_doubled_e2m1[codes[i]]);
    return true;
}

static const float *read_zeros(struct job *job, float *centre) {
    const rq_tensor *zeros = job->packing->zeros;
    if (rq_dtype_of(zeros) != RQ_I32)
        return read_blocks(job, zeros, rq_dtype_of(zeros));
    *centre = 0;
    uint8_t *fields = rq_arena_buffer(&job->arena, job->rows, job->groups, job->error);
    return fields && read_down(job, zeros, job->groups, fields)
               ? to_floats(job, fields, RQ_U8, job->rows * job->groups)
               : NULL;
}

static bool read_grids(struct job *job, rq_affine_grid *grids) {
    const rq_packing *packing = job->packing;
    const bool fp4 = packing->code_type == RQ_F4;
    float centre = 0;
    if (has_integer_codes(packing) && !packing->offsets)
        centre = (float)(fp4 ? FP4_ZERO : 1 << (packing->bits - 1));
    const float *scales = read_scales(job), *zeros = NULL, *offsets = NULL;
    if (!scales || (packing->zeros && !(zeros = read_zeros(job, &centre))) ||
        (packing->offsets &&
         !(offsets = read_blocks(job, packing->offsets, rq_dtype_of(packing->offsets)))))
        return false;
    for (size_t row = 0; row < job->rows; row++)
        for (size_t g = 0, i = block_row(job, row) * job->groups; g < job->groups; g++, i++)
            /* Adding −0 changes nothing, not even the sign of a zero. */
            *grids++ =
                (rq_affine_grid){fp4 ? scales[i] / 2 : scales[i],
                                 zeros ? centre + zeros[i] : centre, offsets ? offsets[i] : -0.0f};
    return true;
}

static bool fill_fp8(struct job *job, const rq_band *band) {
    const float *scales = read_scales(job);
    for (size_t row = 0; scales && row < job->rows;
         row += RQ_FP8_BLOCK - (job->first_row + row) % RQ_FP8_BLOCK)
        for (size_t k = 0; k < job->cols; k += RQ_FP8_BLOCK)
            rq_fp8_scales(band, row)[k / RQ_FP8_BLOCK] =
                scales[block_row(job, row) * job->groups + k / job->packing->group];
    return scales && read_codes(job, band->parts[0]);
}

static bool fill_fp8_rows(struct job *job, const rq_band *band) {
    const float *scales = read_scales(job);
    return scales && memcpy(band->parts[1], scales, job->rows * sizeof *scales) &&
           read_codes(job, band->parts[0]);
}

static bool fill_fp4(struct job *job, const rq_band *band) {
    const rq_packing *packing = job->packing;
    const rq_tensor *parts[] = {packing->codes, packing->scales};
    for (int i = 0; i < 2; i++) {
        const size_t bytes = rq_band_part_bytes(band, i);
        const size_t width = 8 * bytes / job->rows / rq_dtype_bits(rq_dtype_of(parts[i]));
        const void *rows =
            read_rows(job, parts[i], rq_packing_rows(packing), width, job->first_row, job->rows);
        if (!rows)
            return false;
        memcpy(band->parts[i], rows, bytes);
    }
    const float *global = read_global(job);
    for (size_t row = 0; global && rq_fp4_has_global(band) && row < job->rows; row++)
        *rq_fp4_global(band, row) = *global;
    return global;
}

const int32_t *rq_packing_column_groups(const rq_packing *packing, rq_arena *arena,
                                        rq_error *error) {
    const rq_tensor *part = packing->column_groups;
    const size_t cols = rq_packing_cols(packing), count = rq_packing_groups(packing);
    int32_t *groups = rq_arena_buffer(arena, cols, sizeof *groups, error);
    if (!groups || !rq_file_read(part->parts[0].file, part->parts[0].offset, cols * sizeof *groups,
                                 groups, error))
        return NULL;
    size_t unset = 0;
    while (unset < cols && groups[unset] == -1)
        unset++;
    for (size_t k = 0; k < cols; k++) {
        if (unset == cols)
            groups[k] = (int32_t)(k / packing->group);
        if ((size_t)groups[k] >= count) {
            rq_fail(error, "%s: %s puts column %zu in group %d, but there are %zu groups",
                    rq_tensor_path(part), part->name, k, groups[k], count);
            return NULL;
        }
    }
    return groups;
}

/* What each byte from read_codes stands for. */
static const float *code_values(struct job *job) {
    uint8_t bytes[256];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)i;
    const rq_dtype dtype = has_integer_codes(job->packing) ? RQ_U8 : job->packing->code_type;
    return to_floats(job, bytes, dtype, sizeof bytes);
}

static bool fill_floats(struct job *job, float *restrict values) {
    const rq_packing *packing = job->packing;
    const size_t cols = job->cols, group = packing->group;
    const float *table = code_values(job);
    uint8_t *codes = rq_arena_buffer(&job->arena, job->rows, cols, job->error);
    rq_affine_grid *grids =
        rq_arena_buffer(&job->arena, job->rows * job->groups, sizeof *grids, job->error);
    const int32_t *order = NULL;
    if (!table || !codes || !grids || !read_codes(job, codes) || !read_grids(job, grids) ||
        (packing->column_groups &&
         !(order = rq_packing_column_groups(packing, &job->arena, job->error))))
        return false;
    for (size_t row = 0; row < job->rows; row++, grids += job->groups)
        for (size_t g = 0, k = 0; g < job->groups; g++)
            for (const size_t end = rq_min(k + group, cols); k < end; k++) {
                const rq_affine_grid *grid = &grids[order ? (size_t)order[k] : g];
                *values++ = (table[*codes++] - grid->zero) * grid->scale + grid->offset;
            }
    return true;
}

bool rq_packing_read(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    struct job job = {state,         matrix,     band->first_row,
                      band->rows,    band->cols, rq_packing_groups(state),
                      .error = error};
    bool ok;
    if (band->encoding.codec == &rq_affine)
        ok = read_codes(&job, band->parts[0]) && read_grids(&job, band->parts[1]);
    else if (band->encoding.codec == &rq_fp8)
        ok = fill_fp8(&job, band);
    else if (band->encoding.codec == &rq_fp8_channel)
        ok = fill_fp8_rows(&job, band);
    else if (band->encoding.codec != &rq_plain)
        ok = fill_fp4(&job, band);
    else
        ok = fill_floats(&job, band->parts[0]);
    rq_arena_free(&job.arena);
    return ok;
}
