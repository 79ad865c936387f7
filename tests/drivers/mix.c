/* Usage: mix MODEL PRESET...
 *
 * Prints, for each preset, its name and file type, and then the type of each of the model's
 * matrices in llama-quantize's mix, by the tensor's name. */
#include "convert/mix.h"

#include <stdio.h>

#include "requant.h"

static void print_mix(const rq_mix *mix, const rq_mix_survey *survey) {
    printf("%s file_type %u\n", mix->name, mix->file_type);
    for (size_t i = 0; i < survey->source->tensor_count; i++) {
        const rq_tensor *tensor = &survey->source->tensors[i];
        const rq_encoding type = rq_mix_type(mix, survey, tensor);
        if (type.codec)
            printf("%s %s %s\n", mix->name, tensor->name, rq_encoding_label(type).text);
    }
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    rq_error error = {0};
    rq_arena arena = {0};
    rq_mix_survey survey;
    rq_checkpoint *model = rq_checkpoint_open(argv[1], &error);
    const bool ok = model && rq_mix_survey_make(&survey, model, NULL, &arena, &error);
    for (int i = 2; ok && i < argc; i++)
        print_mix(rq_mix_named(argv[i]), &survey);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    rq_arena_free(&arena);
    rq_checkpoint_close(model);
    return !ok;
}
