// What surrounds a transport's transfers and pulls: the gate, the wait for the GPU, and the stages.

#include <towpath/core/executor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/messages/transfer.hpp>
#include <towpath/transports/transport.hpp>

#include <algorithm>

namespace towpath {
namespace {

using gpu::stop_check;

stop_check stop_check_for(const stop_gate& gate, time_point deadline) {
  return [&gate, deadline] {
    return gate.stopped() || (deadline != never && steady_clock::now() >= deadline);
  };
}

template <class Request>
status begin(Request& request, const stop_check& stopped) {
  return request.gate.begin() ? request.gpu.wait_until_ready(stopped) : transfer_stopped();
}

bool goes_at_once(const transport& path, const transfer_request& request) {
  return request.stage_ends.empty() || path.runs_stages() || (request.gpu && path.maps_arenas());
}

/// Cuts a request into one for each stage, and sums their reports.
class stage_sequence {
public:
  explicit stage_sequence(const transfer_request& whole)
      : whole_(whole), stage_{whole.direction, whole.remote,  {},
                              whole.pages,     whole.kernels, whole.gpu},
        total_{.current = whole.pages.size()} {}

  bool has_ended() const { return index_ == whole_.stage_ends.size(); }
  const transfer_report& total() const { return total_; }

  const transfer_request& next() {
    const auto& layout = *whole_.layout;
    const auto groups = layout.groups.begin();
    stage_.layout = std::make_shared<packed_layout>(
        packed_layout{{groups + (index_ == 0 ? 0 : whole_.stage_ends[index_ - 1]),
                       groups + whole_.stage_ends[index_]},
                      layout.record_bytes,
                      layout.checksums});
    return stage_;
  }

  void add(const transfer_report& part) {
    total_.checksums.resize(part.checksums.size());
    std::ranges::transform(total_.checksums, part.checksums, total_.checksums.begin(), std::plus{});
    total_.current = std::min(total_.current, part.current);
    if (whole_.on_stage && total_.current == whole_.pages.size())
      whole_.on_stage(index_);
    ++index_;
  }

private:
  const transfer_request& whole_;
  transfer_request stage_;
  transfer_report total_;
  std::size_t index_ = 0;
};

/// What an asynchronous transport refers to until it reports. It does not own the transport, whose
/// threads would otherwise be able to destroy it, and which ends all its transfers when it stops.
template <class Request>
struct posted {
  transport& path;
  channel_id channel;
  std::shared_ptr<Request> request;
  stop_check stopped;
  transfer_callback done;
};

void start_stage(const std::shared_ptr<posted<transfer_request>>& work,
                 const std::shared_ptr<stage_sequence>& stages) {
  if (stages->has_ended())
    return work->done(stages->total());
  if (work->stopped())
    return work->done(transfer_stopped());
  work->path.start_transfer(work->channel, stages->next(), work->stopped,
                            [work, stages](result<transfer_report> part) {
                              if (!part)
                                return work->done(std::move(part));
                              stages->add(*part);
                              start_stage(work, stages);
                            });
}

void start(const std::shared_ptr<posted<transfer_request>>& work) {
  if (!goes_at_once(work->path, *work->request))
    return start_stage(work, std::make_shared<stage_sequence>(*work->request));
  work->path.start_transfer(
      work->channel, *work->request, work->stopped,
      [work](result<transfer_report> report) { work->done(std::move(report)); });
}

void start(const std::shared_ptr<posted<pull_request>>& work) {
  work->path.start_pull(work->channel, *work->request, work->stopped,
                        [work](result<transfer_report> report) { work->done(std::move(report)); });
}

template <class Request>
void start_when_ready(const std::shared_ptr<transport>& path, channel_id channel,
                      std::shared_ptr<Request> request, executor& blocking, transfer_callback done,
                      time_point deadline) {
  auto stopped = stop_check_for(request->gate, deadline);
  const auto work = std::make_shared<posted<Request>>(
      posted<Request>{*path, channel, std::move(request), std::move(stopped), std::move(done)});
  const auto proceed = [path, work] {
    if (const auto begun = begin(*work->request, work->stopped))
      start(work);
    else
      work->done(begun.error());
  };
  if (work->request->gpu.is_ready())
    proceed();
  else
    blocking.post(proceed);
}

} // namespace

result<transfer_report> run_transfer(transport& path, channel_id channel, transfer_request& request,
                                     time_point deadline) try {
  if (request.local_work)
    return run_local_copy(request, deadline);
  const auto stopped = stop_check_for(request.gate, deadline);
  TOWPATH_CHECK(begin(request, stopped));
  if (goes_at_once(path, request))
    return path.transfer(channel, request, stopped);
  stage_sequence stages{request};
  while (!stages.has_ended()) {
    if (stopped())
      return transfer_stopped();
    TOWPATH_TRY(part, path.transfer(channel, stages.next(), stopped));
    stages.add(part);
  }
  return stages.total();
} catch (...) {
  return current_error();
}

result<transfer_report> run_local_copy(transfer_request& request, time_point deadline) {
  const auto stopped = stop_check_for(request.gate, deadline);
  TOWPATH_CHECK(request.local_work ? begin(request, stopped) : transfer_stopped());
  return guarded([&] { return request.local_work(request, stopped); });
}

result<transfer_report> run_transfer(transport& path, channel_id channel,
                                     pull_request& request) try {
  const auto stopped = stop_check_for(request.gate, never);
  TOWPATH_CHECK(begin(request, stopped));
  TOWPATH_CHECK(gpu::holds(request.destination) ? path.pull_to_gpu(channel, request, stopped)
                                                : path.pull(channel, request, stopped));
  return transfer_report{};
} catch (...) {
  return current_error();
}

void post_transfer(const std::shared_ptr<transport>& path, channel_id channel,
                   std::shared_ptr<transfer_request> request, executor& blocking,
                   transfer_callback done, time_point deadline) {
  if (path->is_asynchronous() && !request->local_work)
    return start_when_ready(path, channel, std::move(request), blocking, std::move(done), deadline);
  blocking.post([path, channel, request = std::move(request), done = std::move(done), deadline] {
    done(run_transfer(*path, channel, *request, deadline));
  });
}

void post_transfer(const std::shared_ptr<transport>& path, channel_id channel,
                   std::shared_ptr<pull_request> request, executor& blocking,
                   transfer_callback done) {
  if (path->is_asynchronous() && request->source.key.empty())
    return start_when_ready(path, channel, std::move(request), blocking, std::move(done), never);
  blocking.post([path, channel, request = std::move(request), done = std::move(done)] {
    done(run_transfer(*path, channel, *request));
  });
}

} // namespace towpath
