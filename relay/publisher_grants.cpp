// How the publisher tells a receiver where to read a put, and what it keeps for it meanwhile.

#include <towpath/relay/publisher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/cuda/loan_table.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

remote_tensor shape_of(const tensor_view& tensor) {
  return {0, 0, tensor.type, tensor.shape, tensor.strides};
}

result<std::vector<exposure>> expose_all(transport& path, channel_id channel,
                                         const std::vector<tensor_view>& tensors) {
  std::vector<exposure> all;
  all.reserve(tensors.size());
  for (const auto& each : tensors) {
    TOWPATH_TRY(exposed,
                each.elements() == 0 ? exposure{shape_of(each)} : path.expose(channel, each));
    all.push_back(std::move(exposed));
  }
  return all;
}

} // namespace

status publisher::answer(put& work, reader& asking) {
  if (!asking.call || (asking.granted && work.staged_bytes <= asking.have))
    return {};
  auto content = asking.granted ? reply{} : grant(work, asking);
  if (content && !asking.granted)
    return {};
  if (content)
    content->ready = asking.staged ? work.staged_bytes : work.size();
  send_reply(asking.link, *std::exchange(asking.call, std::nullopt),
             content ? *content : reply{content.error()});
  TOWPATH_CHECK(content);
  return {};
}

/// Leaves `asking` ungranted if it has to wait for the staging, or for a slow exposure.
result<reply> publisher::grant(put& work, reader& asking) {
  // This thread reads only what is in the CPU's memory.
  const bool inlined = work.size() <= inline_bytes && asking.mode != read_mode::borrow &&
                       asking.takes_bytes && (!work.order.gpu || asking.staged);
  asking.staged = asking.staged && (!inlined || work.order.stage || work.order.gpu);
  if (asking.staged && work.size() > pool_.capacity()) {
    auto refusal = too_large("a tensor that must be staged", work.size(), pool_.capacity());
    if (!asking.staged_because.empty())
      refusal.message += ". It is staged because " + asking.staged_because;
    return refusal;
  }
  if (asking.staged && !work.credit) {
    ask_for_credit(work);
    return reply{};
  }
  if (asking.staged && !work.is_staged() && (inlined || asking.mode == read_mode::borrow))
    return reply{};
  reply content{.has_bytes = inlined, .bytes = byte_buffer(inlined ? work.size() : 0)};
  if (inlined) {
    for (std::size_t index = 0; index < work.order.tensors.size(); ++index) {
      const auto source = asking.staged ? staged_view(work, index) : work.order.tensors[index];
      content.tensors.push_back(shape_of(source));
      if (source.elements() != 0)
        gather(&content.bytes[work.offsets[index]], source, {0, source.bytes()},
               {work.order.kernels.cached, 1});
    }
  } else {
    expose(work, asking);
    if (!asking.exposed)
      return reply{};
    auto& exposed = *asking.exposed;
    if (!exposed && exposed.error().code == errc::not_implemented && !asking.staged &&
        !work.in_pool) {
      asking.staged_because = exposed.error().message;
      asking.exposed = nullptr;
      asking.staged = true;
      return grant(work, asking);
    }
    TOWPATH_CHECK(exposed);
    for (auto& each : *exposed) {
      keep_while_open(work, each);
      content.tensors.push_back(std::move(each.remote));
    }
  }
  const bool cannot_stage =
      asking.mode == read_mode::staged_copy && !asking.staged && work.size() > pool_.capacity();
  content.failure.message = cannot_stage ? too_large_to_stage : asking.staged_because;
  note_staging(work, asking);
  asking.granted = true;
  return content;
}

std::vector<tensor_view> publisher::sources_for(const put& work, const reader& asking) const {
  auto sources = work.order.tensors;
  for (std::size_t index = 0; asking.staged && index < sources.size(); ++index)
    sources[index] = staged_view(work, index);
  return sources;
}

void publisher::expose(put& work, reader& asking) {
  if (asking.exposed || asking.exposing != 0)
    return;
  const auto& path = host_.path(asking.link.path);
  auto sources = sources_for(work, asking);
  const auto made = std::make_shared<exposures::element_type>();
  const auto is_slow = [&path](const tensor_view& each) {
    return each.elements() != 0 && path->exposes_slowly(each);
  };
  // What lies in the pool was registered with it.
  if (asking.staged || std::ranges::none_of(sources, is_slow)) {
    *made = expose_all(*path, asking.link.channel, sources);
    asking.exposed = made;
    return;
  }
  asking.exposing = ++last_job_;
  host_.run(
      [made, path, channel = asking.link.channel, sources = std::move(sources)] {
        *made = guarded([&] { return expose_all(*path, channel, sources); });
      },
      [this, id = work.order.facts.id, job = asking.exposing, made] { on_exposed(id, job, made); });
  ++work.slow_exposures;
}

void publisher::on_exposed(operation_id id, std::uint64_t job, const exposures& made) {
  // The caller may unmap its tensors once the put has ended, so that waits for the withdrawal.
  const auto withdraw = [this, id, made](void*) {
    host_.run([made] { *made = {}; },
              [this, id] {
                auto& work = puts_.at(id);
                --work.slow_exposures;
                advance(work);
              });
  };
  exposures held{made.get(), withdraw};
  auto& work = puts_.at(id);
  for (auto& [key, each] : work.readers)
    if (each.exposing == job) {
      each.exposing = 0;
      each.exposed = held;
    }
  advance(work);
}

void publisher::keep_while_open(put& work, const exposure& exposed) {
  if (!work.order.gpu)
    return;
  const auto wait = [this, &work] {
    auto lease = work.open_memory.lock();
    if (lease.use_count() == 0) {
      work.open_memory = lease = host_.make_lease(work.order.facts.id, nullptr);
      ++work.open_memory_leases;
    }
    return lease;
  };
  cuda::loan_table::keep_while_open(exposed, {work.order.keep_alive, work.size(), wait});
}

void publisher::note_staging(const put& work, const reader& asking) {
  if (!asking.staged || work.order.stage || asking.mode == read_mode::borrow ||
      asking.mode == read_mode::faster_copy)
    return;
  ++staging_fallbacks_;
  // A receiver that asks for the staging logs its own reason. For a CPU's tensor with short runs,
  // staging is the best way there is.
  if (!asking.staged_because.empty())
    note_warning("relay_staging", asking.staged_because,
                 "a relay stages tensors through its pool: " + asking.staged_because, 1,
                 work.order.gpu ? log_level::warning : log_level::info);
}

} // namespace towpath::detail::relay
