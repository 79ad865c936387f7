/* Writes an importance matrix as llama-imatrix does. */
#include <float.h>

#include "base/output.h"
#include "formats/gguf/builder.h"
#include "formats/gguf/imatrix.h"
#include "formats/gguf/parts.h"

enum { F32_TYPE = 0 };

struct array {
    const char *name;
    rq_shape shape;
    const float *values;
};

static size_t padded_bytes(const struct array *array) {
    return rq_round_up(rq_shape_count(&array->shape) * sizeof(float), RQ_GGUF_ALIGNMENT);
}

/* llama.cpp's where the family has one, and otherwise the tensor's own. There are two where it has
 * the tensor in parts, unless those are by head: their sums would have to be too. */
static size_t find_names(const rq_gguf_model *model, const rq_tensor *tensor, rq_label names[2],
                         unsigned *changes) {
    snprintf(names->text, sizeof names->text, "%s", tensor->name);
    if (!model->family || !tensor->module || rq_module_is_predictor(tensor->module))
        return 1;
    const rq_naming *naming = model->family->naming;
    const rq_address address = rq_parse_name(naming, tensor->name);
    if (!rq_names_of(naming, address.module))
        return 1;
    *changes = rq_names_of(naming, address.module)->changes & model->changes;
    rq_address parts[2];
    const bool is_parted = rq_gguf_parts_of(model->family, address, parts) == 2;
    for (size_t i = 0; i < 2; i++)
        names[i] = rq_gguf_name_at(naming, is_parted ? parts[i] : address);
    return is_parted ? 2 : 1;
}

static bool reorder(const rq_gguf_model *model, struct array *sums, rq_arena *arena,
                    rq_error *error) {
    const size_t cols = sums->shape.dims[1], count = rq_shape_count(&sums->shape);
    uint32_t *order = rq_arena_alloc(arena, cols, sizeof *order, error);
    float *moved = rq_arena_alloc(arena, count, sizeof *moved, error);
    if (!order || !moved)
        return false;
    if (!rq_gguf_order(RQ_GGUF_VALUE_COLUMNS, &model->sizes, cols, order))
        return rq_fail(error, "%s: %s does not fit the heads in the config",
                       model->checkpoint->path, sums->name);
    for (size_t i = 0; i < count; i++)
        moved[i - i % cols + order[i % cols]] = sums->values[i];
    sums->values = moved;
    return true;
}

/* Appends the sums, and then the counts. */
static bool lay_out(const rq_gguf_model *model, const rq_importance *given, struct array *arrays,
                    size_t *count, rq_arena *arena, rq_error *error) {
    const char *path = model->checkpoint->path;
    const rq_tensor *tensor = rq_checkpoint_find_logical(model->checkpoint, given->tensor);
    if (!tensor || tensor->shape.rank < 2 || tensor->shape.rank > 3)
        return rq_fail_usage(error, "%s has no matrix %s", path, given->tensor);
    const size_t cols = rq_tensor_cols(tensor);
    const size_t matrices = tensor->shape.rank == 3 ? tensor->shape.dims[0] : 1;
    for (size_t i = 0; i < matrices * cols; i++)
        if (!(given->sums[i] >= 0 && given->sums[i] <= FLT_MAX))
            return rq_fail(error, "%s: the inputs of %s have a sum of squares that is %g", path,
                           tensor->name, given->sums[i]);
    unsigned changes = 0;
    rq_label names[2];
    for (size_t i = 0, parts = find_names(model, tensor, names, &changes); i < parts; i++) {
        struct array *pair = arrays + *count;
        *count += 2;
        pair[0] = (struct array){rq_arena_printf(arena, error, "%s.in_sum2", names[i].text),
                                 {2, {matrices, cols}},
                                 given->sums};
        pair[1] = (struct array){rq_arena_printf(arena, error, "%s.counts", names[i].text),
                                 {2, {matrices, 1}},
                                 given->counts};
        if (!pair[0].name || !pair[1].name ||
            (changes & RQ_GGUF_VALUE_COLUMNS && !reorder(model, pair, arena, error)))
            return false;
    }
    return true;
}

static const void *make_header(const rq_imatrix_contents *contents, const struct array *arrays,
                               size_t count, size_t *size, rq_arena *arena, rq_error *error) {
    rq_gguf_builder builder;
    if (!rq_gguf_begin(&builder, NULL, error))
        return NULL;
    rq_gguf_add_text(&builder, "general.type", "imatrix");
    rq_gguf_add_array(&builder, "imatrix.datasets", RQ_GGUF_STRING, contents->text_count);
    for (size_t i = 0; i < contents->text_count; i++) {
        const char *name = rq_path_name(contents->texts[i]);
        rq_gguf_put_text(&builder, name, strlen(name));
    }
    rq_gguf_add_number(&builder, "imatrix.chunk_count", RQ_GGUF_U32, (double)contents->windows);
    rq_gguf_add_number(&builder, "imatrix.chunk_size", RQ_GGUF_U32, (double)contents->context);
    for (size_t i = 0, offset = 0; i < count; offset += padded_bytes(&arrays[i++]))
        rq_gguf_add_tensor(&builder, arrays[i].name, &arrays[i].shape, F32_TYPE, offset);
    return rq_gguf_finish(&builder, size, arena, error);
}

static bool is_never_ours(const char *opening) {
    (void)opening;
    return false;
}

static bool write_file(const rq_checkpoint *source, const rq_imatrix_contents *contents,
                       const char *path, bool force, rq_arena *arena, rq_error *error) {
    static const char zeros[RQ_GGUF_ALIGNMENT];
    const rq_gguf_model model = rq_gguf_model_for(source);
    struct array *arrays = rq_arena_alloc(arena, 4 * contents->count, sizeof *arrays, error);
    if (!arrays)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < contents->count; i++)
        if (!lay_out(&model, &contents->entries[i], arrays, &count, arena, error))
            return false;
    size_t size;
    const void *header = make_header(contents, arrays, count, &size, arena, error);
    rq_output output = {0};
    if (!header || !rq_output_create(&output, path, force ? rq_any_opening : is_never_ours, error))
        return rq_output_end(&output, false, error);
    fwrite(header, 1, size, output.file);
    for (const struct array *array = arrays; array < arrays + count; array++) {
        const size_t bytes = rq_shape_count(&array->shape) * sizeof(float);
        fwrite(array->values, 1, bytes, output.file);
        fwrite(zeros, 1, padded_bytes(array) - bytes, output.file);
    }
    return rq_output_end(&output, true, error);
}

bool rq_imatrix_write(const rq_checkpoint *source, const rq_imatrix_contents *contents,
                      const char *path, bool force, rq_error *error) {
    if (!contents->count)
        return rq_fail(error, "%s: the text reached none of its matrices", source->path);
    rq_arena arena = {0};
    const bool ok = write_file(source, contents, path, force, &arena, error);
    rq_arena_free(&arena);
    return ok;
}
