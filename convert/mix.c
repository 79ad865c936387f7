#include "convert/mix.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "formats/names.h"
#include "model/config.h"
#include "model/families/others/traits.h"
#include "model/family.h"

extern const rq_codec rq_q2_k, rq_q3_k, rq_q4_k, rq_q5_k, rq_q6_k, rq_q4_0, rq_q4_1, rq_q5_0,
    rq_q5_1, rq_q8_0, rq_iq2_s, rq_iq3_xxs, rq_iq3_s, rq_iq4_nl, rq_iq4_xs;

/* clang-format off */
enum file_type {
    F32, F16, Q4_0, Q4_1, Q8_0 = 7, Q5_0, Q5_1, Q2_K, Q3_K_S, Q3_K_M, Q3_K_L, Q4_K_S, Q4_K_M, Q5_K_S,
    Q5_K_M, Q6_K, Q2_K_S = 21, IQ3_XS, IQ3_XXS, IQ4_NL = 25, IQ3_S, IQ3_M, IQ2_M = 29, IQ4_XS,
    BF16 = 32,
};

#define SIZE(name, codec) {#name, name, {&(codec), 0}, false}
#define PLAIN(name, codec, option) {#name, name, {&(codec), option}, true}

static const rq_mix mixes[] = {
    SIZE(Q2_K_S, rq_q2_k), SIZE(Q2_K, rq_q2_k),
    SIZE(Q3_K_S, rq_q3_k), SIZE(Q3_K_M, rq_q3_k), SIZE(Q3_K_L, rq_q3_k),
    SIZE(Q4_K_S, rq_q4_k), SIZE(Q4_K_M, rq_q4_k), SIZE(IQ4_XS, rq_iq4_xs),
    SIZE(Q5_K_S, rq_q5_k), SIZE(Q5_K_M, rq_q5_k),
    SIZE(IQ2_M, rq_iq2_s), SIZE(IQ3_XXS, rq_iq3_xxs),
    SIZE(IQ3_XS, rq_iq3_s), SIZE(IQ3_S, rq_iq3_s), SIZE(IQ3_M, rq_iq3_s),
    PLAIN(Q6_K, rq_q6_k, 0), PLAIN(Q8_0, rq_q8_0, 0), PLAIN(IQ4_NL, rq_iq4_nl, 0),
    PLAIN(Q4_0, rq_q4_0, 0), PLAIN(Q4_1, rq_q4_1, 0),
    PLAIN(Q5_0, rq_q5_0, 0), PLAIN(Q5_1, rq_q5_1, 0),
    PLAIN(F16, rq_plain, RQ_F16), PLAIN(BF16, rq_plain, RQ_BF16), PLAIN(F32, rq_plain, RQ_F32),
};

static const char *const aliases[][2] = {{"Q3_K", "Q3_K_M"}, {"Q4_K", "Q4_K_M"}, {"Q5_K", "Q5_K_M"}};

enum kind { HEAD, TABLE, VALUE, KEY, QUERY, OUTPUT, GATE_OR_UP, DOWN, OTHER };

/* The first row that matches a name gives its kind. A table that is also the head counts as that. */
static const struct {
    enum kind kind;
    const char *patterns[5];
} kinds[] = {
    {HEAD,       {"output.weight"}},
    {TABLE,      {"token_embd.weight", "per_layer_token_embd.weight"}},
    {VALUE,      {"*attn_v.weight", "*attn_qkv.weight", "*attn_qkv_gate.weight", "*attn_kv_b.weight"}},
    {KEY,        {"*attn_k.weight"}},
    {QUERY,      {"*attn_q.weight"}},
    {OUTPUT,     {"*attn_output.weight"}},
    {GATE_OR_UP, {"*ffn_gate*", "*ffn_up*"}},
    {DOWN,       {"*ffn_down*"}},
    {OTHER,      {"*"}},
};

enum condition {
    ALWAYS = 0,
    /* Of the model. */
    GROUPED = 1 << 0,       /* four or more query heads share a key head */
    FOUR_EXPERTS = 1 << 1,  /* or more */
    EIGHT_EXPERTS = 1 << 2, /* exactly */
    LEAN = 1 << 3,          /* see rq_traits */
    USUAL = 1 << 4,         /* not lean */
    /* Of the tensor's place among those of its kind. */
    FIRST_TWO = 1 << 5,
    FIRST_FOUR = 1 << 6,
    FIRST_SIXTEENTH = 1 << 7,
    FIRST_EIGHTH = 1 << 8,
    FIRST_EIGHTH_BY_COUNT = 1 << 9, /* even in a mixture, where a place is otherwise a layer */
    MIDDLE = 1 << 10,                /* in neither outer eighth */
    FAVOURED = 1 << 11,              /* in an outer eighth, or every third between them */
};

/* The last row that applies wins, and one that lists no presets is for all the quantized ones.
 * llama.cpp also raises a few tensors of single models. Leaving those out only makes us smaller. */
static const struct exception {
    enum kind kind;
    unsigned conditions;
    const rq_codec *type;
    uint8_t presets[12];
} exceptions[] = {
    {HEAD,   ALWAYS,                  &rq_q6_k,    {0}},
    {HEAD,   ALWAYS,                  &rq_q5_k,    {IQ2_M, IQ3_XXS}},
    {HEAD,   ALWAYS,                  &rq_q8_0,    {Q8_0}},
    {HEAD,   LEAN,                    &rq_q8_0,    {0}},
    {TABLE,  ALWAYS,                  &rq_iq3_s,   {IQ2_M, IQ3_XXS}},

    {VALUE,  ALWAYS,                  &rq_q3_k,    {Q2_K}},
    {VALUE,  GROUPED,                 &rq_q4_k,    {Q2_K_S, Q2_K, IQ3_XXS, IQ3_XS, IQ3_S}},
    {VALUE,  ALWAYS,                  &rq_q4_k,    {Q3_K_M, IQ3_M}},
    {VALUE,  FIRST_TWO,               &rq_q5_k,    {Q3_K_M}},
    {VALUE,  ALWAYS,                  &rq_q5_k,    {Q3_K_L}},
    {VALUE,  GROUPED,                 &rq_q5_k,    {IQ4_XS, IQ4_NL}},
    {VALUE,  FIRST_FOUR,              &rq_q5_k,    {Q4_K_S}},
    {VALUE,  FAVOURED,                &rq_q6_k,    {Q4_K_M, Q5_K_M}},
    {VALUE,  EIGHT_EXPERTS,           &rq_q8_0,    {0}},
    {VALUE,  ALWAYS,                  &rq_iq3_s,   {IQ2_M}},
    {VALUE,  GROUPED,                 &rq_q4_k,    {IQ2_M}},
    {VALUE,  FOUR_EXPERTS,            &rq_q4_k,    {IQ2_M}},

    {KEY,    ALWAYS,                  &rq_iq2_s,   {IQ3_XXS}},
    {KEY,    ALWAYS,                  &rq_iq3_xxs, {IQ3_XS}},
    {KEY,    EIGHT_EXPERTS,           &rq_q8_0,    {0}},
    {KEY,    EIGHT_EXPERTS,           &rq_q4_k,    {IQ2_M}},
    {QUERY,  ALWAYS,                  &rq_iq2_s,   {IQ3_XXS}},
    {QUERY,  ALWAYS,                  &rq_iq3_xxs, {IQ3_XS}},

    {OUTPUT, ALWAYS,                  &rq_iq3_s,   {IQ2_M}},
    {OUTPUT, USUAL,                   &rq_iq3_s,   {IQ3_XXS}},
    {OUTPUT, USUAL,                   &rq_q3_k,    {Q2_K}},
    {OUTPUT, USUAL,                   &rq_q4_k,    {Q3_K_M, IQ3_M}},
    {OUTPUT, USUAL,                   &rq_q5_k,    {Q3_K_L}},
    {OUTPUT, LEAN,                    &rq_q4_k,    {Q3_K_L}},
    {OUTPUT, EIGHT_EXPERTS,           &rq_q3_k,    {Q3_K_L}},
    {OUTPUT, EIGHT_EXPERTS,           &rq_q5_k,    {Q2_K, Q3_K_S, Q3_K_M, Q4_K_S, Q4_K_M, IQ4_XS,
                                                    IQ4_NL, IQ2_M, IQ3_XXS, IQ3_XS, IQ3_S, IQ3_M}},

    {GATE_OR_UP, MIDDLE,              &rq_iq3_xxs, {IQ3_XS}},

    {DOWN,   FIRST_EIGHTH_BY_COUNT,   &rq_iq3_s,   {IQ2_M}},
    {DOWN,   ALWAYS,                  &rq_q3_k,    {Q2_K}},
    {DOWN,   FIRST_EIGHTH,            &rq_q4_k,    {Q2_K_S, IQ3_M}},
    {DOWN,   FAVOURED | EIGHT_EXPERTS, &rq_q4_k,   {IQ3_M}},
    {DOWN,   USUAL,                   &rq_q4_k,    {Q3_K_M}},
    {DOWN,   FAVOURED,                &rq_q4_k,    {Q3_K_M}},
    {DOWN,   FIRST_SIXTEENTH,         &rq_q5_k,    {Q3_K_M}},
    {DOWN,   USUAL,                   &rq_q5_k,    {Q3_K_L}},
    {DOWN,   LEAN,                    &rq_q4_k,    {Q3_K_L}},
    {DOWN,   FIRST_EIGHTH | USUAL,    &rq_q5_k,    {Q4_K_S}},
    {DOWN,   FAVOURED,                &rq_q6_k,    {Q4_K_M, Q5_K_M}},
    {DOWN,   FAVOURED | LEAN,         &rq_q5_k,    {Q4_K_M}},
    {DOWN,   FIRST_SIXTEENTH | LEAN,  &rq_q6_k,    {Q4_K_M}},
};

/* For a width that 256 does not divide. The other types of that block become IQ4_NL. */
static const rq_codec *const fallbacks[][2] = {
    {&rq_q2_k, &rq_q4_0}, {&rq_q3_k, &rq_q4_0}, {&rq_q4_k, &rq_q5_0},
    {&rq_q5_k, &rq_q5_1}, {&rq_q6_k, &rq_q8_0},
};
/* clang-format on */

const rq_mix *rq_mix_named(const char *name) {
    for (size_t i = 0; i < RQ_COUNT(aliases); i++)
        if (strcasecmp(name, aliases[i][0]) == 0)
            name = aliases[i][1];
    for (const rq_mix *mix = mixes; mix < mixes + RQ_COUNT(mixes); mix++)
        if (strcasecmp(name, mix->name) == 0)
            return mix;
    return NULL;
}

/* llama.cpp repacks Q4_K for a CPU and not IQ4_XS, which takes a third longer there. */
bool rq_mix_is_slowed_by(const rq_mix *mix, rq_encoding type) {
    return mix->base.codec == &rq_q4_k && type.codec == &rq_iq4_xs;
}

struct rq_mix_facts {
    const rq_tensor *first_piece;
    bool is_quantized;
    enum kind kind;
    unsigned conditions;
};

/* A tensor under its GGUF name. */
struct entry {
    const char *name;
    long layer;
    const rq_tensor *tensor;
    struct rq_mix_facts *facts;
};

/* llama-quantize counts tensors in this order. */
static int by_layer_and_name(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    const int order = a->layer != b->layer ? (a->layer > b->layer) - (a->layer < b->layer)
                                           : strcmp(a->name, b->name);
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

static rq_held held_by_family(const rq_checkpoint *source, const rq_tensor *tensor, rq_arena *arena,
                              rq_error *error) {
    const rq_naming *naming = rq_naming_of(source->config);
    const rq_address address = rq_parse_name(naming, tensor->name);
    rq_held held = {tensor->name, .is_fixed = rq_role_of(tensor) >= RQ_DELICATE};
    if (address.module)
        held.name = rq_arena_strdup(arena, rq_gguf_name_at(naming, address).text, error);
    return held;
}

static enum kind kind_of(const char *name) {
    size_t row = 0;
    while (!rq_matches_any(name, kinds[row].patterns))
        row++;
    return kinds[row].kind;
}

/* Of the whole model. */
struct totals {
    size_t layers, experts, of_kind[OTHER + 1];
};

static struct totals count_entries(const struct entry *entries, size_t count) {
    struct totals totals = {0};
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        const bool is_piece = entry > entries && strcmp(entry->name, entry[-1].name) == 0;
        entry->facts->first_piece = is_piece ? entry[-1].facts->first_piece : entry->tensor;
        totals.of_kind[entry->facts->kind] += !is_piece;
        totals.layers = rq_max(totals.layers, (size_t)(rq_layer_of(entry->name, true) + 1));
        if (entry->tensor->shape.rank == 3 && rq_ends_with(entry->name, "_exps.weight"))
            totals.experts = entry->tensor->shape.dims[0];
    }
    return totals;
}

static unsigned conditions_of_model(const cJSON *config, size_t experts) {
    const double heads = cJSON_GetNumberValue(rq_config_get(config, "num_attention_heads"));
    const double key_heads = cJSON_GetNumberValue(rq_config_get(config, "num_key_value_heads"));
    return (heads >= 4 * key_heads ? GROUPED : 0) | (experts >= 4 ? FOUR_EXPERTS : 0) |
           (experts == 8 ? EIGHT_EXPERTS : 0) | (rq_traits_of(config).has_lean_mix ? LEAN : USUAL);
}

static unsigned conditions_of_place(size_t place, size_t of) {
    const bool is_middle = place >= of / 8 && place < 7 * of / 8;
    return (place < 2 ? FIRST_TWO : 0) | (place < 4 ? FIRST_FOUR : 0) |
           (place < of / 16 ? FIRST_SIXTEENTH : 0) | (place < of / 8 ? FIRST_EIGHTH : 0) |
           (is_middle ? MIDDLE : 0) | (!is_middle || (place - of / 8) % 3 == 2 ? FAVOURED : 0);
}

static void find_conditions(const struct entry *entries, size_t count, const cJSON *config) {
    const struct totals totals = count_entries(entries, count);
    const unsigned of_model = conditions_of_model(config, totals.experts);
    size_t seen[OTHER + 1][2] = {0}; /* gates and up projections are counted apart */
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        struct rq_mix_facts *facts = entry->facts;
        if (facts->first_piece != entry->tensor) {
            *facts = *entry[-1].facts;
            continue;
        }
        if (!facts->is_quantized)
            continue;
        if (facts->kind == TABLE && !totals.of_kind[HEAD])
            facts->kind = HEAD;
        const size_t before = seen[facts->kind][strstr(entry->name, "ffn_up") != NULL]++;
        const size_t place =
            totals.experts > 1 && entry->layer >= 0 ? (size_t)entry->layer : before;
        facts->conditions =
            of_model | (before < totals.layers / 8 ? FIRST_EIGHTH_BY_COUNT : 0) |
            (facts->kind == VALUE ? conditions_of_place(before, totals.of_kind[VALUE])
                                  : conditions_of_place(place, totals.layers));
    }
}

bool rq_mix_survey_make(rq_mix_survey *survey, const rq_checkpoint *source, const rq_held *held,
                        rq_arena *arena, rq_error *error) {
    struct entry *entries = rq_arena_alloc(arena, source->tensor_count, sizeof *entries, error);
    *survey = (rq_mix_survey){
        source, rq_arena_alloc(arena, source->tensor_count, sizeof *survey->facts, error)};
    if (!entries || !survey->facts)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const rq_held own = held ? held[i] : held_by_family(source, tensor, arena, error);
        survey->facts[i].first_piece = tensor;
        if (!own.name && !held)
            return false;
        if (!own.name)
            continue;
        survey->facts[i].is_quantized = !own.is_fixed;
        survey->facts[i].kind = kind_of(own.name);
        const long layer = rq_starts_with(own.name, "blk.") ? rq_layer_of(own.name, true) : -1;
        entries[count++] = (struct entry){own.name, layer, tensor, &survey->facts[i]};
    }
    qsort(entries, count, sizeof *entries, by_layer_and_name);
    find_conditions(entries, count, source->config);
    return true;
}

static const struct rq_mix_facts *facts_of(const rq_mix_survey *survey, const rq_tensor *tensor) {
    return &survey->facts[tensor - survey->source->tensors];
}

const rq_tensor *rq_first_piece(const rq_mix_survey *survey, const rq_tensor *tensor) {
    return facts_of(survey, tensor)->first_piece;
}

bool rq_is_head(const rq_mix_survey *survey, const rq_tensor *tensor) {
    return facts_of(survey, tensor)->kind == HEAD;
}

rq_encoding rq_mix_wish(const rq_mix *mix, const rq_mix_survey *survey, const rq_tensor *tensor) {
    const struct rq_mix_facts *facts = facts_of(survey, tensor);
    rq_encoding type = facts->is_quantized ? mix->base : (rq_encoding){0};
    if (!type.codec || type.codec == &rq_plain)
        return type;
    for (const struct exception *row = exceptions; row < exceptions + RQ_COUNT(exceptions); row++)
        if (row->kind == facts->kind && !(row->conditions & ~facts->conditions) &&
            (!row->presets[0] || memchr(row->presets, (int)mix->file_type, sizeof row->presets)))
            type.codec = row->type;
    return type;
}

rq_encoding rq_mix_type(const rq_mix *mix, const rq_mix_survey *survey, const rq_tensor *tensor) {
    const rq_encoding wish = rq_mix_wish(mix, survey, tensor);
    const size_t cols = rq_tensor_cols(tensor);
    if (!wish.codec || rq_encoding_takes_width(wish, cols))
        return wish;
    rq_encoding type = {&rq_iq4_nl, 0};
    for (size_t i = 0; i < RQ_COUNT(fallbacks); i++)
        if (fallbacks[i][0] == wish.codec)
            type.codec = fallbacks[i][1];
    if (rq_is_head(survey, tensor))
        type.codec = &rq_q8_0;
    return rq_encoding_takes_width(type, cols) ? type : rq_plain_encoding(RQ_F16);
}

/* In bytes, but zero for a plain mix whose types all the layers have. It is infinite where the name
 * would promise a type that the file may well lack. */
static double distance_to(const rq_mix *mix, const rq_mix_survey *survey,
                          const rq_encoding *types) {
    const rq_checkpoint *source = survey->source;
    bool layers_agree = mix->is_plain;
    double excess = 0;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const rq_encoding theirs = rq_mix_type(mix, survey, tensor);
        if (!theirs.codec || !types[i].codec)
            continue;
        excess += (double)rq_encoded_bytes(types[i], &tensor->shape) -
                  (double)rq_encoded_bytes(theirs, &tensor->shape);
        layers_agree &= survey->facts[i].kind <= TABLE || rq_encoding_equal(types[i], theirs) ||
                        rq_encoding_equal(types[i], mix->base);
    }
    const bool stands_for_a_size =
        mix->is_plain ? rq_encoding_bits(mix->base) > 6 : rq_encoding_is_writable(mix->base);
    return layers_agree ? 0 : stands_for_a_size ? 1 + fabs(excess) : INFINITY;
}

const rq_mix *rq_nearest_mix(const rq_mix_survey *survey, const rq_encoding *types) {
    const rq_mix *nearest = NULL;
    double least = INFINITY;
    for (const rq_mix *mix = mixes; mix < mixes + RQ_COUNT(mixes); mix++) {
        const double distance = distance_to(mix, survey, types);
        if (distance < least) {
            least = distance;
            nearest = mix;
        }
    }
    return nearest;
}
