// SPDX-License-Identifier: MIT
// The direct executor on a stream. `start` enqueues the whole call, and its kernels shake hands with the
// peers'. A rank's calls take turns, since they share its inboxes and its staging area.
#pragma once

#include "shardwright/backend/peer/buffers.cuh"
#include "shardwright/backend/peer/directory.cuh"
#include "shardwright/kernels/cuda/kernels.cuh"

namespace shardwright::detail::peer {

/// A group's `calls` count only those that were skipped; the others are counted on the device, so that graphs
/// and plain calls mix.
template <class BackendType>
class Execution : Pinned {
  using Processor = cuda::Processor;

 public:
  /// @pre The group is within the node.
  Execution(BackendType backend, const Options& options)
      : backend_(std::move(backend)),
        options_(options),
        handshake_(node().handshake_for(backend_.group())),
        completion_(backend_, options, true) {
    for (int member = 0; member < handshake_.size; ++member) {
      members_ |= 1U << handshake_.members[member];
      group_digest_ = digest_of_number(handshake_.members[member], group_digest_);
    }
  }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    binding_.load(schedule);
    buffers_.load(schedule, binding_, backend_.size());
  }
  void unload() { binding_.unload(); }
  void set_timeout(Timeout limit) { options_.timeout = limit; }
  Index workspace_bytes(Index) const { return binding_.workspace_bytes(); }

  template <class A>
  void start(const Signature& signature, const Arguments& arguments, cudaStream_t stream) {
    backend_.check();
    if (arguments.version != version_ || node().regions.version != regions_version_)
      bind(signature, arguments);
    if (schedule_->local) backend_.skip_call();
    enqueue(signature, stream, [&](Processor& on) {
      if (schedule_->local) on.handshake = nullptr;
      begin(on);
      for (int phase = 0; phase < binding_.phases(); ++phase) run_phase<A>(on, phase);
      end(on);
    });
  }

  /// One launch that opens and closes, in place of the schedule. `shared` is on the heap.
  template <class Task>
  void start_task(const Signature& signature, std::byte* shared, const Task& task, cudaStream_t stream) {
    backend_.check();
    handshake_.hash = hash_of(signature, group_digest_);
    handshake_.buffers[0] = node().regions.find(shared, 0, members_);
    enqueue(signature, stream, [&](Processor& on) {
      set_closes(on, true);
      ensure(cuda::enqueue(on, task));
    });
  }

  template <class A>
  void wait() {
    completion_.wait();
  }
  template <class A>
  bool test() {
    return completion_.test();
  }
  template <class A>
  void order(cudaStream_t stream) {
    completion_.order(stream);
  }
  template <class A>
  void drop(bool unwinding) noexcept {
    completion_.drop(unwinding);
  }

 private:
  Node& node() const { return *backend_.connection()->node; }
  void ensure(cudaError_t status) const { backend_.connection()->ensure(status, "a kernel launch"); }
  static void set_closes(const Processor& on, bool closes) {
    if (on.handshake != nullptr) on.handshake->closes = closes;
  }

  void bind(const Signature& signature, const Arguments& arguments) {
    version_ = 0;
    if (const Index needed = buffers_.bind(arguments, node(), members_);
        needed > std::ssize(node().staging)) {
      backend_.skip_call();
      fail<UsageError>(
          {to_text(signature), ", rank ", backend_.rank(),
           ": peers can address only row-major buffers, aligned to 16, in the mesh's tensors or in "
           "registered memory. Copies of the others need ",
           needed, " bytes of staging, and there are ", node().staging.size(),
           ". Use peer::register_memory, or make the mesh with a larger Options::staging_bytes."});
    }
    binding_.bind(buffers_.by_rank(), exposed_buffers);
    handshake_.hash = hash_of(signature, group_digest_);
    if (buffers_.has_directory()) {
      handshake_.buffers[0] = node().regions.find(node().staging.data(), 0, members_);
    } else {
      std::ranges::copy(buffers_.handles(), handshake_.buffers);
    }
    version_ = arguments.version;
    regions_version_ = node().regions.version;
  }

  template <class Launch>
  void enqueue(const Signature& signature, cudaStream_t stream, const Launch& launch) {
    completion_.begin(signature, options_, stream);
    cuda::Handshake call = handshake_;
    call.signature = node().quote(signature, group_digest_, call.hash, quoted_at_);
    call.timeout_ns = Node::nanoseconds(options_.timeout);
    call.skips = backend_.group().calls;
    call.opens = true;
    backend_.run_kernels(stream, [&](Processor on) {
      if (call.size > 1) on.handshake = &call;
      launch(on);
      return cudaSuccess;
    });
    completion_.record(stream);
  }

  void begin(Processor& on) {
    cuda::Handshake* const call = std::exchange(on.handshake, nullptr);
    copy(on, buffers_.copies_in());
    on.handshake = call;
    if (call == nullptr) return;
    if (buffers_.own().ranges != nullptr && buffers_.own().rows == nullptr)
      ensure(cuda::shake_hands(on, false, buffers_.row_counts()));
    if (!buffers_.has_directory()) return;
    call->closes = true;
    ensure(fill_directories(on, backend_.rank(), buffers_.handles()));
    call->directory = address_of(node().staging.data());
  }

  /// Peers may be posting their next call already, so these copies read no inbox. They only see a failure.
  void end(const Processor& on) {
    if (on.handshake != nullptr) on.handshake->size = 0;
    copy(on, buffers_.copies_out());
  }

  void copy(const Processor& on, const Batch& batch) const {
    if (!batch.jobs.empty()) ensure(cuda::Kernels<AnyWidth>::run(on, batch));
  }

  template <class A>
  void run_phase(const Processor& on, int phase) {
    const List<DirectBinding::Part>& parts = binding_.parts();
    const auto [first, end] = std::ranges::equal_range(parts, phase, {}, &DirectBinding::Part::phase);
    for (const DirectBinding::Part* part = first; part != end; ++part) {
      const Round& round = schedule_->all_rounds[part->round];
      const Batch batch = binding_.batch(static_cast<int>(part - parts.begin()));
      if (batch.jobs.empty() && round.fused < 0) continue;
      const bool is_last = part->job_end == (end - 1)->job_end;
      set_closes(on, is_last);
      if constexpr (A::has_row_transfers) {
        run_rows<A>(on, round.fused);
      } else {
        A::with_kernel(round.kernel,
                       [&]<class Kernel>(Kernel) { ensure(cuda::Kernels<Kernel>::run(on, batch)); });
      }
      if (is_last) return ensure(cuda::shake_hands(on, true));
    }
    set_closes(on, true);
    ensure(cuda::shake_hands(on, true));
  }

  template <class A>
  void run_rows(const Processor& on, int transfer) const {
    const Arguments& own = buffers_.own();
    const auto aim = [&](RowFinder& side) {
      if (side.places == nullptr) return;
      side.peer_buffer = remote_side(schedule_->row_transfers[transfer]).buffer;
      side.other.pitch = own.rows->row_bytes;
    };
    run_row_transfer<A>(*schedule_, transfer, own, nullptr, [&]<class Task>(Task task) {
      aim(task.from);
      if constexpr (std::same_as<Task, MoveRows>) aim(task.to);
      ensure(cuda::enqueue(on, task));
    });
  }

  BackendType backend_;
  Options options_;
  cuda::Handshake handshake_;
  unsigned members_ = 0;
  std::uint64_t group_digest_ = 0;
  const Schedule* schedule_ = nullptr;
  DirectBinding binding_;
  CallBuffers buffers_;
  std::uint64_t version_ = 0;  // of the arguments that are bound
  std::uint64_t regions_version_ = 0;
  int quoted_at_ = 0;
  typename BackendType::Completion completion_;
};

}  // namespace shardwright::detail::peer
