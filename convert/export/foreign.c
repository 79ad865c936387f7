#include "convert/export/foreign.h"

#include "formats/usual.h"

bool rq_refuse_foreign_layouts(const rq_checkpoint *source, rq_error *error) {
    const rq_tensor *foreign = rq_find_foreign_tensor(source);
    return !foreign ||
           rq_fail(error,
                   "%s: %s is not laid out as transformers has it, and we cannot give it "
                   "that layout; start from the original checkpoint",
                   source->path, foreign->name);
}
