// SPDX-License-Identifier: MIT
// The library's half of tools/explain: it plans the move that standard input describes, for every rank, and
// writes the facts to standard output. Both are JSON, and plans.py is at the other end. Sizes count elements.
// Given `TEXT`, it reads extents instead, and given `TEXT MESH SHAPE`, a sharding.
#include <cstdio>
#include <nlohmann/json.hpp>
#include <shardwright/layout/parse.hpp>
#include <shardwright/plan/cost.hpp>
#include <shardwright/plan/text.hpp>

namespace {

namespace sw = shardwright;
using namespace sw::detail;
using Json = nlohmann::json;

constexpr Index most_transfers = Index{1} << 25;  // more would keep a person waiting for minutes
constexpr Index most_listed = 250'000;

struct Request {
  Move move;
  Dims shape;
  Index element_bytes;
  sw::MeshTopoInfo topology;
  bool with_pairs;
  bool with_copies;
};

/// @pre `list` has at most max_dims entries.
Dims read_dims(const Json& list) {
  Dims dims;
  for (const Json& extent : list) dims[dims.count++] = extent.get<Index>();
  return dims;
}

/// With dimensions counted from 0.
Layout read_layout(std::string_view typed, const Dims& mesh, const Dims& shape) {
  const GroupLayout placed = Inside::of(parse::read_layout(typed, {mesh.at, mesh.at + mesh.count}, {}));
  if (placed.layout.grid.extents() != mesh)
    parse::refuse({"this tool cannot plan a move that has 'only at'."});
  for (const Placement& on : placed.layout.on)
    if (!dim_exists(on.dim, shape.count))
      parse::refuse({"the shape has no dimension ", on.dim, "; it has ", shape.count,
                     ", counted from 0. It is not a mesh axis."});
  return placed.fitted_to(shape).layout;
}

Json describe_sharding(const Layout& layout) {
  const char* const kinds[] = {"replicate", "shard", "partial"};
  Json placements = Json::array();
  for (int axis = 0; axis < layout.grid.axes; ++axis)
    placements.push_back(
        {{"kind", kinds[static_cast<int>(layout.on[axis].kind)]}, {"dim", layout.on[axis].dim}});
  return {{"text", to_text(layout)}, {"placements", placements}};
}

Request read_request(const Json& asked) {
  const Grid grid(read_dims(asked.at("mesh")));
  const Dims shape = read_dims(asked.at("shape"));
  const auto layout = [&](const char* side) {
    return read_layout(asked.at(side).at("text").get<std::string>(), grid.extents(), shape);
  };
  Request request{{layout("source"), layout("target"), asked.at("floats")},
                  shape,
                  asked.at("element_bytes"),
                  sw::MeshTopoInfo(grid, asked.at("devices_per_host").get<int>()),
                  asked.at("with_pairs"),
                  asked.at("with_copies")};
  check_shape(request.shape, request.element_bytes);
  request.move.check(request.shape);
  return request;
}

Json describe(const sw::Run& run) { return Json::array({run.start, run.length, run.stride, run.count}); }

/// For each rank and dimension, the runs of global indices that it holds.
Json describe_holdings(const Layout& layout, const Dims& shape) {
  Json ranks = Json::array();
  for (int rank = 0; rank < layout.grid.size; ++rank) {
    Json& dims = ranks.emplace_back(Json::array());
    for (int dim = 0; dim < shape.count; ++dim) {
      Json& runs = dims.emplace_back(Json::array());
      const Holding holding = holding_of(layout, dim, shape[dim], rank);
      for (const sw::HeldRun& held : holding.runs) runs.push_back(describe(held.global));
    }
  }
  return ranks;
}

/// How much of `rank`'s target no rank holds that differs from it only on the axes `shared`.
Index lacking(const Move& move, const Dims& shape, int rank, Axes shared) {
  Index held = 1;
  for (int dim = 0; dim < shape.count; ++dim) {
    const Holding wanted = holding_of(move.to, dim, shape[dim], rank);
    const Axes own = move.from.chain(dim).all & ~shared;
    Runs both;
    for (const IndexClass& index_class :
         IndexClassFinder(move.from, dim, wanted.span(), nullptr).find(shape[dim], -1)) {
      bool near = false;
      for (const Holder& holder : index_class.holders)
        near = near || move.grid().offset(holder.offset, own) == move.grid().offset(rank, own);
      if (!near) continue;
      for (const sw::Run& run : index_class.runs)
        for (const sw::HeldRun& other : wanted.runs) intersect(run, other.global, both);
    }
    Index along = 0;
    for (const sw::Run& run : both) along += run.size();
    held *= along;
  }
  return move.to.local_dims(shape, rank).product() - held;
}

/// What the lower bound on traffic follows from. Along a new Partial axis any of the `keepers` may take a
/// value.
Json describe_needs(const Move& move, const Dims& shape) {
  Axes reduced = 0;
  Axes kept = 0;
  Axes keepers = 0;
  for (int axis = 0; axis < move.grid().axes; ++axis) {
    const Role& from = move.from.on[axis];
    const Role& to = move.to.on[axis];
    if (reduces_terms(from, to)) reduced |= 1U << axis;
    if (keeps_terms(from, to)) kept |= 1U << axis;
    if (makes_terms(from, to) && has_one_keeper(to.op)) keepers |= 1U << axis;
  }
  const int terms = move.grid().count(reduced);
  Json lacks = Json::array();
  for (int rank = 0; rank < move.grid().size; ++rank)
    lacks.push_back(terms > 1 ? move.to.local_dims(shape, rank).product()
                              : lacking(move, shape, rank, keepers));
  return {{"lacks", lacks},
          {"terms", terms},
          {"kept", move.grid().count(kept)},
          {"keepers", move.grid().count(keepers)}};
}

Json describe(const Schedule& schedule, int rank, const Region& region) {
  Json runs = Json::array();
  const Box box = schedule.box(region);
  for (int dim = 0; dim < box.dims; ++dim) runs.push_back(describe(box.at[dim]));
  return {{"rank", rank}, {"buffer", buffer_name(region.buffer)}, {"runs", runs}};
}

/// Gathers one planner's schedules, rank by rank.
class Tally {
 public:
  explicit Tally(const Request& request) : request_(request) {}

  void add(const Schedule& schedule) {
    transfers_ += schedule.all_receives.size() + schedule.all_sources.size();
    if (transfers_ > most_transfers)
      fail<sw::LimitError>(
          {"the plan has more than ", most_transfers, " pieces. Use fewer ranks or larger blocks."});
    if (request_.with_copies && transfers_ > 2 * most_listed)
      fail<sw::LimitError>({"the plan has too many copies to list: --json takes about ", most_listed, "."});
    workspace_ = greater(workspace_, schedule.scratch_bytes);
    (void)schedule.elements_sent();  // these refuse a rank's totals if they overflow
    (void)schedule.elements_received();
    if (request_.with_pairs) pairs_.emplace_back(request_.move.grid().size);
    for (int round = 0; round < schedule.rounds(); ++round) {
      if (schedule.rank == 0) rounds_.push_back(describe_round(schedule, round));
      add_round(schedule, round, rounds_[static_cast<std::size_t>(round)]);
    }
  }

  Json finish(const List<double>& microseconds) {
    for (int round = 0; round < microseconds.size(); ++round)
      rounds_[static_cast<std::size_t>(round)]["microseconds"] = microseconds[round];
    return {{"rounds", std::move(rounds_)}, {"workspace", workspace_}, {"pairs", pairs_}};
  }

 private:
  Json describe_round(const Schedule& schedule, int round) const {
    const Native& native = schedule.all_rounds[round].native;
    const Grid& grid = request_.move.grid();
    Json axes = Json::array();
    for (int axis = 0; axis < grid.axes; ++axis) {
      bool crossed = false;
      for (const int member : schedule.members.part(native.first_member, native.member_count))
        crossed = crossed || grid.coordinate(member, axis) != grid.coordinate(schedule.rank, axis);
      if (crossed) axes.push_back(axis);
    }
    return {{"collective", to_text(native.kind)},
            {"collective_rounds", native.rounds},
            {"axes", axes},
            {"divisor", schedule.all_rounds[round].divisor},
            {"sent", Json::array()},
            {"received", Json::array()},
            {"copies", Json::array()}};
  }

  void add_round(const Schedule& schedule, int round, Json& out) {
    Index sent = 0;
    for (const Send& send : schedule.sends(round)) {
      sent += send.elements;
      if (request_.with_pairs) pairs_.back()[static_cast<std::size_t>(send.peer)] += send.elements;
    }
    Index received = 0;
    for (const Receive& receive : schedule.receives(round)) {
      for (const Source& source : schedule.sources(receive))
        if (source.peer != schedule.rank) received += receive.elements;
      if (request_.with_copies) out["copies"].push_back(describe_copy(schedule, receive));
    }
    out["sent"].push_back(sent);
    out["received"].push_back(received);
  }

  static Json describe_copy(const Schedule& schedule, const Receive& receive) {
    const char* const combines[] = {"copy", "reduce", "split", "zero", "one", "zero"};
    Json sources = Json::array();
    for (const Source& source : schedule.sources(receive))
      sources.push_back(describe(schedule, source.peer, source.from));
    return {{"to", describe(schedule, schedule.rank, receive.into)},
            {"from", sources},
            {"combine", combines[static_cast<int>(receive.combine)]},
            {"elements", receive.elements}};
  }

  const Request& request_;
  Json rounds_ = Json::array();
  std::vector<std::vector<Index>> pairs_;  // by sender, then receiver
  Index workspace_ = 0;
  Index transfers_ = 0;
};

template <class Planner>
Json describe_plan(const Request& request) {
  Tally tally(request);
  Json plan =
      tally.finish(round_costs(request.move.grid(), request.topology, request.element_bytes, [&](int rank) {
        Schedule schedule = schedule_of<Planner>(request.move, request.shape, rank);
        tally.add(schedule);
        return schedule;
      }));
  plan["planner"] = planner_name<Planner>;
  return plan;
}

Json describe_move(const Request& request) {
  const Move& move = request.move;
  Json facts;
  facts["plans"].push_back(describe_plan<sw::Direct>(request));
  facts["plans"].push_back(describe_plan<sw::Stepwise>(request));
  facts["needs"] = describe_needs(move, request.shape);
  facts["source"] = {{"text", to_text(move.from)}, {"holdings", describe_holdings(move.from, request.shape)}};
  facts["target"] = {{"text", to_text(move.to)}, {"holdings", describe_holdings(move.to, request.shape)}};
  return facts;
}

Json answer(std::span<char* const> arguments) {
  if (arguments.size() == 1) return parse::read_extents(arguments[0]);
  if (arguments.size() != 3) return describe_move(read_request(Json::parse(stdin)));
  return describe_sharding(
      read_layout(arguments[0], read_dims(Json::parse(arguments[1])), read_dims(Json::parse(arguments[2]))));
}

}  // namespace

int main(int count, char** arguments) try {
  return std::puts(answer({arguments + 1, arguments + count}).dump().c_str()) < 0;
} catch (const std::bad_alloc&) {
  return std::fputs("the plan does not fit in memory. Use fewer ranks or larger blocks.\n", stderr), 1;
} catch (const std::exception& error) {
  return std::fprintf(stderr, "%s\n", error.what()), 1;
}
