"""merge --with-peft, for the adapters that train_gpt does not compute. The whole model is in memory, in fp32."""

from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import adapters, loading, tokenizer_files
from train_gpt_tools.staging import staged

MOST_DIFFERENCE = 1e-3  # Between the logits before and after, as a share of the largest.


def _own_copy(layer: Any) -> None:
    import torch

    if "weight" in dict(layer.named_parameters(recurse=False)):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())


def _merged(adapted: Any) -> Any:
    """If the head or the token table is adapted, the two can no longer be one tensor."""
    import torch

    model = adapted.get_base_model()
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if isinstance(head, torch.nn.Linear) and isinstance(table, torch.nn.Embedding):
        return adapted.merge_and_unload()
    model.config.tie_word_embeddings = False
    _own_copy(getattr(head, "base_layer", head))  # Or PEFT would merge the adapter of each into both.
    merged = adapted.merge_and_unload()
    _own_copy(merged.get_output_embeddings())  # PEFT may have tied them again, and only one would be saved.
    return merged


def merge(named: adapters.Named, out: Path, export_type: str) -> None:
    if out.exists() and any(out.iterdir()):
        raise BadInput(f"{out} is not empty. With --with-peft, name a new folder.")
    loading.require_model(named)
    import torch

    model = loading.load_model(named).to("cpu", torch.float32)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        before = model(input_ids=tokens).logits
        try:
            merged = _merged(model)
        except Exception as error:  # Each kind of adapter has errors of its own.
            raise BadInput(f"PEFT cannot merge {named.adapter}: {gist(error)}.") from None
        if not (merged(input_ids=tokens).logits - before).abs().max() <= MOST_DIFFERENCE * before.abs().max():
            raise BadInput(
                f"PEFT's merge of {named.adapter} computes something else than the adapter. Use it unmerged."
            )

    merged.config.eos_token_id = tokenizer_files.stops_in(named.folder) or None
    with staged(out) as stage:
        merged.to(torch.bfloat16 if export_type == "bf16" else torch.float32).save_pretrained(stage)
        if tokenizer_files.has_tokenizer(named.folder):
            Vocabulary(named.base, str(named.adapter)).save(stage)
