#include "tools/help.h"

#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "quant/traits.h"

#define EACH_OPTION(option, help)                                         \
    for (const rq_option *const *table = (help)->tables; *table; table++) \
        for (const rq_option *(option) = *table; (option)->name; (option)++)

static const char about_examples[] =
    "A model is a directory, a file, or org/name in the Hugging Face cache.";
static const char exit_codes[] =
    "0 done; 1 a check failed; 2 wrong usage; 3 bad input, or an I/O or device error.";

const char *cli_summary_with_encodings(const char *summary) {
    static char text[2 * sizeof(rq_encoding_names)];
    snprintf(text, sizeof text, "%s\nEncodings: keep, %s.", summary, rq_writable_names().text);
    return text;
}

/* Puts a backslash before each of `special`, and writes `quote` for an apostrophe. */
static void print_escaped(const char *text, const char *special, const char *quote) {
    for (; *text; text++)
        if (*text == '\'')
            fputs(quote, stdout);
        else
            printf(strchr(special, *text) ? "\\%c" : "%c", *text);
}

static bool may_be_path(const rq_option *option) {
    const bool is_rule = option->value && strchr(option->value, '=');
    return (option->text || option->texts) && !option->choices && !is_rule;
}

/* The cursor is at the column `indent`, where later lines start too. */
static void print_wrapped(const char *text, int indent) {
    enum { WIDTH = 100 };
    for (int column = indent; *text;) {
        const int length = (int)strcspn(text + 1, " \n") + 1; /* a word, and the gap before it */
        const bool breaks = *text == '\n' || (*text == ' ' && column + length > WIDTH);
        if (breaks)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%.*s", length - breaks, text + breaks);
        text += length;
    }
    putchar('\n');
}

static void print_text(const cli_help *help) {
    puts("Examples:");
    for (const cli_example *example = help->examples; example->command; example++)
        printf("  # %s\n  %s\n\n", example->purpose, example->command);
    printf("%s\n\nusage: %s %s [options]\n\n", about_examples, help->name, help->operands);
    print_wrapped(help->summary, 0);
    putchar('\n');
    EACH_OPTION (option, help) {
        char usage[64];
        snprintf(usage, sizeof usage, "--%s %s", option->name, option->value ? option->value : "");
        const int indent = printf(option->letter ? "  -%c, %-22s " : "   %c  %-22s ",
                                  option->letter ? option->letter : ' ', usage);
        print_wrapped(option->help, indent);
    }
    printf("\nExit codes: %s\n", exit_codes);
}

static void print_roff(const char *markup, const char *text) {
    fputs(markup, stdout);
    print_escaped(text, "-", "\\(aq");
}

static void print_man(const cli_help *help) {
    char purpose[256];
    snprintf(purpose, sizeof purpose, "%.*s", (int)strcspn(help->summary, "."), help->summary);
    for (char *at = purpose; (at = strchr(at, '\n'));)
        *at = ' ';

    printf(".TH %s 1 \"\" \"requant %s\"\n.nh\n.ad l", help->name, rq_version());
    print_roff("\n.SH NAME\n", help->name);
    print_roff(" \\- ", purpose);
    print_roff("\n.SH SYNOPSIS\n.B ", help->name);
    print_roff("\n", help->operands);
    print_roff(" [options]\n.SH EXAMPLES\n", about_examples);
    for (const cli_example *example = help->examples; example->command; example++) {
        print_roff("\n.PP\n.nf\n# ", example->purpose);
        print_roff("\n", example->command);
        fputs("\n.fi", stdout);
    }
    print_roff("\n.SH DESCRIPTION\n", help->summary);
    fputs("\n.SH OPTIONS", stdout);
    EACH_OPTION (option, help) {
        fputs("\n.TP\n", stdout);
        if (option->letter)
            printf("\\fB\\-%c\\fR, ", option->letter);
        print_roff("\\fB\\-\\-", option->name);
        if (option->value)
            print_roff(" \\fI", option->value);
        print_roff("\\fR\n\\&", option->help);
    }
    print_roff("\n.SH EXIT STATUS\n", exit_codes);
    print_roff("\n.SH SEE ALSO\n", "The manual, in share/doc/requant of the installation.\n");
}

static void print_bash(const cli_help *help) {
    printf("_%s() {\n"
           "    local word=$2 option=$3 choices\n"
           "    [[ $option == = ]] && option=${COMP_WORDS[COMP_CWORD - 2]}\n"
           "    case $option in\n",
           help->name);
    EACH_OPTION (option, help) {
        if (!option->value)
            continue;
        printf(option->letter ? "    --%s | -%c) " : "    --%s) ", option->name, option->letter);
        if (may_be_path(option))
            puts("return ;;");
        else
            printf("choices='%s' ;;\n", option->choices ? option->choices : "");
    }
    fputs("    *)\n        [[ $word == -* ]] || return\n        choices='", stdout);
    EACH_OPTION (option, help)
        printf("--%s ", option->name);
    printf("' ;;\n"
           "    esac\n"
           "    compopt +o default\n"
           "    mapfile -t COMPREPLY < <(compgen -W \"$choices\" -- \"$word\")\n"
           "}\n"
           "complete -o default -F _%1$s %1$s\n",
           help->name);
}

static void print_zsh(const cli_help *help) {
    printf("#compdef %s\n_arguments -s -S \\\n", help->name);
    EACH_OPTION (option, help) {
        fputs(option->texts ? "  \\*" : "  ", stdout);
        if (option->letter)
            printf("{-%c%s,", option->letter, option->value ? "+" : "");
        printf("--%s%s%s'[", option->name, option->value ? "=" : "", option->letter ? "}" : "");
        print_escaped(option->help, "[]:\\", "'\\''");
        putchar(']');
        if (option->choices)
            printf(":%s:(%s)", option->value, option->choices);
        else if (option->value)
            printf(":%s:%s", option->value, may_be_path(option) ? "_files" : " ");
        puts("' \\");
    }
    puts("  '*:path:_files'");
}

static void print_fish(const cli_help *help) {
    EACH_OPTION (option, help) {
        printf("complete -c %s -l %s", help->name, option->name);
        if (option->letter)
            printf(" -s %c", option->letter);
        if (option->value)
            fputs(may_be_path(option) ? " -r" : " -x", stdout);
        if (option->choices)
            printf(" -a '%s'", option->choices);
        fputs(" -d '", stdout);
        print_escaped(option->help, "\\", "\\'");
        puts("'");
    }
}

bool cli_print_help(const cli_help *help, const char *form, rq_error *error) {
    static const struct {
        const char *name;
        void (*print)(const cli_help *help);
    } forms[] = {{"text", print_text},
                 {"man", print_man},
                 {"bash", print_bash},
                 {"zsh", print_zsh},
                 {"fish", print_fish}};
    for (size_t i = 0; i < RQ_COUNT(forms); i++)
        if (strcmp(form, forms[i].name) == 0) {
            forms[i].print(help);
            return true;
        }
    return rq_fail_usage(error, "--help-as must be man, bash, zsh or fish");
}
