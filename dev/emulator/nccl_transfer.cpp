// Carries out NCCL's operations. The ranks first compare what they are about to do, since the real library would hang
// or corrupt memory on a mismatch. Then each sends every peer the part it needs, and sums are taken where they end up.
#include "dev/emulator/nccl_transfer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "dev/emulator/bfloat16.h"
#include "dev/emulator/memory.h"

namespace emulator {
namespace {

struct TypeInfo {
  const char* name;
  size_t bytes;
};

// In the order of ncclDataType_t.
constexpr std::array<TypeInfo, 10> types = {{{"int8", 1},
                                             {"uint8", 1},
                                             {"int32", 4},
                                             {"uint32", 4},
                                             {"int64", 8},
                                             {"uint64", 8},
                                             {"float16", 2},
                                             {"float32", 4},
                                             {"float64", 8},
                                             {"bfloat16", 2}}};

std::string amount(const Call& call) { return text(call.count, " x ", types[call.type].name); }

const char* collective_name(CallKind kind) {
  if (kind == CallKind::all_gather) return "ncclAllGather";
  return kind == CallKind::reduce_scatter ? "ncclReduceScatter" : "ncclAllReduce";
}

template <class Element>
void add_as(char* sum, const char* term, size_t count) {
  for (size_t i = 0; i < count * sizeof(Element); i += sizeof(Element)) {
    Element left;
    Element right;
    std::memcpy(&left, sum + i, sizeof left);
    std::memcpy(&right, term + i, sizeof right);
    left = left + right;
    std::memcpy(sum + i, &left, sizeof left);
  }
}

// Adds in the type itself, so bf16 rounds at every hop as it does in a ring. Integers wrap.
void add(const Call& call, const char* term) {
  if (call.type == ncclFloat32) return add_as<float>(call.output, term, call.count);
  if (call.type == ncclBfloat16) return add_as<Bfloat16>(call.output, term, call.count);
  add_as<uint64_t>(call.output, term, call.count);
}

std::vector<char> copy_of(const char* start, size_t bytes) { return {start, start + bytes}; }

// Both ranks of a pair list their traffic in the same words: what the lower sends, then what the higher sends.
std::map<int, std::string> describe_traffic(int rank, const std::vector<Call>& calls) {
  std::map<int, std::string> descriptions;
  for (const bool upwards : {true, false}) {
    for (const Call& call : calls) {
      const int from = call.kind == CallKind::send ? rank : call.peer;
      const int to = call.kind == CallKind::send ? call.peer : rank;
      if (from != to && (from < to) == upwards)
        descriptions[call.peer] += text("[", from, " to ", to, ": ", amount(call), "]");
    }
  }
  return descriptions;
}

}  // namespace

size_t element_bytes(ncclDataType_t type) { return static_cast<size_t>(type) < types.size() ? types[type].bytes : 0; }

bool can_sum(ncclDataType_t type) {
  return type == ncclFloat32 || type == ncclBfloat16 || type == ncclInt64 || type == ncclUint64;
}

size_t Call::bytes() const { return count * element_bytes(type); }

size_t Call::input_bytes(int ranks) const {
  if (kind == CallKind::receive) return 0;
  return kind == CallKind::reduce_scatter ? ranks * bytes() : bytes();
}

size_t Call::output_bytes(int ranks) const {
  if (kind == CallKind::send) return 0;
  return kind == CallKind::all_gather ? ranks * bytes() : bytes();
}

// Every legal in-place form overlaps in whole parts of `count` elements.
void poison_output(const Call& call, int ranks) {
  const Range input(call.input, call.input_bytes(ranks));
  for (size_t offset = 0; offset < call.output_bytes(ranks); offset += call.bytes()) {
    char* part = call.output + offset;
    if (!Range(part, call.bytes()).overlaps(input)) std::memset(part, poison_byte, call.bytes());
  }
}

void run_collective(Communicator& communicator, const Call& call) {
  const int ranks = communicator.size;
  const size_t bytes = call.bytes();
  const auto part_for = [&](int rank) {
    return copy_of(call.input + (call.kind == CallKind::reduce_scatter ? rank * bytes : 0), bytes);
  };
  std::map<int, std::string> descriptions;
  Exchange messages;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == communicator.rank) continue;
    descriptions[peer] = text(collective_name(call.kind), " of ", amount(call));
    messages.outgoing.push_back({peer, part_for(peer)});
    messages.incoming.push_back({peer, std::vector<char>(bytes)});
  }
  if (!communicator.agree(descriptions) || !communicator.exchange(messages)) return;

  std::vector<Message>& parts = messages.incoming;
  parts.insert(parts.begin() + communicator.rank, {communicator.rank, part_for(communicator.rank)});
  if (call.kind == CallKind::all_gather) {
    for (const Message& part : parts) std::memcpy(call.output + part.peer * bytes, part.bytes.data(), bytes);
    return;
  }
  // In a ring a slice starts at the rank after its owner. An all-reduce must give all ranks the same bits.
  const int first = call.kind == CallKind::reduce_scatter ? (communicator.rank + 1) % ranks : 0;
  std::memcpy(call.output, parts[first].bytes.data(), bytes);
  for (int hop = 1; hop < ranks; ++hop) add(call, parts[(first + hop) % ranks].bytes.data());
}

void run_point_to_point(Communicator& communicator, const std::vector<Call>& calls) {
  Exchange messages;
  std::vector<const char*> to_self;
  for (const Call& call : calls) {
    if (call.peer == communicator.rank) {
      if (call.kind == CallKind::send) to_self.push_back(call.input);
    } else if (call.kind == CallKind::send) {
      messages.outgoing.push_back({call.peer, copy_of(call.input, call.bytes())});
    } else {
      messages.incoming.push_back({call.peer, std::vector<char>(call.bytes())});
    }
  }
  if (!communicator.agree(describe_traffic(communicator.rank, calls)) || !communicator.exchange(messages)) return;

  auto own = to_self.begin();
  auto received = messages.incoming.begin();
  for (const Call& call : calls) {
    if (call.kind != CallKind::receive) continue;
    std::memcpy(call.output, call.peer == communicator.rank ? *own++ : (received++)->bytes.data(), call.bytes());
  }
}

}  // namespace emulator
