#include "formats/side_files/carried_code.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
#define BLANK " \t"

bool rq_module_paths(rq_names *paths, const char *folder, const char *module, size_t length,
                     rq_arena *arena, rq_error *error) {
    static const char *const endings[] = {".py", "/__init__.py"};
    const size_t start = strlen(folder);
    char stem[PATH_MAX], path[PATH_MAX + 16];
    if (!length || length > NAME_MAX || start + length >= sizeof stem)
        return true;
    snprintf(stem, sizeof stem, "%s%.*s", folder, (int)length, module);
    for (size_t end = start; end <= start + length; end++) {
        if (stem[end] && stem[end] != '.')
            continue;
        for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
            snprintf(path, sizeof path, "%.*s%s", (int)end, stem, endings[i]);
            if (!rq_names_add(paths, arena, path, error))
                return false;
        }
        stem[end] = '/';
    }
    return true;
}

struct importer {
    rq_names *paths;
    const char *name;
    const char *at; /* in the code */
    rq_arena *arena;
};

static bool take_keyword(struct importer *importer, const char *keyword) {
    importer->at += strspn(importer->at, BLANK);
    if (strspn(importer->at, WORD) != strlen(keyword) || !rq_starts_with(importer->at, keyword))
        return false;
    importer->at += strlen(keyword);
    importer->at += strspn(importer->at, BLANK);
    return true;
}

/* Each dot takes one name off the importer's own path. False past the model's directory. */
static bool take_dots(struct importer *importer, char folder[PATH_MAX]) {
    size_t length = strlen(importer->name) + 1;
    if (*importer->at != '.')
        return false;
    for (; *importer->at == '.'; importer->at++) {
        if (!length--)
            return false;
        while (length && importer->name[length - 1] != '/')
            length--;
    }
    snprintf(folder, PATH_MAX, "%.*s", (int)length, importer->name);
    return true;
}

/* In "from .a import b, c", a may be a package, and b and c its modules. */
static bool read_members(struct importer *importer, const char *folder, const char *module,
                         size_t length, rq_error *error) {
    const char *end = importer->at + strcspn(importer->at, *importer->at == '(' ? ")" : "\n");
    while (importer->at < end) {
        const size_t size = strspn(importer->at, WORD);
        char member[2 * NAME_MAX];
        snprintf(member, sizeof member, "%.*s%s%.*s", (int)length, module, length ? "." : "",
                 (int)size, importer->at);
        if (size && !rq_module_paths(importer->paths, folder, member, strlen(member),
                                     importer->arena, error))
            return false;
        importer->at += size ? size : 1;
    }
    return true;
}

static bool read_line(struct importer *importer, rq_error *error) {
    char folder[PATH_MAX];
    if (!take_keyword(importer, "from") || !take_dots(importer, folder))
        return true;
    const char *module = importer->at;
    const size_t length = take_keyword(importer, "import") ? 0 : strspn(module, WORD ".");
    importer->at += length;
    if (length > NAME_MAX || (length && !take_keyword(importer, "import")))
        return true;
    return rq_module_paths(importer->paths, folder, length ? module : "__init__",
                           length ? length : strlen("__init__"), importer->arena, error) &&
           read_members(importer, folder, module, length, error);
}

bool rq_imported_paths(rq_names *paths, const char *name, const char *code, rq_arena *arena,
                       rq_error *error) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    struct importer importer = {paths, name, code, arena};
    if (rq_starts_with(code, byte_order_mark))
        importer.at += strlen(byte_order_mark);
    while (*importer.at) {
        if (!read_line(&importer, error))
            return false;
        importer.at += strcspn(importer.at, "\r\n");
        importer.at += strspn(importer.at, "\r\n");
    }
    return true;
}

bool rq_quoted_names(rq_names *names, const char *code, rq_arena *arena, rq_error *error) {
    while (*code) {
        code += strspn(code, "./");
        const size_t length = strspn(code, WORD "-./");
        if (length <= NAME_MAX && (code[length] == '"' || code[length] == '\'') &&
            memchr(code, '.', length)) {
            char name[NAME_MAX + 1];
            snprintf(name, sizeof name, "%.*s", (int)length, code);
            if (!rq_names_add(names, arena, name, error))
                return false;
        }
        code += length + (code[length] != '\0');
    }
    return true;
}
