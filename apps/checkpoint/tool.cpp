// SPDX-License-Identifier: MIT
// Cuts a model into one file for each rank, and joins such files again. See docs/checkpoint.md.
#include <sys/resource.h>

#include <csignal>

#include "arguments.hpp"
#include "parallelism.hpp"
#include "rank_folder.hpp"
#include "report.hpp"
#include "side_files.hpp"
#include "target.hpp"

namespace {

using namespace checkpoint;

constexpr const char* usage =
    "usage: shardwright-checkpoint split --ranks N [OPTION...] MODEL OUTPUT_FOLDER\n"
    "       shardwright-checkpoint reshard --ranks N [OPTION...] FOLDER OUTPUT_FOLDER\n"
    "       shardwright-checkpoint merge [OPTION...] FOLDER OUTPUT_FOLDER\n"
    "       shardwright-checkpoint inspect MODEL|FOLDER\n"
    "       shardwright-checkpoint rules\n"
    "MODEL is a safetensors file, an index, or their folder. FOLDER has rank files, or the shards of\n"
    "torch.distributed.checkpoint. No file is ever replaced.\n"
    "How to cut, which is by default tensor parallelism over all ranks:\n"
    "  --tensor N, --expert N, --pipeline N, --fsdp N   the ranks of each kind of parallelism\n"
    "  --rules FILE      rules that come before the built-in ones, which `rules` prints\n"
    "  --config FILE     in place of the model's config.json\n"
    "  --heads N         the query heads, in place of the config's\n"
    "What to read:\n"
    "  --changed         rank files with new values, as after training; replicas must agree\n"
    "  --split FOLDER    with --changed: the split that they come from, if they have lost its manifest\n"
    "  --prefix TEXT     of shards: only the tensors whose names begin so, and without that\n"
    "What to write:\n"
    "  --format ranks|dcp   rank files or shards; reshard keeps what it is given\n"
    "  --dtype TYPE      float64, float32, float16 or bfloat16\n"
    "  --dry-run         show each tensor's cut and each rank's bytes, and write nothing\n"
    "  --memory MIB      the most that buffers take; 64 by default\n";

constexpr std::array cutting_options{"ranks", "tensor", "expert", "pipeline",
                                     "fsdp",  "heads",  "config", "format"};

Parallelism parallelism_of(const Arguments& arguments, const std::string& command, bool of_shards) {
  if (!arguments.has("ranks")) throw std::invalid_argument(command + " needs --ranks");
  const auto degree = [&](const char* name, int otherwise) {
    return arguments.number(name, otherwise, most_ranks);
  };
  const auto check_divides = [](int part, int whole, const std::string& words) {
    if (whole % part != 0)
      throw std::invalid_argument(words + " is " + std::to_string(part) + ", which does not divide " +
                                  std::to_string(whole) + " ranks");
  };
  Parallelism ways{
      .ranks = degree("ranks", 0), .expert = degree("expert", 1), .pipeline = degree("pipeline", 1)};
  const bool names_none = std::ranges::none_of(std::array{"tensor", "expert", "pipeline"},
                                               [&](const char* name) { return arguments.has(name); });
  ways.fsdp = degree("fsdp", of_shards && names_none ? ways.ranks : 1);
  check_divides(ways.pipeline * ways.fsdp, ways.ranks, "--pipeline times --fsdp");
  ways.tensor = degree("tensor", ways.group());
  check_divides(ways.tensor, ways.group(), "--tensor");
  check_divides(ways.expert, ways.group(), "--expert");
  if (ways.ranks > 1 && ways.tensor * ways.expert * ways.pipeline * ways.fsdp == 1)
    throw std::invalid_argument("--tensor 1 alone would cut nothing");
  return ways;
}

/// A lost last shard only makes tensors shorter, which the config can show.
void check_vocabulary(const Source& source) {
  const Json config = read_config(source.contents.model, {});
  const std::int64_t words = Config(config, "", {}).count({"vocab_size"});
  for (const auto& [name, tensor] : source.contents.model.tensors)
    if (has_any(name, {"embed_tokens.weight", "wte.weight"}) && tensor.shape.size() == 2 &&
        tensor.shape[0] < words)
      refuse(source.folder, "tensor " + printable(name) + " has " + std::to_string(tensor.shape[0]) +
                                " rows, but config.json has a vocabulary of " + std::to_string(words) +
                                ". Is the last shard missing?");
}

bool has_shards(const fs::path& path) {
  return fs::is_directory(path) && rank_files_in(path).empty() && !names_in(path, is_shard_name).empty();
}

Source open_source(const Arguments& arguments, const std::string& command, const fs::path& path) {
  const bool of_shards = has_shards(path);
  const bool of_ranks = !of_shards && command != "split" &&
                        (command != "inspect" || (fs::is_directory(path) && !rank_files_in(path).empty()));
  if (arguments.has("prefix") && !of_shards)
    throw std::invalid_argument("--prefix is for the shards of a distributed checkpoint");
  if (arguments.has("changed") && !of_ranks) throw std::invalid_argument("--changed is for rank files");
  if (arguments.has("split") && !arguments.has("changed"))
    throw std::invalid_argument("--split goes with --changed");
  if (of_ranks) return RankFolder::read(path, arguments.has("changed"), arguments.text("split"));
  if (!of_shards) return Source::of_model(path);
  Source source = ShardFolder::read(path, arguments.text("prefix"));
  check_vocabulary(source);
  return source;
}

Model model_to_write(const Arguments& arguments, const Source& source, const Rules& rules) {
  if (!arguments.has("dtype")) return source.contents.model;
  const FloatType* const type = float_type(arguments.text("dtype"));
  if (type == nullptr)
    throw std::invalid_argument("--dtype is float64, float32, float16 or bfloat16, not " +
                                printable(arguments.text("dtype")));
  return converted(source.contents.model, *type,
                   [&](const std::string& name) { return rules.is_scale(name); });
}

void write(const Arguments& arguments, Source& source, Target& target, const fs::path& folder) {
  const std::int64_t memory_bytes = std::int64_t{arguments.number("memory", 64)} << 20;
  if (arguments.has("dry-run")) return print_contents(target.contents);
  Output output(folder);
  target.write(source, output, memory_bytes);
  const std::vector<std::string> left = carry_side_files(source.folder, output);
  output.commit();
  if (left.empty()) return;
  std::string names;
  for (std::size_t i = 0; i < std::min<std::size_t>(left.size(), 10); ++i) names += " " + bare(left[i]);
  std::printf("Left behind:%s%s\n", names.c_str(), left.size() > 10 ? " and more" : "");
}

const char* verb(const Arguments& arguments) { return arguments.has("dry-run") ? "Would write" : "Wrote"; }

void cut(const Arguments& arguments, const std::string& command, const fs::path& from, const fs::path& to) {
  const bool keeps_shards = command == "reshard" && has_shards(from);
  const std::string format = arguments.has("format") ? arguments.text("format")
                             : keeps_shards          ? "dcp"
                                                     : "ranks";
  if (format != "ranks" && format != "dcp")
    throw std::invalid_argument("--format is ranks or dcp, not " + printable(format));
  const Parallelism ways = parallelism_of(arguments, command, format == "dcp");
  const Rules rules(arguments.text("rules"));
  Source source = open_source(arguments, command, from);
  Manifest manifest{model_to_write(arguments, source, rules), ways.ranks};
  manifest.placements = Placer::place(manifest.model, read_config(manifest.model, arguments.text("config")),
                                      rules, ways, arguments.number("heads", 0));
  Target target(format == "dcp" ? Target::Format::shards : Target::Format::ranks, manifest);
  write(arguments, source, target, to);

  // FSDP and stages cut everything, and so would hide what the rules have missed.
  std::vector<const ModelTensor*> uncut;
  for (const auto& [name, tensor] : manifest.model.tensors) {
    const auto is_by_rules = [&](const Cut& each) { return each.stride < ways.group(); };
    if (!manifest.placements.contains(name) || std::ranges::none_of(manifest.placements[name], is_by_rules))
      uncut.push_back(&tensor);
  }
  if (ways.tensor > 1) print_large(manifest.model, uncut);
  const std::size_t all = manifest.model.tensors.size();
  const std::size_t divided = manifest.placements.size();
  std::printf("%s %d %s to %s: %zu tensors are cut, and %zu replicated.\n", verb(arguments), ways.ranks,
              format == "dcp" ? "shards" : "rank files", to.c_str(), divided, all - divided);
}

void merge(const Arguments& arguments, const fs::path& from, const fs::path& to) {
  for (const char* option : cutting_options)
    if (arguments.has(option))
      throw std::invalid_argument(
          std::string("merge takes the ranks and heads from the rank files, and has no --") + option);
  Source source = open_source(arguments, "merge", from);
  Target target(model_to_write(arguments, source, Rules(arguments.text("rules"))));
  write(arguments, source, target, to);
  const Model& model = target.contents.model;
  std::printf("%s %zu files with %zu tensors to %s.\n", verb(arguments),
              model.files.size() + model.texts.size(), model.tensors.size(), to.c_str());
}

void set_up_process() {
  // Signals become errors, so that Output cleans up.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT})
    if (std::signal(number, [](int) { interrupted = true; }) == SIG_IGN) std::signal(number, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void run(const Arguments& arguments) {
  const std::vector<std::string>& words = arguments.words;
  const std::map<std::string, std::size_t> paths{
      {"split", 2}, {"reshard", 2}, {"merge", 2}, {"inspect", 1}, {"rules", 0}};
  if (words.empty() || !paths.contains(words[0]) || words.size() != 1 + paths.at(words[0]) ||
      std::ranges::count(words, "") > 0)
    throw std::invalid_argument(
        "it takes reshard, split or merge with an input and an output folder, inspect with an input, or "
        "rules");
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // each rank has one open
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  if (words[0] == "rules") return (void)std::puts(built_in_rules);
  if (words[0] == "inspect") return print_contents(open_source(arguments, "inspect", words[1]).contents);
  set_up_process();
  words[0] == "merge" ? merge(arguments, words[1], words[2]) : cut(arguments, words[0], words[1], words[2]);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Arguments arguments(argc, argv, {"help", "changed", "dry-run"},
                              {"ranks", "tensor", "expert", "pipeline", "fsdp", "heads", "config", "format",
                               "rules", "split", "prefix", "dtype", "memory"});
    if (arguments.has("help")) return std::fputs(usage, stdout) < 0 ? 1 : 0;
    run(arguments);
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "checkpoint: %s\n%s", error.what(), usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "checkpoint: %s\n", error.what());
    return 1;
  }
}
