/* Converts a checkpoint with the installed library, and lists the result. */
#include <requant.h>
#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 3)
        return RQ_BAD_USAGE;
    const char *options[] = {"preset=int4", NULL};
    rq_error error;
    rq_checkpoint *model = NULL;
    if (rq_convert(argv[1], argv[2], options, NULL, NULL, NULL, &error))
        model = rq_checkpoint_open(argv[2], &error);
    if (!model) {
        fprintf(stderr, "%s\n", error.message);
        return (int)error.status;
    }
    for (size_t i = 0; i < rq_checkpoint_tensor_count(model); i++)
        puts(rq_tensor_name(rq_checkpoint_tensor(model, i)));
    rq_checkpoint_close(model);
}
