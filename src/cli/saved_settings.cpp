#include "src/cli/saved_settings.h"

#include "src/cli/defaults.h"
#include "src/cli/flags.h"

namespace {

std::string key_of(const Flag& flag) {
  std::string key = flag.name;
  std::replace(key.begin(), key.end(), '-', '_');
  return key;
}

Json to_json(Settings& settings, bool with_launch) {
  Json json = {{"tokenizer", settings.tokenizer}};
  for (const Flag& flag : flags_of(settings)) {
    if (flag.role == Role::launch && !with_launch) continue;
    const Json value = std::visit([](const auto& given) { return Json(given); }, flag.field.get());
    json[key_of(flag)] = value == unset || value == "" ? Json() : value;
  }
  return json;
}

}  // namespace

Json saved_settings(Settings settings) { return to_json(settings, false); }
Json all_settings(Settings settings) { return to_json(settings, true); }

Settings restore_settings(const fs::path& file, const Json& saved) {
  Settings settings;
  Arguments arguments;
  for (const Flag& flag : flags_of(settings)) {
    const Json value = saved.value(key_of(flag), Json());
    if (flag.role != Role::launch && !value.is_null())
      arguments[flag.name] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  try {
    apply_arguments(arguments, settings);
  } catch (const Error& error) {
    throw Error(file.string(), ": ", error.what());
  }
  check_shape(settings.shape, file.string() + ": ");
  settings.tokenizer = saved.value("tokenizer", "");
  return settings;
}
