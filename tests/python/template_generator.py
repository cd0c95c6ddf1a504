"""Seeded random templates, most of which run without an error."""

import random

VARIABLES = {
    "s": " Hello,\u2003wörld \n",
    "n": 3,
    "xs": ["a", "", "b c", "a"],
    "d": {"k": "v'", "items": [1, 2.5, None, True], "role": 'q"\\\n\x7f😀'},
}

# Each <KIND> is replaced by one of that kind's forms. The first four of each have no further parts.
FORMS = {
    "S": [
        *["s", "'a'", "messages[0].content", r"' x\n'", '"é, \'"', "''", "bos_token", "' '"],
        *["messages[-1]['role']", "<S> + <S>", "<A> ~ <A>", "(<S>)", "<S> * <N>", "(<A>)|string"],
        *["(<S>)|trim", "(<S>).strip(<S>)", "(<S>).lstrip()", "(<S>).rstrip(<S>)", "(<S>)|upper"],
        *["(<S>).lower()", "(<S>)|title", "(<S>).title()", "(<S>)|capitalize", "(<S>)|reverse"],
        *["(<S>).replace(<S>, <S>)", "(<A>)|replace(<S>, <A>, <N>)", "(<L>)|join(<S>)"],
        *["(<S>).join(xs)", "(<S>)[<N>:]", "(<S>)[<N>:<N>:<N>]", "(<S>)[::-1]", "(<A>)|tojson"],
        *["(<A>)|tojson(indent=<N>)", "(<A>)|tojson(true, separators=(<S>, ':'))"],
        *["(<S> if <A> else <S>)", "(<S>).split(<S>)[-1]"],
    ],
    "N": [
        *["n", "0", "1", "-2", "2", "7", "<N> + <N>", "<N> - <N>", "<N> * <N>", "<N> // <N>"],
        *["<N> % <N>", "-(<N>)", "(<N>)", "(<L>)|length", "(<S>)|count", "(<S>).find(<S>)"],
    ],
    "B": [
        *["true", "False", "add_generation_prompt", "u is defined", "not <A>", "<B> and <B>"],
        *["<B> or <B>", "<A> == <A>", "<A> != <A>", "<N> < <N> <= <N>", "<S> >= <S>", "<L> > <L>"],
        *["<S> in <S>", "<A> not in <L>", "<S> in <D>", "((<A>) is <T>)", "((<A>) is not <T>)"],
        *["(<S>).startswith(<S>)", "(<S>).endswith((<S>, <S>))", "((<N>) is odd)"],
    ],
    "T": [
        *["defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "boolean"],
        *["integer", "float", "number", "true", "false", "eq <N>", "ne(<A>)", "in(<L>)"],
    ],
    "L": [
        *["xs", "messages", "[]", "d['items']", "[<A>, <A>,]", "(<L>) + (<L>)", "(<L>)[<N>:<N>]"],
        *["(<L>)[::<N>]", "(<S>).split()", "(<S>).split(<S>, <N>)", "(<S>).split(none, <N>)"],
        *["(<A>)|list", "range(<N>)|list", "range(<N>, <N>, <N>)|list", "(<D>).items()|list"],
        *["(<D>).values()|list", "(<D>)|items|list", "(<L>)|select|list", "(<L>)|reverse|list"],
        *["(<L>)|reject('equalto', <A>)|list", "(<L>)|selectattr('role', '==', 'user')|list"],
        *["(<L>)|rejectattr('name')|list", "(<L>)|map('trim')|list"],
        "(<D>)|dictsort",
        "(<L>)|map(attribute='role', default=<A>)|list",
    ],
    "D": ["d", "messages[0]", "{}", "messages[-1]", "{<S>: <A>, <N>: <A>}", "dict(<D>, k=<A>)"],
    "A": [
        *["u", "none", "v", "ns.a", "w", "1.5", "1e-7", "<S>", "<S>", "<N>", "<B>", "<L>", "<D>"],
        *["(<A>,)", "(<A>, <A>)", "(<A> or <A>)", "(<A> and <A>)", "(<A> if <B>)", "<N> / <N>"],
        *["(<A>)[<A>]", "(<L>)[<N>]", "(<D>).role", "(<D>).get(<S>, <A>)", "(<D>).get('k')"],
        *["(<A>)|default(<A>)", "(<A>)|d(<A>, true)", "(<L>)|first", "(<A>)|last", "m(<A>)"],
        "m(<A>, q=<A>)",
    ],
    "LOOP": ["index", "index0", "first", "last", "length", "revindex", "previtem", "nextitem"],
    "TEXT": [
        "",
        " ",
        "\n",
        "a",
        "\n  ",
        " \t",
        "\n\n",
        "b \n",
        "\r\n",
        "\xa0",
        " } ",
        "<TEXT><TEXT>",
    ],
    "{%": ["<TEXT>{% ", "<TEXT>{%- ", "<TEXT>{%+ ", "{%\n"],
    "%}": [" %}<TEXT>", " -%}<TEXT>", " +%}<TEXT>", "%}"],
    "BLOCK": [
        *[
            "{{ v }}",
            "{{ w }}",
            "{{ ns.a }}",
            "<TEXT>",
            "<TEXT>{{- <A> }}<TEXT>",
            "{{ <A> -}}<TEXT>",
        ],
        *[
            "<BLOCK><BLOCK>",
            "<BLOCK><BLOCK><BLOCK>",
            "<TEXT>{# c #}<TEXT>",
            "<TEXT>{#- c -#}<TEXT>",
        ],
        *["<{%>set v = <A><%}>", "<{%>set ns.a = <A><%}>", "<{%>set v, w = <A>, <A><%}>"],
        "<{%>set ns.a = ns.a ~ <S><%}>",
        "<{%>set w | trim<%}><BLOCK><{%>endset<%}>",
        "<{%>filter upper<%}><BLOCK><{%>endfilter<%}>",
        "<{%>generation<%}><BLOCK><{%>endgeneration<%}>",
        "<{%>if <A><%}><BLOCK><{%>endif<%}>",
        "<{%>if <B><%}><BLOCK><{%>elif <B><%}><BLOCK><{%>else<%}><BLOCK><{%>endif<%}>",
        "<{%>for v in <L><%}><PASS><PASS><{%>else<%}><BLOCK><{%>endfor<%}>",
        "<{%>for w in <L> if <B> or w != ns.a<%}><PASS><PASS><{%>endfor<%}>",
        "<{%>for v, w in (<D>).items()<%}><PASS><{%>endfor<%}>",
    ],
    "PASS": [
        *["{{ loop.<LOOP> }}", "{% set ns.a = w %}", "<BLOCK>", "<BLOCK>"],
        *["{% if <B> %}{% break %}{% endif %}", "{% if loop.<LOOP> %}{% continue %}{% endif %}"],
    ],
}

PREAMBLE = "{% set ns = namespace(a=1) %}{% macro m(p, q=n) %}<{{ p }}{{ q }}{{ v }}>{% endmacro %}"


def expand(rng, kind, depth):
    text = rng.choice(FORMS[kind] if depth > 0 else FORMS[kind][:4])
    for inner in FORMS:
        while f"<{inner}>" in text:
            before, _, after = text.partition(f"<{inner}>")
            text = before + expand(rng, inner, depth - rng.choice([1, 1, 2])) + after
    return text


def random_expression(seed):
    rng = random.Random(seed)
    return PREAMBLE + "{{ " + expand(rng, rng.choice("SSNBLA"), 3) + " }}"


def random_template(seed):
    rng = random.Random(seed)
    return PREAMBLE + "".join(expand(rng, "BLOCK", 3) for _ in range(3))
