// SPDX-License-Identifier: MIT
// The documented names of docs/loops.md.
#include <shardwright/halo.hpp>

namespace api {

namespace sw = shardwright;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;
using Rows = sw::Sharding<sw::Shard<0>>;

std::int64_t pairs(const Line& mesh, sw::View<const float, 2> in, sw::View<float, 2> out,
                   sw::View<int, 0> scalar) {
  sw::send(mesh, in, 1);
  sw::send(mesh, scalar, 1, {.timeout = std::chrono::seconds(1)});
  sw::recv(mesh, out, 1, {});
  sw::Sender<float, 2, Line> sender = sw::prepare_send<float>(mesh, in.shape(), 1);
  sw::Receiver<float, 2, Line> receiver = sw::prepare_recv<float>(mesh, sw::Shape<2, 3>{}, 1);
  sender(in);
  receiver(out, {});
  sender.start(out).wait();
  receiver.start(out, {}).test();
  return sender.workspace_bytes() + receiver.workspace_bytes();
}

std::int64_t shifts(const Line& mesh, sw::View<const float, 2> in, sw::View<float, 2> out) {
  sw::shift(mesh, in, out);
  sw::shift(mesh, in, out, 0, -1, {});
  sw::Shift<float, 2, Line> shift = sw::prepare_shift<float>(mesh, in.shape(), 0, 2);
  shift(in, out);
  shift.start(in, out, {}).wait();
  return shift.workspace_bytes();
}

std::int64_t halos(const Line& mesh, sw::View<sw::Half, 2> array) {
  const sw::Halo<2> halo{.before = {1, 0}, .after = {2, 0}, .periodic = {true, false}};
  sw::HaloExchange<sw::Half, 2, Line> fill = sw::prepare_halo<sw::Half, Rows>(mesh, sw::Shape{8, 8}, halo);
  sw::HaloExchange<sw::Half, 2, Line, sw::Sum> add =
      sw::prepare_halo_backward<sw::Half>(mesh, sw::Shape{8, 8}, halo, Rows());
  fill(array);
  add.start(array, {}).wait();
  return fill.padded_shape().size() + add.workspace_bytes();
}

}  // namespace api
