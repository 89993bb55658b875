// SPDX-License-Identifier: MIT
// The library's own MPI communicator, and every message on it. Nothing here waits or raises.
//
// A communicator that is freed while messages are on their way hands them to whichever later one gets its
// number. So each rank ends with a close message to every other, which says why it stops and how many
// messages it has sent; a channel is freed once it has all of those, and has received that many.
#pragma once

// The C++ bindings are gone from the standard, and would need a library of their own.
#if !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX 1
#endif
#if !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <deque>
#include <list>

#include "shardwright/backend/processes/channel.hpp"
#include "shardwright/core/list.hpp"
#include "shardwright/kernels/host/memory.hpp"

namespace shardwright::detail::mpi {

using Owners = std::list<std::shared_ptr<void>>;

/// A processes::Channel.
class Channel : Pinned {
 public:
  struct Transfer {
    MPI_Request request = MPI_REQUEST_NULL;
    const std::byte* data = nullptr;
    Index bytes = 0;
    int peer = 0;
    bool incoming = false;
    bool borrows = false;  ///< its memory is not the channel's
  };

  static constexpr int largest_tag = 32767;  ///< that every MPI has

  const Timeout timeout;   ///< for waits that belong to no call
  bool is_orphan = false;  ///< its meshes are gone

  /// Begins to duplicate `borrowed`.
  Channel(MPI_Comm borrowed, Timeout deadline) : timeout(deadline) {
    int size = 0;
    MPI_Comm_rank(borrowed, &rank_);
    MPI_Comm_size(borrowed, &size);
    peers_.grow_to(size);
    succeeds(MPI_Comm_idup(borrowed, &communicator_, &opening_), "MPI_Comm_idup");
  }

  int rank() const { return rank_; }
  int size() const { return peers_.size(); }
  /// The first error of MPI's, or the first failure that a peer told of.
  const std::optional<Cause>& trouble() const { return trouble_; }
  bool is_finalized() const { return finalized_; }
  bool has_failed() const { return failed_; }

  /// The program may call MPI at any time, so no lower level will do.
  const char* obstacle_to_threads() const {
    int level = MPI_THREAD_SINGLE;
    if (!finalized_) MPI_Query_thread(&level);
    return finalized_ || level == MPI_THREAD_MULTIPLE
               ? nullptr
               : "it needs MPI_THREAD_MULTIPLE, which this process lacks. Ask MPI_Init_thread for that "
                 "level, in place of MPI_Init.";
  }

  bool try_to_open() {
    int done = 0;
    if (open_ || trouble_ || !succeeds(MPI_Test(&opening_, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup") ||
        done == 0)
      return open_;
    open_ = true;
    return succeeds(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  // Both last as long as the channel, and so as long as MPI may use them.
  Transfer& add_transfer(int peer, bool incoming, bool borrows = false) {
    return transfers_.emplace_back(Transfer{MPI_REQUEST_NULL, nullptr, 0, peer, incoming, borrows});
  }
  std::byte* add_buffer(Index bytes) { return buffers_.push_back({bytes, 1, false}).data(); }

  /// @pre `transfer` is done, and `bytes` is below 2^31.
  void begin(Transfer& transfer, std::byte* data, Index bytes, int tag) {
    transfer.data = data;
    transfer.bytes = bytes;
    const auto count = static_cast<int>(bytes);
    MPI_Request* const request = &transfer.request;
    if (transfer.incoming)
      succeeds(MPI_Irecv(data, count, MPI_BYTE, transfer.peer, tag, communicator_, request), "MPI_Irecv");
    else if (succeeds(MPI_Isend(data, count, MPI_BYTE, transfer.peer, tag, communicator_, request),
                      "MPI_Isend"))
      ++peers_[transfer.peer].sent;
  }

  /// Among all ranks. @pre `transfer` is done, and is not `incoming`.
  void begin_broadcast(Transfer& transfer, std::byte* data, Index bytes, int root) {
    ++broadcasts_;
    succeeds(MPI_Ibcast(data, static_cast<int>(bytes), MPI_BYTE, root, communicator_, &transfer.request),
             "MPI_Ibcast");
  }

  /// After an error of MPI's nothing is done, so the caller waits, and finds the trouble.
  bool is_done(Transfer& transfer) { return has_ended(transfer) && !broken_; }

  /// Takes in the close messages that have come.
  void listen() { take_in(close_message_tag); }
  /// Whether `rank` has stopped, and all that it sent has been received.
  bool has_left(int rank) { return peers_[rank].received >= peers_[rank].close_message.sent; }
  bool has_thrown(int rank) { return peers_[rank].close_message.threw; }
  static bool has_died(int) { return false; }  ///< MPI does not tell

  /// Sends the close message, once, and takes back the receives that nothing has matched yet.
  void stop(const Cause* cause, bool threw = false) {
    failed_ = failed_ || cause != nullptr;
    if (!open_ || std::exchange(stopped_, true)) return;
    for (Transfer& transfer : transfers_)
      if (transfer.incoming && transfer.request != MPI_REQUEST_NULL &&
          &transfer != peers_[transfer.peer].closing)
        MPI_Cancel(&transfer.request);
    const std::string words = cause != nullptr ? cause->words.substr(0, longest_words) : "";
    const auto bytes = static_cast<Index>(sizeof(CloseMessage) + words.size());
    std::byte* message = add_buffer(bytes * size());
    for (int rank = 0; rank < size(); ++rank, message += bytes) {
      if (rank == rank_) continue;
      CloseMessage header{peers_[rank].sent + 1, broadcasts_, threw};
      if (cause != nullptr) header = {header.sent, broadcasts_, threw, true, cause->kind, cause->code};
      std::memcpy(message, &header, sizeof(header));
      words.copy(reinterpret_cast<char*>(message) + sizeof(header), words.size());
      begin(add_transfer(rank, false), message, bytes, close_message_tag);
    }
  }

  /// After `stop`: receives whatever has come, so that its senders get their memory back. True once the
  /// channel is freed.
  bool drain() {
    if (freed_ || finalized_ || !try_to_open()) return freed_ || (broken_ && !open_);
    stop(nullptr);  // if it has only now opened
    take_in(MPI_ANY_TAG);
    bool over = true;
    for (Transfer& transfer : transfers_) over = has_ended(transfer) && over;
    for (int rank = 0; rank < size(); ++rank)
      if (rank != rank_)
        over = over && has_left(rank) && peers_[rank].close_message.broadcasts == broadcasts_;
    if (over) MPI_Comm_free(&communicator_);
    return freed_ = over;
  }

  bool holds(const std::byte* data, Index bytes) const { return holder_of(data, bytes) != nullptr; }
  std::string held_text() const {
    const Transfer* held = holder_of(nullptr, INT64_MAX);
    if (held == nullptr) return {};
    char address[32];
    std::snprintf(address, sizeof(address), "%p", static_cast<const void*>(held->data));
    return text(
        {" MPI cannot cancel rank ", rank_, "'s ", held->incoming ? "receive from" : "send to", " rank ",
         held->peer, ", and still holds ", held->bytes, " bytes at ", address,
         ". Keep the buffers that you gave this call until MPI_Finalize; the library keeps its own."});
  }

  /// Keeps the owner of memory that it `holds` until MPI is finalized.
  void keep(std::shared_ptr<void> owner) { kept_.push_back(std::move(owner)); }

  /// From here on it makes no call of MPI's. Hands what it kept to `freed`, if MPI has let go of it by now.
  void finalize(Owners& freed) {
    finalized_ = stopped_ = true;
    trouble_ = {Failure::usage,
                "this mesh cannot be used after MPI_Finalize. Its tensors can still be read."};
    if (!holds(nullptr, INT64_MAX)) freed.splice(freed.end(), kept_);
  }

 private:
  static constexpr int close_message_tag = processes::first_tag - 1;
  /// Short enough that an MPI with its usual settings delivers it with no further help from its sender.
  static constexpr std::size_t longest_words = 3000;

  /// The cause's words follow it.
  struct CloseMessage {
    Index sent = 0;  ///< to this peer, itself included
    Index broadcasts = 0;
    bool threw = false;
    bool failed = false;
    Failure kind = Failure::peer;
    int code = 0;
  };

  struct Peer {
    Index sent = 0;
    Index received = 0;
    CloseMessage close_message{INT64_MAX};
    Transfer* closing = nullptr;  ///< while that message is coming in
  };

  /// A transfer that MPI has not let go of, in borrowed memory that overlaps the given.
  const Transfer* holder_of(const std::byte* data, Index bytes) const {
    for (const Transfer& transfer : transfers_) {
      const Index offset = address_of(transfer.data) - address_of(data);
      if (transfer.borrows && transfer.request != MPI_REQUEST_NULL && offset < bytes &&
          -offset < transfer.bytes)
        return &transfer;
    }
    return nullptr;
  }

  bool succeeds(int code, const char* call) {
    if (code == MPI_SUCCESS) return true;
    char words[MPI_MAX_ERROR_STRING + 1] = {};
    int length = 0;
    MPI_Error_string(code, words, &length);
    broken_ = true;
    if (!trouble_) trouble_ = {Failure::engine, text({"rank ", rank_, ": ", call, " failed: ", words}), code};
    return false;
  }

  bool has_ended(Transfer& transfer) {
    if (transfer.request == MPI_REQUEST_NULL) return true;
    int done = 0;
    MPI_Status status;
    if (!succeeds(MPI_Test(&transfer.request, &done, &status), transfer.incoming ? "a receive" : "a send") ||
        done == 0)
      return false;
    int cancelled = 0;
    if (stopped_) MPI_Test_cancelled(&status, &cancelled);
    if (transfer.incoming && cancelled == 0) ++peers_[transfer.peer].received;
    return true;
  }

  void take_in(int tag) {
    int found = 0;
    MPI_Status status;
    while (open_ && succeeds(MPI_Iprobe(MPI_ANY_SOURCE, tag, communicator_, &found, &status), "MPI_Iprobe") &&
           found != 0) {
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      Transfer& transfer = add_transfer(status.MPI_SOURCE, true);
      begin(transfer, add_buffer(bytes), bytes, status.MPI_TAG);
      if (transfer.request == MPI_REQUEST_NULL) return;  // MPI refused it, and would only find it again
      if (status.MPI_TAG == close_message_tag) peers_[status.MPI_SOURCE].closing = &transfer;
    }
    for (Peer& from : peers_)
      if (from.closing != nullptr && has_ended(*from.closing)) read_close_message(from);
  }

  void read_close_message(Peer& from) {
    const Transfer& transfer = *std::exchange(from.closing, nullptr);
    const auto* const message = reinterpret_cast<const char*>(transfer.data);
    CloseMessage& header = from.close_message;
    std::memcpy(&header, message, sizeof(header));
    if (header.failed && !trouble_)
      trouble_ = {header.kind, {message + sizeof(header), message + transfer.bytes}, header.code};
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  MPI_Request opening_ = MPI_REQUEST_NULL;
  int rank_ = 0;
  Index broadcasts_ = 0;
  List<Peer> peers_;
  std::deque<Transfer> transfers_;
  List<host::Memory> buffers_;
  Owners kept_;
  std::optional<Cause> trouble_;
  bool open_ = false;
  bool broken_ = false;  // MPI has returned an error
  bool failed_ = false;
  bool stopped_ = false;
  bool freed_ = false;
  bool finalized_ = false;
};

}  // namespace shardwright::detail::mpi
