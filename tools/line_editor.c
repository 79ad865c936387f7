#include "tools/line_editor.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "base/arith.h"

enum { REMEMBERED_LINES = 100 };

struct cli_editor {
    EditLine *line;
    History *history;
    FILE *screen;
    bool shows_typing;
    char *text;
};

static const int stopping_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGTSTP};
static struct sigaction usual_actions[NSIG];
static struct termios usual_mode;

/* Gives the terminal back, and takes it again if the signal only paused the program. */
static void pass_on(int number) {
    const int saved = errno;
    struct termios mode;
    struct sigaction own;
    tcgetattr(STDIN_FILENO, &mode);
    tcsetattr(STDIN_FILENO, TCSANOW, &usual_mode);
    sigaction(number, &usual_actions[number], &own);
    raise(number);
    sigaction(number, &own, NULL);
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    errno = saved;
}

static void guard_terminal(void) {
    const struct sigaction action = {.sa_handler = pass_on, .sa_flags = SA_NODEFER | SA_RESTART};
    for (size_t i = 0; i < RQ_COUNT(stopping_signals); i++)
        sigaction(stopping_signals[i], &action, &usual_actions[stopping_signals[i]]);
}

static char *prompt(EditLine *line) {
    (void)line;
    static char text[] = "> ";
    return text;
}

/* Typing shows on the terminal wherever standard error goes, unless its echo is off. */
static FILE *open_screen(bool shows_typing) {
    if (!shows_typing)
        return fopen("/dev/null", "we");
    if (isatty(STDERR_FILENO))
        return fdopen(dup(STDERR_FILENO), "w");
    return fopen(ttyname(STDIN_FILENO) ?: "/dev/tty", "we");
}

static bool start(cli_editor *editor, rq_error *error) {
    editor->shows_typing = usual_mode.c_lflag & ECHO;
    if (!(editor->screen = open_screen(editor->shows_typing)))
        return rq_fail_errno(error, "the terminal", "open");
    setlocale(LC_CTYPE, "C.UTF-8"); /* in a locale of ASCII, libedit drops all else */
    editor->line = el_init_fd("requant", stdin, editor->screen, editor->screen, STDIN_FILENO,
                              STDIN_FILENO, STDERR_FILENO);
    if (!editor->line || !(editor->history = history_init()))
        return rq_fail_memory(error);
    history(editor->history, &(HistEvent){0}, H_SETSIZE, REMEMBERED_LINES);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_BIND, "^I", "ed-insert", NULL);
    el_set(editor->line, EL_PROMPT, prompt);
    /* libedit goes back to this mode after each line. */
    el_set(editor->line, EL_SETTY, "-x", "-icanon", "-echo", NULL);
    el_set(editor->line, EL_PREP_TERM, 1);
    return true;
}

cli_editor *cli_editor_open(rq_error *error) {
    if (tcgetattr(STDIN_FILENO, &usual_mode) != 0) {
        rq_fail_errno(error, "the terminal", "open");
        return NULL;
    }
    cli_editor *editor = calloc(1, sizeof *editor);
    if (!editor) {
        rq_fail_memory(error);
        return NULL;
    }
    guard_terminal();
    if (start(editor, error))
        return editor;
    cli_editor_close(editor);
    return NULL;
}

void cli_editor_close(cli_editor *editor) {
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    if (editor->screen)
        fclose(editor->screen);
    tcsetattr(STDIN_FILENO, TCSANOW, &usual_mode);
    for (size_t i = 0; i < RQ_COUNT(stopping_signals); i++)
        sigaction(stopping_signals[i], &usual_actions[stopping_signals[i]], NULL);
    free(editor->text);
    free(editor);
}

bool cli_editor_read(cli_editor *editor, const char **line, rq_error *error) {
    if (!editor->shows_typing) {
        fputs(prompt(editor->line), stderr);
        fflush(stderr);
    }
    el_resize(editor->line);
    int count;
    const char *typed = el_gets(editor->line, &count);
    fflush(editor->screen);
    free(editor->text);
    *line = editor->text = typed ? strndup(typed, strcspn(typed, "\n")) : NULL;
    if (!typed)
        fputc('\n', stderr);
    if (*line && **line)
        history(editor->history, &(HistEvent){0}, H_ENTER, *line);
    return *line || !typed || rq_fail_memory(error);
}
