#include <towpath/experts/grpc/port_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/execute.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/router/batch.hpp>
#include <towpath/experts/trace_context.hpp>

namespace towpath::detail::experts {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_calls = 1024;
constexpr std::size_t max_reply_bytes = 256 * mib;
// Requests and replies together.
constexpr std::size_t max_held_bytes = 512 * mib;
constexpr duration longest_call = 60s;

// Clients with no credentials leave room in the host's queue for those that have them.
constexpr std::size_t max_host_bytes = 8 * mib;
constexpr std::size_t max_host_calls = 256;

// The clients of Forward do not try again, so calls wait for a full host.
constexpr duration full_host_pause = 5ms;

/// For each slot of a round's tokens, its row in the host's reply, or null if it was skipped.
std::vector<const std::byte*> rows_by_slot(const kit::request& wanted, std::size_t first_token,
                                           std::size_t tokens, const std::byte* next) {
  const auto row_bytes = wanted.x.shape[1] * size_of(row_type(wanted.x.type));
  std::vector<const std::byte*> rows(tokens * wanted.top_k);
  for (std::size_t slot = 0; slot < rows.size(); ++slot)
    if (wanted.experts[first_token * wanted.top_k + slot] != kit::skipped)
      rows[slot] = std::exchange(next, next + row_bytes);
  return rows;
}

void write_rows(const kit::request& wanted, std::size_t first_token,
                std::span<const std::byte* const> rows, std::string& reply) {
  const auto type = wanted.x.type;
  const auto hidden = wanted.x.shape[1];
  auto* all = kit::tail_of(reply, wanted.x.values.size() * wanted.top_k);
  for (std::size_t slot = 0; slot < rows.size(); ++slot)
    if (rows[slot] != nullptr)
      kit::convert(rows[slot], row_type(type),
                   all + (first_token * wanted.top_k + slot) * hidden * size_of(type), type,
                   hidden);
}

/// It sums as a router does, so the two give the same bits.
void write_sums(const kit::request& wanted, std::size_t first_token,
                std::span<const std::byte* const> rows, std::string& reply) {
  const auto matrix = [&wanted](const void* values, dtype type, std::uint64_t columns) {
    return tensor_view::contiguous(
        const_cast<void*>(values), type,
        {static_cast<std::int64_t>(wanted.x.shape[0]), static_cast<std::int64_t>(columns)});
  };
  const auto& x = wanted.x;
  const token_batch batch{.x = matrix(x.values.data(), x.type, x.shape[1]),
                          .expert_ids = matrix(wanted.experts.data(), dtype::i32, wanted.top_k),
                          .weights = matrix(wanted.weights.data(), dtype::f32, wanted.top_k),
                          .out = matrix(kit::tail_of(reply, x.values.size()), x.type, x.shape[1])};
  batch.combine(first_token, rows.size() / wanted.top_k, rows);
}

error lacking(std::uint32_t layer, std::uint32_t index) {
  return fail(errc::not_found, "it does not have expert {} of layer {}", index, layer);
}

} // namespace

bool port_state::on_call(std::uint64_t number, std::shared_ptr<rpc::served_call> call,
                         time_point now) {
  if (jobs_.size() == max_calls) {
    call->cancel(fail(errc::overloaded, "the port has {} calls already", max_calls));
    return false;
  }
  auto& fields = call->fields;
  const auto trace =
      trace_context::received(fields[kit::traceparent_key], fields[kit::tracestate_key]);
  const auto& name = fields[kit::request_id_key];
  const scoped_request_id named{name.empty() ? trace.parent : name};
  auto& fresh =
      jobs_[number] = {std::move(call),
                       now + longest_call,
                       scoped_request_id::current(),
                       {{kit::traceparent_key, trace.parent}, {kit::tracestate_key, trace.state}}};
  if (!trace.parent.empty())
    log(log_level::debug, "a gRPC call with the traceparent {}", trace.parent);
  fresh.sums = fresh.call->method == kit::execute_method;
  if (!fresh.sums && fresh.call->method != kit::forward_method)
    finish(fresh, fail(errc::not_implemented, "this port serves only {} and {}",
                       kit::forward_method, kit::execute_method));
  return !fresh.finished;
}

void port_state::on_request(std::uint64_t number, arrival arrived) {
  const auto found = jobs_.find(number);
  if (found == jobs_.end())
    return;
  auto& fresh = found->second;
  if (!arrived.wanted)
    return finish(fresh, arrived.wanted.error());
  fresh.message = std::move(arrived.message);
  fresh.wanted = std::move(*arrived.wanted);
  if (const auto admitted = admit(fresh); !admitted || fresh.wanted.experts.empty())
    return finish(fresh, admitted);
  waiting_.push_back(number);
}

status port_state::admit(job& fresh) {
  const auto& wanted = fresh.wanted;
  if (!fresh.sums && !wanted.experts.empty() && wanted.model != model_.name)
    return fail(errc::not_found, "this node serves the model {}, not {}; see experts_name",
                quote(model_.name), quote(wanted.model));
  if (wanted.x.shape[1] != model_.hidden)
    return fail(errc::invalid_argument, "the hidden size is {}, but the model's is {}",
                wanted.x.shape[1], model_.hidden);
  if (fresh.sums)
    TOWPATH_CHECK(check_experts(wanted));
  const auto reply_bytes = wanted.x.values.size() * (fresh.sums ? 1 : wanted.top_k);
  if (reply_bytes > max_reply_bytes)
    return fail(errc::invalid_argument, "the reply would have {}, over {}; send fewer sequences",
                format_size(reply_bytes), format_size(max_reply_bytes));
  const auto bytes =
      fresh.message->size() + wanted.experts.size() * sizeof wanted.experts[0] + reply_bytes;
  if (held_bytes_ + bytes > max_held_bytes)
    return fail(errc::overloaded, "the port's calls hold {} already", format_size(held_bytes_));
  held_bytes_ += fresh.bytes = bytes;
  fresh.reply =
      fresh.sums ? kit::encode_execute_reply(reply_bytes)
                 : kit::encode_reply(wanted.x.type, wanted.x.shape[0], wanted.top_k, model_.hidden);
  return {};
}

/// An expert that the model lacks is the caller's mistake, while one that only this node lacks may
/// be elsewhere.
status port_state::check_experts(const kit::request& wanted) const {
  if (!std::ranges::binary_search(model_.layers, wanted.layer))
    return fail(errc::invalid_argument,
                "layer {} has no experts; the model's are in layers {} to {}", wanted.layer,
                model_.layers.front(), model_.layers.back());
  for (const auto index : wanted.experts)
    if (index != kit::skipped && index >= model_.experts_per_layer)
      return fail(errc::invalid_argument, "the expert id {} is not from 0 to {}, or -1 for none",
                  index, model_.experts_per_layer - 1);
  if (const auto missing = missing_experts(wanted); !missing.empty())
    return lacking(wanted.layer, missing.front());
  return {};
}

std::vector<std::uint32_t> port_state::missing_experts(const kit::request& wanted) const {
  std::vector<bool> used(model_.experts_per_layer);
  for (const auto index : wanted.experts)
    if (index < used.size())
      used[index] = true;
  std::vector<std::uint32_t> missing;
  for (std::uint32_t index = 0; index < used.size(); ++index)
    if (used[index] && !fingerprints_.contains({wanted.layer, index}))
      missing.push_back(index);
  return missing;
}

void port_state::on_ended(std::uint64_t number) {
  const auto entry = jobs_.extract(number);
  if (entry.empty())
    return;
  held_bytes_ -= entry.mapped().bytes;
  std::erase(waiting_, number);
  if (at_host_.contains(number))
    outgoing_.push_back({frame_kind::notice, number});
}

void port_state::on_frame(const frame& content, time_point now) {
  if (content.kind == frame_kind::reply)
    return on_reply(content.call, decode_reply(content.payload), now);
  auto offer = decode_catalogue(content.payload);
  if (!offer)
    return;
  model_ = std::move(offer->model);
  fingerprints_.clear();
  for (const auto& [id, fingerprint] : offer->experts)
    fingerprints_.emplace(id, fingerprint);
}

void port_state::on_reply(std::uint64_t number, const forward_reply& reply, time_point now) {
  if (const auto entry = at_host_.extract(number))
    host_bytes_ -= entry.mapped();
  const auto found = jobs_.find(number);
  if (found == jobs_.end())
    return;
  auto& each = found->second;
  if (!reply.rows && reply.rows.error().code == errc::overloaded) {
    paused_until_ = now + full_host_pause;
    return waiting_.push_front(number);
  }
  if (!reply.rows)
    return finish(each, reply.rows.error());
  const auto& wanted = each.wanted;
  const auto tokens = round_tokens(each);
  const auto left = wanted.x.shape[0] - each.done_tokens;
  const auto rows = rows_by_slot(wanted, each.done_tokens, tokens, reply.rows->data());
  if (each.sums)
    write_sums(wanted, each.done_tokens, rows, each.reply);
  else
    write_rows(wanted, each.done_tokens, rows, each.reply);
  each.done_tokens += tokens;
  if (tokens == left)
    return finish(each, {});
  waiting_.push_back(number);
}

std::size_t port_state::round_tokens(const job& each) const {
  const auto rows = max_rows(model_.hidden, size_of(row_type(each.wanted.x.type)));
  return std::min({rows / each.wanted.top_k, max_tokens(model_.hidden),
                   each.wanted.x.shape[0] - each.done_tokens});
}

result<byte_buffer> port_state::encode_round(const job& each, time_point now) const {
  const auto& wanted = each.wanted;
  const auto tokens = round_tokens(each);
  forward_request message{.type = wanted.x.type,
                          .layer = wanted.layer,
                          .hidden = model_.hidden,
                          .timeout_ms = static_cast<std::uint32_t>((each.deadline - now) / 1ms + 1),
                          .request_id = each.request_id};
  // The host takes only tokens that have a row.
  std::vector<std::size_t> sent;
  for (std::size_t row = 0; row < tokens * wanted.top_k; ++row) {
    const auto index = wanted.experts[each.done_tokens * wanted.top_k + row];
    if (index == kit::skipped)
      continue;
    if (const auto token = each.done_tokens + row / wanted.top_k;
        sent.empty() || sent.back() != token)
      sent.push_back(token);
    const auto held = fingerprints_.find({wanted.layer, index});
    if (held == fingerprints_.end())
      return lacking(wanted.layer, index);
    message.weights += held->second;
    message.tokens.push_back(static_cast<std::uint32_t>(sent.size() - 1));
    message.experts.push_back(index);
  }
  const auto token_bytes = model_.hidden * size_of(wanted.x.type);
  auto payload = encode(message, sent.size() * token_bytes);
  for (std::size_t at = 0; at < sent.size(); ++at)
    std::copy_n(&wanted.x.values[sent[at] * token_bytes], token_bytes,
                &payload[payload.size() - (sent.size() - at) * token_bytes]);
  return payload;
}

std::vector<frame> port_state::take_frames(time_point now) {
  while (!jobs_.empty() && jobs_.begin()->second.deadline <= now) {
    jobs_.begin()->second.call->cancel(
        fail(errc::timeout, "a call may take at most {}", format_duration(longest_call)));
    on_ended(jobs_.begin()->first);
  }
  paused_until_ = paused_until_ <= now ? never : paused_until_;
  while (paused_until_ == never && !waiting_.empty() && host_bytes_ < max_host_bytes &&
         at_host_.size() < max_host_calls) {
    const auto number = waiting_.front();
    waiting_.pop_front();
    auto& each = jobs_.at(number);
    auto payload = encode_round(each, now);
    if (!payload) {
      finish(each, payload.error());
      continue;
    }
    host_bytes_ += at_host_[number] = payload->size() * (1 + each.wanted.top_k);
    outgoing_.push_back({frame_kind::request, number, std::move(*payload)});
  }
  return std::exchange(outgoing_, {});
}

time_point port_state::next_wakeup() const {
  return std::min(paused_until_, jobs_.empty() ? never : jobs_.begin()->second.deadline);
}

void port_state::refuse_all(const error& reason) {
  for (auto& [number, each] : std::exchange(jobs_, {}))
    if (!each.finished)
      finish(each, reason);
  *this = {};
}

/// The job stays until the reply has left, since a client that does not read holds its memory.
void port_state::finish(job& each, const status& outcome) const {
  each.finished = true;
  each.message = nullptr;
  const auto wanted = std::exchange(each.wanted, {});
  if (outcome)
    return each.call->finish(std::move(each.reply), each.reply_fields);
  const scoped_request_id named{each.request_id};
  log(log_level::debug, "a gRPC call failed: {}", outcome.error().message);
  std::string{}.swap(each.reply);
  if (each.sums && outcome.error().code == errc::not_found)
    return each.call->finish(
        kit::encode_not_ready(missing_experts(wanted), outcome.error().message), each.reply_fields);
  each.call->finish(outcome.error(), each.reply_fields);
}

} // namespace towpath::detail::experts
