#include <towpath/cli/commands.hpp>

#include <towpath/cli/output.hpp>
#include <towpath/cli/service_manager.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/units.hpp>
#include <towpath/node/config/settings.hpp>
#include <towpath/node/server.hpp>

#include <csignal>
#include <future>

#include <malloc.h>
#include <sys/resource.h>

namespace towpath::cli {
namespace {

result<serve_settings> settings_of(const serve_options& options) {
  serve_settings settings;
  if (options.config_file)
    TOWPATH_CHECK(apply_config_file(settings, *options.config_file));
  for (const auto& each : all_settings())
    if (const auto given = options.flags.find(std::string{each.key}); given != options.flags.end())
      if (const auto applied = apply_setting(settings, each, given->second); !applied)
        return about(flag_of(each), applied.error());
  return settings;
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0)
    return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

} // namespace

status serve(const serve_options& options) {
  TOWPATH_TRY(settings, settings_of(options));
  set_log_level(settings.logging);
  set_json_logs(settings.json_logs);
  raise_descriptor_limit();
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  // Left to adapt, each thread's heap would keep the largest batches that it has seen.
  if (!settings.node.experts.checkpoint.empty())
    ::mallopt(M_MMAP_THRESHOLD, mib); // NOLINT(concurrency-mt-unsafe): no thread has started

  std::promise<error> failure;
  auto failed = failure.get_future();
  TOWPATH_TRY(node, server::start(settings.node, server::reach::control_port,
                                  [&failure](const error& cause) {
                                    failure.set_value(cause);
                                    ::kill(::getpid(), SIGTERM);
                                  }));
  // Blocked only now, so that a start that takes long can be interrupted.
  sigset_t stop_signals;
  ::sigemptyset(&stop_signals);
  ::sigaddset(&stop_signals, SIGINT);
  ::sigaddset(&stop_signals, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  log(log_level::info, "serving {} of memory on {}", format_size(settings.node.memory),
      node->address());
  if (const auto said = print(fmt::format("ready {}\n", node->address())); !said)
    log(log_level::warning, "{}", said.error().message);
  notify_service_manager("READY=1");
  int received = 0;
  ::sigwait(&stop_signals, &received);
  notify_service_manager("STOPPING=1");
  if (failed.wait_for(duration::zero()) != std::future_status::ready)
    node->drain(settings.drain_timeout);
  node = nullptr;
  if (failed.wait_for(duration::zero()) == std::future_status::ready)
    return failed.get();
  log(log_level::info, "stopped");
  return {};
}

} // namespace towpath::cli
