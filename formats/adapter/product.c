#include "formats/adapter/product.h"

#include <math.h>

static void add_columns(const rq_product *product, size_t begin, size_t end) {
    for (size_t row = 0; row < product->rows; row++) {
        const float *left = product->left + row * product->left_stride;
        float *values = product->values + row * product->values_stride;
        for (size_t col = begin; col < end; col++) {
            float sum = 0;
            for (size_t r = 0; r < product->rank; r++)
                sum = fmaf(left[r], product->right[r * product->cols + col], sum);
            values[col] = fmaf(product->scale, sum, values[col]);
        }
    }
}

static void add_first_columns(const rq_product *product, size_t count) {
    add_columns(product, 0, count);
}

void rq_add_product(const rq_product *product, rq_isa isa) {
    static rq_product_kernel *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(add_first_columns, rq_add_product);
    const size_t whole = product->cols - product->cols % RQ_PRODUCT_STEP;
    variants[isa](product, whole);
    add_columns(product, whole, product->cols);
}
