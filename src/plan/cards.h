// Common GPUs, by NVIDIA's data sheets and architecture papers.
#pragma once

#include <algorithm>
#include <string>

struct Card {
  const char* name;         // As --card takes it.
  const char* in_its_name;  // A part of what the driver calls it. A $ stands for the end.
  double gigabytes;         // Of memory.
  double bf16, fp32;        // Peak TFLOP/s, without sparsity and with sums in fp32.
  // GB/s that it can send to its host's other cards: by NVLink if that joins them all, and otherwise by PCIe. GeForce
  // cards must send by way of the host's memory, so theirs is half of PCIe's rate.
  double link;
};

// clang-format off
inline constexpr Card cards[] = {
    {"b200",       "B200",           180, 2250,  75,    900},
    {"h200-nvl",   "H200 NVL",       141, 835,   60,    64},
    {"h200",       "H200",           141, 988.8, 67,    450},
    {"h100-nvl",   "H100 NVL",       94,  835,   60,    64},
    {"h100-pcie",  "H100 PCIe",      80,  756,   51,    64},
    {"h100",       "H100",           80,  988.8, 67,    450},
    {"a100-40gb",  "A100-SXM4-40GB", 40,  312,   19.5,  300},
    {"a100-pcie",  "A100 80GB PCIe", 80,  312,   19.5,  32},
    {"a100",       "A100",           80,  312,   19.5,  300},
    {"l40s",       "L40S$",          48,  362,   91.6,  32},
    {"a40",        "A40$",           48,  149.7, 37.4,  32},
    {"rtxa6000",   "RTX A6000$",     48,  154.8, 38.7,  32},
    {"a10",        "A10$",           24,  125,   31.2,  32},
    {"l4",         "L4$",            24,  121,   30.3,  32},
    {"rtx5090",    "RTX 5090$",      32,  209.5, 104.8, 32},
    {"rtx4090",    "RTX 4090$",      24,  165.2, 82.6,  16},
    {"rtx4070",    "RTX 4070$",      12,  58.3,  29.1,  16},
    {"rtx3090",    "RTX 3090$",      24,  71,    35.6,  16},
};
// clang-format on

// Each returns the first card that matches, or null.
inline const Card* card_named(const std::string& name) {
  const Card* found = std::ranges::find(cards, name, &Card::name);
  return found == std::end(cards) ? nullptr : found;
}
inline const Card* card_of_device(const std::string& device_name) {
  const Card* found = std::ranges::find_if(
      cards, [&](const Card& card) { return (device_name + "$").find(card.in_its_name) != std::string::npos; });
  return found == std::end(cards) ? nullptr : found;
}
