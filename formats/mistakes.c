#include "formats/mistakes.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"

const char *rq_mistaken_for(const char *start, const char *otherwise) {
    if (rq_starts_with(start, "version https://git-lfs"))
        return "a Git LFS pointer: the weights were not downloaded (git lfs pull)";
    if (strcasestr(start, "<!doctype") || strcasestr(start, "<html") || strstr(start, "<?xml"))
        return "a web page: the weights were not downloaded; check the address and your access";
    if (rq_starts_with(start, "GGUF"))
        return "a GGUF file, not safetensors; give the file itself as the source";
    if (rq_starts_with(start, "PK\3\4") || rq_starts_with(start, "\x80\x02"))
        return "pickle weights: load them in transformers and call save_pretrained, which writes "
               "safetensors";
    return otherwise;
}

bool rq_require_bytes(const rq_file *file, uint64_t needed, bool exact, rq_error *error) {
    return needed <= file->size ||
           rq_fail(error,
                   "truncated: it has %" PRIu64 " bytes, and should have %s%" PRIu64
                   "; download or copy it again",
                   file->size, exact ? "" : "at least ", needed);
}
