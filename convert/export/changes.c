#include "convert/export/changes.h"

#include "formats/gguf/gguf.h"

/* The tensors that something happened to. */
struct tally {
    size_t count;
    const rq_outcome *example;
};

static void count(struct tally *tally, const rq_outcome *outcome) {
    if (!tally->count++)
        tally->example = outcome;
}

static const struct {
    const char *name, *input;
    const char *patterns[8];
} towers[] = {
    {"audio", "sound", {"*audio*", "*speech_encoder*"}},
    {"vision", "images", {"*vision*", "*visual.*", "*multi_modal_projector*", "*mm_projector*"}},
};

void rq_warn_of_omissions(const rq_export_plan *plan, const char *target) {
    struct tally dropped[RQ_COUNT(towers) + 1] = {0}, *others = &dropped[RQ_COUNT(towers)];
    for (const rq_outcome *outcome = plan->outcomes;
         outcome < plan->outcomes + plan->source->tensor_count; outcome++) {
        if (outcome->form)
            continue;
        size_t tower = 0;
        while (tower < RQ_COUNT(towers) &&
               !rq_matches_any(outcome->source->name, towers[tower].patterns))
            tower++;
        count(&dropped[tower], outcome);
    }
    for (size_t i = 0; i < RQ_COUNT(towers); i++)
        if (dropped[i].count)
            rq_warn(plan->observer,
                    "the %s tower is left out (%zu of the tensors, such as %s), so this model "
                    "takes no %s%s",
                    towers[i].name, dropped[i].count, dropped[i].example->source->name,
                    towers[i].input,
                    plan->gguf ? "; llama.cpp reads a tower from an mmproj file of its own" : "");
    if (others->count)
        rq_warn(plan->observer,
                "%zu of the tensors are left out, such as %s: %s has no use for them",
                others->count, others->example->source->name, target);
}

static void note_widening(const rq_export_plan *plan, const char *destination) {
    struct tally widened = {0};
    uint64_t growth = 0;
    for (const rq_item *item = plan->items; item < plan->items + plan->item_count; item++) {
        const uint64_t before = rq_tensor_bytes(item->outcome->source);
        if ((item->pack || item->is_fallback) && item->outcome->bytes > before) {
            count(&widened, item->outcome);
            growth += item->outcome->bytes - before;
        }
    }
    if (widened.count)
        rq_note(plan->observer,
                "%zu of the tensors were widened to fit GGUF's types, by %s in all; "
                "`requant-convert SRC %s%s`, from the unquantized model, chooses among those types "
                "and gets more from the size",
                widened.count, rq_size_label(growth).text, destination,
                rq_names_a_gguf(destination) ? "" : " --to gguf");
}

void rq_warn_of_changes(const rq_export_plan *plan, const char *target, const char *destination) {
    struct tally grown = {0}, rounded = {0};
    for (size_t i = 0; i < plan->source->tensor_count; i++) {
        const rq_outcome *outcome = &plan->outcomes[i];
        if (outcome->stats.noise > 0 &&
            (!rounded.count++ || rq_sqnr_db(&outcome->stats) < rq_sqnr_db(&rounded.example->stats)))
            rounded.example = outcome;
    }
    for (const rq_item *item = plan->items; item < plan->items + plan->item_count; item++)
        if (item->is_fallback && (item == plan->items || item->outcome != item[-1].outcome))
            count(&grown, item->outcome);
    if (grown.count)
        rq_warn(plan->observer,
                "%zu of the tensors became floats, such as %s (%s %s): %s has no codes for them",
                grown.count, grown.example->source->name,
                rq_tensor_label(grown.example->source).text,
                rq_shape_label(&grown.example->source->shape).text, target);
    if (rounded.count)
        rq_warn(plan->observer,
                "%zu of the tensors were rounded again, most of all %s, from %s to %s (%.2f dB)",
                rounded.count, rounded.example->source->name,
                rq_tensor_label(rounded.example->source).text, rounded.example->form,
                rq_sqnr_db(&rounded.example->stats));
    if (plan->gguf)
        note_widening(plan, destination);
}
