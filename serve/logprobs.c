#include "serve/logprobs.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* JSON has no infinity, and this is what OpenAI sends for it. */
static const double impossible = -9999;

static rq_string bytes_of(const rq_choice *choice, int32_t id) {
    rq_string bytes;
    bytes.data = rq_token_bytes(choice->request->service->engine->tokenizer, id, &bytes.size);
    return bytes;
}

/* A token that is no whole text is spelt as "bytes:\xe2\x80", which tells it from the others. */
static const char *spell(rq_string bytes, rq_label *room) {
    if (strlen(bytes.data) == bytes.size &&
        rq_utf8_valid_prefix(bytes.data, bytes.size) == bytes.size)
        return bytes.data;
    size_t used = (size_t)snprintf(room->text, sizeof room->text, "bytes:");
    for (size_t i = 0; i < bytes.size && used < sizeof room->text; i++)
        used += (size_t)snprintf(room->text + used, sizeof room->text - used, "\\x%02x",
                                 (unsigned char)bytes.data[i]);
    return room->text;
}

static void add_logprob(rq_json_builder *json, cJSON *parent, const char *key, float logprob) {
    rq_json_add_number(json, parent, key, logprob > impossible ? logprob : impossible);
}

static void describe(rq_json_builder *json, cJSON *object, rq_string bytes, float logprob) {
    rq_label room;
    rq_json_add_string(json, object, "token", spell(bytes, &room));
    add_logprob(json, object, "logprob", logprob);
    cJSON *list = rq_json_add_array(json, object, "bytes");
    for (size_t i = 0; i < bytes.size; i++)
        rq_json_add_number(json, list, NULL, (unsigned char)bytes.data[i]);
}

static void add_for_chat(rq_json_builder *json, cJSON *object, const rq_choice *choice,
                         size_t place) {
    cJSON *content = rq_json_add_array(json, object, "content");
    for (; place < choice->taken && !rq_choice_ends_at(choice, place); place++) {
        const rq_scored_token *scores = rq_task_scores(choice->task, place);
        rq_json_builder entry = rq_json_begin();
        describe(&entry, entry.root, rq_choice_bytes(choice, place), scores->logprob);
        cJSON *top = rq_json_add_array(&entry, entry.root, "top_logprobs");
        for (size_t i = 1; i <= choice->task->alternatives && scores[i].id >= 0; i++)
            describe(&entry, rq_json_add_object(&entry, top, NULL), bytes_of(choice, scores[i].id),
                     scores[i].logprob);
        rq_json_add_printed(json, content, NULL, &entry);
    }
    rq_json_add_string(json, object, "refusal", NULL);
}

/* The likeliest, and then the token itself. Of two with one spelling, the first stays. */
static void add_alternatives(rq_json_builder *json, cJSON *list, const rq_choice *choice,
                             const rq_scored_token *scores) {
    const size_t count = 1 + choice->task->alternatives;
    rq_json_builder top = rq_json_begin();
    for (size_t i = 1; i <= count; i++) {
        const rq_scored_token token = scores[i % count];
        rq_label room;
        const char *key = spell(bytes_of(choice, token.id), &room);
        if (token.id >= 0 && !rq_json_get(top.root, key))
            add_logprob(&top, top.root, key, token.logprob);
    }
    rq_json_add_printed(json, list, NULL, &top);
}

static size_t count_characters(rq_string bytes) {
    size_t count = 0;
    for (size_t i = 0; i < bytes.size; i++)
        count += (bytes.data[i] & 0xC0) != 0x80;
    return count;
}

/* A token that ends the text is listed too. Harnesses drop the last entry unseen, as the one that
 * they had to ask for, so without it they would lose a token of the prompt. */
static void add_for_completion(rq_json_builder *json, cJSON *object, const rq_choice *choice,
                               rq_logprobs_place *place) {
    cJSON *tokens = rq_json_add_array(json, object, "tokens");
    cJSON *logprobs = rq_json_add_array(json, object, "token_logprobs");
    cJSON *tops = rq_json_add_array(json, object, "top_logprobs");
    cJSON *offsets = rq_json_add_array(json, object, "text_offset");
    for (size_t i = place->token; i < choice->taken; i++) {
        const rq_scored_token *scores = rq_task_scores(choice->task, i);
        rq_label room;
        rq_json_add_string(json, tokens, NULL,
                           spell(bytes_of(choice, rq_task_token(choice->task, i)), &room));
        rq_json_add_uint(json, offsets, NULL, place->character);
        place->character += count_characters(rq_choice_bytes(choice, i));
        if (scores) {
            add_logprob(json, logprobs, NULL, scores->logprob);
            add_alternatives(json, tops, choice, scores);
        } else {
            rq_json_add_string(json, logprobs, NULL, NULL);
            rq_json_add_string(json, tops, NULL, NULL);
        }
    }
}

void rq_add_logprobs(rq_json_builder *json, cJSON *parent, const rq_choice *choice,
                     rq_logprobs_place *place) {
    if (!choice->task->scores)
        rq_json_add_string(json, parent, "logprobs", NULL);
    else if (choice->request->endpoint == RQ_CHAT)
        add_for_chat(json, rq_json_add_object(json, parent, "logprobs"), choice, place->token);
    else
        add_for_completion(json, rq_json_add_object(json, parent, "logprobs"), choice, place);
    place->token = choice->taken;
}
