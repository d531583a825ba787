#include <towpath/experts/host/host_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/large_buffer.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/experts/limits.hpp>

namespace towpath::detail::experts {
namespace {

// Requests and their replies together. One call alone is always taken.
constexpr std::uint64_t max_queued_bytes = 40 * mib;
constexpr std::size_t max_queued_calls = 1024;

} // namespace

void host_state::batch::compute(engine& cores) try {
  const auto type = calls.front().wanted.type;
  std::vector<const std::byte*> tokens;
  std::vector<row_order> rows;
  for (auto& each : calls) {
    const auto& wanted = each.wanted;
    const auto first_token = static_cast<std::uint32_t>(tokens.size());
    for (std::size_t at = 0; at < wanted.x.size(); at += wanted.hidden * size_of(type))
      tokens.push_back(&wanted.x[at]);
    reserve_in_huge_pages(each.reply, each.reply_bytes);
    each.reply.resize(each.reply_bytes);
    for (std::size_t row = 0; row < wanted.tokens.size(); ++row)
      rows.push_back(
          {each.weights[row].get(), first_token + wanted.tokens[row],
           &each.reply[reply_header_bytes + row * wanted.hidden * size_of(row_type(type))]});
  }
  outcome = cores.run(type, tokens, std::move(rows));
} catch (const std::bad_alloc&) {
  outcome = current_error();
}

host_state::host_state(model_identity model, std::string numerics,
                       const std::vector<std::string>& paths)
    : model_(std::move(model)), numerics_(std::move(numerics)) {
  for (const auto& path : paths)
    traffic_.push_back({path, "experts"});
}

void host_state::on_opened(client_id client) {
  clients_.insert(client);
  announce({client});
}

void host_state::on_frame(client_id client, frame received, time_point now) {
  if (received.kind != frame_kind::request)
    return drop_if(fail(errc::cancelled, "the call was withdrawn"), [&](const call& each) {
      return each.client == client && each.number == received.call;
    });
  call fresh{client, received.call, std::move(received.payload)};
  if (const auto admitted = guarded([&] { return admit(fresh, now); }); !admitted) {
    ++counters_.refused_calls;
    return outgoing_.push_back(
        {client, {frame_kind::reply, fresh.number, encode_refusal(admitted.error(), backlog())}});
  }
  bytes_ += fresh.payload.size() + fresh.reply_bytes;
  cost_ += fresh.cost;
  queue_.push_back(std::move(fresh));
}

status host_state::admit(call& fresh, time_point now) {
  TOWPATH_CHECK(check_memory_reserve());
  TOWPATH_TRY(wanted, decode_request(fresh.payload));
  const auto rows = wanted.experts.size();
  const scoped_request_id named{wanted.request_id};
  log(log_level::debug, "{} rows for layer {}", rows, wanted.layer);
  if (wanted.hidden != model_.hidden)
    return fail(errc::invalid_argument, "the hidden size is {}, but the model's is {}",
                wanted.hidden, model_.hidden);
  if (const auto most = max_rows(model_.hidden, size_of(row_type(wanted.type))); rows > most)
    return fail(errc::invalid_argument, "a frame has {} rows; the limit is {}", rows, most);
  std::uint64_t fingerprints = 0;
  std::size_t distinct = 0;
  for (const auto index : wanted.experts) {
    const auto found = experts_.find({wanted.layer, index});
    if (found == experts_.end())
      return fail(errc::not_found, "it does not have expert {} of layer {}", index, wanted.layer);
    distinct += fresh.weights.empty() || fresh.weights.back() != found->second ? 1 : 0;
    fingerprints += fresh.weights.emplace_back(found->second)->fingerprint;
  }
  if (fingerprints != wanted.weights)
    return fail(errc::stale_handle, "it has other weights than the call expects");
  fresh.cost = cost_of(distinct, rows);
  fresh.reply_bytes = reply_header_bytes + rows * wanted.hidden * size_of(row_type(wanted.type));
  fresh.arrived = now;
  fresh.deadline = now + std::chrono::milliseconds{wanted.timeout_ms};
  fresh.wanted = std::move(wanted);
  drop_expired(now);
  if (bytes_ != 0 && (bytes_ + fresh.payload.size() + fresh.reply_bytes > max_queued_bytes ||
                      queue_.size() == max_queued_calls))
    return fail(errc::overloaded, "its queue is full, with {} calls and {}", queue_.size(),
                format_size(bytes_));
  return {};
}

void host_state::on_closed(client_id client) {
  clients_.erase(client);
  drop_if({errc::peer_lost}, [client](const call& each) { return each.client == client; });
}

void host_state::drop_if(const error& reason, const std::function<bool(const call&)>& condition) {
  queue_.remove_if([&](const call& each) {
    if (!condition(each))
      return false;
    forget(each);
    counters_.expired_calls += reason.code == errc::timeout ? 1 : 0;
    if (clients_.contains(each.client))
      outgoing_.push_back(
          {each.client, {frame_kind::reply, each.number, encode_refusal(reason, backlog())}});
    return true;
  });
}

void host_state::drop_expired(time_point now) {
  if (!queue_.empty())
    drop_if({errc::timeout, "the call's deadline passed in its queue"},
            [now](const call& each) { return each.deadline < now; });
}

void host_state::forget(const call& ended) {
  bytes_ -= ended.payload.size() + ended.reply_bytes;
  cost_ -= ended.cost;
}

std::uint32_t host_state::backlog() const {
  return static_cast<std::uint32_t>(cost_);
}

void host_state::add(expert_map loaded) {
  // A call that outlived an unload has been counted since.
  for (const auto& [id, weights] : loaded)
    if (!has(id))
      rows_.erase(id);
  experts_.merge(loaded);
  announce(clients_);
}

std::size_t host_state::remove(std::span<const expert_id> ids) {
  std::size_t count = 0;
  for (const auto id : ids)
    count += experts_.erase(id);
  std::erase_if(rows_, [this](const auto& each) { return !has(each.first); });
  announce(clients_);
  return count;
}

void host_state::set_peers(std::vector<std::string> addresses) {
  peers_ = std::move(addresses);
  announce(clients_);
}

void host_state::announce(const std::set<client_id>& clients) {
  catalogue all{model_, numerics_, {}, peers_};
  for (const auto& [id, weights] : experts_)
    all.experts.push_back({id, weights->fingerprint});
  const auto payload = encode(all);
  for (const auto& client : clients)
    outgoing_.push_back({client, {frame_kind::notice, 0, payload}});
}

std::shared_ptr<host_state::batch> host_state::take_batch(time_point now) {
  if (running_)
    return nullptr;
  drop_expired(now);
  if (queue_.empty())
    return nullptr;
  auto next = std::make_shared<batch>();
  const auto type = queue_.front().wanted.type;
  auto room = max_rows(model_.hidden, size_of(row_type(type)));
  for (auto each = queue_.begin(); each != queue_.end();)
    if (const auto taken = each++; taken->wanted.type == type && taken->weights.size() <= room) {
      room -= taken->weights.size();
      next->calls.splice(next->calls.end(), queue_, taken);
    }
  running_ = true;
  return next;
}

void host_state::on_computed(batch& done, time_point now) {
  running_ = false;
  ++counters_.batches;
  for (const auto& each : done.calls)
    forget(each);
  for (auto& each : std::exchange(done.calls, {})) {
    if (done.outcome) {
      ++counters_.calls;
      counters_.rows += each.weights.size();
      for (const auto index : each.wanted.experts)
        ++rows_[{each.wanted.layer, index}];
    } else {
      ++counters_.refused_calls;
    }
    auto& traffic = traffic_.at(each.client.first);
    traffic.bytes += each.payload.size() + each.reply_bytes;
    traffic.latency.add(now - each.arrived);
    if (done.outcome)
      seal_reply(each.reply, backlog());
    else
      each.reply = encode_refusal(done.outcome.error(), backlog());
    outgoing_.push_back({each.client, {frame_kind::reply, each.number, std::move(each.reply)}});
  }
}

expert_stats host_state::stats() const {
  expert_stats totals{model_.name,   numerics_, experts_.size(), 0,  clients_.size(),
                      queue_.size(), bytes_,    counters_,       {}, traffic_};
  for (const auto& [id, weights] : experts_) {
    totals.weight_bytes += weights->bytes;
    const auto used = rows_.find(id);
    totals.held.push_back({id.layer, id.index, used == rows_.end() ? 0 : used->second});
  }
  return totals;
}

} // namespace towpath::detail::experts
