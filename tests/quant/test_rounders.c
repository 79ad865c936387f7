/* The codecs' rounders, against the plain decoder and losses that are summed in f64. */
#include "tests/unit.h"

#include "base/random.h"
#include "quant/codec.h"
#include "quant/rounder.h"
#include "quant/stats.h"

enum { ROWS = 19, COLS = 256, FACTORS = 8 };

static float hessian[COLS][COLS], weights[COLS];
static rq_lanes target[COLS], errors[COLS], slopes[COLS], codes[COLS], scales[COLS / 4];

static float rows[ROWS][COLS];

static bool weighs(const rq_codec *codec) {
    return codec->rounder && !codec->rounder->ignores_weights;
}

static bool refits_blocks(const rq_codec *codec) {
    return weighs(codec) && codec->rounder->fit_cols;
}

static rq_band band_for(const rq_codec *codec) {
    return new_band((rq_encoding){codec, codec->default_option}, ROWS, COLS, 0);
}

static void lay_out_rows(void) {
    for (size_t r = 0; r < ROWS; r++)
        for (size_t k = 0; k < COLS; k++)
            rows[r][k] = target[k][r];
}

/* Columns of very different energies, which share a few directions. */
static void draw_problem(float size) {
    rq_random random = {1};
    static float factors[COLS][FACTORS];
    for (size_t k = 0; k < COLS; k++) {
        weights[k] = expf(1.5f * rq_random_normal(&random));
        for (size_t i = 0; i < FACTORS; i++)
            factors[k][i] = rq_random_normal(&random) / 2;
        for (size_t r = 0; r < ROWS; r++)
            target[k][r] = r == 0 ? 0 : r == 1 ? size : size * rq_random_normal(&random);
    }
    for (size_t k = 0; k < COLS; k++)
        for (size_t j = 0; j < COLS; j++) {
            hessian[k][j] = k == j ? weights[k] : 0;
            for (size_t i = 0; i < FACTORS; i++)
                hessian[k][j] += factors[k][i] * factors[j][i];
        }
}

static rq_row_block fit_and_round(const rq_codec *codec, rq_isa isa) {
    const rq_rounder *rounder = codec->rounder;
    const rq_band band = band_for(codec);
    const size_t group = rq_lattice_of(band.encoding).group;
    const size_t step = rounder->fit_cols ? rounder->fit_cols : COLS;
    const rq_row_block block = {band,           group ? group : COLS, .isa = isa, .rows = rows[0],
                                .codes = codes, .scales = scales};
    lay_out_rows();
    if (codec->set_peak)
        codec->set_peak(&band, rq_peak(rows[0], (size_t)ROWS * COLS, isa));
    for (size_t k = 0; k < COLS; k += step)
        rounder->fit(&block, k, step, target + k, weights + k);
    memcpy(errors, target, sizeof errors);
    for (size_t k = 0; k < COLS; k++) {
        rounder->round(&block, k, errors + k);
        for (size_t r = 0; r < ROWS; r++)
            errors[k][r] -= target[k][r];
    }
    rounder->store(&block);
    return block;
}

static double slope_at(size_t col, size_t row) {
    double slope = 0;
    for (size_t k = 0; k < COLS; k++)
        slope += (double)hessian[col][k] * errors[k][row];
    return slope;
}

static double full_loss(size_t row) {
    double loss = 0;
    for (size_t k = 0; k < COLS; k++)
        loss += errors[k][row] * slope_at(k, row);
    return loss;
}

static void refit(const rq_row_block *block, size_t first) {
    const rq_rounder *rounder = block->band.encoding.codec->rounder;
    const size_t count = rounder->fit_cols;
    for (size_t k = first; k < first + count; k++)
        for (size_t r = 0; r < ROWS; r++)
            slopes[k][r] = (float)slope_at(k, r);
    const rq_dense whole = rq_dense_of(hessian[0], COLS, COLS);
    rounder->refit(block,
                   &(rq_local_loss){first, count, rq_dense_part(whole, first, first, count, count),
                                    errors + first, slopes + first});
    rounder->store(block);
}

static double weighted_loss(const rq_band *band) {
    static float decoded[ROWS][COLS];
    rq_decode(band, decoded[0], RQ_ISA_SCALAR);
    double loss = 0;
    for (size_t r = 0; r < ROWS; r++)
        for (size_t k = 0; k < COLS; k++)
            loss += weights[k] * pow((double)decoded[r][k] - target[k][r], 2);
    return loss;
}

static double plain_loss(const rq_codec *codec) {
    rq_band band = band_for(codec);
    lay_out_rows();
    rq_encode(&band, rows[0], RQ_SEARCH, rq_isa_best());
    const double loss = weighted_loss(&band);
    free_band(&band);
    return loss;
}

static void assert_holds_the_errors(const rq_band *band) {
    static float decoded[ROWS][COLS];
    rq_decode(band, decoded[0], RQ_ISA_SCALAR);
    for (size_t r = 0; r < ROWS; r++)
        for (size_t k = 0; k < COLS; k++)
            assert_true(fabsf(decoded[r][k] - target[k][r] - errors[k][r]) <= (r ? 2e-6f : 0));
}

static void weighing_beats_the_plain_encoder_at_any_size(void **state) {
    (void)state;
    static const float sizes[] = {1e-5f, 1e-3f, 1, 1e4f};
    for (size_t i = 0; i < RQ_COUNT(sizes); i++) {
        draw_problem(sizes[i]);
        for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
            if (!weighs(*codec))
                continue;
            rq_row_block block = fit_and_round(*codec, rq_isa_best());
            /* The scales of the smallest are a few subnormal steps, so there is little to choose.
             * Nor is there among mxfp4's powers of two, or bf16's steps under codes of 8 bits. */
            const double share = weighted_loss(&block.band) / plain_loss(*codec);
            if ((*codec)->gguf)
                assert_true(share < (i ? 0.9 : 1.001));
            else if (i)
                assert_true(share <
                            (*codec == &rq_mxfp4 || rq_lattice_of(block.band.encoding).bits == 8
                                 ? 1
                                 : 0.9));
            free_band(&block.band);
        }
    }
}

/* A trellis's rounder takes rotated rows, so it is tested through the solver. */
static bool rounds_in_place(const rq_codec *codec) {
    return codec->rounder && !codec->trellis;
}

static void the_band_gets_what_was_rounded(void **state) {
    (void)state;
    draw_problem(1);
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        if (!rounds_in_place(*codec))
            continue;
        rq_row_block block = fit_and_round(*codec, rq_isa_best());
        assert_holds_the_errors(&block.band);
        free_band(&block.band);
    }
}

static void refitting_lowers_the_loss_and_keeps_its_accounts(void **state) {
    (void)state;
    draw_problem(1);
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        if (!refits_blocks(*codec))
            continue;
        rq_row_block block = fit_and_round(*codec, rq_isa_best());
        double before[ROWS], total_before = 0, total_after = 0;
        for (size_t r = 0; r < ROWS; r++)
            total_before += before[r] = full_loss(r);

        refit(&block, 0);
        assert_holds_the_errors(&block.band);
        for (size_t r = 0; r < ROWS; r++) {
            total_after += full_loss(r);
            assert_true(full_loss(r) <= before[r] * 1.0001 + 1e-9);
            for (size_t k = 0; k < (*codec)->rounder->fit_cols; k++)
                assert_true(fabs(slopes[k][r] - slope_at(k, r)) < 1e-4);
        }
        assert_true(total_after <= (*codec == &rq_mxfp4 ? 1 : 0.995) * total_before);
        free_band(&block.band);
    }
}

static void every_instruction_set_gives_the_same_bytes(void **state) {
    (void)state;
    draw_problem(0.02f);
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        rq_row_block blocks[RQ_ISA_COUNT] = {0};
        for (rq_isa isa = RQ_ISA_SCALAR; rounds_in_place(*codec) && isa <= rq_isa_best(); isa++) {
            blocks[isa] = fit_and_round(*codec, isa);
            if (refits_blocks(*codec))
                refit(&blocks[isa], 0);
            for (int part = 0; part < rq_part_count(blocks[0].band.encoding); part++)
                assert_memory_equal(blocks[isa].band.parts[part], blocks[0].band.parts[part],
                                    rq_band_part_bytes(&blocks[0].band, part));
        }
        for (size_t i = 0; i < RQ_COUNT(blocks); i++)
            free_band(&blocks[i].band);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weighing_beats_the_plain_encoder_at_any_size),
        cmocka_unit_test(the_band_gets_what_was_rounded),
        cmocka_unit_test(refitting_lowers_the_loss_and_keeps_its_accounts),
        cmocka_unit_test(every_instruction_set_gives_the_same_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
