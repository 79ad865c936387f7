"""Which tokens of a conversation the assistant wrote, by the rules of text/chat/replies.c."""

from typing import Any

from requant._transformers.texts import Tokenizer

SEAM = 2  # tokens that may be split otherwise where a template has dropped some text


def _as_text(tokens: list[int]) -> str:
    """A character for each token, so that they can be searched."""
    return "".join(map(chr, tokens))


def _count_shared(a: str, b: str) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _find_reply(prompt: str, answered: str) -> str:
    """A template may put in a prompt what it drops once that is answered."""
    shared = _count_shared(prompt, answered)
    for end in range(min(len(prompt), len(answered)), shared, -1):
        if prompt.endswith(answered[min(shared + SEAM, end - 1) : end]):
            return answered[end:]
    return answered[shared:]


def _locate(whole: str, starts: range, reply: str) -> slice:
    """The longest part of the reply that the whole has at one of the starts."""
    start, length = starts.start, 0
    for at in starts:
        while at + length < len(whole) and whole[at : at + length + 1] in reply:
            start, length = at, length + 1
    return slice(start, start + length)


def mark_prompts(
    tokenizer: Tokenizer, record: dict[str, Any], tokens: list[int], limit: int
) -> list[bool]:
    """For up to `limit` tokens, whether each is outside the assistant's turns, if there are any."""
    messages, whole = record["messages"], _as_text(tokens)

    def render(count: int, asks_for_reply: bool) -> str:
        text = tokenizer.render(record | {"messages": messages[:count]}, asks_for_reply)
        return _as_text(tokenizer.encode(text))

    turns = [i for i, message in enumerate(messages) if i and message.get("role") == "assistant"]
    is_prompt, reached = [bool(turns)] * len(tokens), 0
    for turn in turns:
        prompt, answered = render(turn, True), render(turn + 1, False)
        reply = _find_reply(prompt, answered)
        while reply and tokenizer.decode([ord(reply[-1])]).isspace():
            reply = reply[:-1]
        earliest = max(_count_shared(prompt, whole), reached)
        found = _locate(whole, range(earliest, max(len(prompt), earliest) + 1), reply)
        is_prompt[found] = [False] * len(is_prompt[found])
        if (reached := found.stop) >= limit:
            break
    return is_prompt[:limit]
