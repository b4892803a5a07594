#include "src/model/lora.h"

#include <algorithm>
#include <utility>

#include "src/fsdp/quantized.h"

// ---- Which modules have adapters ----

namespace {

// A matrix of a block as PEFT sees it, which may be only a part of one of ours.
struct Module {
  std::string name;
  const char* word;  // In a fused matrix, what stands for it in the name.
  Range outputs;
};

std::string without_weight(const std::string& name) { return name.substr(0, name.rfind(".weight")); }

std::vector<Module> modules_in(const Parameter& matrix, const std::string& selected = "") {
  if (!matrix.is_matrix) return {};
  const StoredForm& form = matrix.stored;
  const std::string name = form.prefix + without_weight(matrix.name);
  std::vector<Module> modules;
  if (form.parts.empty()) modules.push_back({name, "", {0, matrix.rows}});
  i64 begin = 0;
  for (const auto& [word, count] : form.parts) {
    modules.push_back({form.name_of_part(name, word), word, {begin, begin + count}});
    begin += count;
  }
  std::erase_if(modules, [&](const Module& module) { return !is_adapted(module.name, selected); });
  return modules;
}

// A and B, under the names that PEFT's files have for them.
std::vector<Parameter> describe_adapter(const Parameter& frozen, const LoraConfig& lora) {
  const std::vector<Module> modules = modules_in(frozen, lora.modules);
  if (modules.empty()) return {};
  StoredForm a_form{.prefix = "base_model.model." + frozen.stored.prefix, .fused = frozen.stored.fused};
  StoredForm b_form = a_form;
  i64 outputs = 0;
  for (const Module& module : modules) {
    outputs += module.outputs.size();
    if (frozen.stored.parts.empty()) continue;
    a_form.parts.emplace_back(module.word, lora.rank);
    b_form.parts.emplace_back(module.word, module.outputs.size());
  }
  // PEFT draws A uniformly within 1 / sqrt(inputs) of zero. This has the same variance.
  const Init drawn{0, 1 / std::sqrt(3.F * static_cast<float>(frozen.cols))};
  const std::string name = without_weight(frozen.name);
  return {stored_as(a_form, matrix(name + ".lora_A.weight", lora.rank * std::ssize(modules), frozen.cols, drawn)),
          stored_as(b_form, matrix(name + ".lora_B.weight", outputs, lora.rank, zeros))};
}

}  // namespace

std::vector<std::string> name_endings(const std::string& module) {
  std::vector<std::string> endings;
  for (i64 start = std::ssize(module) - 1; start >= 0; --start) {
    if (start == 0 || module[start - 1] == '.') endings.push_back(module.substr(start));
  }
  return endings;
}

bool is_adapted(const std::string& module, const std::string& modules) {
  const std::string list = "," + modules + ",";
  const auto is_listed = [&](const std::string& ending) { return list.find("," + ending + ",") != std::string::npos; };
  return modules.empty() || std::ranges::any_of(name_endings(module), is_listed);
}

std::vector<std::string> module_names(const ModelConfig& model) {
  std::vector<std::string> names;
  for (const Unit& unit : make_units(model)) {
    if (unit.resident) continue;  // Only the blocks get adapters.
    for (const Parameter& parameter : unit.parameters) {
      for (const Module& module : modules_in(parameter)) names.push_back(module.name);
    }
  }
  return names;
}

// The adapters' unit goes last, so that the other units and their parameters keep their numbers. It is small and every
// block needs it, so it is resident.
Layout make_layout(const TrainingConfig& config, i64 ranks) {
  std::vector<Unit> units = make_units(config.model);
  if (!config.lora.is_on()) return {std::move(units), ranks};
  Unit adapters{.parameters = {}, .resident = true};
  for (Unit& unit : units) {
    unit.frozen = true;
    if (unit.resident) continue;
    for (const Parameter& parameter : unit.parameters)
      std::ranges::copy(describe_adapter(parameter, config.lora), std::back_inserter(adapters.parameters));
  }
  units.push_back(std::move(adapters));
  Layout layout(std::move(units), ranks);
  for (Unit& unit : layout.units) {
    if (config.lora.quantize == Quantize::nf4 && !unit.resident)
      make_quantized(unit, config.sharding.weight_type(), ranks);
  }
  return layout;
}

std::vector<std::vector<Adapter>> find_adapters(const Layout& layout, const LoraConfig& lora) {
  std::vector<std::vector<Adapter>> found(layout.unit_count());
  const Parameter* next = layout.units.back().parameters.data();
  i64 columns = 0;
  for (i64 unit = 0; unit < layout.unit_count(); ++unit) {
    if (!layout.units[unit].frozen || layout.units[unit].resident) continue;
    for (const Parameter& parameter : layout.units[unit].parameters) {
      std::vector<Range> outputs;
      for (const Module& module : modules_in(parameter, lora.modules)) outputs.push_back(module.outputs);
      if (outputs.empty()) continue;
      found[unit].push_back(
          {.matrix = &parameter, .a = next, .b = next + 1, .outputs = outputs, .first_column = columns});
      columns += next->rows;
      next += 2;
    }
  }
  return found;
}

i64 adapter_scratch_width(const TrainingConfig& config) {
  if (!config.lora.is_on()) return 0;
  const Layout layout = make_layout(config, 1);
  i64 widest = 0, all = 0;
  for (const std::vector<Adapter>& of_unit : find_adapters(layout, config.lora)) {
    for (const Adapter& adapter : of_unit) {
      widest = std::max(widest, adapter.a->rows);
      all += adapter.a->rows;
    }
  }
  return config.sharding.recompute == Recompute::block ? widest : all;
}

// ---- The passes ----

void Adapters::acquire(const Tensor& scratch) {
  if (lora_.is_on()) weights_ = fsdp_.acquire(unit_);
  scratch_ = scratch;
}

void Adapters::release() {
  if (lora_.is_on()) fsdp_.release(unit_);
}

void Adapters::acquire_gradient() {
  if (lora_.is_on()) gradient_ = fsdp_.acquire_gradient(unit_);
}

void Adapters::reduce_gradient() {
  if (lora_.is_on()) fsdp_.reduce_gradient(unit_);
}

Runner Adapters::runner(i64 layer, const Tensor& frozen) const {
  return {[this, layer, frozen](const Op& op) {
    const auto* linear = std::get_if<Linear>(&op);
    const auto* linear_backward = std::get_if<LinearBackward>(&op);
    for (const Adapter& adapter : of_unit_[block_unit(layer)]) {
      const void* matrix = adapter.matrix->view(frozen).data;
      if (linear && linear->weight.data == matrix) return forward(adapter, *linear);
      if (linear_backward && linear_backward->weight.data == matrix) return backward(adapter, *linear_backward);
    }
    fsdp_.device.run(op);
  }};
}

// Each u starts at a whole 256 bytes, wherever it lies, since cuBLASLt chooses its kernel by a pointer's alignment too.
Tensor Adapters::place_of_u(const Adapter& adapter, i64 rows) const {
  return scratch_.view(recomputes_ ? 0 : round_up(rows, 128) * adapter.first_column, rows, adapter.a->rows);
}

// u = s x A', which has r columns for each module. The modules share x, so one product serves them all.
Tensor Adapters::project(const Adapter& adapter, const Tensor& in) const {
  const Tensor u = place_of_u(adapter, in.rows);
  fsdp_.device.run(
      Multiply{.out = u, .a = in, .b = adapter.a->view(weights_), .transpose_b = true, .scale = lora_.scale()});
  return u;
}

// y = x W' + u B', where each module's u B' goes to its own columns.
//
// Whichever product comes second must read y to add to it. A GPU hides that behind the large product's arithmetic, but
// not behind a thin one's, so there the thin ones go first. They can if they write all of y, and there is no bias.
void Adapters::forward(const Adapter& adapter, Linear op) const {
  Device& device = fsdp_.device;
  const Tensor gelu = std::exchange(op.gelu, {});  // It has to wait for the whole sum.
  const Tensor u = project(adapter, op.in), b = adapter.b->view(weights_);
  const bool thin_first = on_gpu_ && b.rows == op.out.cols && !op.bias;
  if (!thin_first) device.run(op);
  i64 in_u = 0, in_b = 0;
  for (const Range& outputs : adapter.outputs) {
    device.run(Multiply{.out = {op.out, outputs.begin, outputs.size()},
                        .a = {u, in_u, lora_.rank},
                        .b = b.row_range(in_b, outputs.size()),
                        .transpose_b = true,
                        .add = !thin_first});
    in_u += lora_.rank;
    in_b += outputs.size();
  }
  if (thin_first) device.run(Multiply{.out = op.out, .a = op.in, .b = op.weight, .transpose_b = true, .add = true});
  if (gelu) device.run(Gelu{.out = gelu, .in = op.out});
}

// d_B = d_y' u and v = s d_y B for each module, and then d_A = v' x and d_x = d_y W + v A for all at once.
// Each module's v takes the place of its u. On a GPU, the thin product goes first here too.
void Adapters::backward(const Adapter& adapter, const LinearBackward& op) const {
  Device& device = fsdp_.device;
  const Tensor u = recomputes_ ? project(adapter, op.in) : place_of_u(adapter, op.in.rows);
  const Tensor b = adapter.b->view(weights_), d_b = adapter.b->view(gradient_);
  i64 in_u = 0, in_b = 0;
  for (const Range& outputs : adapter.outputs) {
    const Columns d_y(op.d_out, outputs.begin, outputs.size()), its_u(u, in_u, lora_.rank);
    device.run(Multiply{.out = d_b.row_range(in_b, outputs.size()), .a = d_y, .b = its_u, .transpose_a = true});
    device.run(Multiply{.out = its_u, .a = d_y, .b = b.row_range(in_b, outputs.size()), .scale = lora_.scale()});
    in_u += lora_.rank;
    in_b += outputs.size();
  }
  const Tensor& v = u;
  device.run(Multiply{.out = adapter.a->view(gradient_), .a = v, .b = op.in, .transpose_a = true});
  if (!on_gpu_) device.run(op);
  device.run(Multiply{.out = op.d_in, .a = v, .b = adapter.a->view(weights_), .add = !on_gpu_});
  if (on_gpu_) device.run(Multiply{.out = op.d_in, .a = op.d_out, .b = op.weight, .add = true});
}
