// SPDX-License-Identifier: MIT
// How the kernels of several ranks meet. Every block calls `enter` before its work and `leave` after it.
//
// In a call's first launch, the first block to run posts the call to each peer and adds a step to its flag
// there; every block then waits for the peers' steps and compares their calls. In a phase's last launch, the
// last block to finish adds another step and waits again. Release is cumulative, so that step publishes the
// stores of all blocks. No block waits for another of its own grid. Lane i talks to member i.
#pragma once

#include "shardwright/kernels/cuda/access.cuh"
#include "shardwright/kernels/cuda/control_block.hpp"

namespace shardwright::detail::cuda {

template <class T>
__device__ __forceinline__ T load_at(const T* place) {
  return load_global<T>(reinterpret_cast<Index>(place));
}
template <class T>
__device__ __forceinline__ void store_at(T* place, T value) {
  store_global(reinterpret_cast<Index>(place), value);
}
__device__ __forceinline__ Terms load_at(const Terms* place) {
  return {load_at(&place->hash), load_at(&place->skips), load_at(&place->sent), load_at(&place->expected)};
}
__device__ __forceinline__ void store_at(Terms* place, const Terms& terms) {
  store_at(reinterpret_cast<Vector*>(place), bits_as<Vector>(make_ulonglong2(terms.hash, terms.skips)));
  store_at(reinterpret_cast<Vector*>(place) + 1, bits_as<Vector>(make_longlong2(terms.sent, terms.expected)));
}

__device__ __forceinline__ unsigned load_volatile(const unsigned* place) {
  unsigned value;
  asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(value) : "l"(place));
  return value;
}
__device__ __forceinline__ std::uint64_t acquire(const std::uint64_t* flag) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
/// A flag's parts never carry into one another, and sums commute, so a failure and a step may come in any
/// order.
__device__ __forceinline__ void add_to(std::uint64_t* flag, std::uint64_t value) {
  asm volatile("red.release.sys.global.add.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}
__device__ __forceinline__ Index now_ns() {
  Index time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// Where this rank writes to `peer`.
__device__ __forceinline__ Inbox* inbox_at(const Handshake& call, int peer) {
  return &load_at(&call.own->peers[peer])->inboxes[call.rank];
}

/// Where `peer` sees a buffer of this rank's.
__device__ __forceinline__ Index address_for(const Handshake& call, int peer, Index buffer) {
  const Index entry = (buffer >> region_shift) * most_node_ranks + peer;
  return load_global<Index>(call.regions + entry * sizeof(Index)) +
         (buffer & ((Index{1} << region_shift) - 1));
}

/// The rank's first failure is kept, and told to the whole node and to the host. This never traps, which
/// would end every rank of the process.
__device__ __forceinline__ void give_up(const Handshake& call, unsigned code, const Terms& own,
                                        const Terms& theirs) {
  unsigned before;
  asm volatile("atom.relaxed.gpu.global.cas.b32 %0, [%1], 0, %2;"
               : "=r"(before)
               : "l"(&call.own->failure), "r"(code));
  if (before != 0) return;
  Report* const report = &call.own->report;
  store_at(&report->own, own);
  store_at(&report->theirs, theirs);
  store_at(&report->timeout_ns, call.timeout_ns);
#pragma unroll 1
  for (int word = 0; call.signature != 0 && word < Report::signature_words; ++word)
    store_at(&report->signature[word], load_global<Index>(call.signature + word * sizeof(Index)));
  const int ranks = load_at(&call.own->ranks);
#pragma unroll 1
  for (int peer = 0; peer < ranks; ++peer) add_to(&inbox_at(call, peer)->flag, code);
  HostWords* const host = load_at(&call.own->host);
  asm volatile("st.volatile.global.u32 [%0], %1;" : : "l"(&host->failure), "r"(code));
  if (load_at(&call.own->holds) != 0)
    while (load_volatile(&host->abort) <= HostWords::overdue) __nanosleep(1000);
}

/// Waits until the flag of `peer` has `steps`. Returns 0, or a FailureCode. A peer that has failed may have
/// completed a phase first, but it will not complete one that it has only opened.
__device__ __forceinline__ unsigned await_peer(const Handshake& call, int peer, std::uint64_t steps,
                                               bool opens) {
  constexpr unsigned polls_per_check = 64;
  const Index began = now_ns();
#pragma unroll 1
  for (unsigned polls = 1;; ++polls) {
    const std::uint64_t flag = acquire(&call.own->inboxes[peer].flag);
    const FailureCode theirs{static_cast<unsigned>(flag) & FailureCode::mask};
    if (flag >= steps && (theirs.bits == 0 || !opens)) return 0;
    if (theirs.bits != 0)
      return theirs.reporter() == theirs.culprit() ? FailureCode::of(theirs.kind(), call.rank, peer).bits
                                                   : theirs.bits;
    if (polls > polls_per_check) __nanosleep(100);
    if (polls % polls_per_check != 0) continue;
    if (const unsigned own = load_volatile(&call.own->failure); own != 0) return own;
    const unsigned abort = load_volatile(&load_at(&call.own->host)->abort);
    if (abort > HostWords::overdue) return abort;
    if (abort != 0 || now_ns() - began > call.timeout_ns)
      return FailureCode::of(FailureCode::timeout, call.rank, peer).bits;
  }
}

/// Whether `peer` has come, and makes the same call.
__device__ __forceinline__ bool open_with(const Handshake& call, int peer, bool posts,
                                          const RowCounts& rows) {
  const Terms own{call.hash, call.skips, rows.sent, rows.expected};
  const std::uint64_t passed = load_at(&call.own->passed[peer]);
  if (posts) {
    Inbox* const inbox = inbox_at(call, peer);
    Index addresses[posted_buffers];
#pragma unroll
    for (int i = 0; i < posted_buffers; ++i) addresses[i] = address_for(call, peer, call.buffers[i]);
    store_at(&inbox->terms, own);
#pragma unroll
    for (int i = 0; i < posted_buffers; ++i)
      store_at(&inbox->buffers[i], addresses[i] + (i == 0 ? rows.shift : 0));
    add_to(&inbox->flag, Inbox::step);
  }
  unsigned code = await_peer(call, peer, passed + Inbox::step, true);
  Terms theirs;
  if (code == 0) {
    theirs = load_at(&call.own->inboxes[peer].terms);
    if (theirs.hash != own.hash || theirs.skips != own.skips || theirs.sent != own.expected ||
        theirs.expected != own.sent)
      code = FailureCode::of(FailureCode::mismatch, call.rank, peer).bits;
  }
  if (code != 0) give_up(call, code, own, theirs);
  return code == 0;
}

/// The member that this thread talks to, or -1.
__device__ __forceinline__ int own_peer(const Handshake& call) {
  const int member = static_cast<int>(threadIdx.x) < call.size ? call.members[threadIdx.x] : call.rank;
  return member == call.rank ? -1 : member;
}

/// Whether the block may do its work. It then has its `peer_addresses`. `rows` are by member.
__device__ __forceinline__ bool enter(const Handshake& call, const RowCounts* rows = nullptr) {
  if (call.own == nullptr) return true;
  __shared__ bool goes_on;
  if (threadIdx.x < most_node_ranks) {
    const int peer = own_peer(call);
    bool is_well = load_volatile(&call.own->failure) == 0;
    if (call.opens) {
      unsigned ticket = 0;  // it wraps to 0 after the last block
      if (threadIdx.x == 0 && gridDim.x > 1)
        asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(ticket)
                     : "l"(&call.own->entered), "r"(gridDim.x - 1));
      const bool posts = __shfl_sync(~0U, ticket, 0) == 0;
      if (peer >= 0 && is_well)
        is_well = open_with(call, peer, posts, rows == nullptr ? RowCounts() : rows[threadIdx.x]);
    }
    is_well = __all_sync(~0U, is_well) != 0;
#pragma unroll
    for (int i = 0; i < posted_buffers; ++i)
      peer_addresses().posted[threadIdx.x * posted_buffers + i] =
          is_well && peer >= 0 ? load_at(&call.own->inboxes[peer].buffers[i]) : 0;
    if (threadIdx.x == 0) {
      peer_addresses().directory = call.directory;
      goes_on = is_well;
    }
  }
  __syncthreads();
  return goes_on;
}

/// When a launch that closes has ended, no peer touches the rank's buffers in that phase.
__device__ __forceinline__ void leave(const Handshake& call) {
  if (!call.opens && !call.closes) return;
  __syncthreads();
  if (threadIdx.x >= most_node_ranks) return;
  if (gridDim.x > 1) {
    unsigned ticket = 0;
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(ticket)
                   : "l"(&call.own->finished), "r"(gridDim.x - 1)
                   : "memory");
    if (__shfl_sync(~0U, ticket, 0) != gridDim.x - 1) return;
    __syncwarp();
  }
  const int peer = own_peer(call);
  if (peer < 0 || load_volatile(&call.own->failure) != 0) return;
  const std::uint64_t steps = load_at(&call.own->passed[peer]) + (call.opens + call.closes) * Inbox::step;
  store_at(&call.own->passed[peer], steps);
  if (!call.closes) return;
  add_to(&inbox_at(call, peer)->flag, Inbox::step);
  if (const unsigned code = await_peer(call, peer, steps, false); code != 0)
    give_up(call, code, {call.hash, call.skips}, {});
}

/// An address of a job's, which may be in a peer's buffer.
__device__ __forceinline__ Index resolve(Index address) {
  if (address < peer_bit) return address;
  const auto entry = static_cast<unsigned>((address - peer_bit) >> peer_offset_bits);
  const Index directory = peer_addresses().directory;
  return (directory == 0 ? peer_addresses().posted[entry]
                         : load_global<Index>(directory + entry * sizeof(Index))) +
         (address & ((Index{1} << peer_offset_bits) - 1));
}

}  // namespace shardwright::detail::cuda
