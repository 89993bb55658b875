// SPDX-License-Identifier: MIT
// How the ranks of one host find one another by a name: they tell rank 0 where their segments are, over a
// Unix socket. Its address is abstract, so it is no file and ends with the process.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <list>
#include <system_error>
#include <vector>

#include "shardwright/backend/processes/channel.hpp"
#include "shardwright/backend/processes/segment.hpp"
#include "shardwright/core/list.hpp"

namespace shardwright::detail::processes {

/// With the reason that errno has.
[[noreturn]] inline void fail_in_system(const char* call) {
  const int code = errno;
  raise(BackendError(text({"processes: ", call, " failed: ", std::generic_category().message(code)}), code));
}

/// It keeps messages whole, and never blocks.
class Socket : Pinned {
 public:
  static constexpr int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  const int file;

  explicit Socket(int opened = ::socket(AF_UNIX, SOCK_SEQPACKET | flags, 0)) : file(opened) {
    if (file < 0) fail_in_system("socket");
  }
  ~Socket() { ::close(file); }

  bool is_to_own_user() const {
    ucred peer{};
    socklen_t bytes = sizeof(peer);
    return ::getsockopt(file, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.uid == ::geteuid();
  }

  /// A peer that has gone shows in `receive`.
  void send(const void* data, std::size_t bytes) const { ::send(file, data, bytes, MSG_NOSIGNAL); }

  /// The length of the next message, 0 if the peer has gone, or -1 if there is none yet. A peer that went
  /// without reading gives ECONNRESET once, ahead of its last message.
  Index receive(void* data, std::size_t bytes) const {
    const Index length = ::recv(file, data, bytes, 0);
    // Linux looks for a message and then for the end, and the peer may send and close between the two.
    return length != 0 ? length : ::recv(file, data, bytes, 0);
  }
};

/// One rank's part in an all-gather of SegmentNames.
class Meeting {
 public:
  /// It asks `is_interrupted` while it waits.
  Meeting(const std::string& name, int rank, int ranks, const SegmentName& own, Timeout timeout,
          bool (*is_interrupted)() = nullptr)
      : call_(text({"processes::make_mesh, rank ", rank, " of ", ranks, " in \"", name, "\": "})),
        own_{rank, ranks, own},
        timeout_(timeout),
        is_interrupted_(is_interrupted) {
    const std::string path = text(
        {"shardwright.", ::geteuid(), ".", digest_of_number(static_cast<Index>(own.host), digest_of(name))});
    path.copy(address_.sun_path + 1, path.size());
    names_.grow_to(ranks);
    names_[rank] = own;
  }

  List<SegmentName> gather() {
    if (own_.ranks > 1) own_.rank == 0 ? serve() : ask();
    return names_;
  }

 private:
  static constexpr const char* conditions =
      " All ranks must give the same name, and have one user, host and container.";

  struct Request {
    int rank;
    int ranks;
    SegmentName name;
  };

  struct Client {
    explicit Client(int file) : socket(file) {}
    Socket socket;
    int rank = -1;
  };

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }
  std::size_t names_bytes() const { return names_.all().size_bytes(); }

  bool comes_true(const auto& done) const {
    return poll_for(timeout_, [&] {
      if (is_interrupted_ != nullptr && is_interrupted_()) fail<PeerError>({call_, "it was interrupted."});
      return done();
    });
  }

  /// Rank 0 replies with the names, or else with a SharedCause, which no number of names is as long as.
  static_assert(sizeof(SharedCause) % sizeof(SegmentName) != 0);

  void ask() {
    const Socket root;
    const auto is_connected = [&] { return ::connect(root.file, address(), sizeof(address_)) == 0; };
    if (!comes_true(is_connected))
      raise(TimeoutError(timeout_text(call_ + "rank 0 has not come", timeout_) + conditions +
                         " Or rank 0 has already failed."));
    if (!root.is_to_own_user()) fail<UsageError>({call_, "another user's process has taken this name."});
    root.send(&own_, sizeof(own_));

    std::vector<std::byte> reply(names_bytes() + sizeof(SharedCause));
    Index bytes = -1;
    const auto has_reply = [&] { return (bytes = root.receive(reply.data(), reply.size())) >= 0; };
    // Rank 0 knows who is missing, so it gets the time to say so.
    if (!comes_true(has_reply) && !poll_for(grace(timeout_), has_reply))
      raise(TimeoutError(timeout_text(call_ + "rank 0 has not answered", timeout_)));
    if (bytes == sizeof(SharedCause)) reinterpret_cast<const SharedCause*>(reply.data())->read().raise();
    if (bytes != static_cast<Index>(names_bytes()))
      fail<PeerError>({call_, "rank 0 has ended, or has begun without this process."});
    std::memcpy(names_.begin(), reply.data(), names_bytes());
  }

  void serve() {
    std::list<Client> clients;
    admit(clients);  // and stop listening, before any rank can begin its next meeting
    SharedCause told{};
    if (cause_) told.write(*cause_);
    for (const Client& client : clients)
      cause_ ? client.socket.send(&told, sizeof(told)) : client.socket.send(names_.begin(), names_bytes());
    if (cause_) cause_->raise();
  }

  void admit(std::list<Client>& clients) {
    const Socket listener;
    if (::bind(listener.file, address(), sizeof(address_)) != 0) {
      if (errno != EADDRINUSE) fail_in_system("bind");
      fail<UsageError>({call_, "another process is rank 0 under this name. Give each job its own."});
    }
    if (::listen(listener.file, own_.ranks) != 0) fail_in_system("listen");
    const auto accept_all = [&] {
      for (int file = 0; (file = ::accept4(listener.file, nullptr, nullptr, Socket::flags)) >= 0;)
        if (!clients.emplace_back(file).socket.is_to_own_user()) clients.pop_back();
      if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) fail_in_system("accept");
      return std::ssize(clients) >= own_.ranks - 1;
    };
    const auto is_over = [&] {
      accept_all();
      clients.remove_if([&](Client& client) { return !cause_ && !hear(client); });
      return cause_ || absent() < 0;
    };
    if (!comes_true(is_over)) {
      cause_ = {Failure::timeout,
                timeout_text(text({call_, "rank ", absent(), " has not come"}), timeout_) + conditions};
    } else if (cause_) {
      poll_for(grace(timeout_), accept_all);  // so that ranks that are a little late learn the cause
    }
  }

  /// False if the client has gone.
  bool hear(Client& client) {
    Request request{};
    const Index bytes = client.socket.receive(&request, sizeof(request));
    if (bytes < 0) return true;
    if (bytes != sizeof(request)) {
      if (client.rank >= 0)
        cause_ = {Failure::peer,
                  text({call_, "rank ", client.rank, " has ended or given up, before all ranks had come."})};
      return false;
    }
    if (request.ranks != own_.ranks || request.rank < 0 || request.rank >= own_.ranks) {
      cause_ = {Failure::mismatch,
                text({call_, "rank ", request.rank, " counts ", request.ranks, " ranks."})};
    } else if (names_[request.rank].bytes > 0) {
      cause_ = {Failure::usage, text({call_, "two processes are rank ", request.rank,
                                      ". If they belong to two jobs, give each its own name."})};
    } else {
      names_[client.rank = request.rank] = request.name;
    }
    return true;
  }

  /// The first rank that has not come, or -1.
  int absent() const {
    for (int rank = 0; rank < own_.ranks; ++rank)
      if (names_[rank].bytes == 0) return rank;
    return -1;
  }

  std::string call_;
  Request own_;
  Timeout timeout_;
  bool (*is_interrupted_)();
  sockaddr_un address_{AF_UNIX, {}};
  List<SegmentName> names_;
  std::optional<Cause> cause_;
};

}  // namespace shardwright::detail::processes
