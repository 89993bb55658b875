// SPDX-License-Identifier: MIT
// Token dropping on two threads, each with a batch of its own: `drop_bench WORKLOAD...`. drop_workloads.py
// has the same sizes.
#include <random>
#include <shardwright/token_drop.hpp>

#include "measure.hpp"
#include "thread_team.hpp"

namespace {

namespace sw = shardwright;
using namespace bench;
using Device = sw::threads::DeviceMesh<sw::Mesh<2>>;
using Indices = std::vector<std::int32_t>;

constexpr long layers = 24, batch = 16, length = 2048, kept = 512, channels = 1024, mask_batch = 2;

/// Exact in a float, and different for neighbours along every dimension.
float value_at(long position) { return static_cast<float>(position % 65521); }

void fill(const Buffer& buffer) {
  for (std::size_t i = 0; i < buffer.bytes() / sizeof(float); ++i)
    buffer.data()[i] = value_at(static_cast<long>(i));
}

class Rank {
 public:
  Rank(const Device& mesh, Meeting& meeting) : mesh_(mesh), team_(meeting, mesh.rank(), mesh.size()) {
    sw::sample_kept_tokens(mesh_, {.first_row = mesh.rank() * batch}, length, indices_);
  }

  void sample() {
    const Indices before = memory_;
    sw::TokenDraw draw{.first_row = mesh_.rank() * batch};
    const auto run = [&] {
      ++draw.step;
      sw::sample_kept_tokens(mesh_, draw, length, indices_);
    };
    time("drop/sample", run, [&] {
      for (long row = 0; row < layers * batch; ++row) {
        const std::int32_t* first = indices_.data() + row * kept;
        if (first[0] < 0 || first[kept - 1] >= length ||
            std::adjacent_find(first, first + kept, std::greater_equal()) != first + kept)
          return false;
      }
      return memory_ != before;
    });
  }

  /// The peers sort into other memory, so copying the input is on the clock.
  void sort() {
    const Indices sorted = memory_;
    Indices shuffled = memory_;
    std::mt19937 random(1);
    for (auto row = shuffled.begin(); row != shuffled.end(); row += kept)
      std::shuffle(row, row + kept, random);
    const auto run = [&] {
      std::ranges::copy(shuffled, memory_.begin());
      sw::token_sort(mesh_, length, indices_);
    };
    time("drop/sort", run, [&] { return memory_ == sorted; });
  }

  void move(bool gathers) {
    const Buffer all(batch * length * channels);
    const Buffer part(batch * kept * channels);
    fill(gathers ? all : part);
    const auto tokens = sw::make_view(all.data(), sw::Shape{batch, length, channels});
    const auto chosen = sw::make_view(part.data(), sw::Shape{batch, kept, channels});
    const auto indices = indices_.select(0, 0);
    const auto is_right = [&] {
      for (long row = 0; row < batch; ++row)
        for (long i = 0; i < kept; ++i)
          if (!std::equal(&chosen(row, i, 0), &chosen(row, i, 0) + channels,
                          &tokens(row, indices(row, i), 0)))
            return false;
      return true;
    };
    if (gathers)
      return time("drop/gather", [&] { sw::gather_kept_tokens(mesh_, tokens, indices, chosen); }, is_right);
    time("drop/scatter", [&] { sw::scatter_kept_tokens(mesh_, chosen, indices, tokens); }, is_right);
  }

  void mask() {
    const Buffer whole(mask_batch * length * length);
    const Buffer part(layers * mask_batch * kept * kept);
    fill(whole);
    const auto mask = sw::make_view(whole.data(), sw::Shape{mask_batch, 1, length, length});
    const auto out = sw::make_view(part.data(), sw::Shape{layers, mask_batch, 1, kept, kept});
    const auto indices = indices_.slice(1, 0, mask_batch);
    const auto is_right = [&] {
      for (long layer = 0; layer < layers; ++layer)
        for (long row = 0; row < mask_batch; ++row)
          for (long i = 0; i < kept * kept; ++i)
            if (out(layer, row, 0, i / kept, i % kept) !=
                mask(row, 0, indices(layer, row, i / kept), indices(layer, row, i % kept)))
              return false;
      return true;
    };
    time("drop/mask", [&] { sw::gather_kept_mask(mesh_, mask, indices, out); }, is_right);
  }

 private:
  /// Calls follow one another with nothing rewritten between them, as those of the Python peers do.
  void time(const char* workload, const std::function<void()>& run, const std::function<bool()>& is_right) {
    const Buffer nothing(0);
    measure(team_, workload, {{"threads", "", &nothing, &nothing, run, is_right}});
  }

  Device mesh_;
  ThreadTeam team_;
  Indices memory_ = Indices(layers * batch * kept);
  sw::View<std::int32_t, 3> indices_ = sw::make_view(memory_.data(), sw::Shape{layers, batch, kept});
};

void run(const std::string& name) {
  Meeting meeting;
  sw::threads::launch(sw::Mesh<2>{}, [&](const Device& mesh) {
    Rank rank(mesh, meeting);
    if (name == "drop/sample") return rank.sample();
    if (name == "drop/sort") return rank.sort();
    if (name == "drop/gather" || name == "drop/scatter") return rank.move(name == "drop/gather");
    if (name == "drop/mask") return rank.mask();
    throw std::invalid_argument("no such workload: " + name);
  });
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) run(argv[i]);
}
