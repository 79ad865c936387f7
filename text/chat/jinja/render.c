#include "text/chat/jinja/render.h"

#include <locale.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/evaluate.h"
#include "text/chat/jinja/origins.h"
#include "text/json_string.h"

/* What any template gets, what each value and each byte of its variables adds, and the most that
 * this comes to. */
typedef struct allowance {
    uint64_t least, of_a_value, of_a_byte, most;
} allowance;

/* Work grows the faster, since some templates search all the messages for each of them. */
static const allowance work = {1 << 30, 1 << 20, 1 << 10, 1ULL << 35};
static const allowance memory = {256 << 20, 4 << 10, 32, 2ULL << 30};

static uint64_t added_by(const allowance *rates, const cJSON *item) {
    uint64_t sum = rates->of_a_value;
    sum += item->string ? rates->of_a_byte * strlen(item->string) : 0;
    sum += cJSON_IsString(item) ? rates->of_a_byte * strlen(item->valuestring) : 0;
    for (const cJSON *child = item->child; child; child = child->next)
        sum += added_by(rates, child);
    return sum;
}

static uint64_t allow(const allowance *rates, const cJSON *variables) {
    return rq_min(rates->least + added_by(rates, variables), rates->most);
}

static rq_value import_string(rq_jinja *run, const char *text, int origin) {
    const rq_string string = rq_json_restore_zeros(rq_terminated(run, rq_string_of(text)));
    rq_origin_set(run, string, (uint8_t)origin);
    return rq_value_string(string);
}

/* A key that is repeated has its first place and its last value, as in Python. Sorting finds those,
 * where a look-up for each key would take quadratic time. */
static rq_value make_dictionary(rq_jinja *run, rq_value *keys, rq_list values) {
    if (!keys)
        return RQ_EMPTY_DICTIONARY;
    rq_list order = {rq_jinja_alloc(run, values.count, sizeof(rq_value)), values.count};
    for (size_t i = 0; i < order.count; i++)
        order.items[i] = rq_value_integer((int64_t)i);
    order = rq_list_sorted(run, order, keys, false);
    for (size_t i = order.count; i-- > 1;) {
        const int64_t earlier = order.items[i - 1].integer, later = order.items[i].integer;
        if (rq_values_equal(run, keys[earlier], keys[later])) {
            values.items[earlier] = values.items[later];
            keys[later] = RQ_UNDEFINED;
        }
    }
    size_t count = 0;
    for (size_t i = 0; i < values.count; i++)
        if (keys[i].kind != RQ_VALUE_UNDEFINED) {
            keys[count] = keys[i];
            values.items[count++] = values.items[i];
        }
    return (rq_value){.kind = RQ_VALUE_DICTIONARY, .list = {values.items, count}, .keys = keys};
}

static rq_value import(rq_jinja *run, const cJSON *item) {
    if (cJSON_IsString(item))
        return import_string(run, item->valuestring, item->valueint);
    if (cJSON_IsRaw(item))
        return rq_value_number(item->valuestring);
    if (!cJSON_IsArray(item) && !cJSON_IsObject(item))
        return cJSON_IsBool(item) ? rq_value_boolean(cJSON_IsTrue(item)) : RQ_NONE;
    rq_list keys = {0}, values = {0};
    for (const cJSON *child = item->child; child; child = child->next) {
        rq_list_append(run, &values, import(run, child));
        if (cJSON_IsObject(item))
            rq_list_append(run, &keys, import_string(run, child->string, item->valueint));
    }
    return cJSON_IsObject(item) ? make_dictionary(run, keys.items, values)
                                : rq_value_array(RQ_VALUE_LIST, values);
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
    rq_jinja run = {.work_left = allow(&work, variables),
                    .memory_left = allow(&memory, variables),
                    .line = 1,
                    .error = error};
    const bool ok = try_to_render(&run, source, variables, arena, printed);
    uselocale(own);
    freelocale(plain);
    rq_arena_free(&run.arena);
    return ok;
}
