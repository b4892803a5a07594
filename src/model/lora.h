// LoRA: the model is frozen, and each matrix W of its blocks gets an adapter, which is two thin matrices that are
// trained in its place. A first reading can skip this file.
//
//   y = x W' + s (x A') B'       A is (r, inputs), B is (outputs, r), ' transposes, and s = alpha / r
//
// B starts at zero, so training starts from the model as it is. All adapters together are one more unit, the last, and
// the only one that is not frozen. The families know nothing of them: their operations pass through a Runner, which
// adds the adapter's products to those of each Linear.
#pragma once

#include "src/fsdp/fsdp.h"
#include "src/model/family.h"

// The adapters of one of our matrices. A fused matrix, such as that of q, k and v, stands for several of PEFT's
// modules. Each has an A and a B of its own, and we stack those as we do the modules.
struct Adapter {
  const Parameter *matrix, *a, *b;
  std::vector<Range> outputs;  // For each adapted module, its rows of the matrix.
  i64 first_column;            // How many columns of x A' the adapters before it have, in all blocks.
};

// The layout of a run, which has the adapters' unit if the run has LoRA.
Layout make_layout(const TrainingConfig& config, i64 ranks);

// For each unit of such a layout, the adapters of its matrices. They refer to the layout.
std::vector<std::vector<Adapter>> find_adapters(const Layout& layout, const LoraConfig& lora);

// The modules that could be adapted, by their whole names, such as "model.layers.0.self_attn.q_proj".
std::vector<std::string> module_names(const ModelConfig& model);

// The last word of a name, then its last two, and so on.
std::vector<std::string> name_endings(const std::string& module);

// Does --lora-modules select this module? As in PEFT, it does if it lists one of the name's endings.
bool is_adapted(const std::string& module, const std::string& modules);

// The columns of x A' that a pass holds for each of its rows. Those of all adapters are saved for the backward pass.
// With activation checkpointing they are computed again, so there is room for only one adapter's.
i64 adapter_scratch_width(const TrainingConfig& config);

// The adapters during a pass. Without LoRA, every call does nothing, and the runner passes operations straight on.
class Adapters {
 public:
  Adapters(Fsdp& fsdp, const TrainingConfig& config)
      : fsdp_(fsdp),
        lora_(config.lora),
        recomputes_(config.sharding.recompute == Recompute::block),
        on_gpu_(config.device.is_gpu()),
        unit_(fsdp.layout.unit_count() - 1),
        of_unit_(find_adapters(fsdp.layout, lora_)) {}

  // The engine's verbs, for the adapters' unit.
  void acquire(const Tensor& scratch);
  void release();
  void acquire_gradient();
  void reduce_gradient();

  // For the block whose frozen weights are in that flat array.
  Runner runner(i64 layer, const Tensor& frozen) const;

 private:
  Tensor place_of_u(const Adapter& adapter, i64 rows) const;
  Tensor project(const Adapter& adapter, const Tensor& in) const;
  void forward(const Adapter& adapter, Linear op) const;
  void backward(const Adapter& adapter, const LinearBackward& op) const;

  Fsdp& fsdp_;
  const LoraConfig lora_;
  const bool recomputes_, on_gpu_;
  const i64 unit_;
  const std::vector<std::vector<Adapter>> of_unit_;
  Tensor weights_, gradient_, scratch_;
};
