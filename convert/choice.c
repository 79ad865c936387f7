#include "convert/choice.h"

#include <string.h>

#include "formats/names.h"
#include "formats/tied.h"
#include "quant/codec.h"

/* The most that a rule does, over all the tensors. */
enum reach { NO_TENSOR, NO_MATRIX, ONLY_THE_REPEAT, APPLIES };

/* The tensors that did not get the encoding that was asked for, for one reason. */
struct tally {
    size_t count;
    const rq_tensor *first;
    rq_encoding wanted, given;
};

struct chooser {
    const rq_recipe *recipe;
    const rq_checkpoint *source;
    const rq_tensor *repeat; /* NULL, or a head that repeats the embedding */
    bool fp8_source;
    rq_mix_survey survey; /* only for a mix */

    rq_choice *choices;
    size_t *last_rules;  /* by tensor, counting from 1; a group's is at its leader */
    size_t *own_rules;   /* the same, of those that name the tensor itself */
    enum reach *reaches; /* by rule */
    size_t at;           /* the tensor that rules are being matched with */
    struct tally narrowed, unwidened, joined;
};

rq_encoding rq_kept_encoding(const rq_tensor *tensor) {
    return tensor->encoding.codec == &rq_affine ? rq_fitting_encoding(tensor->encoding)
                                                : tensor->encoding;
}

static bool has_fp8(const rq_checkpoint *source) {
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_starts_with(rq_tensor_label(&source->tensors[i]).text, "fp8"))
            return true;
    return false;
}

static rq_choice begin_choice(const struct chooser *chooser, size_t index) {
    const rq_tensor *tensor = &chooser->source->tensors[index];
    const size_t cols = rq_tensor_cols(tensor);
    if (!chooser->recipe->target.held)
        return (rq_choice){.is_stored = tensor != chooser->repeat,
                           .is_open = rq_role_of(tensor) < RQ_DELICATE && cols <= RQ_MAX_COLS,
                           .kept = rq_kept_encoding(tensor),
                           .width = cols,
                           .leader = tensor};
    const rq_held *held = &chooser->recipe->target.held[index];
    const bool is_gguf = chooser->recipe->target.format == RQ_GGUF_FORMAT;
    return (rq_choice){.is_stored = held->name,
                       .is_open = !held->is_fixed && cols <= RQ_MAX_COLS &&
                                  (is_gguf || rq_role_of(tensor) < RQ_DELICATE),
                       .kept = held->kept,
                       .width = held->run ? held->run : cols,
                       .leader = is_gguf ? rq_first_piece(&chooser->survey, tensor) : held->leader};
}

static bool can_take(const struct chooser *chooser, size_t index, rq_encoding encoding) {
    const rq_held *held = chooser->recipe->target.held;
    const rq_tensor *tensor = &chooser->source->tensors[index];
    if (held)
        return held[index].name && (!held[index].is_fixed || !encoding.codec ||
                                    rq_encoding_equal(encoding, held[index].kept));
    if (encoding.codec == &rq_plain)
        return rq_encoding_is_real(tensor->encoding);
    return !encoding.codec || rq_role_of(tensor) != RQ_OTHER;
}

static size_t *last_rule_of(const struct chooser *chooser, size_t index) {
    return &chooser->last_rules[chooser->choices[index].leader - chooser->source->tensors];
}

static void note_match(void *context, size_t rule) {
    const struct chooser *chooser = context;
    const size_t at = chooser->at;
    const bool is_repeat =
        &chooser->source->tensors[at] == chooser->repeat && !chooser->choices[at].is_stored;
    const enum reach reach = is_repeat ? ONLY_THE_REPEAT
                             : can_take(chooser, at, chooser->recipe->encodings[rule]) ? APPLIES
                                                                                       : NO_MATRIX;
    if (reach > chooser->reaches[rule])
        chooser->reaches[rule] = reach;
    if (reach != APPLIES)
        return;
    chooser->own_rules[at] = rq_max(chooser->own_rules[at], rule + 1);
    *last_rule_of(chooser, at) = rq_max(*last_rule_of(chooser, at), rule + 1);
}

static bool report_reach(const rq_recipe *recipe, size_t rule, enum reach reach,
                         const rq_observer *observer, rq_error *error) {
    const char *text = recipe->rules.names[rule];
    if (reach == NO_TENSOR && recipe->path && rule < recipe->chosen.count + recipe->loaded_rules)
        return rq_fail_usage(error, "--recipe %s: it is for another model: '%s' matches no tensor",
                             recipe->path, text);
    if (reach == NO_TENSOR)
        return rq_fail_usage(error,
                             "--rule '%s' matches no tensor. A glob must match a whole name, "
                             "as in '*.mlp.*'; requant-inspect lists the names",
                             text);
    if (reach == ONLY_THE_REPEAT)
        rq_warn(observer, "--rule '%s' changes nothing: the head is tied, and stored as %s", text,
                RQ_EMBEDDING_NAME);
    if (reach == NO_MATRIX && recipe->target.held)
        rq_warn(observer, "--rule '%s' changes nothing: it matches no matrix that %s quantizes",
                text, rq_format_noun(recipe->target.format));
    else if (reach == NO_MATRIX)
        rq_warn(observer, "--rule '%s' changes nothing: it matches no matrix of weights", text);
    return true;
}

/* A rule may name a tensor as the source does, or as the target will. */
static bool match_rules(struct chooser *chooser, const rq_observer *observer, rq_error *error) {
    const rq_recipe *recipe = chooser->recipe;
    const rq_held *held = recipe->target.held;
    for (chooser->at = 0; chooser->at < chooser->source->tensor_count; chooser->at++) {
        const rq_tensor *tensor = &chooser->source->tensors[chooser->at];
        rq_globs_match(&recipe->globs, tensor->name, note_match, chooser);
        if (strstr(tensor->stored.name, RQ_SPARSE_MOE_BLOCK) &&
            !strstr(tensor->name, RQ_SPARSE_MOE_BLOCK))
            rq_globs_match(&recipe->globs, tensor->stored.name, note_match, chooser);
        if (chooser->source->tensors[chooser->at].whole)
            rq_globs_match(&recipe->globs, chooser->source->tensors[chooser->at].whole, note_match,
                           chooser);
        if (held && held[chooser->at].name)
            rq_globs_match(&recipe->globs, held[chooser->at].name, note_match, chooser);
    }
    for (size_t i = 0; i < recipe->rules.count; i++)
        if (!report_reach(recipe, i, chooser->reaches[i], observer, error))
            return false;
    return true;
}

static void add_to(struct tally *tally, const rq_tensor *tensor, rq_encoding wanted,
                   rq_encoding given) {
    if (!tally->count++)
        *tally = (struct tally){1, tensor, wanted, given};
}

static bool is_smaller(rq_encoding a, rq_encoding b, const rq_tensor *tensor) {
    return rq_encoded_bytes(a, &tensor->shape) < rq_encoded_bytes(b, &tensor->shape);
}

static rq_encoding by_rule(struct chooser *chooser, size_t index, rq_encoding ruled) {
    const rq_tensor *tensor = &chooser->source->tensors[index];
    const rq_choice *choice = &chooser->choices[index];
    if (chooser->recipe->target.held && rq_encoding_equal(ruled, choice->kept))
        return (rq_encoding){0};
    if (!ruled.codec || !ruled.codec->gguf || rq_encoding_takes_width(ruled, choice->width))
        return ruled;
    const rq_encoding fitting = rq_substitute(ruled, RQ_GGUF_FORMAT, choice->width);
    const bool keeps = fitting.codec == &rq_plain && !is_smaller(fitting, choice->kept, tensor);
    add_to(&chooser->narrowed, tensor, ruled, keeps ? choice->kept : fitting);
    return keeps ? (rq_encoding){0} : fitting;
}

/* A mix that stands for a size has had its budget spent, in rules, on all that it could choose. */
static rq_encoding by_mix(struct chooser *chooser, size_t index) {
    const rq_mix *mix = chooser->recipe->mix;
    const rq_tensor *tensor = &chooser->source->tensors[index];
    const rq_choice *choice = &chooser->choices[index];
    rq_encoding type = rq_mix_type(mix, &chooser->survey, tensor);
    if (!type.codec || !mix->is_plain)
        return (rq_encoding){0};
    type = rq_encoding_takes_width(type, choice->width)
               ? type
               : rq_substitute(type, RQ_GGUF_FORMAT, choice->width);
    if (mix->base.codec != &rq_plain && is_smaller(choice->kept, type, tensor)) {
        add_to(&chooser->unwidened, tensor, type, choice->kept);
        return (rq_encoding){0};
    }
    if (!rq_encoding_takes_width(mix->base, choice->width))
        add_to(&chooser->narrowed, tensor, mix->base, type);
    return type;
}

static rq_encoding by_role(const struct chooser *chooser, const rq_tensor *tensor) {
    const rq_recipe *recipe = chooser->recipe;
    /* Whoever made an FP8 checkpoint left some tensors alone for a reason. */
    if (chooser->fp8_source && recipe->linear.codec == &rq_fp8 && !rq_tensor_is_quantized(tensor))
        return (rq_encoding){0};
    switch (rq_role_of(tensor)) {
    case RQ_LINEAR:
        return recipe->linear;
    case RQ_EXPERT:
        /* Experts that were published in MXFP4 would lose by int4, and grow as well. */
        return tensor->encoding.codec == &rq_mxfp4 && recipe->expert.codec == &rq_int4 &&
                       !recipe->target.held
                   ? (rq_encoding){0}
                   : recipe->expert;
    case RQ_EMBEDDING:
        return recipe->embedding;
    default:
        return (rq_encoding){0};
    }
}

static rq_encoding fit_to_target(struct chooser *chooser, size_t index, rq_encoding wanted) {
    const rq_target *target = &chooser->recipe->target;
    const rq_choice *choice = &chooser->choices[index];
    if (!wanted.codec || (target->held && target->held[index].is_fixed && !chooser->recipe->mix))
        return (rq_encoding){0};
    rq_encoding given = rq_narrowed(target->format, wanted, choice->width);
    if (!rq_encoding_equal(given, wanted))
        add_to(&chooser->narrowed, &chooser->source->tensors[index], wanted,
               given.codec ? given : choice->kept);
    if (given.codec && given.codec->for_bf16 && target->has_bf16_scales)
        given.codec = given.codec->for_bf16;
    return given;
}

/* Notes a tensor that another's rule takes along. */
static void note_joining(struct chooser *chooser, size_t index) {
    const rq_recipe *recipe = chooser->recipe;
    const rq_choice *choice = &chooser->choices[index];
    const size_t own = chooser->own_rules[index], shared = *last_rule_of(chooser, index);
    if (own == shared || !rq_format_is_folder(recipe->target.format))
        return;
    const rq_tensor *tensor = &chooser->source->tensors[index];
    const rq_encoding alone = own ? recipe->encodings[own - 1] : by_role(chooser, tensor);
    if (!rq_encoding_equal(alone, recipe->encodings[shared - 1]))
        add_to(&chooser->joined, tensor, alone,
               choice->encoding.codec ? choice->encoding : choice->kept);
}

static void choose_one(struct chooser *chooser, size_t index, const rq_observer *observer) {
    const rq_recipe *recipe = chooser->recipe;
    const rq_tensor *tensor = &chooser->source->tensors[index];
    const size_t rule = *last_rule_of(chooser, index);
    rq_choice *choice = &chooser->choices[index];
    choice->is_open &= !rule;
    const rq_encoding wanted = rule          ? by_rule(chooser, index, recipe->encodings[rule - 1])
                               : recipe->mix ? by_mix(chooser, index)
                                             : by_role(chooser, choice->leader);
    choice->encoding = fit_to_target(chooser, index, wanted);
    note_joining(chooser, index);
    const rq_codec *codec = choice->encoding.codec;
    if (codec && codec != &rq_plain && rq_tensor_cols(tensor) > RQ_MAX_COLS) {
        rq_warn(observer, "%s is kept: its rows are past the limit of %d values", tensor->name,
                RQ_MAX_COLS);
        choice->encoding = (rq_encoding){0};
    }
}

static void report_tallies(const struct chooser *chooser, const rq_observer *observer) {
    const struct tally *narrowed = &chooser->narrowed, *unwidened = &chooser->unwidened;
    if (narrowed->count)
        rq_warn(observer,
                "%zu of the matrices are not whole blocks of their type and take another, such as "
                "%s, which is %zu wide: %s in place of %s",
                narrowed->count, narrowed->first->name, rq_tensor_cols(narrowed->first),
                rq_encoding_label(narrowed->given).text, rq_encoding_label(narrowed->wanted).text);
    if (chooser->joined.count)
        rq_warn(
            observer,
            "%zu of the matrices follow the rule of another, since engines give them one encoding, "
            "such as %s, which becomes %s",
            chooser->joined.count, chooser->joined.first->name,
            rq_encoding_label(chooser->joined.given).text);
    if (unwidened->count)
        rq_warn(observer,
                "%zu of the tensors are kept, since they are smaller already, such as %s (%s); "
                "--rule '*=%s' widens them",
                unwidened->count, unwidened->first->name, rq_encoding_label(unwidened->given).text,
                rq_encoding_label(chooser->recipe->mix->base).text);
}

rq_choice *rq_choose(const rq_recipe *recipe, const rq_checkpoint *source,
                     const rq_observer *observer, rq_arena *arena, rq_error *error) {
    const size_t count = source->tensor_count;
    struct chooser chooser = {
        recipe,
        source,
        .fp8_source = has_fp8(source),
        .choices = rq_arena_alloc(arena, count, sizeof(rq_choice), error),
        .last_rules = rq_arena_alloc(arena, count, sizeof(size_t), error),
        .own_rules = rq_arena_alloc(arena, count, sizeof(size_t), error),
        .reaches = rq_arena_alloc(arena, recipe->rules.count, sizeof(enum reach), error),
    };
    rq_second_head head;
    if (!chooser.choices || !chooser.last_rules || !chooser.own_rules || !chooser.reaches ||
        !rq_find_second_head(source, &head, error))
        return NULL;
    chooser.repeat = head.repeats ? head.tensor : NULL;
    if (recipe->mix &&
        !rq_mix_survey_make(&chooser.survey, source, recipe->target.held, arena, error))
        return NULL;

    for (size_t i = 0; i < count; i++)
        chooser.choices[i] = begin_choice(&chooser, i);
    if (!match_rules(&chooser, observer, error))
        return NULL;
    for (size_t i = 0; i < count; i++)
        if (chooser.choices[i].is_stored)
            choose_one(&chooser, i, observer);
    report_tallies(&chooser, observer);
    return chooser.choices;
}
