#include <towpath/kv/directory/directory.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/rendezvous.hpp>
#include <towpath/core/request_id.hpp>

#include <tsl/robin_set.h>

#include <algorithm>

namespace towpath::kv {
namespace {

constexpr channel_id own_link{};
constexpr std::size_t tags_per_message = std::size_t{1} << 18U;
constexpr std::size_t max_searches = 4096;

// A policy learns from whole conversations, whose turns may come to any node. Up to this size all
// nodes are told of each load; beyond it, only those that hold some of it.
constexpr std::size_t max_observers = 8;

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

struct directory::shard_part : tsl::robin_set<std::uint64_t> {};

directory::directory(incarnation self, std::string address, holdings own)
    : self_(self), address_(std::move(address)), own_(std::move(own)) {}
directory::~directory() = default;

channel_id directory::owner_of(std::uint64_t tag, const shard_list& shards) {
  const auto score = [tag](const auto& each) {
    return rendezvous_score(static_cast<std::uint64_t>(each.first), tag);
  };
  return std::ranges::max(shards, {}, score).second;
}

void directory::set_members(const std::vector<member>& others, time_point now) {
  auto all = others;
  if (!others.empty())
    all.push_back({own_link, self_});
  auto earlier = std::exchange(peers_, {});
  const auto old_shards = std::exchange(shards_, {});
  view_ = 0;
  announcements batches;
  for (const auto& each : all) {
    if (!peers_.insert(earlier.extract(each.link)).inserted)
      peers_.emplace(each.link, peer{each, std::make_unique<shard_part>()});
    shards_.emplace_back(each.id, each.link);
    view_ += rendezvous_score(static_cast<std::uint64_t>(each.id), 0);
    batches[each.link];
  }
  view_ |= 1U;
  trusts_shards_ = false;
  if (is_in_cluster())
    own_.each([&](const block_key& key) {
      const auto tag = tag_of(key);
      const auto owner = owner_of(tag, shards_);
      const auto former = old_shards.empty() ? channel_id{UINT64_MAX} : owner_of(tag, old_shards);
      if (owner != former)
        batches[owner].tags.push_back(tag);
      if (owner != former && peers_.contains(former))
        batches[former].lost_tags.push_back(tag);
    });
  send_all(batches, now);
  for (auto& [number, work] : searches_) {
    std::erase_if(work.asked, [this](const auto& each) { return !peers_.contains(each.first); });
    work.complete = false;
    work.outdated = true;
  }
}

void directory::announce(std::span<const block_key> changed, time_point now) {
  announcements batches;
  for (const auto& key : is_in_cluster() ? changed : changed.first(0)) {
    auto& batch = batches[owner_of(tag_of(key), shards_)];
    (own_.has(key) ? batch.tags : batch.lost_tags).push_back(tag_of(key));
  }
  send_all(batches, now);
}

void directory::send_all(announcements& batches, time_point now) {
  const auto take_some = [](std::vector<std::uint64_t>& tags) {
    const auto first = tags.end() - std::min<std::ptrdiff_t>(std::ssize(tags), tags_per_message);
    std::vector some(first, tags.end());
    tags.erase(first, tags.end());
    return some;
  };
  for (auto& [link, batch] : batches)
    for (directory_message part; part.view == 0; send(link, part, now)) {
      part.tags = take_some(batch.tags);
      part.lost_tags = take_some(batch.lost_tags);
      part.view = batch.tags.empty() && batch.lost_tags.empty() ? view_ : 0;
    }
}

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

void directory::locate(locate_request wanted, std::function<void(locate_reply)> done,
                       time_point now) {
  search work{std::move(wanted), std::move(done)};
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
    work.asked[owner_of(tag_of(keys[at]), shards_)].push_back(at);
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
    if (work.asks_holders && link != own_link)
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
    for (const auto tag : question.lost_tags)
      from.part->erase(tag);
    for (const auto tag : question.tags)
      from.part->insert(tag);
    from.view = question.view;
    return reply;
  }
  log(log_level::debug, "finding {} blocks for {}", question.tags.size() + question.keys.size(),
      from.who.link == own_link ? "a client" : from.who.address);
  for (const auto& [link, each] : peers_) {
    reply.view = each.view == view_ ? reply.view : 0;
    for (std::size_t at = 0; at < question.tags.size(); ++at)
      if (each.part->contains(question.tags[at]))
        reply.sightings.push_back({each.who.id, at});
  }
  for (std::size_t at = 0; at < question.keys.size(); ++at)
    if (own_.has(question.keys[at]))
      reply.sightings.push_back({self_, at});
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
  for (const auto& [holder, position] : message.sightings)
    if (holder != self_ && position < count)
      work.found[holder].push_back(work.asks_holders ? static_cast<std::uint32_t>(position)
                                                     : asked.mapped()[position]);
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
  locate_reply content{.holders = {self_}, .addresses = {address_}};
  add_runs(0, work.found[self_], content.runs);
  directory_message use{
      .verb = directory_verb::share, .purpose = purpose, .request_id = work.wanted.request_id};
  if (is_in_cluster() && (purpose == locate_purpose::load || purpose == locate_purpose::lookup))
    use.keys = std::move(work.wanted.keys);
  for (const auto& [link, each] : peers_) {
    if (link == own_link || each.is_late(now))
      continue;
    const auto held = work.found.find(each.who.id);
    if (held != work.found.end()) {
      add_runs(static_cast<std::uint32_t>(content.holders.size()), held->second, content.runs);
      content.holders.push_back(each.who.id);
      content.addresses.push_back(each.who.address);
    }
    if (!use.keys.empty() && (held != work.found.end() ||
                              (purpose == locate_purpose::load && peers_.size() <= max_observers)))
      send(link, use, now);
  }
  work.done(std::move(content));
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
    count += each.part->size();
  return count;
}

} // namespace towpath::kv
