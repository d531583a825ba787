#include <towpath/node/cluster/expert_agent.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/outline.hpp>

#include <algorithm>

namespace towpath {
namespace {

// Small enough that the first experts of a long load are soon in use.
constexpr std::uint64_t bytes_per_change = gib;

constexpr duration placing_interval = std::chrono::milliseconds{500};
constexpr duration pause_after_failed_load = std::chrono::seconds{10};

template <class Visitor, class Report>
void visit_fields(Visitor& visit, Report& r) {
  visit(r.model, r.fingerprint, r.seed, r.slots, r.replicas, r.draining, r.plan, r.held, r.load);
}

detail::experts::placer make_placer(const detail::experts::model_identity& model,
                                    std::size_t expert_bytes, const std::string& address,
                                    std::uint64_t offered, std::uint32_t replicas) {
  const auto slots = std::min<std::uint64_t>(offered / expert_bytes, detail::experts::max_experts);
  return {{model.name, model.fingerprint, checksum_of(std::as_bytes(std::span{address})),
           static_cast<std::uint32_t>(slots), replicas},
          static_cast<std::uint32_t>(model.layers.size() * model.experts_per_layer),
          divide_up(bytes_per_change, expert_bytes)};
}

} // namespace

expert_agent::expert_agent(detail::experts::model_identity model, std::size_t expert_bytes,
                           std::string address, std::uint64_t offered, std::uint32_t replicas)
    : model_(std::move(model)), address_(std::move(address)),
      placer_(make_placer(model_, expert_bytes, address_, offered, replicas)) {}

byte_buffer expert_agent::report() const {
  wire_writer write;
  visit_fields(write, placer_.report());
  return write.take();
}

void expert_agent::on_report(const peer_message& received) {
  wire_reader read{received.payload};
  detail::experts::host_report report;
  visit_fields(read, report);
  const bool agrees = detail::experts::may_be_one_model(report.fingerprint, model_.fingerprint);
  if (read.ok() && report.model == model_.name && agrees &&
      report.replicas <= detail::experts::max_replicas && std::ranges::is_sorted(report.held))
    reports_[received.link] = std::move(report);
  else if (const auto sender = std::ranges::find(members_, received.link, &member::link);
           read.ok() && report.model == model_.name && !agrees && sender != members_.end() &&
           other_weights_.insert(received.link).second)
    note_warning(
        "other_expert_weights", sender->address,
        fmt::format(
            "{} serves {} with other weights than this host, so neither is a replica of the other; "
            "start both from one checkpoint, or give them different experts_name",
            sender->address, quote(model_.name)));
}

void expert_agent::set_members(const std::vector<member>& members, time_point now) {
  members_ = members;
  due_ = started_ ? now : never;
  std::erase_if(other_weights_, [&](channel_id link) {
    return std::ranges::count(members, link, &member::link) == 0;
  });
  std::erase_if(reports_, [&](const auto& each) {
    return std::ranges::count(members, each.first, &member::link) == 0;
  });
}

std::vector<std::string> expert_agent::addresses() const {
  std::vector all{address_};
  for (const auto& each : members_)
    if (reports_.contains(each.link))
      all.push_back(each.address);
  return all;
}

void expert_agent::begin_drain(time_point now) {
  placer_.begin_drain();
  start(now);
}

bool expert_agent::should_measure(time_point now) {
  if (now < due_)
    return false;
  due_ = never;
  return !std::exchange(measuring_, true);
}

std::optional<expert_agent::change> expert_agent::on_measured(const expert_stats& stats,
                                                              time_point now) {
  measuring_ = false;
  measure(stats, now);
  if (!members_.empty() || placer_.report().takes_experts())
    due_ = std::min(due_, now + placing_interval);
  if (changing_)
    return std::nullopt;
  auto next = step(now);
  report_shortfall();
  if (placer_.report().draining != 0 && placer_.is_handed_over() &&
      std::exchange(stage_, life_cycle::stage::handed_over) != life_cycle::stage::handed_over &&
      placer_.only_here() != 0 && !reports_.empty())
    note_warning(
        "experts_not_handed_over", model_.name,
        fmt::format(
            "no other host has room for {} of this host's experts, which will have no replica",
            placer_.only_here()));
  if (next.experts.empty() || (next.load && now < may_load_at_)) {
    stage_ = std::max(stage_, life_cycle::stage::ready);
    return std::nullopt;
  }
  if (!next.load)
    log(log_level::info, "unloading {} experts that other hosts have", next.experts.size());
  changing_ = true;
  return next;
}

void expert_agent::report_shortfall() {
  const auto& own = placer_.report();
  if (!own.takes_experts())
    return;
  const auto lacks = placer_.lacks();
  if (std::exchange(shortfall_, lacks) == lacks)
    return;
  const auto total = model_.layers.size() * model_.experts_per_layer;
  if (lacks.unplaced != 0)
    note_warning("experts_without_room", model_.name,
                 fmt::format("the hosts have no room for {} of the {} experts of {}, and calls "
                             "that need those fail; "
                             "add "
                             "hosts, or raise experts_memory",
                             lacks.unplaced, total, quote(model_.name)));
  else if (lacks.below_replicas != 0)
    note_warning("experts_below_replicas", model_.name,
                 fmt::format("{} of the {} experts of {} get fewer than {} replicas; add hosts, or "
                             "raise experts_memory",
                             lacks.below_replicas, total, quote(model_.name), own.replicas));
  else
    log(log_level::info, "the hosts have room for {} replicas of every expert of {}", own.replicas,
        quote(model_.name));
}

void expert_agent::on_changed(const result<std::uint64_t>& count, time_point now) {
  changing_ = false;
  due_ = now;
  if (count)
    return;
  note_warning("experts_not_loaded", model_.name, "cannot load experts: " + count.error().message,
               1, log_level::error);
  may_load_at_ = now + pause_after_failed_load;
}

void expert_agent::measure(const expert_stats& stats, time_point now) {
  std::map<std::uint32_t, std::uint64_t> rows;
  for (const auto& each : stats.held) {
    const auto position =
        std::ranges::lower_bound(model_.layers, each.layer) - model_.layers.begin();
    rows[static_cast<std::uint32_t>(position) * model_.experts_per_layer + each.index] = each.rows;
  }
  placer_.measure(rows, now);
}

expert_agent::change expert_agent::step(time_point now) {
  std::vector<const detail::experts::host_report*> others;
  others.reserve(reports_.size());
  for (const auto& [link, report] : reports_)
    others.push_back(&report);
  const auto [load, numbers] = placer_.step(std::move(others), now);
  change next{load};
  for (const auto number : numbers)
    next.experts.push_back(
        {model_.layers[number / model_.experts_per_layer], number % model_.experts_per_layer});
  return next;
}

} // namespace towpath
