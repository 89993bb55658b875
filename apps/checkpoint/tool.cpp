// SPDX-License-Identifier: MIT
// Splits a model into one file for each tensor-parallel rank, and merges them again. Start it through
// tools/checkpoint.
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>

#include "arguments.hpp"
#include "megatron.hpp"
#include "output.hpp"
#include "rank_folder.hpp"
#include "transfer.hpp"

namespace {

using namespace checkpoint;

constexpr const char* usage =
    "usage: tools/checkpoint split --ranks N [--heads N] [--config FILE] [--memory MIB] MODEL FOLDER\n"
    "       tools/checkpoint merge [--memory MIB] FOLDER OUTPUT_FOLDER\n"
    "MODEL is a safetensors file, an index, or their folder. Heads are counted in the config.json beside "
    "it.\n"
    "Buffers take 64 MiB unless --memory is given. No file is ever replaced.\n";

std::int64_t memory_bytes(const Arguments& arguments) {
  return std::int64_t{arguments.number("memory", 64)} << 20;
}

void split(const Arguments& arguments, const fs::path& from, const fs::path& to) {
  if (!arguments.has("ranks")) throw std::invalid_argument("split needs --ranks");
  const int ranks = arguments.number("ranks", 0, sw::threads::max_ranks);
  Manifest manifest{read_model(from), ranks};
  const Model& model = manifest.model;
  const std::int64_t heads = arguments.has("heads") ? arguments.number("heads", 0)
                                                    : heads_of(read_config(model, arguments.text("config")));
  const Megatron megatron(model, heads, ranks);
  for (const auto& [name, tensor] : model.tensors)
    if (const Cut cut = megatron.cut_of(tensor); !cut.is_replicated()) manifest.cuts[name] = cut;

  std::deque<File> inputs;
  std::vector<const File*> model_files;
  model_files.reserve(model.files.size());
  for (const ModelFile& file : model.files)
    model_files.push_back(&inputs.emplace_back(File::open(file.path)));

  // The headers are written last, when the checksums are known. Their lengths do not depend on those.
  RankMetadata metadata{"", manifest.text(),
                        std::string(Checksum::digits * static_cast<std::size_t>(ranks), '0')};
  const auto header_of = [&](int rank) {
    metadata.rank = std::to_string(rank);
    return metadata.header_with(manifest.entries(rank));
  };
  Output output(to);
  if (!rank_files_in(to).empty()) refuse(to, "it has rank files already. Choose another output folder");
  std::vector<RankStream> streams;
  streams.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank)
    streams.push_back({&output.add(rank_file_name(rank, ranks)), data_start_after(header_of(rank)),
                       Checksum(metadata.manifest)});
  Transfer(manifest, Transfer::Direction::split, model_files, memory_bytes(arguments)).run(streams);

  metadata.checksums.clear();
  for (const RankStream& stream : streams) metadata.checksums += stream.checksum.text();
  for (int rank = 0; rank < ranks; ++rank)
    streams[static_cast<std::size_t>(rank)].file->write(0, with_length(header_of(rank)));
  output.commit();
  std::printf("Wrote %d rank files to %s: %zu tensors are cut, and %zu replicated.\n", ranks, to.c_str(),
              manifest.cuts.size(), model.tensors.size() - manifest.cuts.size());
}

void merge(const Arguments& arguments, const fs::path& from, const fs::path& to) {
  if (arguments.has("ranks") || arguments.has("heads") || arguments.has("config"))
    throw std::invalid_argument("merge takes the ranks and heads from the rank files");
  const RankFolder folder = read_rank_folder(from);
  const Manifest& manifest = folder.manifest;

  Output output(to);
  std::vector<const File*> model_files;
  model_files.reserve(manifest.model.files.size());
  for (const ModelFile& file : manifest.model.files)
    model_files.emplace_back(&output.add(file.name))->write(0, with_length(file.header));
  for (const auto& [name, text] : manifest.model.texts) output.add(name).write(0, text);
  std::vector<RankStream> streams;
  streams.reserve(folder.files.size());
  for (std::size_t rank = 0; rank < folder.files.size(); ++rank)
    streams.push_back({&folder.files[rank], folder.data_starts[rank], Checksum(folder.shared.manifest)});
  Transfer(manifest, Transfer::Direction::merge, model_files, memory_bytes(arguments)).run(streams);

  for (std::size_t rank = 0; rank < streams.size(); ++rank)
    if (streams[rank].checksum.text() !=
        folder.shared.checksums.substr(rank * Checksum::digits, Checksum::digits))
      refuse(from / rank_file_name(static_cast<int>(rank), manifest.ranks),
             "its checksum is wrong, so it has changed since it was written");
  output.commit();
  std::printf("Wrote %zu files with %zu tensors to %s.\n", model_files.size() + manifest.model.texts.size(),
              manifest.model.tensors.size(), to.c_str());
}

void set_up_process() {
  // Signals become errors, so that Output cleans up.
  for (const int number : {SIGINT, SIGTERM, SIGHUP})
    if (std::signal(number, [](int) { interrupted = true; }) == SIG_IGN) std::signal(number, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // each rank has one open
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
#if defined(M_MMAP_THRESHOLD)
  mallopt(M_MMAP_THRESHOLD, 128 << 10);  // or each thread's arena would keep its largest batch
#endif
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Arguments arguments(argc, argv, {"help"}, {"ranks", "heads", "config", "memory"});
    if (arguments.has("help")) return std::fputs(usage, stdout) < 0 ? 1 : 0;
    const std::vector<std::string>& words = arguments.words;
    if (words.size() != 3 || (words[0] != "split" && words[0] != "merge") || words[1].empty() ||
        words[2].empty())
      throw std::invalid_argument("it takes split or merge, an input, and an output folder");
    set_up_process();
    (words[0] == "split" ? split : merge)(arguments, words[1], words[2]);
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "checkpoint: %s\n%s", error.what(), usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "checkpoint: %s\n", error.what());
    return 1;
  }
}
