// SPDX-License-Identifier: MIT
// A pipeline on the 1F1B schedule: after a warm-up, each stage takes one microbatch forward and one backward.
#include <cmath>
#include <cstdio>
#include <deque>
#include <shardwright/shardwright.hpp>
#include <vector>

namespace sw = shardwright;
using Values = std::vector<double>;

constexpr int stages = 4, microbatches = 9;
constexpr std::size_t width = 2000;

Values input_of(int microbatch) {
  Values x(width);
  for (std::size_t i = 0; i < width; ++i) x[i] = std::sin(static_cast<double>(i) + 7 * microbatch);
  return x;
}

/// y = tanh(weight * x). The loss is half the square of the last stage's y, which is so its own gradient.
struct Stage {
  double weight;
  double gradient = 0;
  std::deque<Values> inputs = {};  ///< of the microbatches that have yet to come back

  Values forward(Values x) {
    inputs.push_back(x);
    for (double& value : x) value = std::tanh(weight * value);
    return x;
  }
  Values backward(Values dy) {
    for (std::size_t i = 0; i < width; ++i) {
      dy[i] *= 1 - std::pow(std::tanh(weight * inputs.front()[i]), 2);
      gradient += dy[i] * inputs.front()[i];
      dy[i] *= weight;
    }
    inputs.pop_front();
    return dy;
  }
};

Values serial_gradients() {
  std::vector<Stage> model;
  model.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) model.push_back({1.0 + stage});
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    Values values = input_of(microbatch);
    for (Stage& stage : model) values = stage.forward(values);
    for (auto stage = model.rbegin(); stage != model.rend(); ++stage) values = stage->backward(values);
  }
  Values gradients;
  for (const Stage& stage : model) gradients.push_back(stage.gradient);
  return gradients;
}

/// The way to a neighbour and back, if the stage has that neighbour.
template <class Device>
class Link {
 public:
  Link(const Device& mesh, int peer) : exists_(peer >= 0 && peer < mesh.size()) {
    if (!exists_) return;
    send_ = sw::prepare_send<double>(mesh, sw::Shape{width}, peer);
    recv_ = sw::prepare_recv<double>(mesh, sw::Shape{width}, peer);
  }

  /// Either may be null. The neighbour does the same, so both calls are started before any is waited for.
  void exchange(Values* out, Values* in) {
    typename sw::Sender<double, 1, Device>::Request sent;
    if (exists_ && out != nullptr) sent = send_.start(sw::make_view(out->data(), sw::Shape{width}));
    if (exists_ && in != nullptr) recv_(sw::make_view(in->data(), sw::Shape{width}));
    sent.wait();
  }

 private:
  bool exists_;
  sw::Sender<double, 1, Device> send_;
  sw::Receiver<double, 1, Device> recv_;
};

template <class Device>
double run_stage(const Device& mesh) {
  const int me = mesh.rank();
  Stage stage{1.0 + me};
  Link<Device> before(mesh, me - 1);
  Link<Device> after(mesh, me + 1);
  Values x(width);
  Values dy(width);
  const auto forward = [&](int microbatch) { return stage.forward(me == 0 ? input_of(microbatch) : x); };

  const int warm_up = stages - 1 - me;
  for (int microbatch = 0; microbatch < warm_up; ++microbatch) {
    before.exchange(nullptr, &x);
    Values y = forward(microbatch);
    after.exchange(&y, nullptr);
  }
  before.exchange(nullptr, &x);
  for (int microbatch = warm_up; microbatch < microbatches; ++microbatch) {
    Values y = forward(microbatch);
    after.exchange(&y, &dy);
    Values dx = stage.backward(me == stages - 1 ? y : dy);
    before.exchange(&dx, microbatch + 1 < microbatches ? &x : nullptr);
  }
  while (!stage.inputs.empty()) {
    after.exchange(nullptr, &dy);
    Values dx = stage.backward(dy);
    before.exchange(&dx, nullptr);
  }
  return stage.gradient;
}

int main() {
  Values gradients(stages);
  sw::threads::launch(sw::Mesh{stages}, [&](auto& mesh) {
    gradients[static_cast<std::size_t>(mesh.rank())] = run_stage(mesh);
  });
  const Values expected = serial_gradients();
  int right = 0;
  for (std::size_t i = 0; i < expected.size(); ++i)
    right += std::abs(gradients[i] / expected[i] - 1) < 1e-12 ? 1 : 0;
  std::printf("%d of %d stages have the serial run's gradient\n", right, stages);
  return right == stages ? 0 : 1;
}
