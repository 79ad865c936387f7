"""A checkpoint in transformers, in f32, with weights that are decoded as they are reached."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from requant._errors import InputError
from requant._hf_view import HfView
from requant._transformers.deferred import Weights
from requant._transformers.guards import blaming
from requant._transformers.kinds import Kind, choose_class, read_config
from requant._transformers.windows import Batch


def _layers(module: Any) -> Iterator[Any]:
    """The members of the outermost lists that hold more than a single operation."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and any(True for _ in child.children()):
            yield child
        else:
            yield from _layers(child)


class Meter:
    """Progress, as the bytes of weights that have been passed."""

    def __init__(self, report: Callable[[int, int], None], runs: int, bytes_a_run: int) -> None:
        self._report, self._step = report, bytes_a_run
        self._done, self._total = 0, runs * bytes_a_run

    def add_runs(self, count: int) -> None:
        """Even with none, the caller gets its chance to cancel."""
        self._done += count * self._step
        self._report(self._done, self._total)


class Network:
    def __init__(self, view: HfView) -> None:
        self.view, self.weights, self.config = view, Weights(view), read_config(view)
        model_class, self.kind = choose_class(view, self.config)
        with blaming(view.path, "transformers cannot load it"):
            model, loading = model_class.from_pretrained(
                None,
                config=self.config,
                state_dict=self.weights.state_dict(),
                dtype=torch.float32,
                # These are the references, and a config could otherwise name code on the Hub.
                attn_implementation="eager",
                experts_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        for name, found, wanted in sorted(loading["mismatched_keys"]):
            raise InputError(
                f"{view.path}: {name} is {list(found)}, and its config needs {list(wanted)}"
            )
        # Transformers makes these up. As NaN they show if they matter, which a pooler does not.
        state = model.state_dict()
        self._missing = sorted(loading["missing_keys"])
        for name in self._missing:
            if state[name].is_floating_point():
                state[name].fill_(torch.nan)
        self._model = model
        if self.kind is Kind.ENCODER:
            has_decoder = model.config.is_encoder_decoder
            self._model = model.get_encoder() if has_decoder else model.base_model

    def run(
        self, batch: Batch, meter: Meter, watch_layer: Callable[[torch.Tensor], None] | None = None
    ) -> torch.Tensor:
        """Gives [windows, positions, logits], or an encoder's last states."""

        def end_layer(_layer: Any, _inputs: Any, outputs: Any) -> None:
            self.weights.end_layer()
            meter.add_runs(0)
            first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
            if watch_layer and isinstance(first, torch.Tensor) and first.is_floating_point():
                watch_layer(first)

        inputs = {"input_ids": batch.inputs, "attention_mask": torch.ones_like(batch.inputs)}
        if self.kind is not Kind.ENCODER:
            inputs["use_cache"] = False
        if self.kind is Kind.ENCODER_DECODER:
            inputs["labels"] = batch.targets.clone()  # each class knows how its decoder starts
        with ExitStack() as hooks, blaming(self.view.path, "transformers cannot run it on a text"):
            for layer in _layers(self._model):
                hooks.enter_context(layer.register_forward_hook(end_layer))
            torch.default_generator.manual_seed(0)  # Reformer hashes at random
            result = self._model(**inputs, return_dict=True)
            outputs = result.last_hidden_state if self.kind is Kind.ENCODER else result.logits
        self.weights.end_layer()
        meter.add_runs(1)
        if self._missing and outputs.isnan().any():
            more = f" and {len(self._missing) - 1} more" if self._missing[1:] else ""
            raise InputError(f"{self.view.path}: it lacks {self._missing[0]}{more}")
        return outputs
