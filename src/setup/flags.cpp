#include "src/setup/flags.h"

#include "src/setup/fields.h"

std::vector<Flag> flags_of(Settings& s) {
  using namespace field;
  using enum Role;
  std::vector<Flag> all;
  const auto add = [&](const char* group, std::initializer_list<Flag> flags) {
    for (const Flag& flag : flags) all.emplace_back(flag).group = group;
  };

  // clang-format off
  add("Model", {
    {"model", "e", training, text(s.model_name, "NAME|PATH"),
     "tiny (default), d6 ... d84, gpt3:cN, llama:tiny ... llama:70b; a Hugging Face folder; a checkpoint's weights; or a config.json, for random ones"},
    {"layers", "", shape, whole(s.model.layers, 1, largest_model.layers), "Overrides the named size's"},
    {"heads", "", shape, whole(s.model.heads, 1, largest_model.heads), "Overrides the named size's"},
    {"kv-heads", "", shape, whole(s.model.kv_heads, 1, largest_model.kv_heads), "For a Llama size: key and value heads"},
    {"mlp-width", "", shape, whole(s.model.mlp_width, 1, largest_model.mlp_width), "For a Llama size: inside the MLP"},
    {"width", "", shape, whole(s.model.width, 1, largest_model.width), "Any width that the heads divide"},
    {"context", "", shape, whole(s.model.context, 1, largest_model.context), "Positions that the model has"},
    {"vocab", "", shape, whole(s.model.vocab, 1, largest_model.vocab), "For tiny: 256 on text, and the tokenizer's size on token files"},
    {"seed", "", training, whole(s.seed, 0, INT64_MAX), "Of the initial weights, the data order and samples (42)"},
  });
  add("LoRA", {
    {"lora-rank", "", shape, whole(s.lora.rank, 0, most_lora_rank), "Freeze the model, and train adapters of this rank (0: no LoRA)"},
    {"lora-alpha", "", shape, real(s.lora.alpha, alpha), "The adapters' product is scaled by this over the rank (32)"},
    {"lora-modules", "", shape, text(s.lora.modules, "LIST"), "PEFT's names, such as q_proj,v_proj (every matrix of every block)"},
    {"quantize", "", training, choice(s.lora.quantize, {"none", "nf4"}), "nf4 keeps the frozen blocks' matrices in 4 bits, as QLoRA does (none)"},
    {"adapter", "", training, text(s.adapter, "FOLDER"), "Start from this PEFT adapter of --model"},
    {"base", "", launch, text(s.moved_base, "FOLDER"), "Where a LoRA checkpoint's frozen model is, if that has moved"},
    {"base-name", "", output, text(s.base_name, "NAME"), "What an exported adapter calls its base, such as a name on the hub (its folder)"},
  });
  add("Data", {
    {"train-data", "i", training, text(s.data.train, "FILE|GLOB"), "Text, llm.c token files, or a mixture.json of several sources (a built-in text)"},
    {"val-data", "j", training, text(s.data.val, "FILE|GLOB"), "(The last tenth of a text; a mixture's own; none for token files)"},
    {"watch-data", "", output, text(s.data.watched, "FILE|GLOB"), "Score this at each validation too, with no part in the validation loss"},
    {"seq-len", "t", training, whole(s.data.seq_len, 1, largest_model.context), "Tokens in a sequence (the context; Llama: at most 2048)"},
    {"micro-batch", "b", training, whole(s.data.micro_batch, 1, most_micro_batch_tokens), "Sequences in a rank's pass (4)"},
    {"batch-tokens", "d", training, whole(s.data.batch_tokens, 1), "Tokens in a step, over all ranks (8 micro-batches)"},
    {"no-shuffle", "", training, toggle(s.data.no_shuffle), "Read the training data in order"},
    {"overfit", "", training, toggle(s.data.overfit), "Train on the first batch at every step"},
    {"trust-data", "", launch, toggle(s.trust_data), "Go on with data that has changed, is another tokenizer's, or validates on a copy"},
  });
  add("Optimizer", {
    {"steps", "x", training, whole(s.optimizer.steps, -1), "The schedule's length; -1 is one epoch (200)"},
    {"lr", "l", training, real(s.optimizer.lr, not_negative), "Peak learning rate (3e-3 for tiny, else GPT-3's for the size)"},
    {"warmup", "u", training, whole(s.optimizer.warmup, 0), "Steps (a tenth of all, at most 700; none with --schedule constant)"},
    {"schedule", "k", training, choice(s.optimizer.schedule, {"cosine", "linear", "constant", "wsd"}), "(cosine)"},
    {"final-lr-fraction", "q", training, real(s.optimizer.final_lr_fraction, fraction), "Of the peak (0.1)"},
    {"weight-decay", "c", training, real(s.optimizer.weight_decay, not_negative), "On matrices and embeddings (0.1)"},
    {"beta1", "", training, real(s.optimizer.beta1, below_one), "(0.9)"},
    {"beta2", "", training, real(s.optimizer.beta2, below_one), "(0.95)"},
    {"clip", "", training, real(s.optimizer.clip, not_negative), "Limit on the gradient's global norm; 0 is off (1)"},
  });
  add("Sharding and device", {
    {"stage", "z", launch, whole(s.sharding.stage, 0, 3), "Shard nothing (0), optimizer state (1), gradients too (2), or all (3)"},
    {"reduce", "", launch, choice(s.sharding.reduce, {"ordered", "native"}), "ordered (default) has the same bits on any ranks"},
    {"replicas", "", training, whole(s.sharding.replicas, 1), "Sum a step's micro-batches in this many groups, so that hosts exchange once a step (1)"},
    {"shard-ranks", "", launch, whole(s.sharding.shard_ranks, 1, 1 << 20), "Slice the weights over this many ranks (all; with --replicas, a host's)"},
    {"recompute", "", launch, choice(s.sharding.recompute, {"none", "block"}), "Activation checkpointing: block keeps only each block's input (none)"},
    {"device", "", launch, choice(s.device.kind, {"auto", "cuda", "cpu"}), "(auto)"},
    {"precision", "", training, choice(s.sharding.precision, {"fp32", "bf16", "bf16-lean"}), "(bf16 on CUDA, fp32 on the CPU)"},
    {"attention", "", launch, choice(s.device.attention, {"auto", "own"}), "own uses our kernel where cuDNN's would run"},
    {"threads", "", launch, whole(s.device.threads, 1, 1024), "For each rank (the host's cores over its ranks)"},
    {"timeout", "", launch, real(s.timeout, positive), "Seconds that a rank waits for the others (600)"},
    {"memory-limit", "", launch, bytes(s.device.memory_limit), "For each rank, such as 80GB (what the device has free)"},
  });
  add(planning_group, {
    {"plan", "", launch, toggle(s.plan), "Print each stage's memory and traffic, a time and the fastest layout, and exit"},
    {"ranks", "", launch, whole(s.planned.ranks, 1, 1 << 20), "Plan for this many, over all hosts"},
    {"card", "", launch, card(s.planned.card), "Such as h100, a100 or rtx4090 (this machine's, or h100)"},
    {"hosts", "", launch, whole(s.planned.hosts, 1, 1 << 17), "(One for every 8 ranks)"},
    {"network", "", launch, bit_rate(s.planned.network), "Each host's link to the others, in bits a second (400Gb)"},
    {"json", "", launch, toggle(s.json), "Print JSON"},
  });
  add("Output", {
    {"out", "o", launch, text(s.output.folder, "FOLDER"), "For metrics and checkpoints (a new folder under runs/)"},
    {"checkpoint-every", "n", output, whole(s.output.checkpoint_every, 0), "Steps, and at the end; 0 writes only milestones (100)"},
    {"keep", "", output, whole(s.output.keep, 0), "Newest checkpoints to keep, besides the best; 0 keeps all (2)"},
    {"keep-every", "", output, whole(s.output.keep_every, 0), "Save milestones, never removed, at multiples of this (0: none)"},
    {"pause-to-save", "", launch, toggle(s.pause_to_save), "Wait for each save, and keep no copy of the state in host memory"},
    {"resume-from", "", launch, text(s.resume_from, "CHECKPOINT"), "Start a new run from this one's whole state"},
    {"resume", "", launch, toggle(s.resume), "Continue from the newest whole checkpoint in --out"},
    {"stop-after", "", launch, whole(s.stop_after, 0), "Save and stop after this step"},
    {"export", "", launch, text(s.output.export_to, "FOLDER"), "At the end, write a Hugging Face folder; with LoRA, of the merged model"},
    {"export-adapter", "", launch, text(s.output.export_adapter_to, "FOLDER"), "At the end, write the adapters as PEFT saves them"},
    {"export-best", "", launch, toggle(s.output.export_best), "Save at each validation, and export the step with the lowest loss"},
    {"export-type", "", launch, choice(s.output.export_type, {"fp32", "bf16"}), "Of the weights that --export writes (fp32)"},
    {"val-every", "v", output, whole(s.output.val_every, 0), "Steps, and at both ends; 0 is off (50)"},
    {"val-batches", "", output, whole(s.output.val_batches, 1), "Micro-batches over all ranks, of each source (8)"},
    {"val-from-start", "", output, toggle(s.output.val_from_start), "As llm.c does. Otherwise the micro-batches are spread over all of the data"},
    {"generate", "g", output, whole(s.sampling.generate, 0, 1 << 24), "Tokens to sample at the end (64 if they can be decoded)"},
    {"sample-every", "s", output, whole(s.sampling.every, 0), "Steps between further samples (0: none)"},
    {"temperature", "", output, real(s.sampling.temperature, not_negative), "0 is greedy (1)"},
    {"prompt", "", output, text(s.sampling.prompt, "TEXT", true), "What a byte-level model continues (a newline)"},
    {"trace", "", launch, text(s.output.trace, "FILE"), "Write a timeline of a few steps, for Perfetto"},
  });
  // clang-format on
  return all;
}

Json Flag::value() const {
  const Json held = field.get();
  return held == unset || held == "" ? Json() : held;
}

std::string Flag::text() const {
  const Json held = value();
  return held.is_string() ? held.get<std::string>() : held.is_null() ? "" : to_text(held);
}

Settings with_arguments(Settings settings, const Arguments& arguments) {
  for (const Flag& flag : flags_of(settings)) {
    const auto given = arguments.find(flag.name);
    if (given == arguments.end()) continue;
    try {
      flag.field.set(given->second);
    } catch (const Error& error) {
      throw Error("--", flag.name, " ", error.what(), ", but is \"", given->second, "\".");
    }
  }
  return settings;
}

std::string text_of_flag(Settings settings, const std::string& name) {
  const std::vector<Flag> flags = flags_of(settings);
  return std::ranges::find(flags, name, &Flag::name)->text();
}

std::vector<Difference> differences(Settings before, Settings after, Role role) {
  const std::vector<Flag> first = flags_of(before), second = flags_of(after);
  std::vector<Difference> found;
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i].role == role && first[i].value() != second[i].value())
      found.push_back({first[i].name, first[i].text(), second[i].text()});
  }
  return found;
}
