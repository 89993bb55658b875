// SPDX-License-Identifier: MIT
// Which job a process belongs to, and which rank it is there, as its launcher says.
#pragma once

#include <unistd.h>

#include <charconv>
#include <string_view>

#include "shardwright/core/error.hpp"

namespace shardwright::detail::processes {

/// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline int number_in(const char* name) {
  const std::string value = variable(name);
  if (value.empty())
    fail<UsageError>(
        {"processes::from_environment: ", name,
         " is not set. Start the job with torchrun or srun, set RANK and WORLD_SIZE yourself, or "
         "use processes::launch."});
  int number = -1;
  const char* const end = value.data() + value.size();
  if (std::from_chars(value.data(), end, number).ptr != end || number < 0)
    fail<UsageError>({"processes::from_environment: ", name, " is \"", value, "\", which is not a count."});
  return number;
}

/// Refuses a job if `name` is set and is not what it would be on one host.
inline void expect_one_host(const char* name, int on_one_host) {
  if (!variable(name).empty() && number_in(name) != on_one_host)
    fail<UsageError>({"processes::from_environment: ", name, " is ", number_in(name), " and not ",
                      on_one_host, ", so the job spans hosts. This back end serves one host."});
}

}  // namespace shardwright::detail::processes

namespace shardwright::processes {

/// The processes of one user and host that give the same `name` at the same time form a mesh.
struct Rendezvous {
  std::string name;
  int rank = 0;
  int size = 1;
};

/// From RANK and WORLD_SIZE, or else from srun's variables. SHARDWRIGHT_JOB names the job if it is set.
inline Rendezvous from_environment() {
  using detail::processes::expect_one_host, detail::processes::number_in, detail::processes::variable;
  const bool has_step = !variable("SLURM_STEP_NUM_TASKS").empty();
  const bool only_step = has_step && variable("RANK").empty() && variable("WORLD_SIZE").empty();
  Rendezvous found{variable("SHARDWRIGHT_JOB"), number_in(only_step ? "SLURM_PROCID" : "RANK"),
                   number_in(only_step ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE")};
  const std::string run = variable("TORCHELASTIC_RUN_ID");
  const bool is_step = has_step && run.empty() && number_in("SLURM_STEP_NUM_TASKS") == found.size;
  expect_one_host("LOCAL_WORLD_SIZE", found.size);
  if (!found.name.empty()) return found;

  // torchrun holds its port, so no other job has it. In a job that was started by hand nobody does.
  const std::string port = variable("MASTER_ADDR") + ":" + variable("MASTER_PORT");
  if (!run.empty()) {
    found.name = detail::text({"run ", run, ", restart ", variable("TORCHELASTIC_RESTART_COUNT")});
  } else if (is_step) {
    if (number_in("SLURM_PROCID") != found.rank)
      detail::fail<UsageError>(
          {"processes::from_environment: RANK is not SLURM_PROCID, so it is not clear which processes form "
           "the job. Name it in SHARDWRIGHT_JOB."});
    expect_one_host("SLURM_STEP_NUM_NODES", 1);
    found.name = detail::text({"step ", variable("SLURM_JOB_ID"), ".", variable("SLURM_STEP_ID")});
  } else if (::getppid() > 1) {
    found.name = detail::text({"children of process ", ::getppid()});
  } else {  // every orphan has this parent
    found.name = detail::text({"session ", ::getsid(0)});
  }
  if (port != ":") found.name += " at " + port;
  return found;
}

}  // namespace shardwright::processes
