// SPDX-License-Identifier: MIT
// Tensor-parallel GPT-2, on threads or on MPI. Start it through tools/gpt2.
#if !defined(GPT2_WITHOUT_MPI)
#include <shardwright/mpi.hpp>
#endif

#include "../checkpoint/arguments.hpp"
#include "generate.hpp"

namespace {

using namespace gpt2;
using checkpoint::Arguments;

constexpr const char* usage =
    "usage: tools/gpt2 [--mpi] [--ranks N] [--tokens N] [--reshard-to N [--reshard-after N] | --bench]\n"
    "                  [--model PATH [--config FILE]] TOKEN_ID...\n"
    "Prints each greedy token's id, its logit, and how many ranks computed it. By default there are 2 ranks\n"
    "and 32 tokens, and a reshard comes half way. --bench times decoding on 1 rank and on all.\n";

constexpr sw::Options patient{.timeout =
                                  std::chrono::minutes(30)};  // some ranks sit out half of a generation

Task read_task(const Arguments& arguments, const Network& network) {
  Task task;
  for (const std::string& word : arguments.words)
    task.prompt.push_back(
        checkpoint::whole_number("a token id", word, 0, static_cast<int>(network.vocabulary) - 1));
  task.tokens = arguments.number("tokens", 32);
  task.ranks = arguments.number("ranks", 2, sw::threads::max_ranks);
  task.later_ranks = arguments.number("reshard-to", 0, sw::threads::max_ranks);
  task.reshard_after = arguments.number("reshard-after", task.tokens / 2, task.tokens - 1);
  task.bench = arguments.has("bench");
  if (task.prompt.empty()) throw std::invalid_argument("the prompt needs one token id or more");
  if (task.positions() > network.positions)
    throw std::invalid_argument("the prompt and the new tokens need " + std::to_string(task.positions()) +
                                " positions, but the model has " + std::to_string(network.positions));
  if (arguments.has("reshard-after") && task.later_ranks == 0)
    throw std::invalid_argument("--reshard-after needs --reshard-to");
  if (task.bench && (task.later_ranks > 0 || task.tokens < 2))
    throw std::invalid_argument("--bench needs 2 tokens or more, and no reshard");
  return task;
}

/// How many ranks work while the others wait.
int few_of(const Task& task) {
  return task.bench ? 1 : task.later_ranks > 0 ? std::min(task.ranks, task.later_ranks) : task.ranks;
}

template <class Device>
void run(const Teams<Device>& teams, const Network& network, const Task& task) {
  task.bench ? benchmark(teams, network, task) : generate(teams, network, task);
}

void run_on_threads(const Network& network, const Task& task) {
  using Device = sw::threads::DeviceMesh<sw::DynMesh<1>>;
  const sw::threads::Group group_of_few(sw::Mesh{few_of(task)}, patient);
  const auto body = [&](const Device& all) {
    Teams<Device> teams{all};
    if (all.rank() < few_of(task)) teams.few = group_of_few.join(all.rank());
    run(teams, network, task);
  };
  sw::threads::launch(sw::Mesh{task.group_size()}, body, patient);
}

#if defined(GPT2_WITHOUT_MPI)
void run_on_mpi(const Network&, const Task&) {
  throw std::runtime_error("this program was built without MPI");
}
#else
/// If a rank throws it leaves without MPI_Finalize, and mpirun ends the others.
void run_on_mpi(const Network& network, const Task& task) {
  MPI_Init(nullptr, nullptr);
  {
    Teams<sw::mpi::DeviceMesh<sw::DynMesh<1>>> teams{
        sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{task.group_size()}, {}, patient)};
    MPI_Comm few = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, teams.all.rank() < few_of(task) ? 0 : MPI_UNDEFINED, 0, &few);
    if (few != MPI_COMM_NULL) {
      teams.few = sw::mpi::make_mesh(few, sw::Mesh{few_of(task)}, {}, patient);
      MPI_Comm_free(&few);
    }
    run(teams, network, task);
  }
  MPI_Finalize();
}
#endif

}  // namespace

int main(int argc, char** argv) {
  try {
    const Arguments arguments(argc, argv, {"help", "mpi", "bench"},
                              {"model", "config", "ranks", "tokens", "reshard-to", "reshard-after"});
    if (arguments.has("help")) return std::fputs(usage, stdout) < 0 ? 1 : 0;
    if (arguments.text("model").empty()) throw std::invalid_argument("it needs --model");
    const Network network(arguments.text("model"), arguments.text("config"));
    const Task task = read_task(arguments, network);
    set_up_blas();
    (arguments.has("mpi") ? run_on_mpi : run_on_threads)(network, task);
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "gpt2: %s\n%s", error.what(), usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gpt2: %s\n", error.what());
    return 1;
  }
}
