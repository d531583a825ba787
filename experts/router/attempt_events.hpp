#pragma once

#include <towpath/core/guarded.hpp>
#include <towpath/experts/router/router.hpp>

#include <algorithm>

namespace towpath::detail::experts {

/// Brings the events of one attempt to reach a host to the router, unless it has dropped that
/// attempt. Replies go straight to the link, past the router's lock.
class router::attempt_events final : public link_events,
                                     public transport_events,
                                     public std::enable_shared_from_this<attempt_events> {
public:
  attempt_events(std::weak_ptr<router> owner, std::shared_ptr<host_link> link)
      : owner_(std::move(owner)), link_(std::move(link)) {}

  void on_survey(const link_attempt& attempt, const result<host_list>& listed) {
    update([&](router& self, host& each) {
      self.on_survey(each, attempt, listed, shared_from_this());
    });
  }

  void on_ticket() override {
    update([this](router& self, host& each) {
      (is_search(each) ? each.search->peer : each.peer).on_ticket(self.now());
      self.wake_();
    });
  }

  void on_opened(const std::shared_ptr<transport>& path, channel_id channel) override {
    link_->on_opened(path, channel);
  }

  void on_frame(frame content) override {
    if (content.kind == frame_kind::reply)
      return link_->on_reply(std::move(content));
    auto offer = decode_catalogue(content.payload);
    if (!offer)
      return on_closed(offer.error());
    update([&](router& self, host& each) {
      if (is_search(each))
        self.adopt(each, std::move(*each.search));
      self.on_catalogue(each, std::move(*offer));
    });
  }

  void on_closed(const error& reason) override {
    update([&](router& self, host& each) {
      if (!is_search(each))
        return self.on_failed(each, reason);
      each.search->link = nullptr;
      each.search->peer.on_failed(reason, self.now());
      self.wake_();
    });
  }

  /// Stands in for the dialer, since a worker has no control port. It blocks.
  void connect(foreign_worker& worker) {
    std::shared_ptr<const route_table> table;
    if (!update([&table](router& self, host&) { table = self.table(); }))
      return;
    const auto path = guarded([&] { return worker.connect(*table); });
    if (!path)
      return on_closed(path.error());
    worker_path_ = *path;
    worker_path_->start(shared_from_this());
    if (const auto dialed = guarded([this] { return worker_path_->dial({}); }); !dialed)
      on_closed(dialed.error());
    if (!update([this](router&, host& each) { each.worker_path = worker_path_; }))
      worker_path_->stop();
  }

  // The events of a worker's own transport.
  void on_opened(channel_id channel) override { on_opened(worker_path_, channel); }
  void on_frame(channel_id, frame content) override { on_frame(std::move(content)); }
  void on_closed(channel_id, const error& reason) override { on_closed(reason); }

private:
  bool is_search(const host& each) const { return each.search && each.search->link == link_; }

  /// Runs `action` under the router's lock. False if the attempt has been dropped.
  template <class Action>
  bool update(Action action) {
    const auto self = owner_.lock();
    if (!self)
      return false;
    const std::lock_guard lock{self->mutex_};
    const auto each = std::ranges::find_if(
        self->hosts_, [this](const host& one) { return one.link == link_ || is_search(one); });
    if (each == self->hosts_.end())
      return false;
    action(*self, *each);
    return true;
  }

  std::weak_ptr<router> owner_;
  std::shared_ptr<host_link> link_;
  std::shared_ptr<transport> worker_path_;
};

} // namespace towpath::detail::experts
