#include "text/chat/jinja/render.h"

#include <locale.h>

#include "text/chat/jinja/evaluate.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/origins.h"
#include "text/json_string.h"

/* What any template gets, and what each value and each byte of its variables adds. Work grows the
 * faster, since some templates search all the messages for each of them. */
enum { WORK = 1 << 30, WORK_OF_A_VALUE = 1 << 20, WORK_OF_A_BYTE = 1 << 10 };
enum { MEMORY = 256 << 20, MEMORY_OF_A_VALUE = 4 << 10, MEMORY_OF_A_BYTE = 32 };

static rq_string import_string(rq_jinja *run, const char *text, int origin) {
    const rq_string given = rq_string_of(text);
    run->work_left += WORK_OF_A_BYTE * given.size;
    run->memory_left += MEMORY_OF_A_BYTE * given.size;
    const rq_string string = rq_json_restore_zeros(rq_terminated(run, given));
    rq_origin_set(run, string, (uint8_t)origin);
    return string;
}

static rq_value import(rq_jinja *run, const cJSON *item) {
    run->work_left += WORK_OF_A_VALUE;
    run->memory_left += MEMORY_OF_A_VALUE;
    if (cJSON_IsString(item))
        return rq_value_string(import_string(run, item->valuestring, item->valueint));
    if (cJSON_IsRaw(item))
        return rq_value_number(item->valuestring);
    if (!cJSON_IsArray(item) && !cJSON_IsObject(item))
        return cJSON_IsBool(item) ? rq_value_boolean(cJSON_IsTrue(item)) : RQ_NONE;
    rq_value all = {.kind = cJSON_IsArray(item) ? RQ_VALUE_LIST : RQ_VALUE_DICTIONARY};
    for (const cJSON *child = item->child; child; child = child->next) {
        const rq_value value = import(run, child);
        if (all.kind == RQ_VALUE_LIST)
            rq_list_append(run, &all.list, value);
        else
            rq_dictionary_set(run, &all,
                              rq_value_string(import_string(run, child->string, item->valueint)),
                              value);
    }
    return all;
}

static bool try_to_render(rq_jinja *run, const char *source, const cJSON *variables,
                          rq_arena *arena, rq_traced_text *printed) {
    if (setjmp(run->failure))
        return false;
    const rq_node *body = rq_jinja_parse(run, source);
    rq_scope *given = rq_scope_open(run, NULL);
    for (const cJSON *item = variables->child; item; item = item->next)
        rq_scope_set(run, given, rq_string_of(item->string), import(run, item));
    const rq_string text = rq_jinja_run_block(run, given, body).string;

    char *copy = rq_arena_alloc(arena, text.size + 1, 1, run->error);
    uint8_t *origins = rq_arena_alloc(arena, text.size + 1, 1, run->error);
    if (!copy || !origins)
        return false;
    rq_origins_read(run, text, origins);
    *printed = (rq_traced_text){{memcpy(copy, text.data, text.size), text.size}, origins};
    return true;
}

bool rq_jinja_render(const char *source, const cJSON *variables, rq_arena *arena,
                     rq_traced_text *printed, rq_error *error) {
    /* The program's own locale may write a half as 0,5. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return rq_fail_memory(error);
    const locale_t own = uselocale(plain);
    rq_jinja run = {.work_left = WORK, .memory_left = MEMORY, .line = 1, .error = error};
    const bool ok = try_to_render(&run, source, variables, arena, printed);
    uselocale(own);
    freelocale(plain);
    rq_arena_free(&run.arena);
    return ok;
}
