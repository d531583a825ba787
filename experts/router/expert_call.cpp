#include <towpath/experts/router/expert_call.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/limits.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using namespace std::chrono_literals;

// A request is late after this many times what its host usually takes.
constexpr int late_factor = 4;
constexpr duration min_lateness = 20ms;
constexpr duration first_lateness = 250ms;

// How long the usual numerics are waited for, before other bits are better than none.
constexpr duration wait_for_usual_numerics = 1s;

// How long an expert may have no replica, as while it moves or a link is made again.
constexpr duration max_time_without_replica = 300ms;
constexpr duration retry_interval = 10ms;

/// Lower is better: on time, briefly late, other numerics, and then those that are long overdue.
int standing(const replica& each, dtype activations, time_point now) {
  const bool usual = each.gives_usual_bits(activations);
  const auto since = each.link->late_since();
  if (since == never)
    return usual ? 0 : 2;
  return !usual ? 4 : now < since + wait_for_usual_numerics ? 1 : 3;
}

/// `extra_load` is what the call is about to give a link, or nothing to pass it over.
template <class ExtraLoad>
const replica* best_of(const route& way, dtype activations, time_point now, std::size_t turn,
                       ExtraLoad extra_load) {
  const replica* best = nullptr;
  std::pair<int, std::uint64_t> lowest;
  // Equals take turns, so that every replica gets work.
  for (std::size_t at = 0; at < way.replicas.size(); ++at) {
    const auto& each = way.replicas[(turn + at) % way.replicas.size()];
    const std::optional<std::uint64_t> extra = extra_load(each);
    const std::pair rank{standing(each, activations, now),
                         each.link->load(now) + extra.value_or(0)};
    if (extra && (best == nullptr || rank < lowest)) {
      best = &each;
      lowest = rank;
    }
  }
  return best;
}

} // namespace

result<std::string> select_replica(const router& routes, expert_id id) {
  const auto table = routes.table();
  const auto* way = table->find(id);
  if (way == nullptr)
    return fail(errc::invalid_argument, "the model has no expert {} of layer {}", id.index,
                id.layer);
  // What gives the usual bits for bfloat16 gives them for any activations.
  const auto* chosen = best_of(*way, dtype::bf16, routes.now(), 0,
                               [](const replica&) { return std::optional<std::uint64_t>{0}; });
  if (chosen == nullptr)
    return fail(errc::unreachable, "no host can serve expert {} of layer {}", id.index, id.layer);
  return chosen->link->address();
}

expert_call::expert_call(std::shared_ptr<router> routes, token_batch batch, call_options options,
                         std::function<void()> on_reply)
    : router_(std::move(routes)), batch_(std::move(batch)), options_(std::move(options)),
      deadline_(deadline_after(router_->now(), options_.timeout)), turn_(router_->counted.calls++) {
  mailbox_->on_reply = std::move(on_reply);
  if (options_.request_id.empty() && scoped_request_id::current().empty())
    options_.request_id = options_.trace.parent;
}

std::optional<status> expert_call::advance() {
  const scoped_trace traced{options_.trace};
  std::optional<scoped_request_id> named;
  if (!options_.request_id.empty())
    named.emplace(options_.request_id);
  auto outcome = guarded([this] { return step(router_->now()); });
  if (outcome && (!started_ || first_token_ < batch_.tokens()))
    return std::nullopt;
  withdraw_all();
  return outcome;
}

status expert_call::start(time_point now) {
  TOWPATH_CHECK(check_memory_reserve());
  TOWPATH_CHECK(options_.trace.check());
  const auto table = router_->table();
  if (table->starting && now >= deadline_)
    return fail(errc::timeout, "the router was not ready within {}: {}",
                format_duration(options_.timeout),
                table->links.empty() ? router_->why_unusable().message
                                     : "some of its hosts have not answered yet");
  if (table->starting) {
    retry_at_ = now + retry_interval;
    return {};
  }
  if (table->model.hidden == 0)
    return router_->why_unusable();
  TOWPATH_CHECK(batch_.validate(table->model));
  model_ = table->model.fingerprint;
  started_ = true;
  retry_at_ = never;
  begin_round();
  return {};
}

status expert_call::step(time_point now) {
  if (!started_)
    if (auto starting = start(now); !started_)
      return starting;
  take_replies();
  while (first_token_ < batch_.tokens() && std::ranges::all_of(groups_, &group::done)) {
    withdraw_all();
    if (batch_.combine_elsewhere)
      TOWPATH_CHECK(batch_.combine_elsewhere(first_token_, round_tokens_, rows_));
    else
      batch_.combine(first_token_, round_tokens_, rows_);
    first_token_ += round_tokens_;
    begin_round();
  }
  if (first_token_ == batch_.tokens())
    return {};
  return now >= deadline_ ? timed_out(now) : dispatch(now);
}

void expert_call::begin_round() {
  const auto top_k = batch_.top_k();
  const auto hidden = static_cast<std::uint32_t>(batch_.x.shape[1]);
  const auto rows = max_rows(hidden, size_of(row_type(batch_.x.type)));
  const auto most = std::min(rows / std::max<std::size_t>(top_k, 1), max_tokens(hidden));
  const auto left = batch_.tokens() - first_token_;
  round_tokens_ = left == 0 ? 0 : divide_up(left, divide_up(left, most));
  rows_.assign(round_tokens_ * top_k, nullptr);
  payloads_.clear();
  std::vector<std::pair<std::uint32_t, std::uint32_t>> by_expert;
  by_expert.reserve(rows_.size());
  for (std::uint32_t row = 0; row < rows_.size(); ++row)
    if (const auto expert = batch_.expert_at(first_token_ + row / top_k, row % top_k);
        expert != no_expert)
      by_expert.emplace_back(expert, row);
  std::ranges::sort(by_expert);
  groups_.clear();
  for (const auto& [expert, row] : by_expert) {
    if (groups_.empty() || groups_.back().expert != expert)
      groups_.push_back({expert});
    groups_.back().rows.push_back(row);
  }
}

void expert_call::take_replies() {
  std::unique_lock lock{mailbox_->mutex};
  auto replies = std::exchange(mailbox_->replies, {});
  lock.unlock();
  for (auto& [number, payload] : replies) {
    const auto entry = requests_.extract(number);
    if (entry.empty())
      continue;
    if (const auto used =
            payload ? use_reply(entry.mapped(), std::move(*payload)) : payload.error();
        !used)
      on_failed(entry.mapped(), used.error());
  }
}

status expert_call::use_reply(const request& answered, byte_buffer payload) {
  TOWPATH_TRY(rows, decode_reply(payload).rows);
  const auto row_bytes = batch_.x.shape[1] * size_of(row_type(batch_.x.type));
  if (rows.size() != answered.rows * row_bytes)
    return fail(errc::protocol, "its reply does not fit the request");
  const auto* next = rows.data();
  for (const auto& [each, usual_numerics] : answered.groups) {
    for (std::size_t at = 0; !each->done && at < each->rows.size(); ++at)
      rows_[each->rows[at]] = next + at * row_bytes;
    if (!std::exchange(each->done, true) && !usual_numerics)
      router_->counted.other_numerics_rows += each->rows.size();
    next += each->rows.size() * row_bytes;
  }
  payloads_.push_back(std::move(payload));
  return {};
}

void expert_call::on_failed(const request& failed, const error& reason) {
  ++router_->counted.retries;
  for (const auto& [each, usual_numerics] : failed.groups) {
    std::erase(each->asked, failed.link.get());
    each->failed.push_back(failed.link.get());
    each->last_failure = about(failed.link->address(), reason);
    each->usual_is_busy =
        each->usual_is_busy || (usual_numerics && reason.code == errc::overloaded);
  }
}

status expert_call::dispatch(time_point now) {
  const auto table = router_->table();
  if (table->model.fingerprint != model_)
    return fail(errc::stale_handle, "the router was reset during the call");
  if (now >= retry_at_) {
    retry_at_ = never;
    for (auto& each : groups_) {
      each.failed.clear();
      each.usual_is_busy = false;
    }
  }
  for (auto& [number, each] : requests_)
    if (now >= each.late_at) {
      each.link->mark_late(each.number, now);
      // It looks again, since other numerics become an option, and other replicas may come up.
      each.late_at = now + first_lateness;
      for (const auto& [late, usual_numerics] : each.groups)
        late->wants_another = true;
    }

  const auto type = batch_.x.type;
  std::vector<request> planned;
  const auto plan_for = [&planned](const host_link* link) {
    return std::ranges::find(planned, link, [](const request& each) { return each.link.get(); });
  };
  for (auto& each : groups_) {
    if (each.done || !(std::exchange(each.wants_another, false) || each.asked.empty()))
      continue;
    const auto* way = table->find({batch_.layer, each.expert});
    if (way == nullptr)
      return fail(errc::invalid_argument, "expert_ids changed during the call");
    const bool usual_may_come =
        each.usual_is_busy || std::ranges::any_of(way->replicas, [&](const replica& one) {
          return standing(one, type, now) <= 1 && std::ranges::count(each.asked, one.link) != 0;
        });
    const auto* chosen =
        best_of(*way, type, now, turn_, [&](const replica& one) -> std::optional<std::uint64_t> {
          if (std::ranges::count(each.asked, one.link) +
                      std::ranges::count(each.failed, one.link) !=
                  0 ||
              (usual_may_come && !one.gives_usual_bits(type)))
            return std::nullopt;
          const auto plan = plan_for(one.link);
          return plan == planned.end() ? 0 : cost_of(plan->groups.size(), plan->rows);
        });
    if (chosen == nullptr) {
      TOWPATH_CHECK(wait_for_replica(each, *table, now));
      continue;
    }
    if (plan_for(chosen->link) == planned.end())
      planned.push_back({chosen->link->shared_from_this()});
    auto& plan = *plan_for(chosen->link);
    plan.groups.emplace_back(&each, chosen->gives_usual_bits(type));
    plan.rows += each.rows.size();
    plan.fingerprints += way->fingerprint * each.rows.size();
  }
  for (auto& plan : planned)
    send(std::move(plan), now);
  return {};
}

status expert_call::wait_for_replica(group& each, const route_table& table, time_point now) {
  if (!each.asked.empty())
    return {};
  retry_at_ = std::min(retry_at_, now + retry_interval);
  const bool busy =
      each.last_failure && each.last_failure->code == errc::overloaded && !each.failed.empty();
  each.without_replica_since = busy ? never : std::min(each.without_replica_since, now);
  if (busy || now < each.without_replica_since + max_time_without_replica)
    return {};
  const auto reasons =
      each.last_failure && !each.failed.empty() ? each.last_failure->message : table.problems;
  return fail(errc::unreachable, "no host can serve expert {} of layer {}{}{}", each.expert,
              batch_.layer, reasons.empty() ? "" : ": ", reasons);
}

void expert_call::send(request next, time_point now) {
  forward_request message{.type = batch_.x.type,
                          .layer = batch_.layer,
                          .hidden = static_cast<std::uint32_t>(batch_.x.shape[1]),
                          .timeout_ms = static_cast<std::uint32_t>(
                              std::min<std::int64_t>((deadline_ - now) / 1ms + 1, UINT32_MAX)),
                          .weights = next.fingerprints,
                          .request_id = scoped_request_id::current()};
  constexpr auto unused = UINT32_MAX;
  std::vector<std::uint32_t> position(round_tokens_, unused);
  std::uint32_t tokens = 0;
  bool hedges = false;
  for (const auto& [each, usual_numerics] : next.groups) {
    hedges = hedges || !each->asked.empty();
    each->asked.push_back(next.link.get());
    for (const auto row : each->rows) {
      auto& at = position[row / batch_.top_k()];
      message.tokens.push_back(at = at == unused ? tokens++ : at);
      message.experts.push_back(each->expert);
    }
  }
  router_->counted.hedges += hedges ? 1 : 0;
  const auto token_bytes = message.hidden * size_of(message.type);
  auto payload = encode(message, tokens * token_bytes);
  for (std::size_t token = 0; token < round_tokens_; ++token)
    if (position[token] != unused)
      batch_.copy_token(first_token_ + token,
                        &payload[payload.size() - (tokens - position[token]) * token_bytes]);

  const auto cost = cost_of(next.groups.size(), next.rows);
  const auto usual = next.link->usual_time_for(cost);
  next.late_at =
      now + (usual == duration{} ? first_lateness : std::max(usual * late_factor, min_lateness));
  const auto deliver = [box = mailbox_, number = ++last_request_](result<byte_buffer> reply) {
    std::unique_lock lock{box->mutex};
    box->replies.emplace_back(number, std::move(reply));
    lock.unlock();
    box->on_reply();
  };
  const auto sent = next.link->send(std::move(payload), cost, deliver);
  next.number = sent ? *sent : 0;
  requests_.emplace(last_request_, std::move(next));
  if (!sent)
    deliver(sent.error());
}

void expert_call::withdraw_all() {
  for (const auto& [number, each] : std::exchange(requests_, {}))
    each.link->withdraw(each.number);
}

error expert_call::timed_out(time_point now) const {
  const auto& missing = *std::ranges::find(groups_, false, &group::done);
  auto reason = missing.last_failure ? missing.last_failure->message : "no host had it";
  for (const auto& [number, each] : requests_) {
    each.link->mark_late(each.number, now);
    if (std::ranges::count(missing.asked, each.link.get()) != 0)
      reason = each.link->address() + " has not answered";
  }
  return fail(errc::timeout, "expert {} of layer {} gave no result within {}: {}", missing.expert,
              batch_.layer, format_duration(options_.timeout), reason);
}

time_point expert_call::next_wakeup() const {
  auto next = std::min(deadline_, retry_at_);
  for (const auto& [number, each] : requests_)
    next = std::min(next, each.late_at);
  return next;
}

} // namespace towpath::detail::experts
