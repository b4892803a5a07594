// A plan's figures, as both `--plan --json` and metrics.jsonl spell them.
#pragma once

#include "src/base/json.h"
#include "src/plan/plan.h"

constexpr std::pair<const char*, i64 Bytes::*> memory_headings[] = {{"weights", &Bytes::weights},
                                                                    {"gradients", &Bytes::gradients},
                                                                    {"optimizer", &Bytes::optimizer},
                                                                    {"buffers", &Bytes::buffers},
                                                                    {"activations", &Bytes::activations}};

inline void add_costs(OrderedJson& json, const Bytes& bytes, double wire_bytes) {
  OrderedJson& memory = json["bytes_per_rank"];
  for (const auto& [name, field] : memory_headings) memory[name] = bytes.*field;
  memory["attention_scratch"] = bytes.attention_scratch;
  memory["total"] = bytes.total();
  json["wire_bytes_per_step"] =
      wire_bytes < 0x1p63 ? OrderedJson(static_cast<i64>(wire_bytes)) : OrderedJson(wire_bytes);
}
