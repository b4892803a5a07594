#include "src/setup/command_line.h"

#include <CLI/CLI.hpp>
#include <iostream>
#include <set>

#include "src/base/hash.h"

namespace {

// This looks first, because CLI11 would read llm.c's -nk as -n with the value "k", and would take a flag
// as the value of the flag before it.
void check_words(const std::vector<Flag>& flags, const std::vector<std::string>& words) {
  const std::set<std::string> llmc_only = {"-nk", "-nm", "-y",  "-sl", "-sg", "-m",  "-a",  "-f",  "-w",
                                           "-ge", "-r",  "-lg", "-pi", "-pf", "-ps", "-pn", "-pr", "-pg"};
  const auto find = [&](const std::string& word) {
    return std::find_if(flags.begin(), flags.end(), [&](const Flag& flag) {
      return word == "--" + flag.name || (!flag.letter.empty() && word == "-" + flag.letter);
    });
  };
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string &word = words[i], next = i + 1 < words.size() ? words[i + 1] : "";
    if (llmc_only.contains(word) || (word == "-h" && (next == "0" || next == "1"))) {
      throw Error(word, " is a flag of llm.c that train_gpt does not have. docs/llmc.md says what takes its place.");
    }
    if (word.ends_with('=') && find(word.substr(0, word.size() - 1)) != flags.end())
      throw Error(word, " needs a value.");
    const auto flag = find(word);
    if (flag == flags.end() || flag->field.hint.empty()) continue;
    if (++i == words.size() || find(next) != flags.end())
      throw Error("--", flag->name, " needs a value: ", flag->field.hint, ".");
  }
}

void parse(CommandLine& line, int argc, const char* const* argv) {
  Settings defaults;
  const std::vector<Flag> flags = flags_of(defaults);
  check_words(flags, {argv + 1, argv + argc});

  CLI::App app("Trains GPT-2 and Llama with FSDP, to the same bits on any ranks. Defaults are in brackets.",
               "train_gpt");
  app.get_formatter()->column_width(42);
  app.set_version_flag("--version", cat("train_gpt ", train_gpt_version));
  app.allow_extras();
  for (const Flag& flag : flags) {
    const std::string names = (flag.letter.empty() ? "" : "-" + flag.letter + ",") + "--" + flag.name;
    std::string help = flag.help;
    const auto note = [&](const std::string& value) { line.arguments[flag.name] = value; };
    CLI::Option* option =
        flag.field.hint.empty()
            ? app.add_flag_function(
                  names, [=](i64 count) { note(count > 0 ? "true" : "false"); }, help)
            : app.add_option_function<std::string>(names, note, help)->type_name(flag.field.hint)->take_last();
    option->group(flag.group);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream reply;  // The request was --help or --version.
    app.exit(request, reply);
    line.reply = reply.str();
    return;
  } catch (const CLI::ParseError& error) {
    throw Error(error.what(), ". See --help.");
  }
  if (const auto extras = app.remaining(); !extras.empty()) {
    if (extras[0].starts_with('-')) throw Error("there is no flag ", extras[0], ". See --help.");
    throw Error("\"", extras[0], "\" belongs to no flag. If it comes from a glob, put the glob in quotes. See --help.");
  }

  // Scripts rely on the last of a repeated flag winning. But whoever names two data files most likely means both.
  for (const std::string name : {"--train-data", "--val-data", "--watch-data"}) {
    const std::vector<std::string>& given = app[name]->results();
    if (std::set(given.begin(), given.end()).size() < 2) continue;
    line.messages.push_back(cat("WARNING: ", name, " was given more than once, and only the last, ", given.back(),
                                ", is used. To use several files, give one glob in quotes, as in ", name, " '*",
                                fs::path(given.back()).extension().string(), "'."));
  }
  line.settings = with_arguments(defaults, line.arguments);
  const Settings& settings = line.settings;
  if (!settings.plan && settings.planned.ranks != unset)
    throw Error("--ranks goes with --plan. To train on more ranks, use mpirun -np.");
  for (const char* name : {"card", "hosts", "network"}) {
    if (!settings.plan && line.arguments.contains(name))
      throw Error("--", name, " goes with --plan. A run uses the machines that it is started on.");
  }
  if (!settings.planned.card.empty() && settings.device.kind == DeviceKind::cpu)
    throw Error("--card names a GPU, so it does not go with --device cpu.");
  if (!settings.plan && settings.json) throw Error("--json goes with --plan. A run always writes metrics.jsonl.");
  if (settings.resume && settings.output.folder.empty())
    throw Error("--resume needs --out, the folder of the run to continue.");
}

}  // namespace

std::string build_id() {
  const fs::path self = "/proc/self/exe";
  return cat(train_gpt_version, " ", is_there(self) ? checksum(read_file(self, INT64_MAX)) : "");
}

CommandLine::CommandLine(int argc, const char* const* argv) : program(argv[0]) {
  try {
    parse(*this, argc, argv);
  } catch (const Error& mistake) {
    error = mistake;
  }
}

bool CommandLine::accept(Group& world) const {
  if (const std::optional<Error> first = world.first_error(error)) throw Error(*first);
  if (world.size() > 1)
    require_same_settings(world, settings, {{"the build of train_gpt", build_id()}, {"--help or --version", reply}});
  if (world.is_leader()) std::cout << reply << std::flush;
  return reply.empty();
}

void require_same_settings(Group& world, Settings settings, Group::Facts facts) {
  for (const Flag& flag : flags_of(settings)) {
    // Hosts may differ in their cores and memory, and in where they keep the data, whose contents are compared instead.
    const std::set<std::string> may_differ = {"threads", "memory-limit", "train-data", "val-data", "watch-data"};
    if (may_differ.contains(flag.name)) continue;
    // Another device changes the default precision too, so it goes first, as the cause.
    facts.emplace(flag.name == "device" ? facts.begin() : facts.end(), "--" + flag.name, flag.text());
  }
  world.require_same(facts, "All ranks need the same build, flags, kind of device and data.");
}

std::string format_flag(const Flag& flag, const std::string& value) {
  if (flag.field.hint.empty()) return value == "true" ? " --" + flag.name : "";
  return cat(" --", flag.name, " ", shell_word(value));
}

static std::string start_of_command(const CommandLine& line, i64 ranks) {
  return (ranks > 1 ? cat("mpirun -np ", ranks, " ") : "") + shell_word(line.program);
}

std::string whole_command(const CommandLine& line, const Arguments& arguments, i64 ranks) {
  std::string command = start_of_command(line, ranks);
  Settings any;
  for (const Flag& flag : flags_of(any)) {
    if (flag.group != planning_group && arguments.contains(flag.name))
      command += format_flag(flag, arguments.at(flag.name));
  }
  return command;
}

std::string launch_command(const CommandLine& line, Settings settings, int ranks, const std::string& how) {
  std::string command = cat(start_of_command(line, ranks), " ", how);
  for (const Flag& flag : flags_of(settings)) {
    const std::set<std::string> for_one_job = {"out", "resume", "resume-from", "stop-after", "trust-data"};
    if (flag.role != Role::launch || for_one_job.contains(flag.name) || !line.arguments.contains(flag.name)) continue;
    command += format_flag(flag, line.arguments.at(flag.name));
  }
  return command;
}
