"""A conversation, and templates that between them use all of our Jinja."""

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "town" \\ <é>\t\x7f\x00🙂'},
        "Days": {"type": "array", "items": {"maximum": 2**64, "minimum": 1.0}, "default": None},
    },
    "required": ["city"],
}
CALL = {"function": {"name": "weather", "arguments": {"city": "Köln", "Days": [1, 2.5e-7, True]}}}
MESSAGES = [
    {"role": "system", "content": "\u3000Be brief.\x1c\n"},
    {"role": "user", "content": " 日本 🙂 {{ 1 }} %s\n\n"},
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "It's dry"},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

STATEMENTS = {
    "white space": "  {% if true %}\n a \n\t{%+ if true +%}\n b {%- endif -%} \n c\n  {% endif %}\n"
    "  {# note #}\n  {{ 1 }} {{- 2 -}} \n {#- note -#} d\n\n",
    "line endings": "\ufeffa\r\n{% if true %}\r\nb\r{{ 'c\r\nd' }}{% endif %}\r\ne\r\n",
    "raw": "a\n {% raw %}\n{{ b }} {% if %}\n {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "branches": "{% for n in [0, 1, 2] %}{% if n == 0 %}a{% elif n == 1 %}b{% else %}c{% endif %}"
    "{% endfor %}{% for n in missing %}d{% else %}e{% endfor %}",
    "the loop": "{% for a in 'aab' %}{% for b in messages %}{{ loop.index }}{% endfor %}"
    "{{ [loop.index0, loop.first, loop.last, loop.revindex, loop.revindex0, loop.length] }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle(1, 2) }}{{ loop.changed(a) }}{% endfor %}",
    "a loop with a test": "{% for m in messages if m.content %}{{ loop.length }}{% endfor %}",
    "loop controls": "{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 5 %}"
    "{% break %}{% endif %}{{ n }}{% endfor %}{% for n in [1] %}{% break %}{% else %}a{% endfor %}",
    "unpacking": "{% for k, (a, b) in {'x': 'yz'}.items() %}{{ k, a, b }}{% endfor %}"
    "{% set a, b = 1, 2 %}{{ b }}{{ a }}",
    "scopes": "{% set a = 1 %}{% set ns = namespace(a=1) %}{% for n in [1, 2] %}{{ b }}"
    "{% set a = a + n %}{% set b = 1 %}{% set ns.a = ns.a + n %}{{ a }}{% endfor %}{{ a }}"
    "{{ ns.a }}{{ n }}{% with a = 5, c = a %}{{ a }}{{ c }}{% endwith %}{{ a }}",
    "a variable that is set later": "{% for m in [1] %}{{ mood }}{{ tools | length }}{% endfor %}"
    "{% set mood = 'a' %}{% if true %}{% set tools = 1 %}{% endif %}",
    "strings that share a start": "{% set a = 'a' + 'b' %}{% set b = a + 'c' %}"
    "{% set c = a + 'd' %}{{ a, b, c, b + b }}",
    "blocks": "{% set a | upper | trim %} b{% set c = 1 %}{% endset %}{{ a }}{{ c }}"
    "{% filter indent(2, true) %}d\ne{% endfilter %}{% generation %}f{% endgeneration %}",
    "macros": "{% macro m(a, b=a + 1, c='c') %}{% set top = top + a %}{{ a }}{{ b }}{{ c }}"
    "{{ top }}{{ n }}{{ m(a - 1) if a > 1 }}{% endmacro %}{% set top = 10 %}{{ m(1) | length }}"
    "{% for n in [1, 3] %}{% set top = 20 %}{{ m(n, c='d') }},{{ m(n, 7) }},{% endfor %}{{ top }}",
    "a macro with effects": "{% set ns = namespace(n=0) %}{% macro m() %}{% set ns.n = ns.n + 1 %}"
    "{% macro inner() %}i{% endmacro %}{{ inner() }}{% endmacro %}{{ 'a' or m() }}"
    "{{ m() }}{{ ns.n }}",
    "spread arguments": "{% macro m(a, b, c=0, d=0) %}{{ a, b, c, d }}{% endmacro %}"
    "{{ [m][0](1, *'bc') }}{{ m(*[1, 2], **{'d': 4}) }}{{ 'a' | replace(*('a', 'b')) }}"
    "{{ dict(role=1, **tools[0]) }}",
    "a call block": "{% macro m(a) %}[{{ caller(a) }}]{% endmacro %}"
    "{% call(b) m(1) %}{{ b + 1 }}{% endcall %}",
    "tests": "{% for x in [missing, none, false, true, 0, 1.5, 'a', [], (), {}, {}.keys()] %}"
    "{{ [x is defined, x is undefined, x is not none, x is string, x is mapping, x is iterable, "
    "x is sequence, x is true, x is false, x is boolean, x is integer, x is float, x is number, "
    "x is callable, x is sameas false, not x] }}{% endfor %}",
    "a joiner": "{% set a, b = joiner(), joiner('|') %}{% for n in 'xyz' %}{{ a() }}{{ n }}"
    "{{ b() }}{% endfor %}",
    "a generator is read once": "{% set g = [1, 2, 3] | select %}{{ g | first }}{{ g | list }}"
    "{{ g | list }}{{ 'a' if g }}",
}

# Each line is a list of expressions.
EXPRESSIONS = r"""
messages, tools, documents, mood, add_generation_prompt, missing
'a\n\t\\\'' "\"}}", '\x41\u00e9\U0001F642\101\0\q', "it's", '\x7f\xa0\u200b', {'a': {'b': 1}}.a['b']
1 + 7 % 4 - -2, -7 % 3, 7 % -3, -7 // 2, 7 / 2, 2 ** 3 ** 2, 2 ** -1, 1 ~ 5 % 3, true + 1, -2 ** 2
0.1 + 0.2, 1e16, 1e15, 1.5e-5, 100.0, -0.0, 7.5 // 2, -7.5 % 2, 99999999999999999999, 1 == 1.0
1 < 2, 2 <= 2, 3 > 2 > 2, 'a' < 'é', [1, 2] < [1, 3], (1,) == [1], {'a': 1, 2: 3} == {2: 3, 'a': 1}
'a' in 'cat', 2 not in [1], 'role' in messages[0], 'a' in missing, not 1 == 2, none == 0
'' or 'a', 0 and x.y, x.y if false, 1 if 0 else 2 if 0 else 3, 'ab' * 2, 2 * [1], [1] + [2], () + ()
[1, 2, 3][-1], [1][9], [[5]].0.0, 'aéb'[1], none.a, none[0], messages[2].thinking
[1, 2, 3, 4][1:], (1, 2, 3)[:-1], 'aébc'[::-1], 'aébc'[-9:9:2], [1, 2, 3][2:0:-1], 'a'[5:], [][::9]
{'pop': 1}.pop, {'pop': 1}['pop']
{'items': 1}.items is callable, messages.__class__, {}['get'] is defined
range(3) | list, range(5, 0, -2) | list, range(2, 2) | length, dict({'a': 1}, b=2), dict([(1, 2)])
{'a': 1}.get('b'), {'a': 1}.get('b', 2)
{'a': 1}.values() | list, [1, 2, 1].count(1), [1, 2].index(2)
tools | tojson, tools | tojson(indent=2), tools | tojson(ensure_ascii=true, sort_keys=true)
messages | tojson(separators=(',', ':')), {1: [], none: {}, 1.5: ()} | tojson(indent='\t')
messages[1].content.strip(), ' a '.lstrip(), 'éaé\n'.rstrip('é\n'), ' a ' | trim, 'xax' | trim('x')
'a<>é<><>b'.split('<>'), ' a  b c '.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1)
'a,b,c'.rsplit(',', 1), 'a,b,c'.split(',', maxsplit=1)
'a\r\nb\n\nc'.splitlines(), 'a\n'.splitlines(true)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
'abc'.startswith(('x', 'a')), 'abc'.endswith('bc'), 'abc'.removeprefix('a'), 'abc'.removesuffix('b')
'éaéa'.find('a'), 'éaéa'.rfind('a'), 'éaéa'.find('a', 2)
'a'.find('b'), 'aaa'.count('aa'), 'ab'.index('b')
'aaa'.replace('a', 'b', 2), 'aé'.replace('', '-'), 121 | replace(1, 3), '-'.join(['a', 'b'])
'éß a'.upper(), 'ÉA' | lower, 'aB c' | capitalize
"it's a-b (c" | title, "it's a1b".title(), none | upper
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum()
' '.isspace(), 'A1'.isupper(), 'a' is lower
'%s %5d|%-3s|%.2f %r %03d%%' % ('a', 1, 'b', 2.345, 'c', 7)
'%(a)s' % {'a': 1}, '%s-%s' | format(1, [2])
'{} {{}} {:02d} {a:>4} {:.1f}'.format('é', 3, 0.25, a='b'), '{1}{0:3}'.format('a', 'b')
'a\n\nb\n' | indent, 'a\n\nb' | indent('>', first=true, blank=true)
[1, 'a'] | string, missing | string
"<'" + '<' | safe + '"', '<&>' | e | e | string | length, '<' ~ '<' | safe
x | default('a'), none | default('a'), '' | d('a', true)
x | default, 'é' | length, x | length, {} | count
'12' | int, ' 1.9 ' | int, 'a' | int(7), none | int, '1e3' | float, 2 | float, -3 | abs, -1.5 | abs
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 3 | round
[3, 1, 2] | sort, ['b', 'A', 'a'] | sort(reverse=true), messages | sort(attribute='role') | first
{'b': 1, 'C': 0, 'a': 2} | dictsort, {'b': 1, 'C': 0} | dictsort(true)
{'a': 2, 'b': 1} | dictsort(by='value')
['a', 'A', 'b'] | unique | list, [1, 3] | max
['B', 'a'] | min, [1, 2.5] | sum, [] | first, 'ab' | last
[1, 'a'] | join(', '), messages | join(attribute='role'), 'aé' | reverse, [1, 2] | reverse | list
tools | map(attribute='function.name') | list, messages | map(attribute='x', default=1) | list
['a '] | map('trim') | list, ['a'] | map('replace', 'a', 'b') | list, none | map('trim') | list
messages | selectattr('role', 'equalto', 'tool') | list
messages | rejectattr('content') | list | length
[1, 2, 3] | select('odd') | list, [1, 2] | reject('in', [1]) | list, [1, 5] | select('>', 2) | list
{'a': 1} | items | list, x | items | list, {'a': 1} | list
6 is divisibleby 3, 1 is eq(1), 2 is even
range(9)[2], range(2) is sequence, {'a': 1}.items()[0]
'é'.center(4, '日'), 'ab'.center(5), 'a'.ljust(3, '.'), 'a'.rjust(3), 'abc'.rjust(-1), 1 | center
'-1'.zfill(4), 'é'.zfill(2), ''.zfill(1), 'Éßﬃς\u0390İ'.casefold(), 'a' | center(width=4)
'ab cd éf gh' | truncate(9), 'ab cd éf gh' | truncate(7, leeway=0), 'abc' | truncate
'ab cd éf gh' | truncate(5, true, '…', 1), ' a_b, é-1 日本.' | wordcount, none | wordcount
{'a': 1} | attr('a'), namespace(a=1) | attr('a'), ({'a': 1} | attr('get'))('a')
'abcde' | batch(2) | list, 'abcd' | batch(3, 0) | list, [] | batch(2, 0) | list
'abcde' | slice(3) | list, 'abcd' | slice(3, 0) | list, 'ab' | slice(2, 0) | list
strftime_now('%%'), 'é' | tojson(1), strftime_now('%Y') | length
""".strip().splitlines()
