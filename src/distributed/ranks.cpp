#include "distributed/ranks.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <random>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "backends/cpu/arena.h"
#include "distributed/outbox.h"
#include "graph/hasher.h"
#include "log/first_line.h"

namespace polytrace::distributed {
namespace {

using Group = c10d::ProcessGroup;
using Tensors = std::vector<at::Tensor>;
using Outboxes = std::vector<std::unique_ptr<Outbox>>;

// These keep the messages apart from the user's own on the same group.
constexpr int kWordTag = 0x706f6c79;
constexpr int kPieceTag = kWordTag + 1;

// What lasts from one exchange on a group to the next.
struct Link {
  explicit Link(const c10::intrusive_ptr<Group>& group) : group(group) {}

  c10::weak_intrusive_ptr<Group> group;
  // Held for an exchange. Two threads would pair up with the other ranks' in any order.
  std::mutex mutex;
  std::atomic<bool> was_contended = false;
  // After a failure nobody knows which message is next, and a later call could pair with an earlier
  // one of another rank.
  std::string failure;
  bool has_met = false;
  // By rank. Empty unless every rank has them all.
  Outboxes outboxes;
  uint64_t pieces_posted = 0;
};

Link& link_of(const c10::intrusive_ptr<Group>& group) {
  static std::mutex mutex;
  static auto* const links = new std::list<Link>();
  const std::scoped_lock lock(mutex);
  links->remove_if([](const Link& link) { return link.group.expired(); });
  for (Link& link : *links) {
    if (link.group._unsafe_get_target() == group.get()) return link;
  }
  return links->emplace_back(group);
}

std::chrono::milliseconds timeout_of(Group& group) {
  return group.getBackend(at::kCPU)->getBackendOptions()->timeout;
}

// Messages to and from every other rank. Gloo's own all-gather goes through a worker thread and a
// fresh buffer of the whole size, and takes over twice as long.
class Messages {
 public:
  Messages(Group& group, int tag) : group_(group), tag_(tag) {}

  void send(const at::Tensor& tensor) {
    for (int rank = 0; rank < group_.getSize(); ++rank) {
      Tensors message{tensor};
      if (rank != group_.getRank()) works_.push_back(group_.send(message, rank, tag_));
    }
  }
  void receive(const Tensors& by_rank) {
    for (int rank = 0; rank < group_.getSize(); ++rank) {
      Tensors message{by_rank[rank]};
      if (rank != group_.getRank()) works_.push_back(group_.recv(message, rank, tag_));
    }
  }
  void wait() {
    // Left to themselves, sends and receives miss a timeout that was set after the group was made.
    for (const auto& work : std::exchange(works_, {})) work->wait(timeout_of(group_));
  }

 private:
  Group& group_;
  int tag_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

// Every rank's word.
std::vector<uint64_t> swap_words(Group& group, uint64_t own) {
  const at::Tensor words = at::empty({group.getSize(), 1}, at::device(at::kCPU).dtype(at::kLong));
  auto* const first = static_cast<uint64_t*>(words.mutable_data_ptr());
  first[group.getRank()] = own;
  const Tensors by_rank = words.unbind();
  Messages messages(group, kWordTag);
  messages.receive(by_rank);
  messages.send(by_rank[group.getRank()]);
  messages.wait();
  return {first, first + group.getSize()};
}

Outboxes connect_outboxes(Group& group) {
  std::random_device entropy;
  const uint64_t id = std::uniform_int_distribution<uint64_t>()(entropy);
  // A rank may be killed while it waits for a late one, so no file has a name until all are here.
  const std::vector<uint64_t> ids = swap_words(group, id);
  const auto remove_name = c10::make_scope_exit([&] { Outbox::remove_name(id); });
  Outboxes outboxes(group.getSize());
  outboxes[group.getRank()] = Outbox::create(id);
  swap_words(group, 0);
  for (int rank = 0; rank < group.getSize(); ++rank) {
    if (rank != group.getRank()) outboxes[rank] = Outbox::open(ids[rank]);
  }
  const auto is_missing = [](const auto& outbox) { return outbox == nullptr; };
  const auto missing = swap_words(group, std::ranges::count_if(outboxes, is_missing));
  if (std::ranges::max(missing) > 0) outboxes.clear();
  return outboxes;
}

// Where a rank is in its call. Gloo would take a short message for a whole one, and abort the
// process on a long one.
class Step {
 public:
  Step(const Seat& seat, const at::Tensor& share, at::IntArrayRef sizes)
      : share_(c10::str(share.scalar_type(), sizes)),
        label_(graph::hash_bytes(c10::str(seat.layer, share_, share.sizes()))) {}

  uint64_t label() const { return label_; }
  void check(int rank, uint64_t label) const {
    if (label == label_) return;
    throw std::runtime_error(c10::str("rank ", rank, " is not at this layer with a share of ",
                                      share_,
                                      ". Every rank must make the same calls in the same order"));
  }

 private:
  std::string share_;
  uint64_t label_;
};

// On busy cores each of Gloo's messages costs a millisecond or two, and each byte is copied twice.
void through_outboxes(Group& group, Link& link, const Step& step, const Tensors& pieces,
                      Receive receive) {
  const auto timeout = timeout_of(group);
  int64_t first_row = 0;
  for (const at::Tensor& piece : pieces) {
    const uint64_t number = link.pieces_posted++;
    Tensors by_rank;
    for (const auto& outbox : link.outboxes) {
      by_rank.push_back(at::from_blob(outbox->slot(number), piece.sizes(), piece.options()));
    }
    by_rank[group.getRank()].copy_(piece);
    link.outboxes[group.getRank()]->post(number, step.label());
    for (int rank = 0; rank < group.getSize(); ++rank) {
      step.check(rank, link.outboxes[rank]->await(number, timeout));
    }
    receive(std::exchange(first_row, first_row + piece.size(0)), by_rank);
  }
}

// Sends are posted before any rank is ready for them, which leaves the writing to Gloo's thread.
// That thread would spin for as long as this one wrote.
void through_gloo(Group& group, const Step& step, const Tensors& pieces, Receive receive) {
  Messages outgoing(group, kPieceTag);
  for (const at::Tensor& piece : pieces) {
    if (piece.numel() > 0) outgoing.send(piece);
  }
  const std::vector<uint64_t> labels = swap_words(group, step.label());
  for (int rank = 0; rank < group.getSize(); ++rank) step.check(rank, labels[rank]);
  if (pieces[0].numel() == 0) return;

  const auto floats = static_cast<int64_t>(group.getSize() * pieces[0].nbytes() / sizeof(float));
  const at::Storage inboxes = cpu::arena_empty({floats + 1}, {1}).storage();
  int64_t first_row = 0;
  for (const at::Tensor& piece : pieces) {
    Tensors by_rank = at::empty({0}, piece.options())
                          .set_(inboxes, 0, {group.getSize(), piece.size(0), piece.size(1)})
                          .unbind();
    by_rank[group.getRank()] = piece;
    Messages incoming(group, kPieceTag);
    incoming.receive(by_rank);
    incoming.wait();
    receive(std::exchange(first_row, first_row + piece.size(0)), by_rank);
  }
  outgoing.wait();
}

void exchange_on_cpu(Group& group, Link& link, const Step& step, const at::Tensor& share,
                     Receive receive) {
  if (!std::exchange(link.has_met, true)) link.outboxes = connect_outboxes(group);
  const int64_t rows = kPieceBytes / std::max<int64_t>(1, share.size(1) * share.element_size());
  const Tensors pieces = share.split(std::max<int64_t>(rows, 1));
  if (link.outboxes.empty() || rows == 0) return through_gloo(group, step, pieces, receive);
  through_outboxes(group, link, step, pieces, receive);
}

// Without the check of each step, which would make the host wait for the device at every layer.
void exchange_on_device(Group& group, at::Tensor share, Receive receive) {
  std::vector<Tensors> all{
      at::empty({group.getSize(), share.size(0), share.size(1)}, share.options()).unbind()};
  Tensors own{std::move(share)};
  group.allgather(all, own)->wait();
  receive(0, all[0]);
}

}  // namespace

void exchange(const Seat& seat, const at::Tensor& share, at::IntArrayRef sizes, Receive receive) {
  const c10::intrusive_ptr<Group> group = c10d::resolve_process_group(seat.group);
  if (group->getRank() != seat.rank || group->getSize() != seat.ranks) {
    throw std::runtime_error(c10::str("the model was sharded for rank ", seat.rank, " of ",
                                      seat.ranks, ", and this is rank ", group->getRank(), " of ",
                                      group->getSize()));
  }
  Link& link = link_of(group);
  const std::unique_lock lock(link.mutex, std::try_to_lock);
  if (!lock) link.was_contended = true;
  if (link.was_contended) {
    if (lock) link.outboxes.clear();
    throw std::runtime_error(
        "two threads ran sharded layers on one process group at once, so start the ranks again. "
        "Give each thread a model with a group of its own");
  }
  if (!link.failure.empty()) {
    throw std::runtime_error(
        "the sharded model's process group has failed, so start the ranks again. At first, " +
        link.failure);
  }
  try {
    if (!share.is_cpu()) return exchange_on_device(*group, share, receive);
    exchange_on_cpu(*group, link, Step(seat, share, sizes), share, receive);
  } catch (const std::exception& error) {
    link.failure = c10::str("rank ", seat.rank, " could not gather ", seat.layer, ": ",
                            log::first_line(error.what()));
    link.outboxes.clear();  // which spares the other ranks their timeout
    throw std::runtime_error(link.failure);
  }
}

at::Tensor collect(const Seat& seat, const at::Tensor& own, at::IntArrayRef sizes) {
  const at::Tensor all = at::empty({seat.ranks, own.numel(), 1}, own.options());
  exchange(seat, own.contiguous().view({own.numel(), 1}), sizes,
           [&](int64_t first_row, std::span<const at::Tensor> by_rank) {
             for (int64_t rank = 0; rank < seat.ranks; ++rank) {
               all[rank].narrow(0, first_row, by_rank[rank].size(0)).copy_(by_rank[rank]);
             }
           });
  at::DimVector stacked(own.sizes());
  stacked.insert(stacked.begin(), seat.ranks);
  return all.view(stacked);
}

}  // namespace polytrace::distributed
