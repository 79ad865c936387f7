#include "verify/page/page.h"

#include <string.h>

#include "base/text.h"

#define DATA_MARK "REPORT_AS_JSON"

static const unsigned char template[] = {
#include "page.inc"
    0};

bool rq_is_report_page(const char *opening) {
    return rq_starts_with(opening, "<!doctype html>") &&
           strstr(opening, "'unsafe-inline'\">\n<title>requant-verify</title>");
}

bool rq_write_page(const rq_output *output, rq_json_builder *json, rq_error *error) {
    rq_arena arena = {0};
    const char *data = rq_json_finish(json, false, &arena, error);
    if (data) {
        const char *start = (const char *)template, *mark = strstr(start, DATA_MARK);
        fwrite(start, 1, (size_t)(mark - start), output->file);
        /* With no '<' in it, nothing in the data can end its element. */
        for (const char *at = data; *at; at++)
            if (*at == '<')
                fputs("\\u003c", output->file);
            else
                fputc(*at, output->file);
        fputs(mark + strlen(DATA_MARK), output->file);
    }
    rq_arena_free(&arena);
    return data;
}
