"""merge --with-peft, for the adapters that train_gpt does not compute. The whole model is in memory, in fp32."""

from pathlib import Path
from typing import Any

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import adapters, loading, tokenizer_files
from train_gpt_tools.staging import staged

MOST_DIFFERENCE = 1e-3  # Between the logits before and after, as a share of the largest.


def _untie(model: Any) -> None:
    """PEFT would merge the head's adapter into the token table too, since the two are one tensor."""
    import torch

    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if isinstance(head, torch.nn.Linear) and isinstance(table, torch.nn.Embedding):
        return  # Neither is adapted.
    plain = getattr(head, "base_layer", head)
    if "weight" in plain._parameters:
        plain.weight = torch.nn.Parameter(plain.weight.detach().clone())
    model.config.tie_word_embeddings = False


def merge(named: adapters.Named, out: Path, export_type: str) -> None:
    if out.exists() and any(out.iterdir()):
        raise BadInput(f"{out} is not empty. With --with-peft, name a new folder.")
    loading.require_model(named)
    import torch

    model = loading.load_model(named).to("cpu", torch.float32)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        before = model(input_ids=tokens).logits
        _untie(model.get_base_model())
        try:
            merged = model.merge_and_unload()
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
