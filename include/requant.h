/* requant's public interface: read any checkpoint's tensors, convert, verify, export and run.
 *
 * No function prints, exits or keeps global state. An open checkpoint may be read from any number
 * of threads at once. Each function that closes or frees takes NULL. Other pointers, `error` among
 * them, may be NULL only where that is said. */
#ifndef REQUANT_H
#define REQUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The first four are also the tools' exit codes. */
typedef enum rq_status {
    RQ_OK = 0,
    RQ_CHECK_FAILED = 1,
    RQ_BAD_USAGE = 2,
    RQ_BAD_INPUT = 3, /* or an I/O, memory or device error */
    RQ_CANCELLED = 4,
} rq_status;

/* Filled in by a function that returns false or NULL. The message names the file, the tensor and
 * the cause. It may quote a checkpoint, so escape it before it reaches a terminal or a page. */
typedef struct rq_error {
    rq_status status;
    char message[1020];
} rq_error;

typedef struct rq_checkpoint rq_checkpoint;
typedef struct rq_tensor rq_tensor; /* owned by its checkpoint */

const char *rq_version(void);

/* Releases a string or an array that one of these functions allocated. */
void rq_free(void *memory);

/* Opens a directory, a file, one shard of a set, or "org/name" in the local Hugging Face cache.
 * No weights are read. Files are opened as they are needed, so give an absolute path if the working
 * directory may change. */
rq_checkpoint *rq_checkpoint_open(const char *path, rq_error *error);
void rq_checkpoint_close(rq_checkpoint *checkpoint);

/* What `requant-inspect --json` prints. Release it with rq_free. */
char *rq_checkpoint_describe(const rq_checkpoint *checkpoint, rq_error *error);

/* A file such as "config.json", which for a GGUF is made from its metadata. `*data` ends with a
 * zero that `*size` leaves out, and is NULL where there is no such file. Release it with rq_free.
 */
bool rq_checkpoint_read_file(const rq_checkpoint *checkpoint, const char *name, char **data,
                             size_t *size, rq_error *error);

size_t rq_checkpoint_tensor_count(const rq_checkpoint *checkpoint);
/* Returns NULL past the last. */
const rq_tensor *rq_checkpoint_tensor(const rq_checkpoint *checkpoint, size_t index);
/* By its logical or its stored name. The error suggests the nearest names. */
const rq_tensor *rq_checkpoint_find(const rq_checkpoint *checkpoint, const char *name,
                                    rq_error *error);

const char *rq_tensor_name(const rq_tensor *tensor);
/* Returns the rank, and points `dims` at that many sizes. */
int rq_tensor_shape(const rq_tensor *tensor, const uint64_t **dims);

/* The reads below touch only the bytes that they need, so they check no hashes.
 *
 * A row is the last axis, and rows are numbered through all the axes before it: expert e of a
 * stack [E, N, K] is the N rows from e · N. */
bool rq_tensor_read(const rq_tensor *tensor, uint64_t first_row, uint64_t count, float *values,
                    rq_error *error);
bool rq_tensor_gather(const rq_tensor *tensor, const uint64_t *rows, size_t count, float *values,
                      rq_error *error);

enum { RQ_TILE_ROWS = 512, RQ_TILE_COLS = 256 };

/* The tile that starts at a row and column of a matrix (`expert` is 0 unless it is a stack),
 * padded with zeros. Both are multiples of the tile's size. */
bool rq_tensor_read_tile(const rq_tensor *tensor, uint64_t expert, uint64_t row, uint64_t col,
                         float *values, rq_error *error);

/* A later version may add events, so pass over those that you do not know. */
typedef enum rq_event {
    RQ_PROGRESS = 0, /* `text` names the stage, and `done` of its `total` bytes are behind it */
    RQ_WARNING = 1,  /* `text` is the message */
} rq_event;

/* Called on any thread, but never on two at once. Progress comes as a stage starts and ends, and at
 * most twenty times a second in between. Returning false ends the work with RQ_CANCELLED. */
typedef bool rq_callback(void *context, rq_event event, const char *text, uint64_t done,
                         uint64_t total);

/* Each does what its tool does. `options` are the tool's without their dashes, and end with NULL:
 *
 *     {"preset=int4", "rule=lm_head*=keep", "force", "threads=4", NULL}
 *
 * Those that only print are left out: json, quiet, help, version and vram. rq_verify takes
 * each model after the first as "model=PATH". rq_convert writes a directory, or a GGUF if
 * `destination` ends in .gguf or the options have "to=gguf".
 *
 * `*json` gets what the tool's --json prints, on success and with RQ_CHECK_FAILED, and is otherwise
 * NULL. Release it with rq_free. `options`, `callback` and `json` may each be NULL.
 *
 * After a failure or a cancellation the destination is as it was, and the same conversion goes on
 * from its finished files. */
bool rq_convert(const char *source, const char *destination, const char *const *options,
                rq_callback *callback, void *context, char **json, rq_error *error);
bool rq_verify(const char *model, const char *const *options, rq_callback *callback, void *context,
               char **json, rq_error *error);
bool rq_export(const char *model, const char *destination, const char *const *options,
               rq_callback *callback, void *context, char **json, rq_error *error);

/* The functions from here to rq_imatrix_write serve a program that runs models itself, as the
 * Python package does in transformers.
 *
 * This one gives the tensors under the names and in the layouts that `--to hf` would write, and the
 * side files as they are. `checkpoint` must outlive it. `*json` has the `path`, the text of the
 * exported `config`, the names of the other `side_files`, and `tensors[]`. Each of those has its
 * `name` and `shape`, the logical tensors that are its `origins`, its `first_matrix` in them,
 * and whether it is `transposed` from them. Release it with rq_free. */
rq_checkpoint *rq_checkpoint_as_hf(const rq_checkpoint *checkpoint, char **json, rq_error *error);

/* At one position. A logit that is not finite makes the first two NaN. */
typedef struct rq_prediction {
    double kl;             /* Σ p·ln(p/q), with p from the source */
    double log_likelihood; /* of the target; −∞ if the head lacks that token */
    int32_t top;           /* the likeliest token */
} rq_prediction;

/* Of one model on one text. It has `model` predictions, or else cosines. */
typedef struct rq_measurements {
    const int32_t *tokens; /* the windows, end to end */
    size_t token_count, context;
    size_t count;          /* of the positions that are scored */
    const size_t *indices; /* of each: the token that its target follows */
    const rq_prediction *source, *model;
    const double *token_cosines, *embedding_cosines; /* for each position, and for each window */
    size_t embedding_count;
    const double *drift; /* after each layer, as a fraction of each token's norm */
    size_t layer_count;
    const char *const *not_measured; /* NULL, or phrases that end with NULL */
    bool replies_only;               /* it has conversations, whose prompts are not scored */
} rq_measurements;

/* What an evaluator is to measure. It lasts until `run` returns. */
typedef struct rq_evaluation {
    const rq_checkpoint *source; /* with its adapters merged */
    const rq_checkpoint *const *models;
    size_t model_count;
    const char *const *texts;
    size_t text_count;
    size_t max_tokens, context, skip; /* a context of 0 is for the evaluator to choose */
    bool all_turns; /* of a conversation are to be scored, and not only the assistant's */
    struct rq_findings *findings; /* the library's own */
} rq_evaluation;

/* Runs models in f32. Its functions are called on the thread of rq_verify_with. */
typedef struct rq_evaluator {
    const char *name; /* the report's `device` */
    bool always;      /* and not only for a source that the library cannot run */
    /* Submits each model's texts in order, or refuses the model. */
    bool (*run)(void *context, const rq_evaluation *evaluation, rq_error *error);
    /* The text of some tokens, which need last only until the next call. NULL is a failure. */
    const char *(*spell)(void *context, const int32_t *tokens, size_t count);
    void *context;
} rq_evaluator;

/* As rq_verify, with the same scores, verdict, gates and page. `evaluator` may be NULL. With one,
 * there is also the option "min-cosine=X". */
bool rq_verify_with(const rq_evaluator *evaluator, const char *model, const char *const *options,
                    rq_callback *callback, void *context, char **json, rq_error *error);
bool rq_evaluation_submit(const rq_evaluation *evaluation, size_t model, size_t text,
                          const rq_measurements *given, rq_error *error);
/* One more failure for a model that has failed a check already, and otherwise an error. */
bool rq_evaluation_refuse(const rq_evaluation *evaluation, size_t model, const char *message,
                          rq_error *error);

/* What a matrix, or each matrix of a stack, was multiplied with. */
typedef struct rq_importance {
    const char *tensor;  /* its logical name */
    const float *sums;   /* [matrices, columns], of the squared inputs */
    const float *counts; /* [matrices], of those inputs */
} rq_importance;

typedef struct rq_imatrix_contents {
    const rq_importance *entries;
    size_t count;
    const char *const *texts;
    size_t text_count, windows, context;
} rq_imatrix_contents;

/* Writes llama.cpp's importance matrix, whole or not at all. Only `force` replaces a file. */
bool rq_imatrix_write(const rq_checkpoint *source, const rq_imatrix_contents *contents,
                      const char *path, bool force, rq_error *error);

/* A model on a device, and the one text that it is at. Functions that take it as const may be
 * called from any number of threads at once, and the others from one at a time. */
typedef struct rq_runner rq_runner;

/* Loads a checkpoint, which must outlive the runner. The options are requant-run's: context,
 * int8-cache, experts-from, ram, vram, tokenizer, device and threads. */
rq_runner *rq_runner_open(const rq_checkpoint *checkpoint, const char *const *options,
                          rq_callback *callback, void *context, rq_error *error);
void rq_runner_close(rq_runner *runner);

/* JSON with the `device`, the `context` and whether there is a `tokenizer`, which
 * rq_runner_chat_prompt, rq_runner_tokenize and rq_runner_token_bytes need. Release it with
 * rq_free. */
char *rq_runner_describe(const rq_runner *runner, rq_error *error);

/* The chat template's text for a conversation, to be tokenized without `add_specials`. Release it
 * with rq_free. `messages` are roles and contents, and end with NULL:
 *
 *     {"system", "Be brief.", "user", "Hello", NULL}
 *
 * A control token that a message holds, such as <|im_end|>, stays text: it gets the mark U+FDD0
 * U+FDD1 after its first character, which rq_runner_tokenize heeds and drops. */
char *rq_runner_chat_prompt(const rq_runner *runner, const char *const *messages, rq_error *error);

/* The same for a JSON object of the template's variables: `messages`, as transformers takes them,
 * and any others, such as `tools`, `enable_thinking`, `add_generation_prompt` (default: true) or
 * `continue_final_message`. The text may hold zeros, and has one after its `*size` bytes. A
 * conversation that the template itself refuses is RQ_BAD_USAGE. */
char *rq_runner_chat_prompt_json(const rq_runner *runner, const char *json, size_t *size,
                                 rq_error *error);

/* `text` is UTF-8. `add_specials` adds what the tokenizer puts around a text, such as a BOS.
 * Release the ids with rq_free. */
int32_t *rq_runner_tokenize(const rq_runner *runner, const char *text, size_t size,
                            bool add_specials, size_t *count, rq_error *error);

/* Bytes that the runner owns, which may be part of a character. A token that `starts_text`, such as
 * the first of an answer, loses the space that SentencePiece puts there. */
const char *rq_runner_token_bytes(const rq_runner *runner, int32_t token, bool starts_text,
                                  size_t *size, rq_error *error);

/* Ends the last text, and runs a prompt, apart from a beginning that is still in the cache.
 * Progress counts tokens. The options are temperature, top-p, top-k, min-p, repetition-penalty,
 * no-model-sampling and seed. */
bool rq_runner_start(rq_runner *runner, const int32_t *tokens, size_t count,
                     const char *const *options, rq_callback *callback, void *context,
                     rq_error *error);

enum { RQ_END_OF_TEXT = -1, RQ_END_OF_CONTEXT = -2 };

/* Computes the text's next token. A negative one says why there are no more. After a failure of
 * this or of rq_runner_start, there is no text until another is started. */
bool rq_runner_next(rq_runner *runner, int32_t *token, rq_error *error);

#ifdef __cplusplus
}
#endif

#endif
