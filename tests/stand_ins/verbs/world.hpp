#pragma once

#include <stand_ins/verbs/fabric.hpp>

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

// The stand-in's state. Each object begins with the one that libibverbs hands out.
namespace towpath::test::verbs {

struct memory_region : ibv_mr {
  unsigned access = 0;
  /// Where the CPU finds its first byte.
  std::shared_ptr<std::byte> bytes;
  bool on_gpu = false;
};

struct card : ibv_device {
  card_facts facts;
  std::vector<ibv_gid> gids;
  std::uint16_t lid = 0;
  link_state link = link_state::up;
  std::optional<std::size_t> requests_until_cut;
  std::map<std::uint32_t, memory_region*> regions;
  card_report counted;

  bool is_ethernet() const { return facts.gids.at(0).type != IBV_GID_TYPE_IB; }
};

struct queue_pair;

struct completion {
  ibv_wc report{};
  /// Polling it frees this many places in the send queue of this pair, and nothing else does.
  std::uint32_t frees = 0;
};

struct completion_queue : ibv_cq {
  std::deque<completion> entries;
  bool armed = false;
  unsigned unacknowledged = 0;
};

struct event_channel : ibv_comp_channel {
  std::deque<completion_queue*> events;
};

struct request {
  ibv_send_wr work{};
  ibv_sge local{};
};

struct queue_pair : ibv_qp {
  ibv_qp_cap sizes{};
  ibv_qp_attr facts{};
  std::deque<request> sends;
  std::deque<std::pair<std::uint64_t, ibv_sge>> receives;
  std::uint32_t places_taken = 0;
  std::uint32_t unsignalled = 0;
  /// Writes that have been acknowledged, but reach memory only with the next read or send.
  std::vector<std::pair<std::byte*, std::vector<std::byte>>> posted_writes;
  /// When the first request, which finds no way, runs out of retries.
  std::optional<std::chrono::steady_clock::time_point> gives_up_at;
};

struct world {
  static world& get();

  std::mutex mutex;
  std::condition_variable changed;
  /// Cards that are no longer listed stay, since a context may lead to them.
  std::list<card> cards;
  std::vector<card*> listed;
  std::map<std::uint32_t, queue_pair*> pairs;
  std::uint32_t last_pair = 0;
};

inline card& card_of(const ibv_context* context) {
  return static_cast<card&>(*context->device);
}

/// Ends the process, for a misuse that a real card would punish later or never.
[[noreturn]] void broken_rule(const char* rule);

/// Fills in the calls of the data path.
void set_operations(ibv_context_ops& operations);

// The rest needs the world's lock.

void start_wire();
void complete(ibv_cq* into, const completion& done);

/// Puts a pair in the error state, where all its work fails.
void flush(queue_pair& pair);

} // namespace towpath::test::verbs
