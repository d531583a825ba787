// Two actors of a user's: an encoder that hands batches of features to a decoder, each through a
// relay actor of its own. They never block and use only their system's clock, so they run the same
// in a real system and under the simulator.

#pragma once

#include <towpath/relay/relay_actor.hpp>

#include <caf/after.hpp>
#include <caf/event_based_actor.hpp>

#include <numeric>

namespace pipeline {

using towpath::errc;
using towpath::error;
namespace msg = towpath::msg;

/// Each actor calls it once, with its outcome, and then ends.
using report = std::function<void(const towpath::status&)>;

constexpr int batches = 8;
constexpr int rows = 64;
constexpr int width = 256;
constexpr std::chrono::seconds timeout{10};

inline std::vector<float> features_of(int batch) {
  std::vector<float> values(std::size_t{rows} * width);
  std::iota(values.begin(), values.end(), static_cast<float>(batch));
  return values;
}

inline towpath::tensor_view view_of(std::vector<float>& values) {
  return towpath::tensor_view::contiguous(values.data(), towpath::dtype::f32, {rows, width});
}

inline void finish(caf::event_based_actor* self, const report& done,
                   const towpath::status& outcome) {
  done(outcome);
  self->quit();
}

/// A request fails in CAF itself only if the relay has stopped.
inline auto on_relay_lost(caf::event_based_actor* self, const report& done) {
  return [=](const caf::error&) {
    finish(self, done, error{errc::peer_lost, "the relay stopped"});
  };
}

inline void encode_from(int batch, caf::event_based_actor* self, const towpath::relay_actor& relay,
                        const caf::actor& decoder, const report& done) {
  if (batch == batches)
    return finish(self, done, {});
  const auto on_ended = [=](const msg::relay_done& ended) {
    if (!ended.outcome)
      return finish(self, done, ended.outcome);
    encode_from(batch + 1, self, relay, decoder, done);
  };
  const auto on_published = [=](const msg::relay_published& published) {
    if (!published.metadata)
      return finish(self, done, published.metadata.error());
    // As text, the metadata could go to another process just as well.
    self->send(decoder, batch, published.metadata->serialize());
    self->request(relay, caf::infinite, msg::relay_wait{published.metadata->put})
        .then(on_ended, on_relay_lost(self, done));
  };
  const auto features = std::make_shared<std::vector<float>>(features_of(batch));
  self->request(relay, caf::infinite,
                msg::relay_put{.tensors = {view_of(*features)},
                               .options = {.timeout = timeout},
                               .keep_alive = features})
      .then(on_published, on_relay_lost(self, done));
}

/// Puts each batch, tells the decoder of it, and goes on when it has been received.
inline void encoder(caf::event_based_actor* self, const towpath::relay_actor& relay,
                    const caf::actor& decoder, const report& done) {
  encode_from(0, self, relay, decoder, done);
}

/// Gets each batch that it is told of, and checks its bytes. Wrong ones are an `internal` error.
inline caf::behavior decoder(caf::event_based_actor* self, const towpath::relay_actor& relay,
                             const report& done) {
  const auto received = std::make_shared<int>(0);
  const auto on_batch = [=](int batch, const std::string& text) {
    const auto metadata = towpath::relay_metadata::parse(text);
    if (!metadata)
      return finish(self, done, metadata.error());
    const auto features = std::make_shared<std::vector<float>>(std::size_t{rows} * width);
    const auto on_ended = [=](const msg::relay_done& ended) {
      if (!ended.outcome)
        finish(self, done, ended.outcome);
      else if (*features != features_of(batch))
        finish(self, done, error{errc::internal, "a batch has wrong bytes"});
      else if (++*received == batches)
        finish(self, done, {});
    };
    self->request(relay, caf::infinite,
                  msg::relay_get{.metadata = *metadata,
                                 .destinations = {view_of(*features)},
                                 .options = {.timeout = timeout},
                                 .keep_alive = features})
        .then(on_ended, on_relay_lost(self, done));
  };
  return {on_batch, caf::after(2 * timeout) >> [=] {
            finish(self, done, error{errc::timeout, "the encoder is silent"});
          }};
}

} // namespace pipeline
