/* Usage: families
 *
 * Prints the table of docs/families.md, from the families' own files. */
#include <stdio.h>

#include "model/families/others/traits.h"
#include "model/family.h"

static const char *yes_or_no(bool answer) {
    return answer ? "yes" : "no";
}

static rq_traits traits_of(const char *model_type) {
    cJSON *config = cJSON_CreateObject();
    cJSON_AddStringToObject(config, "model_type", model_type);
    const rq_traits traits = rq_traits_of(config);
    cJSON_Delete(config);
    return traits;
}

static void print_row(const rq_family *family) {
    const char *const other_names[] = {family->wrapper, family->synonym};
    const rq_traits traits = traits_of(family->wrapper ? family->wrapper : family->model_type);
    printf("| `%s`", family->model_type);
    for (size_t i = 0; i < 2; i++)
        if (other_names[i])
            printf(", `%s`", other_names[i]);
    printf(" | yes | %s | ", yes_or_no(family->read_structure));
    if (family->gguf.architecture)
        printf("as `%s`", family->gguf.architecture);
    else
        printf("no");
    printf(" | %s | %s | %s |\n", yes_or_no(!traits.compressed->is_refused),
           yes_or_no(traits.mlx.export_as != RQ_MLX_REFUSED),
           family->tried ? family->tried : "random weights");
}

int main(void) {
    puts("| `model_type` | converts | runs and calibrates | GGUF | compressed-tensors | MLX | "
         "tried with |");
    puts("| --- | --- | --- | --- | --- | --- | --- |");
    for (const rq_family *const *family = rq_families; *family; family++)
        print_row(*family);
    return 0;
}
