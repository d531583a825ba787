#include <towpath/simulator/expert_workload.hpp>

#include <towpath/experts/router/local_forward.hpp>
#include <towpath/node/builtin_backends.hpp>
#include <towpath/simulator/node_parts.hpp>

namespace towpath::simulator {
namespace {

constexpr std::byte filler{0xee};
constexpr std::size_t ended_calls_watched = 4;

} // namespace

detail::experts::hosted_model open_random_model(std::uint64_t seed) {
  register_builtin_backends();
  return *detail::experts::hosted_model::open({.name = "m"}, open_random_checkpoint(seed));
}

expert_workload::expert_workload(simulation& run, expert_router_actor router, process_id process)
    : run_(run), router_(std::move(router)), caller_(run, process) {}

void expert_workload::start() {
  const auto self = shared_from_this();
  run_.add_check("every call ends by its deadline", [self] {
    const auto is_late = [&](const auto& each) { return self->run_.now() > each.second->deadline; };
    return std::ranges::any_of(self->calls_, is_late) ? fail(errc::internal, "one has not")
                                                      : status{};
  });
  run_.add_check("ended means untouched",
                 [self] { return self->check_untouched(ended_calls_watched); });
}

std::uint64_t expert_workload::submit(duration timeout, std::function<void(const status&)> then) {
  detail::experts::random_batch batch{model_.identity, static_cast<std::int64_t>(run_.random(9)),
                                      static_cast<std::int64_t>(1 + run_.random(3)),
                                      run_.chance(0.5) ? dtype::bf16 : dtype::f32,
                                      run_.random(UINT64_MAX)};
  byte_buffer scratch;
  static_cast<void>(forward_locally(engine_, weights_, batch.views, scratch));
  const auto expected = batch.out;
  std::ranges::fill(batch.out, filler);
  const auto tag = ++last_tag_;
  const auto made = calls_[tag] =
      std::make_shared<call>(call{std::move(batch), expected, run_.now() + timeout});
  const auto& [layer, x, ids, weights, out, combine] = made->batch.views;
  caller_.ask<msg::expert_reply>(
      router_, msg::expert_request{layer, x, ids, weights, out, timeout, tag, made},
      [weak = weak_from_this(), tag, then = std::move(then)](const result<msg::expert_reply>& got) {
        const auto self = weak.lock();
        const auto outcome = got ? got->outcome : got.error();
        if (self)
          self->on_ended(tag, outcome);
        if (self && then)
          then(outcome);
      });
  return tag;
}

void expert_workload::on_ended(std::uint64_t tag, const status& outcome) {
  auto& ended = *ended_.emplace_back(std::move(calls_.extract(tag).mapped()));
  run_.note(fmt::format("expert call {} ends: {}", tag, outcome ? "ok" : outcome.error().message));
  if (outcome && ended.batch.out != ended.expected)
    run_.violate(fmt::format("failover is invisible: call {} has other bits", tag));
  verified_ += outcome ? 1 : 0;
  std::ranges::fill(ended.batch.out, filler);
}

status expert_workload::check_untouched(std::size_t newest) const {
  for (const auto& each : std::span{ended_}.last(std::min(newest, ended_.size())))
    if (const auto& out = each->batch.out;
        !out.empty() && (out[0] != filler || std::memcmp(out.data(), &out[1], out.size() - 1) != 0))
      return fail(errc::internal, "a call's output changed after it had ended");
  return {};
}

} // namespace towpath::simulator
