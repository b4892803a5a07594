// Holds the kernels that cuDNN compiles from our graphs against those that it compiles from the attention of NVIDIA's
// cudnn-frontend. If they are the same bytes, our graphs say what NVIDIA's do, and work around the same faults.
#include <cudnn_frontend.h>
#include <dlfcn.h>
#include <elf.h>
#include <gtest/gtest.h>

#include "dev/tests/unit/cudnn/described_cards.h"

namespace gpu {
namespace {

namespace fe = cudnn_frontend;

std::vector<size_t> loaded;  // A hash of each kernel that has reached the driver.

// A compiled kernel is an ELF file, which ends with one of its two tables of headers.
void note_kernel(const void* code) {
  const auto* header = static_cast<const Elf64_Ehdr*>(code);
  ASSERT_EQ(std::memcmp(header->e_ident, ELFMAG, SELFMAG), 0);
  const size_t bytes = std::max(header->e_shoff + header->e_shnum * header->e_shentsize,
                                header->e_phoff + header->e_phnum * header->e_phentsize);
  loaded.push_back(std::hash<std::string_view>{}({static_cast<const char*>(code), bytes}));
}

std::vector<size_t> kernels_of(const std::function<void()>& build) {
  void* hook = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "on_kernel_loaded");
  if (hook == nullptr) throw Error("this test needs the stand-in driver. Run it with make test-frontend.");
  *static_cast<void (**)(const void*)>(hook) = note_kernel;
  build();
  return std::exchange(loaded, {});
}

void require(const fe::error_t& status) {
  if (status.is_bad()) throw Error("the frontend says: ", status.err_msg);
}

// One pass over the form's part, inside tensors that hold the whole.
void build_with_frontend(const Card& card, const BackwardForm& form, bool backward) {
  const AttentionShape &part = form.part, &whole = form.whole;
  const auto properties = std::make_shared<fe::DeviceProperties>();
  const std::string json = card.json();
  require(properties->deserialize({json.begin(), json.end()}));
  fe::graph::Graph graph;
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT)
      .set_sm_version(card.capability)
      .set_device_properties(properties);

  const auto lay_out = [&](fe::graph::Tensor_attributes& tensor, i64 heads, i64 width, i64 apart = 1) {
    return tensor.set_dim({part.B, heads, part.T, part.D}).set_stride({part.T * width, apart * part.D, width, 1});
  };
  const auto input = [&](i64 heads, i64 width, i64 apart = 1) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(lay_out(tensor, heads, width, apart));
  };
  const i64 wide = whole.qkv_width(), narrow = whole.H * whole.D, queries_apart = form.calls_per_group();
  const auto q = input(part.H, wide, queries_apart), k = input(part.K, wide), v = input(part.K, wide);
  const float scale = 1 / std::sqrt(static_cast<float>(part.D));
  std::shared_ptr<fe::graph::Tensor_attributes> mask;
  if (part.packed) {
    const Layout4 layout = Layout4::dense({part.B, 1, part.T, part.T});
    mask = graph.tensor(fe::graph::Tensor_attributes()
                            .set_dim({layout.dims.begin(), layout.dims.end()})
                            .set_stride({layout.strides.begin(), layout.strides.end()}));
  }

  if (backward) {
    const auto logsumexp = graph.tensor(fe::graph::Tensor_attributes()
                                            .set_dim({part.B, part.H, part.T, 1})
                                            .set_stride({part.H * part.T, part.T, 1, 1})
                                            .set_data_type(fe::DataType_t::FLOAT));
    auto options =
        fe::graph::SDPA_backward_attributes().set_causal_mask(true).set_attn_scale(scale).set_deterministic_algorithm(
            true);
    if (mask) options.set_bias(mask);
    const auto [d_q, d_k, d_v] = graph.sdpa_backward(q, k, v, input(part.H, narrow, queries_apart),
                                                     input(part.H, narrow, queries_apart), logsumexp, options);
    const i64 key_width = form.we_sum_keys() ? 2 * part.K * part.D : wide;
    lay_out(d_q->set_output(true), part.H, wide, queries_apart);
    lay_out(d_k->set_output(true), part.K, key_width);
    lay_out(d_v->set_output(true), part.K, key_width);
  } else {
    auto options = fe::graph::SDPA_attributes().set_causal_mask(true).set_attn_scale(scale).set_generate_stats(true);
    if (mask) options.set_bias(mask);
    const auto [out, logsumexp] = graph.sdpa(q, k, v, options);
    lay_out(out->set_output(true), part.H, narrow);
    logsumexp->set_output(true).set_data_type(fe::DataType_t::FLOAT);
  }
  require(graph.build({fe::HeurMode_t::A}));
}

TEST(Frontend, CompilesTheSameKernels) {
  for (const Card& card : {a100, rtx4090, h100, b200, rtx5090}) {
    // d12, grouped heads at a length that is no multiple of a tile, and Llama 8B in its long form and packed.
    for (const AttentionShape& shape : {AttentionShape{64, 1024, 12, 64},
                                        {16, 1000, 14, 64, 2},
                                        {1, 32768, 32, 128, 8},
                                        {2, 2048, 32, 128, 8, true}}) {
      SCOPED_TRACE(cat("T ", shape.T, " on ", card.capability));
      if (!known_problem(shape, card.kind()).empty()) continue;
      const BackwardForm form = backward_form(shape, card.kind());
      // There the frontend first tries its named engine, while we give an older cuDNN's mask to the heuristic's.
      if (card.capability == 100 && form.engine == BackwardEngine::storing) continue;
      // This is how the frontend is told to take the ordered engine.
      setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", form.engine == BackwardEngine::ordered ? "0" : "-1", 1);

      const auto ours = kernels_of([&] { EXPECT_EQ(plan_attention(shape, card.kind(), described(card)).refusal, ""); });
      const auto theirs = kernels_of([&] {
        build_with_frontend(card, {form.engine, shape, shape}, false);
        build_with_frontend(card, form, true);
      });
      ASSERT_GE(ours.size(), 2);
      EXPECT_NE(ours.front(), ours.back());  // The hashes do tell two kernels apart.
      EXPECT_EQ(ours, theirs);
    }
  }
}

}  // namespace
}  // namespace gpu
