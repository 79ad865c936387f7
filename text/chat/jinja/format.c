/* Python's two ways of filling in a form, with a width, zeros and a float's decimals. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/print.h"

#define DIGITS "0123456789"

typedef struct field {
    char alignment; /* '<', '>', or zero for the value's own */
    bool has_zeros;
    int width, decimals; /* the second is -1 where none are given */
    char type;
} field;

static _Noreturn void unsupported(rq_jinja *run) {
    rq_jinja_fail(run, "this form of formatting is not supported");
}

static int read_count(rq_jinja *run, const char **at) {
    const size_t size = strspn(*at, DIGITS);
    if (size > 3)
        unsupported(run);
    *at += size;
    return size ? (int)strtol(*at - size, NULL, 10) : 0;
}

/* As in 08.3f. */
static field read_field(rq_jinja *run, const char **at, char alignment) {
    field self = {.alignment = alignment, .has_zeros = **at == '0', .decimals = -1};
    self.width = read_count(run, at);
    if (**at == '.') {
        ++*at;
        self.decimals = read_count(run, at);
    }
    if (**at && strchr("sdrf", **at))
        self.type = *(*at)++;
    if ((self.decimals >= 0 && self.type != 'f') || (self.has_zeros && alignment == '<'))
        unsupported(run);
    return self;
}

static void write_field(rq_jinja *run, rq_buffer *out, field self, rq_value value) {
    const int zeros = self.has_zeros ? self.width : 0;
    rq_buffer text = {0};
    rq_jinja_charge(run, 64 * RQ_WORK_OF_A_STEP);
    if (self.type == 'd' || (!self.type && value.kind == RQ_VALUE_INTEGER))
        rq_buffer_printf(run, &text, "%0*" PRId64, zeros, rq_integer_for(run, value, "%d"));
    else if (self.type == 'f')
        rq_buffer_printf(run, &text, "%0*.*f", zeros, self.decimals, rq_real_for(run, value, "%f"));
    else if (zeros)
        unsupported(run);
    else if (self.type == 'r')
        rq_write_repr(run, &text, value);
    else
        rq_buffer_write(run, &text, rq_value_print(run, value).string);

    const rq_value written = rq_buffer_value(text);
    const int64_t spaces = self.width - (int64_t)rq_value_length(run, written);
    const bool is_right = self.alignment ? self.alignment == '>' : rq_value_is(value, RQ_NUMBERS);
    rq_buffer_repeat(run, out, rq_string_of(" "), is_right ? spaces : 0);
    rq_buffer_write(run, out, written.string);
    rq_buffer_repeat(run, out, rq_string_of(" "), is_right ? 0 : spaces);
}

static rq_value argument_at(rq_jinja *run, rq_list arguments, size_t index) {
    if (index >= arguments.count)
        rq_jinja_fail(run, "the form has more fields than values");
    return arguments.items[index];
}

static rq_value argument_named(rq_jinja *run, rq_value keywords, const char *name, size_t size) {
    rq_value_expect(run, keywords, RQ_KIND(DICTIONARY), "a field with a name");
    const rq_value *found =
        rq_dictionary_find(run, keywords, rq_value_string((rq_string){name, size}));
    if (!found)
        rq_jinja_fail(run, "the form has no value for %s",
                      rq_terminated(run, (rq_string){name, size}));
    return *found;
}

rq_value rq_format_percent(rq_jinja *run, rq_string form, rq_value arguments) {
    const rq_list list =
        arguments.kind == RQ_VALUE_TUPLE ? arguments.list : (rq_list){&arguments, 1};
    rq_buffer out = {0};
    size_t used = 0;
    for (const char *at = rq_terminated(run, form), *end = at + form.size; at < end;) {
        if (*at != '%' || *++at == '%') {
            rq_buffer_write(run, &out, (rq_string){at++, 1});
            continue;
        }
        const char *close = *at == '(' ? strchr(at, ')') : NULL;
        const rq_value value =
            close ? argument_named(run, arguments, at + 1, (size_t)(close - at - 1))
                  : argument_at(run, list, used++);
        at = close ? close + 1 : at;
        const bool is_left = *at == '-';
        at += is_left;
        const field self = read_field(run, &at, is_left ? '<' : '>');
        if (!self.type)
            unsupported(run);
        write_field(run, &out, self, value);
    }
    if (used < list.count && arguments.kind != RQ_VALUE_DICTIONARY)
        rq_jinja_fail(run, "the form has fewer fields than values");
    return rq_buffer_value(out);
}

rq_value rq_format_braces(rq_jinja *run, rq_string form, rq_list arguments, rq_value keywords) {
    rq_buffer out = {0};
    size_t used = 0;
    for (const char *at = rq_terminated(run, form), *end = at + form.size; at < end; at++) {
        const bool is_brace = *at == '{' || *at == '}';
        if (!is_brace || at[1] == *at) {
            rq_buffer_write(run, &out, (rq_string){at += is_brace, 1});
            continue;
        }
        if (*at++ == '}')
            unsupported(run);
        const size_t size = strcspn(at, ":!}");
        const rq_value value =
            strspn(at, DIGITS) < size
                ? argument_named(run, keywords, at, size)
                : argument_at(run, arguments, size ? strtoull(at, NULL, 10) : used++);
        at += size;
        field self = {.decimals = -1};
        if (*at == ':') {
            const bool is_aligned = at[1] == '<' || at[1] == '>';
            at += 1 + is_aligned;
            self = read_field(run, &at, (char)(is_aligned ? at[-1] : 0));
        }
        if (*at != '}')
            unsupported(run);
        write_field(run, &out, self, value);
    }
    return rq_buffer_value(out);
}
