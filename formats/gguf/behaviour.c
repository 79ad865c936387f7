#include "formats/gguf/behaviour.h"

const char *const rq_gguf_stop_roles[] = {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"};

/* clang-format off */
const char *const rq_gguf_stops_by_sight[] = {
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "</s>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>",
    "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "\\[EO[ST]]",
    "<｜end▁of▁sentence｜>", NULL,
};

const char *const rq_gguf_other_stops[] = {
    "<|end|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>", NULL,
};

const rq_gguf_sampling_key rq_gguf_sampling_keys[] = {
    {RQ_GGUF_TEMPERATURE_KEY,            "temperature",        RQ_GGUF_F32,    true},
    {"general.sampling.top_k",           "top_k",              RQ_GGUF_I32,    true},
    {"general.sampling.top_p",           "top_p",              RQ_GGUF_F32,    true},
    {"general.sampling.min_p",           "min_p",              RQ_GGUF_F32,    true},
    {"general.sampling.penalty_repeat",  "repetition_penalty", RQ_GGUF_F32,    false},
    {"general.sampling.penalty_last_n",  "penalty_last_n",     RQ_GGUF_I32,    false},
    {"general.sampling.xtc_probability", "xtc_probability",    RQ_GGUF_F32,    false},
    {"general.sampling.xtc_threshold",   "xtc_threshold",      RQ_GGUF_F32,    false},
    {"general.sampling.mirostat",        "mirostat",           RQ_GGUF_I32,    false},
    {"general.sampling.mirostat_tau",    "mirostat_tau",       RQ_GGUF_F32,    false},
    {"general.sampling.mirostat_eta",    "mirostat_eta",       RQ_GGUF_F32,    false},
    {"general.sampling.sequence",        "sequence",           RQ_GGUF_STRING, false},
    {0},
};

const rq_gguf_pooling rq_gguf_poolings[] = {
    {1, "mean",      "pooling_mode_mean_tokens"},
    {2, "cls",       "pooling_mode_cls_token"},
    {3, "lasttoken", "pooling_mode_lasttoken"},
    {0},
};
/* clang-format on */
