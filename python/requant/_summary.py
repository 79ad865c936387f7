"""What `python -m requant verify` prints for people."""

from collections.abc import Iterator
from typing import Any

FAILURES_SHOWN = 20


def _figure(found: dict[str, Any], key: str, form: str) -> str:
    value, error = found[key], found.get(f"{key}_se")
    if value is None:
        return "not finite"
    return f"{value:{form}}" + (f" ± {error:{'.2g' if 'g' in form else form}}" if error else "")


def _text_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found.get('text', 'text')}: {found['tokens']} positions, on {found['device']}"
    if "embeddings" in found:
        for title, key in ("embeddings  ", "embedding"), ("token states", "token"):
            mean, worst = (
                _figure(found, f"{key}_cosine_{each}", ".6f") for each in ("mean", "worst")
            )
            yield f"  {title}  cosine {mean}, at worst {worst}"
        return
    mean, median, p99 = (_figure(found, f"kl_{each}", ".3g") for each in ("mean", "median", "p99"))
    own, source = (_figure(found, key, ".2f") for key in ("perplexity", "source_perplexity"))
    yield f"  KL          mean {mean}, median {median}, p99 {p99}"
    yield f"  top token   the same at {_figure(found, 'top1_agreement', '.1%')}"
    yield f"  perplexity  {own}, from the source's {source}"


def _ranking_lines(ranking: dict[str, Any]) -> Iterator[str]:
    yield f"ranking on {ranking['text']}, with the KL over the one above and its 95% interval:"
    places = ranking["places"]
    pairs = {(pair["closer"], pair["farther"]): pair for pair in ranking["pairs"]}
    for index, place in enumerate(places):
        line = f"{index + 1:3}  {place['path']}  {place['kl_mean']:.3g}"
        above = [pairs[other["model"], place["model"]] for other in places[:index]]
        if above:
            difference, low, high = (above[-1][key] for key in ("difference", "low", "high"))
            bounds = "no interval" if low is None else f"{low:.2g} to {high:.2g}"
            line += f"  +{difference:.2g} ({bounds})"
        if ties := [f"#{rank}" for rank, pair in enumerate(above, 1) if not pair["told_apart"]]:
            line += f"  can't be told from {', '.join(ties)}"
        yield line + (f"  FLAGGED: {place['flagged']}" if place["flagged"] else "")


def summary(result: dict[str, Any], paths: list[str]) -> Iterator[str]:
    for path, report in zip(paths, result.get("models", [result]), strict=True):
        if len(paths) > 1:
            yield f"model: {path}"
        for failure in report["failures"][:FAILURES_SHOWN]:
            yield f"FAILED {failure['check']}: {failure['message']}"
        if hidden := report["failures"][FAILURES_SHOWN:]:
            yield f"and {len(hidden)} more, which --json lists"
        for found in report.get("texts") or filter(None, [report.get("model")]):
            yield from _text_lines(found)
        yield from (f"not measured: {phrase}" for phrase in report["not_measured"])
        yield f"verdict: {report['verdict']}"
    for ranking in result.get("rankings", []):
        yield from _ranking_lines(ranking)
    if "choice" in result:
        yield f"advice: {result['choice']['advice']}"
