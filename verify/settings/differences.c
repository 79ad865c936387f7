/* Where two JSON documents differ. */
#include <stdio.h>
#include <string.h>

#include "verify/settings/comparison.h"

/* Two vocabularies may differ in every entry. */
enum { MAX_DIFFERENCES = 12 };

struct walk {
    rq_comparison *comparison;
    const rq_json_rules *rules;
    size_t differences, lacking;
    rq_label first_lacking; /* as many of their names as fit */
};

struct member {
    const cJSON *item;
    size_t place;
};

static bool is_nothing(const cJSON *item) {
    return !item || cJSON_IsNull(item) ||
           ((cJSON_IsArray(item) || cJSON_IsObject(item)) && !item->child);
}

static rq_label spelt(const cJSON *item) {
    rq_label label = {"not set"};
    if (is_nothing(item))
        return label;
    if (cJSON_IsNumber(item))
        snprintf(label.text, sizeof label.text, "%.9g", item->valuedouble);
    else if (cJSON_IsString(item))
        snprintf(label.text, sizeof label.text, "'%.120s'", item->valuestring);
    else if (!cJSON_PrintPreallocated((cJSON *)item, label.text, sizeof label.text, false))
        snprintf(label.text, sizeof label.text, "%d items", cJSON_GetArraySize(item));
    return label;
}

/* A GGUF holds its numbers as f32. */
static bool are_same_numbers(double a, double b) {
    return a == b || (isnan(a) && isnan(b)) ||
           (isfinite(b) && a != floor(a) && fabs(a - b) <= 1e-6 * fabs(b));
}

static bool are_same_scalars(const cJSON *a, const cJSON *b) {
    if (is_nothing(a) || is_nothing(b))
        return is_nothing(a) && is_nothing(b);
    if (cJSON_IsNumber(a) && cJSON_IsNumber(b))
        return are_same_numbers(a->valuedouble, b->valuedouble);
    if (cJSON_IsString(a) && cJSON_IsString(b))
        return strcmp(a->valuestring, b->valuestring) == 0;
    return cJSON_IsBool(a) && cJSON_IsBool(b) && cJSON_IsTrue(a) == cJSON_IsTrue(b);
}

static void note_lacking(struct walk *walk, const char *path) {
    char *list = walk->first_lacking.text;
    const size_t used = strlen(list), room = sizeof walk->first_lacking.text - used;
    if (walk->lacking || strlen(path) + 2 >= room)
        walk->lacking++;
    else
        snprintf(list + used, room, "%s%s", used ? ", " : "", path);
}

static bool compare_values(struct walk *walk, const char *path, const cJSON *model,
                           const cJSON *source, rq_error *error);

/* Of repeated keys, the last comes first, since that is the one that counts. */
static int by_key(const void *left, const void *right) {
    const struct member *a = left, *b = right;
    const int order = strcmp(a->item->string, b->item->string);
    return order ? order : (a->place < b->place) - (a->place > b->place);
}

/* The array ends with a member that has no item. */
static struct member *sorted_members(const cJSON *object, rq_arena *arena, rq_error *error) {
    const size_t count = (size_t)cJSON_GetArraySize(object);
    struct member *members = rq_arena_alloc(arena, count + 1, sizeof *members, error);
    const cJSON *item = object ? object->child : NULL;
    for (size_t i = 0; members && item; i++, item = item->next)
        members[i] = (struct member){item, i};
    if (members)
        qsort(members, count, sizeof *members, by_key);
    return members;
}

/* The member of this key, if it is next. */
static const cJSON *take_member(const struct member **next, const char *key) {
    const struct member *first = *next;
    while ((*next)->item && strcmp((*next)->item->string, key) == 0)
        (*next)++;
    return *next == first ? NULL : first->item;
}

static bool counts(const rq_json_rules *rules, const char *path, const char *key) {
    return !(rules->ignored && rq_matches_any(key, rules->ignored)) &&
           (*path || !rules->only || rq_matches_any(key, rules->only));
}

static bool compare_objects(struct walk *walk, const char *path, const cJSON *model,
                            const cJSON *source, rq_error *error) {
    rq_arena arena = {0};
    const struct member *a = sorted_members(model, &arena, error);
    const struct member *b = a ? sorted_members(source, &arena, error) : NULL;
    bool ok = b;
    while (ok && (a->item || b->item)) {
        const bool a_first = !b->item || (a->item && strcmp(a->item->string, b->item->string) < 0);
        const char *key = (a_first ? a : b)->item->string;
        const cJSON *ours = take_member(&a, key), *theirs = take_member(&b, key);
        if (!counts(walk->rules, path, key))
            continue;
        rq_label below;
        snprintf(below.text, sizeof below.text, "%.120s%s%.70s", path, *path ? "." : "", key);
        const bool excused = (!ours && walk->rules->may_lack[RQ_MODEL]) ||
                             (!theirs && walk->rules->may_lack[RQ_SOURCE]);
        if (!excused)
            ok = compare_values(walk, below.text, ours, theirs, error);
        else if (!is_nothing(ours ? ours : theirs))
            note_lacking(walk, below.text);
    }
    rq_arena_free(&arena);
    return ok;
}

static bool compare_arrays(struct walk *walk, const char *path, const cJSON *model,
                           const cJSON *source, rq_error *error) {
    const cJSON *a = model->child, *b = source->child;
    bool ok = true;
    for (size_t i = 0; ok && a; i++, a = a->next, b = b->next) {
        rq_label below;
        snprintf(below.text, sizeof below.text, "%.160s[%zu]", path, i);
        ok = compare_values(walk, below.text, a, b, error);
    }
    return ok;
}

static bool compare_values(struct walk *walk, const char *path, const cJSON *model,
                           const cJSON *source, rq_error *error) {
    if (walk->differences == MAX_DIFFERENCES)
        return true;
    if ((cJSON_IsObject(model) || !model) && (cJSON_IsObject(source) || !source))
        return compare_objects(walk, path, model, source, error);
    if (model && source && cJSON_IsArray(model) && cJSON_IsArray(source) &&
        cJSON_GetArraySize(model) == cJSON_GetArraySize(source))
        return compare_arrays(walk, path, model, source, error);
    if (are_same_scalars(model, source))
        return true;
    const rq_json_rules *rules = walk->rules;
    walk->differences++;
    return rq_report_failure(walk->comparison->report,
                             (rq_failure){.check = rules->check, .file = rules->file}, error,
                             "%s%s%s is %s, and %s in the source", rules->file ? rules->file : "",
                             rules->file ? ": " : "", path, spelt(model).text, spelt(source).text);
}

bool rq_compare_json(rq_comparison *comparison, const rq_json_rules *rules, const cJSON *model,
                     const cJSON *source, rq_error *error) {
    struct walk walk = {comparison, .rules = rules};
    if (!compare_values(&walk, "", model, source, error))
        return false;
    char more[32] = "";
    if (walk.lacking)
        snprintf(more, sizeof more, " and %zu more", walk.lacking);
    return !(*walk.first_lacking.text || walk.lacking) ||
           rq_report_gap(comparison->report, error, "%s%s, which only one of the two states",
                         walk.first_lacking.text, more);
}

bool rq_compare_descriptions(rq_comparison *comparison, const rq_json_rules *rules,
                             rq_describer *describe, rq_error *error) {
    rq_json_builder json[RQ_SIDES] = {rq_json_begin(), rq_json_begin()};
    bool ok = true;
    for (int side = 0; ok && side < RQ_SIDES; side++)
        ok = describe(comparison, &comparison->sides[side], &json[side], error) &&
             ((json[side].root && !json[side].failed) || rq_fail_memory(error));
    ok = ok && rq_compare_json(comparison, rules, json[RQ_MODEL].root, json[RQ_SOURCE].root, error);
    cJSON_Delete(json[RQ_MODEL].root);
    cJSON_Delete(json[RQ_SOURCE].root);
    return ok;
}

void rq_describe_as(rq_json_builder *json, cJSON *parent, const char *key, const cJSON *value) {
    if (!value)
        return;
    cJSON *copy = cJSON_Duplicate(value, true);
    if (!cJSON_AddItemToObject(parent, key, copy)) { /* where a key repeats, the last one counts */
        cJSON_Delete(copy);
        json->failed = true;
    }
}
