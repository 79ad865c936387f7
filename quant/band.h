/* A band: consecutive rows of one matrix, encoded, in memory. Everything streams in bands. */
#pragma once

#include "base/isa.h"
#include "quant/encoding.h"

/* The widest matrix that is quantized, since a band holds whole rows. */
enum { RQ_MAX_COLS = 1 << 20 };

typedef enum rq_method {
    RQ_SEARCH, /* fits each group's scale and offset */
    RQ_RTN,    /* takes them from the group's extremes */
} rq_method;

typedef struct rq_band {
    rq_encoding encoding;
    size_t first_row; /* in its matrix: it places the band among fp8's blocks */
    size_t rows, cols;
    void *parts[RQ_MAX_PARTS]; /* each starts at the stored row that serves `first_row` */
} rq_band;

/* Where the band's share of a part starts within its matrix's, and how long it is. */
size_t rq_band_part_offset(const rq_band *band, int part);
size_t rq_band_part_bytes(const rq_band *band, int part);
/* The same, less what the bands before it hold too. */
size_t rq_band_own_bytes(const rq_band *band, int part);

/* The memory that rq_band_place needs. */
size_t rq_band_bytes(const rq_band *band);
/* Points the parts into `memory`, each a multiple of 64 bytes from its start. */
void rq_band_place(rq_band *band, void *memory);

/* A view of up to `rows` rows, from the band's row `first`. */
rq_band rq_band_slice(const rq_band *band, size_t first, size_t rows);

/* Between bands of the same rows. */
void rq_band_copy(const rq_band *to, const rq_band *from);

/* A band that is encoded must start on a multiple of this many rows, and end on one or with its
 * matrix. */
size_t rq_encode_step(rq_encoding encoding);

/* `values` is [rows, cols]. Every instruction set gives the same bits, both ways.
 *
 * Values to encode must be finite. Where a scale is too large for its type, the band decodes to
 * values that are not. So does a trellis that finds no memory, which rq_trellis_encode reports. */
void rq_decode(const rq_band *band, float *values, rq_isa isa);
void rq_encode(const rq_band *band, const float *values, rq_method method, rq_isa isa);

/* Some encodings have a scale that whole matrices share, which rq_encode takes from the band alone.
 * Here it comes from `peak`, the largest magnitude in those matrices, unless that is zero. */
bool rq_needs_peak(rq_encoding encoding);
void rq_encode_under(const rq_band *band, const float *values, float peak, rq_method method,
                     rq_isa isa);
