#include "text/reply/syntax.h"

#include <ctype.h>
#include <string.h>

#include "base/arith.h"
#include "text/tokenizer/pipeline.h"

#define WIDE(name) "<｜tool▁" name "｜>"
#define CHANNEL_CALL "%n%h<|message|>%a"

/* The first whose signs are in the template is taken, so the general ones come last. */
static const rq_call_syntax call_syntaxes[] = {
    /* gpt-oss, which names the recipient before or after the channel */
    {{"<|channel|>", "<|message|>"},
     {{"<|channel|>commentary to=functions.", CHANNEL_CALL, ""},
      {"<|channel|>analysis to=functions.", CHANNEL_CALL, ""},
      {"to=functions.", CHANNEL_CALL, ""}},
     .handover = "<|call|>"},
    /* Gemma 4 */
    {{"<|tool_call>"},
     {{"<|tool_call>", "call:%n%a", "<tool_call|>"}},
     .handover = "<|tool_response>"},
    /* Kimi K2 */
    {{"<|tool_calls_section_begin|>"},
     {{"<|tool_calls_section_begin|>",
       "<|tool_call_begin|> functions.%n:%i<|tool_call_argument_begin|>%a<|tool_call_end|>",
       "<|tool_calls_section_end|>"}},
     .numbers_calls = true},
    /* DeepSeek-V3.1, and V3 */
    {{WIDE("calls▁begin")},
     .forms = {{WIDE("calls▁begin"), WIDE("call▁begin") "%n" WIDE("sep") "%a" WIDE("call▁end"),
                WIDE("calls▁end")},
               {WIDE("calls▁begin"),
                WIDE("call▁begin") "function" WIDE("sep") "%n```json%a``` " WIDE("call▁end"),
                WIDE("calls▁end")}}},
    /* GLM-4.5 */
    {{"<tool_call>", "<arg_key>"},
     {{"<tool_call>", "%n%k", "</tool_call>"}},
     .handover = "<|observation|>"},
    /* Qwen3-Coder and Qwen3.5, which at times leave out the outer tag */
    {{"<tool_call>", "<parameter="},
     .forms = {{"<tool_call>", "<function=%n>%x</function>", "</tool_call>"},
               {"<function=", "%n>%x</function> </tool_call>", ""},
               {"<function=", "%n>%x</function>", ""}}},
    /* Mistral, from the latest tokenizer back */
    {{"[TOOL_CALLS]"},
     {{"[TOOL_CALLS]", "%n[ARGS]%a", ""},
      {"[TOOL_CALLS]", "%n[CALL_ID]%i[ARGS]%a", ""},
      {"[TOOL_CALLS]", "%c", ""}},
     .may_be_bare = true},
    /* OLMo 3 */
    {{"<function_calls>", "<functions>"},
     .forms = {{"<function_calls>", "%n(%p)", "</function_calls>"}}},
    /* Phi-4-mini */
    {{"<|tool|>", "<|/tool|>"},
     {{"<|tool_call|>", "%c", "<|/tool_call|>"}, {"functools[", "%c", "]"}},
     .may_be_bare = true,
     .tools_in_system = true},
    /* Granite 3 */
    {{"<|tool_call|>"},
     {{"<|tool_call|>", "%c", ""}, {"<tool_call>", "%c", ""}},
     .may_be_bare = true},
    /* Hermes, Qwen2 and Qwen3, SmolLM3, Granite 4 */
    {{"<tool_call>", "arguments"}, .forms = {{"<tool_call>", "%c", "</tool_call>"}}},
    /* Llama 3 */
    {{"<|start_header_id|>", "ipython"},
     {{"<|python_tag|>", "%c", ""}},
     .handover = "<|eom_id|>",
     .may_be_bare = true},
};

static const rq_reasoning_syntax reasoning_syntaxes[] = {
    {"<|channel|>", "<|channel|>analysis<|message|>", "<|end|>",
     .frames = {"<|start|>assistant", "<|channel|>final<|message|>",
                "<|channel|>commentary<|message|>", "<|end|>"}},
    {"<channel|>", "<|channel>thought", .closer = "<channel|>"},
    {"[/THINK]", "[THINK]", .closer = "[/THINK]"},
    {"<response></response>", "<think>", "</think>", .frames = {"<response>", "</response>"}},
    {"<think>", "<think>", .closer = "</think>"},
    {"</think>", "<think>", .closer = "</think>"},
};

bool rq_chat_mentions(const rq_chat *chat, const char *text) {
    for (size_t i = 0; i < chat->templates.count; i++)
        if (strstr(chat->templates.items[i].source, text))
            return true;
    return false;
}

bool rq_is_added_token(const rq_tokenizer *tokenizer, int32_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    return token && token->is_declared;
}

int32_t rq_leading_token(const rq_tokenizer *tokenizer, const char *text) {
    for (size_t size = strlen(text); size; size--) {
        const int32_t id = rq_vocabulary_find(&tokenizer->vocabulary, (rq_string){text, size});
        if (rq_is_added_token(tokenizer, id))
            return id;
    }
    return -1;
}

static const rq_call_syntax *find_calls(const rq_chat *chat) {
    for (size_t i = 0; i < RQ_COUNT(call_syntaxes); i++) {
        const char *const *signs = call_syntaxes[i].signs;
        if (rq_chat_mentions(chat, signs[0]) && (!signs[1] || rq_chat_mentions(chat, signs[1])))
            return &call_syntaxes[i];
    }
    return NULL;
}

static const rq_reasoning_syntax *find_reasoning(const rq_chat *chat) {
    for (size_t i = 0; i < RQ_COUNT(reasoning_syntaxes); i++)
        if (rq_chat_mentions(chat, reasoning_syntaxes[i].sign))
            return &reasoning_syntaxes[i];
    for (size_t i = 0; i < RQ_COUNT(reasoning_syntaxes); i++)
        if (rq_leading_token(chat->controls.tokenizer, reasoning_syntaxes[i].closer) >= 0 &&
            rq_leading_token(chat->controls.tokenizer, reasoning_syntaxes[i].opener) >= 0)
            return &reasoning_syntaxes[i];
    return NULL;
}

rq_reply_syntax rq_find_reply_syntax(const rq_chat *chat) {
    return (rq_reply_syntax){chat->controls.tokenizer, find_calls(chat), find_reasoning(chat)};
}

bool rq_prompt_opens_reasoning(const rq_reply_syntax *syntax, rq_tokens prompt) {
    if (!syntax->reasoning)
        return false;
    const char *opener = syntax->reasoning->opener;
    const size_t length = strlen(opener);
    size_t left = length;
    while (left && prompt.count) {
        size_t size;
        const char *bytes = rq_token_bytes(syntax->tokenizer, prompt.ids[--prompt.count], &size);
        while (left && size--)
            if (bytes[size] == opener[left - 1])
                left--;
            else if (left < length || !isspace((unsigned char)bytes[size]))
                return false;
    }
    return !left;
}
