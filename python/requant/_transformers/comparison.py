"""Takes texts through a source and its models, and measures how their outputs differ."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from requant._errors import InputError
from requant._findings import Cosines, Measurements, Predictions, Request
from requant._hf_view import HfView
from requant._transformers import gaps, scoring
from requant._transformers.embedding import Pooling
from requant._transformers.guards import quiet_run
from requant._transformers.kinds import Kind
from requant._transformers.network import Meter, Network
from requant._transformers.texts import Tokenizer
from requant._transformers.windows import Batch, Corpus, choose_context, read_corpus

Outcome = list[Measurements] | InputError
"""A model's figures on each text, or why it could not be run."""


class _Tally:
    """Of one model on one text."""

    def __init__(self) -> None:
        self.scores: list[tuple[NDArray[Any], ...]] = []
        self.drift: defaultdict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))

    def add_drift(self, layer: int, squares: torch.Tensor) -> None:
        self.drift[layer] += (float(squares.sum()), squares.numel())


class _Comparison:
    def __init__(self, source: HfView, request: Request) -> None:
        self.source, self.request = Network(source), request
        self.pooling = Pooling(source) if self.source.kind is Kind.ENCODER else None
        self.context = choose_context(source, self.source.config, self.source.kind, request.context)
        self.models: dict[int, Network] = {}
        self.outcomes: list[Outcome] = []

    def add_model(self, open_view: Callable[[], HfView]) -> None:
        try:
            self.models[len(self.outcomes)] = Network(open_view())
            self.outcomes.append([])
        except InputError as refusal:
            self.outcomes.append(refusal)

    def open_tokenizer(self) -> Tokenizer:
        """The source's, or else that of a model which has one."""
        try:
            return Tokenizer(self.source.view, self.source.config)
        except InputError:
            for model in self.models.values():
                if "tokenizer.json" in set(model.view.side_files) - {*self.source.view.side_files}:
                    return Tokenizer(model.view, model.config)
            raise

    def measure(self, tokenizer: Tokenizer) -> None:
        source, request = self.source, self.request
        corpora = [
            read_corpus(path, tokenizer, source.config, source.kind, self.context, request)
            for path in request.texts
        ]
        runs = sum(len(corpus.batches) for corpus in corpora) * (1 + len(self.models))
        self.meter = Meter(request.progress, runs, source.view.bytes_in_f32)
        for corpus in corpora:
            tallies = {number: _Tally() for number in self.models}
            for batch in corpus.batches:
                if self.models:
                    self._compare_batch(batch, tallies)
            for number, outcome in enumerate(self.outcomes):
                if isinstance(outcome, list):
                    outcome.append(self._sum_up(self.models[number], corpus, tallies[number]))

    def _compare_batch(self, batch: Batch, tallies: dict[int, _Tally]) -> None:
        layers: list[torch.Tensor] = []
        wanted = self.source.run(batch, self.meter, lambda states: layers.append(states.clone()))
        for number, model in list(self.models.items()):
            try:
                self._add_model_run(model, batch, wanted, layers, tallies[number])
            except InputError as refusal:
                self.outcomes[number] = refusal
                del self.models[number]

    def _add_model_run(
        self,
        model: Network,
        batch: Batch,
        wanted: torch.Tensor,
        layers: list[torch.Tensor],
        tally: _Tally,
    ) -> None:
        unlike = InputError(
            f"{model.view.path} has other layers or sizes than {self.source.view.path}"
        )
        remaining = enumerate(layers)

        def add_drift(states: torch.Tensor) -> None:
            layer, original = next(remaining, (0, None))
            if original is None or original.shape != states.shape:
                raise unlike
            tally.add_drift(layer, scoring.squared_drifts(original, states))

        outputs = model.run(batch, self.meter, add_drift)
        if outputs.shape != wanted.shape or next(remaining, None):
            raise unlike
        if self.pooling:
            embeddings = scoring.cosines(self.pooling(wanted), self.pooling(outputs))
            tally.scores.append((scoring.cosines(wanted, outputs), embeddings))
            return
        scored = slice(self.request.skip, batch.targets.shape[1])
        for p, q, targets, indices in zip(
            wanted, outputs, batch.targets, batch.indices, strict=True
        ):
            pair = scoring.predictions(p[scored], q[scored], targets[scored])
            tally.scores.append((indices[scored].numpy().astype(np.uintp), *pair))

    def _sum_up(self, model: Network, corpus: Corpus, tally: _Tally) -> Measurements:
        columns = [_joined(parts) for parts in zip(*tally.scores, strict=True)]
        not_measured = [
            *gaps.unapplied_rounding(model.view),
            *gaps.unreached_weights(model.weights),
        ]
        if self.pooling:
            not_measured += [f"the embedding's module {name}" for name in self.pooling.not_applied]
        if corpus.is_prompt is not None:
            is_reply = ~corpus.is_prompt.numpy()[columns[0] + 1]
            columns = [column[is_reply] for column in columns]
        return Measurements(
            tokens=np.array(corpus.tokens, np.int32),
            context=self.context,
            scores=Cosines(*columns) if self.pooling else Predictions(*columns),
            drift=np.sqrt([squares / count for squares, count in tally.drift.values()]),
            not_measured=not_measured,
            replies_only=corpus.is_prompt is not None,
        )


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Left to itself, NumPy may pack a record's fields, which C would then misread."""
    return np.concatenate(parts, dtype=parts[0].dtype)


def compare(
    source: HfView, models: Sequence[Callable[[], HfView]], request: Request
) -> tuple[list[Outcome], Callable[[list[int]], str]]:
    """The source runs once for all the models. The second result spells tokens."""
    with quiet_run(request.threads):
        comparison = _Comparison(source, request)
        for open_view in models:
            comparison.add_model(open_view)
        tokenizer = comparison.open_tokenizer()
        comparison.measure(tokenizer)
    return comparison.outcomes, tokenizer.decode
