#include "tools/speech.h"

#include <string.h>

#include "formats/npy.h"
#include "runtime/speech/prompt.h"
#include "runtime/speech/speak.h"
#include "tools/placement.h"
#include "tools/stop.h"

enum { DEFAULT_FRAMES = 2048 };

void cli_speech_options(rq_options *table, cli_speech_choices *choices) {
    const rq_option options[] = {
        {"frames", "X.npy", "have a speech model speak, and write its codes as [frames, codebooks]",
         .text = &choices->frames_path},
        {"voice", "X.npy", "speak in the voice of these frames", .text = &choices->voice_path},
        {"voice-text", "TEXT", "what those frames say", .text = &choices->voice_text},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

bool cli_speech_check_usage(const cli_speech_choices *choices, const rq_sampling_choices *sampling,
                            bool has_text, rq_error *error) {
    if (!choices->voice_path != !choices->voice_text)
        return rq_fail_usage(error, "--voice and --voice-text go together");
    if (choices->voice_path && !(choices->frames_path && has_text))
        return rq_fail_usage(error, "--voice needs --frames, and a text prompt without --raw");
    const bool is_plain = isnan(sampling->min_p) && isnan(sampling->repetition_penalty) &&
                          !sampling->no_model_sampling;
    return !choices->frames_path || is_plain ||
           rq_fail_usage(error, "--frames samples by --temperature, --top-k and --top-p alone");
}

struct speaker {
    const cli_speech *job;
    rq_tower tower;
    rq_speech speech;
    rq_output frames, logits;
};

static rq_sampling chosen_sampling(const rq_sampling_choices *choices) {
    rq_sampling sampling = RQ_SPEECH_SAMPLING;
    if (!isnan(choices->temperature))
        sampling.temperature = (float)choices->temperature;
    if (choices->top_k <= UINT32_MAX)
        sampling.top_k = (uint32_t)choices->top_k;
    if (!isnan(choices->top_p))
        sampling.top_p = (float)choices->top_p;
    return sampling;
}

static bool write_prompt(struct speaker *speaker, rq_error *error) {
    const cli_speech *job = speaker->job;
    const rq_tower *tower = &speaker->tower;
    rq_frames *prompt = &speaker->speech.frames;
    rq_arena *arena = &speaker->speech.arena;
    if (!job->text)
        return job->tokens.count ? rq_speech_add_tokens(prompt, tower, job->tokens, arena, error)
                                 : rq_fail_usage(error, "the prompt is empty");
    const char *path = job->choices->voice_path;
    rq_voice voice = {.transcript = job->choices->voice_text};
    return (!path || rq_voice_read(&voice, tower, path, arena, error)) &&
           rq_speech_add_prompt(prompt, tower, job->engine, job->text, path ? &voice : NULL, arena,
                                error);
}

/* All that can be wrong with the request, before the weights take their time to load. */
static bool prepare(struct speaker *speaker, rq_error *error) {
    const cli_speech *job = speaker->job;
    speaker->speech = (rq_speech){
        .max_frames = job->max_frames == UINT64_MAX ? DEFAULT_FRAMES : job->max_frames,
        .sampling = chosen_sampling(job->sampling),
        .seed = job->sampling->seed,
        .keeps_logits = job->logits_path,
    };
    if (job->logits_path && strcmp(job->logits_path, job->choices->frames_path) == 0)
        return rq_fail_usage(error, "--frames and --logits name the same file");
    return rq_tower_open(&speaker->tower, job->engine->model, error) &&
           write_prompt(speaker, error) &&
           rq_npy_create(&speaker->frames, job->choices->frames_path, error) &&
           (!job->logits_path || rq_npy_create(&speaker->logits, job->logits_path, error));
}

static size_t spoken(const rq_speech *speech) {
    return speech->frames.count - speech->prompt_length;
}

static void write_results(const struct speaker *speaker) {
    const rq_speech *speech = &speaker->speech;
    const size_t count = spoken(speech), books = speaker->tower.codebooks;
    rq_npy_write_header(&speaker->frames, RQ_I32, &(rq_shape){2, {count, books}});
    for (size_t i = speech->prompt_length; i < speech->frames.count; i++)
        fwrite(speech->frames.items[i].codes, sizeof(int32_t), books, speaker->frames.file);
    if (!speech->keeps_logits)
        return;
    const size_t width = rq_logits_per_frame(&speaker->tower);
    rq_npy_write_header(&speaker->logits, RQ_F32, &(rq_shape){2, {count, width}});
    if (count)
        fwrite(speech->logits, sizeof(float), count * width, speaker->logits.file);
}

static void summarize(const struct speaker *speaker) {
    const rq_speech *speech = &speaker->speech;
    const rq_model *model = speaker->tower.backbone;
    cli *tool = speaker->job->tool;
    rq_json_builder *json = &tool->json;
    rq_json_add_string(json, json->root, "device", model->backend->name);
    cJSON *ids = rq_json_add_array(json, json->root, "prompt_tokens");
    for (size_t i = 0; i < speech->prompt_length; i++)
        rq_json_add_uint(json, ids, NULL, (uint64_t)speech->frames.items[i].token);
    rq_json_add_uint(json, json->root, "frames", spoken(speech));
    rq_json_add_bool(json, json->root, "finished", speech->end == RQ_ENDED_BY_TOKEN);
    rq_json_add_number(json, json->root, "prefill_tok_s", speech->rates.prefill);
    rq_json_add_number(json, json->root, "decode_tok_s", speech->rates.decode);
    cli_report_loading(tool, model);

    if (speech->end == RQ_ENDED_BY_CONTEXT)
        rq_warn(&tool->observer, "the context of %zu is full", model->context);
    if (speech->end == RQ_ENDED_BY_LENGTH && speaker->job->max_frames == UINT64_MAX)
        rq_warn(&tool->observer, "the speech is cut off at %d frames; -n allows more",
                DEFAULT_FRAMES);
    if (spoken(speech))
        cli_note(tool, "%zu frames, at %.1f a second", spoken(speech), speech->rates.decode);
    else
        cli_note(tool, "no frames");
}

bool cli_speech_run(const cli_speech *job, rq_error *error) {
    cli *tool = job->tool;
    struct speaker speaker = {.job = job};
    cli_discard_both_on_stop(&speaker.frames, &speaker.logits);
    const rq_backend *backend =
        prepare(&speaker, error)
            ? rq_engine_backend(job->engine, tool->device, &tool->observer, error)
            : NULL;
    bool ok = backend && rq_tower_load(&speaker.tower, backend, &tool->observer, error) &&
              rq_speak(&speaker.tower, &speaker.speech, error);
    if (ok)
        write_results(&speaker);
    ok = rq_output_end(&speaker.frames, rq_output_end(&speaker.logits, ok, error), error);
    cli_discard_on_stop(NULL);
    if (ok)
        summarize(&speaker);
    rq_arena_free(&speaker.speech.arena);
    rq_tower_close(&speaker.tower);
    return ok;
}
