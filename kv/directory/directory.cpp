// Who holds which block. directory_announcements.cpp has how the shards come to know it.

#include <towpath/kv/directory/directory.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/rendezvous.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/kv/directory/holder_map.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr std::size_t max_searches = 4096;

void add_runs(std::uint32_t holder, std::vector<std::uint32_t>& positions,
              std::vector<holder_run>& runs) {
  std::ranges::sort(positions);
  for (const auto position : positions)
    if (runs.empty() || runs.back().holder != holder || position > runs.back().end)
      runs.push_back({holder, position, position + 1});
    else
      runs.back().end = position + 1;
}

} // namespace

void directory::send(channel_id link, const directory_message& message, time_point now) {
  auto& to = peers_.at(link);
  if (message.verb <= directory_verb::find)
    to.awaited.push_back(now);
  if (link == own_link)
    on_answer(to, answer(to, message));
  else
    outgoing_.push_back({link, encode(message)});
}

void directory::when_announced(std::function<void()> done, time_point now) {
  waiter fresh{{}, std::move(done)};
  for (const auto& [link, each] : peers_)
    if (!each.awaited.empty() && !each.is_late(now))
      fresh.answers.emplace_back(link, each.answered + each.awaited.size());
  if (fresh.answers.empty())
    fresh.done();
  else
    waiters_.push_back(std::move(fresh));
}

void directory::locate(locate_request wanted, callback done, time_point now) {
  search work{std::move(wanted), std::move(done)};
  work.losses.resize(work.wanted.keys.size());
  auto& own = work.found[self_];
  for (std::uint32_t at = 0; at < work.wanted.keys.size(); ++at)
    if (own_.has(work.wanted.keys[at]))
      own.push_back(at);
  if (!is_in_cluster() || searches_.size() == max_searches ||
      (own.size() == work.wanted.keys.size() && work.wanted.purpose != locate_purpose::survey))
    return finish(work, now);
  work.asks_holders = !trusts_shards_ || std::ranges::any_of(peers_, [now](const auto& each) {
    return each.second.is_late(now);
  });
  const auto number = ++last_number_;
  ask(number, searches_.emplace(number, std::move(work)).first->second, now);
}

void directory::ask(std::uint64_t number, search& work, time_point now) {
  const auto& keys = work.wanted.keys;
  const auto silent = std::exchange(work.asked, {});
  work.complete = silent.empty();
  work.outdated = false;
  ++work.rounds;
  work.deadline = now + std::min<duration>(answer_timeout,
                                           std::chrono::milliseconds{work.wanted.timeout_ms} / 4);
  for (std::uint32_t at = 0; !work.asks_holders && at < keys.size(); ++at)
    work.asked[shards_for(tag_of(keys[at]), shards_)[0]].push_back(at);
  for (const auto& [link, each] : peers_) {
    work.complete = work.complete && !each.is_late(now);
    if (work.asks_holders && !each.is_late(now) && !silent.contains(link))
      work.asked[link];
    const auto positions = work.asked.find(link);
    if (positions == work.asked.end())
      continue;
    directory_message question{directory_verb::find, number, view_, {}, work.wanted.request_id};
    for (const auto position : positions->second)
      question.tags.push_back(tag_of(keys[position]));
    if (work.asks_holders)
      question.keys = keys;
    send(link, question, now);
  }
}

void directory::on_message(const peer_message& received, time_point now) {
  const auto from = peers_.find(received.link);
  const auto message = decode_directory_message(received.payload);
  if (!message)
    return log(log_level::warning, "from a member: {}", message.error().message);
  if (from == peers_.end())
    return;
  const scoped_request_id named{message->request_id};
  if (message->verb == directory_verb::answer)
    on_answer(from->second, *message);
  else if (message->verb == directory_verb::share)
    own_.on_shared(*message);
  else
    send(received.link, answer(from->second, *message), now);
}

directory_message directory::answer(peer& from, const directory_message& question) {
  directory_message reply{directory_verb::answer, question.number, view_};
  if (question.verb == directory_verb::announce) {
    for (const auto tag : question.lost_tags) {
      from.part.erase(tag);
      if (from.who.link != own_link)
        lost_.add(tag, question.loss());
    }
    for (const auto tag : question.tags)
      from.part.insert(tag);
    from.view = question.view;
    return reply;
  }
  log(log_level::debug, "finding {} blocks for {}", question.tags.size() + question.keys.size(),
      from.who.link == own_link ? "a client" : from.who.address);
  for (const auto& [link, each] : peers_)
    reply.view = each.view == view_ ? reply.view : 0;
  const auto explain = [&](std::uint64_t tag, std::size_t at) {
    if (const auto why = loss_of(tag); why != miss_reason::never_seen)
      reply.sightings.push_back({as_holder(why), at});
  };
  for (std::size_t at = 0; at < question.tags.size(); ++at) {
    const auto before = reply.sightings.size();
    for (const auto& [link, each] : peers_)
      if (each.part.contains(question.tags[at]))
        reply.sightings.push_back({each.who.id, at});
    if (reply.sightings.size() == before)
      explain(question.tags[at], at);
  }
  for (std::size_t at = 0; at < question.keys.size(); ++at) {
    const auto tag = tag_of(question.keys[at]);
    const auto has_announced = [tag](const auto& each) { return each.second.part.contains(tag); };
    if (own_.has(question.keys[at]))
      reply.sightings.push_back({self_, at});
    else if (std::ranges::any_of(peers_, has_announced))
      // This counts only if that member does not say itself that it has the key.
      reply.sightings.push_back({as_holder(miss_reason::holder_lost), at});
    else
      explain(tag, at);
  }
  return reply;
}

void directory::on_answer(peer& from, const directory_message& message) {
  if (from.awaited.empty())
    return;
  from.awaited.pop_front();
  ++from.answered;
  const auto found = searches_.find(message.number);
  if (found == searches_.end())
    return;
  auto& work = found->second;
  const auto asked = work.asked.extract(from.who.link);
  if (asked.empty())
    return;
  work.complete = work.complete && message.view == view_;
  const auto count = work.asks_holders ? work.wanted.keys.size() : asked.mapped().size();
  for (const auto& seen : message.sightings) {
    if (seen.holder == self_ || seen.position >= count)
      continue;
    const auto at = work.asks_holders ? static_cast<std::uint32_t>(seen.position)
                                      : asked.mapped()[seen.position];
    const auto why = reason_in(seen);
    if (why == miss_reason::never_seen)
      work.found[seen.holder].push_back(at);
    // A holder that the answer leaves out has fallen silent, or has left meanwhile.
    work.losses[at] =
        std::max(work.losses[at], why == miss_reason::never_seen ? miss_reason::holder_lost : why);
  }
}

void directory::advance(time_point now) {
  for (auto next = searches_.begin(); next != searches_.end();) {
    const auto each = next++;
    auto& work = each->second;
    if (!work.asked.empty() && now < work.deadline)
      continue;
    trusts_shards_ = work.complete && work.asked.empty();
    if (!trusts_shards_ && (!work.asks_holders || work.outdated) && work.rounds < max_rounds) {
      work.asks_holders = true;
      ask(each->first, work, now);
      if (!work.asked.empty())
        continue;
    }
    finish(searches_.extract(each).mapped(), now);
  }
  std::erase_if(waiters_, [&](waiter& each) {
    std::erase_if(each.answers, [&](const auto& needed) {
      const auto from = peers_.find(needed.first);
      return from == peers_.end() || from->second.answered >= needed.second ||
             from->second.is_late(now);
    });
    if (each.answers.empty())
      each.done();
    return each.answers.empty();
  });
}

void directory::finish(search& work, time_point now) {
  const auto purpose = work.wanted.purpose;
  const auto& keys = work.wanted.keys;
  locate_reply content{.holders = {self_}, .addresses = {address_}};
  std::vector<holder_run> others;
  directory_message use{
      .verb = directory_verb::share, .purpose = purpose, .request_id = work.wanted.request_id};
  if (is_in_cluster() && (purpose == locate_purpose::load || purpose == locate_purpose::lookup))
    use.keys = keys;
  for (const auto& [link, each] : peers_) {
    if (link == own_link || each.is_late(now))
      continue;
    const auto held = work.found.find(each.who.id);
    if (held != work.found.end()) {
      add_runs(static_cast<std::uint32_t>(content.holders.size()), held->second, others);
      content.holders.push_back(each.who.id);
      content.addresses.push_back(each.who.address);
    }
    if (!use.keys.empty() && (held != work.found.end() || peers_.size() <= max_observers))
      send(link, use, now);
  }
  auto& own = work.found[self_];
  auto is_held = held_flags(others, keys.size());
  for (const auto at : own)
    is_held[at] = true;
  for (std::uint32_t at = 0; at < keys.size(); ++at) {
    if (is_held[at])
      continue;
    if (own_.can_fetch && own_.can_fetch(keys[at]))
      own.push_back(at);
    else if (work.losses[at] == miss_reason::never_seen)
      work.losses[at] = loss_of(tag_of(keys[at]));
  }
  add_runs(0, own, content.runs);
  content.runs.insert(content.runs.end(), others.begin(), others.end());
  work.done(work.wanted, std::move(content), work.losses);
}

time_point directory::next_wakeup() const {
  auto next = never;
  for (const auto& [number, work] : searches_)
    next = std::min(next, work.deadline);
  for (const auto& each : waiters_)
    for (const auto& [link, needed] : each.answers)
      if (const auto from = peers_.find(link);
          from != peers_.end() && !from->second.awaited.empty())
        next = std::min(next, from->second.awaited[0] + answer_timeout);
  return next;
}

std::uint64_t directory::entries() const {
  std::uint64_t count = 0;
  for (const auto& [link, each] : peers_)
    count += each.part.size();
  return count;
}

} // namespace towpath::kv
