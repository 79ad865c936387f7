"""Which of transformers' classes a checkpoint is for, and what kind of output that has."""

import enum
import inspect
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from requant._errors import InputError
from requant._hf_view import HfView
from requant._transformers.guards import blaming


class Kind(enum.Enum):
    DECODER = enum.auto()
    ENCODER_DECODER = enum.auto()
    ENCODER = enum.auto()  # or any other model that predicts no next token


def read_config(view: HfView) -> Any:
    """Only transformers' own classes are looked at, so a checkpoint's code never runs."""
    settings = json.loads(view.config or "{}")
    name = settings.get("model_type")
    if not isinstance(name, str):
        raise InputError(f"{view.path}: transformers needs a config.json with a model_type")
    if name not in transformers.CONFIG_MAPPING:
        own_code = "; a model's own code is never run" if "auto_map" in settings else ""
        raise InputError(
            f"{view.path}: transformers {transformers.__version__} has no {name}{own_code}"
        )
    # From a file, since only then does transformers undo its own spelling of infinity.
    with TemporaryDirectory() as folder, blaming(view.path, "transformers refuses its config.json"):
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = transformers.CONFIG_MAPPING[name].from_pretrained(folder)
    if config.is_encoder_decoder and not hasattr(config, "decoder_start_token_id"):
        config.decoder_start_token_id = getattr(config, "pad_token_id", None)  # as in T5
    return config


def _names_in(config: Any, *mappings: Any) -> list[str]:
    found = [mapping.get(config.model_type, ()) for mapping in mappings]
    return [name for each in found for name in ([each] if isinstance(each, str) else each)]


def _is_class_for(name: object, config: Any) -> bool:
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return getattr(found, "config_class", None) is type(config) and hasattr(found, "forward")


def choose_class(view: HfView, config: Any) -> tuple[Any, Kind]:
    generating = _names_in(
        config,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    plain = _names_in(config, auto.MODEL_MAPPING_NAMES)
    # BERT and its like have a class that generates too, which is for a config that asks for it.
    is_masked = (
        config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.is_encoder_decoder
        and not getattr(config, "is_decoder", False)
    )
    named = [name for name in config.architectures or [] if _is_class_for(name, config)]
    choices = named + (plain if is_masked else generating + plain)
    if not choices:
        raise InputError(f"{view.path}: transformers has no class that runs {config.model_type}")
    chosen = getattr(transformers, choices[0])
    if "input_ids" not in (chosen.main_input_name, *inspect.signature(chosen.forward).parameters):
        raise InputError(f"{view.path}: {choices[0]} takes {chosen.main_input_name}, and no text")
    if "modules.json" in view.side_files or not (choices[0] in generating or chosen.can_generate()):
        return chosen, Kind.ENCODER
    return chosen, Kind.ENCODER_DECODER if config.is_encoder_decoder else Kind.DECODER
