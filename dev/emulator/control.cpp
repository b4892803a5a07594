// Holds the emulator's settings, which come from the environment until a test sets them.
#include "dev/emulator/control.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

#include "dev/emulator/random.h"
#include "dev/emulator/refusal.h"

namespace emulator {
namespace {

template <class Number>
Number from_environment(const char* name, Number fallback) {
  const char* value = std::getenv(name);
  if (value == nullptr) return fallback;
  const char* end = value + std::strlen(value);
  Number number{};
  const auto parsed = std::from_chars(value, end, number);
  if (parsed.ec != std::errc{} || parsed.ptr != end || *value == '-') die(name, "=", value, " is not a whole number");
  return number;
}

std::string text_from_environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

std::string fault_from_environment() {
  std::string fault = text_from_environment("EMULATOR_FAULT", "");
  if (!fault.empty() && fault != "old-driver" && fault != "fabric-manager" && fault != "nccl-init" &&
      fault != "cudnn-race") {
    die("EMULATOR_FAULT=", fault, " is none of old-driver, fabric-manager, nccl-init and cudnn-race");
  }
  return fault;
}

struct Settings {
  uint64_t seed = from_environment<uint64_t>("EMULATOR_SEED", 0);
  int device_count = from_environment("EMULATOR_GPUS", 1);
  size_t device_memory = from_environment("EMULATOR_MEMORY", size_t{80} << 30);
  Machine machine{fault_from_environment(), text_from_environment("EMULATOR_GPU_NAME", "Emulated GPU"),
                  from_environment("EMULATOR_CAPABILITY", 90), from_environment("EMULATOR_NCCL_BYTES", size_t{0}),
                  from_environment("EMULATOR_CUDNN", Machine{}.cudnn_version)};
  bool dry_run = false;
  Random random{seed};
  Counts counts;
};

Settings& settings() {
  static Settings& instance = *new Settings;  // Never destroyed, since destructors of static objects may call CUDA.
  return instance;
}

}  // namespace

void set_seed(uint64_t value) {
  settings().seed = value;
  settings().random = Random{value};
}
uint64_t seed() { return settings().seed; }
Random& schedule_random() { return settings().random; }

void set_device_count(int count) { settings().device_count = count; }
int device_count() { return settings().device_count; }

void set_device_memory(size_t bytes) { settings().device_memory = bytes; }
size_t device_memory() { return settings().device_memory; }

Machine& machine() { return settings().machine; }

void set_dry_run(bool on) { settings().dry_run = on; }
bool dry_run() { return settings().dry_run; }

Counts& counts() { return settings().counts; }

}  // namespace emulator
