/* GPT-2 and Gemma, whose norms, activations, positions, windows and caps are not Llama's. */
#include "bench/gpu/check.h"

void check_families(session &run) {
    /* Windows that are less than a warp's queries, more than a split, and more than a tile. */
    const model_shape ragged[] = {
        {"gpt2", "gpt2", 2, 66, 101, 3, 3, 22, 131, true, true},
        model_shape{"gemma2", "gemma2", 2, 43, 33, 2, 1, 22, 67, false, true}.sliding(5),
        model_shape{"gemma3", "gemma3_text", 2, 43, 33, 1, 1, 72, 67, false, true}.sliding(37),
        model_shape{"wide gemma2", "gemma2", 1, 24, 9, 1, 1, 136, 31, true, true}.sliding(67),
    };
    const model_recipe assorted = {
        {"int4:g32", "int8:g32", "fp8", "unary", "f16", "int5", "bf16", "f32"}, "int8", false};
    check_model(run,
                model_shape{"stream above f16", "gemma3_text", 2, 40, 9, 2, 1, 8, 31}.sliding(4),
                {{"bf16", "fp8"}, "bf16", false, nullptr, 1, 1, 1e6f}, 6, 18);
    check_model(run, model_shape{"deep gemma2", "gemma2", 1, 8, 16400, 1, 1, 8, 11}.sliding(4),
                {{"int8"}, "bf16", false}, 1, 9);
    check_huge_scores(run, {"a huge norm bias", "gpt2", 1, 16, 9, 2, 2, 8, 31, true, true});
    if (run.quick) {
        check_model(run, ragged[0], assorted, 9, 20);
        check_model(run, ragged[1], {{"bf16"}, "f16", false}, 12, 145);
        check_model(run, ragged[2], assorted, 42, 145);
        check_model(run, ragged[3], {{"int8"}, "bf16", false}, 5, 145);
        return;
    }
    for (const model_shape &shape : ragged) {
        check_model(run, shape, assorted, 2300, 2300);
        for (const char *encoding : {"int8", "int4", "fp8", "bf16"})
            check_model(run, shape, {{encoding}, encoding, false}, 300, 300);
    }
    /* Real widths. The larger models have a small vocabulary, for the reference's sake. */
    const model_shape real[] = {
        {"GPT-2", "gpt2", 2, 768, 3072, 12, 12, 64, 50257, true, true},
        model_shape{"Gemma 2 2B", "gemma2", 2, 2304, 9216, 8, 4, 256, 250}.sliding(100),
        model_shape{"Gemma 2 9B", "gemma2", 2, 3584, 14336, 16, 8, 256, 250}.sliding(100),
        model_shape{"Gemma 2 27B", "gemma2", 1, 4608, 36864, 32, 16, 128, 250}.sliding(100),
        model_shape{"Gemma 3 270M", "gemma3_text", 2, 640, 2048, 4, 1, 256, 262144}.sliding(100),
        model_shape{"Gemma 3 1B", "gemma3_text", 2, 1152, 6912, 4, 1, 256, 250}.sliding(100),
        model_shape{"Gemma 3 4B", "gemma3_text", 2, 2560, 10240, 8, 4, 256, 250}.sliding(100),
        model_shape{"Gemma 3 27B", "gemma3_text", 2, 5376, 21504, 32, 16, 128, 250}.sliding(100),
    };
    for (const model_shape &shape : real)
        check_model(run, shape, {{"int4", "int8"}, "int8", true}, 200, 200);
}
