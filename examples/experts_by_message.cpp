// Hosts a model's experts in one's own CAF system, and runs a batch through them from one's own
// actor. The model is made up here: one layer with four tiny experts.

#include <towpath/node/expert_router.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>

#include <array>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

using towpath::dtype;
using towpath::tensor_view;

constexpr std::size_t experts = 4;
constexpr std::size_t width = 8;
constexpr std::size_t tokens = 3;
constexpr std::size_t top_k = 2;

using row = std::array<float, width>;
using matrix = std::array<row, width>;

/// Each expert has a gate, an up and a down projection.
using model = std::array<std::array<matrix, 3>, experts>;

struct batch {
  std::array<row, tokens> x{};
  std::array<std::int32_t, tokens * top_k> ids{0, 3, 2, 1, 3, 2};
  std::array<float, tokens * top_k> weights{0.5F, 0.5F, 0.9F, 0.1F, 0.25F, 0.75F};
  std::array<row, tokens> out{};
};

template <std::size_t Rows>
void make_up(std::array<row, Rows>& rows) {
  static float angle = 0;
  for (auto& each : rows)
    for (auto& value : each)
      value = std::sin(angle += 1.7F);
}

/// Writes a checkpoint as Hugging Face would, into a new temporary folder.
std::string save(const model& weights) {
  std::string folder = std::filesystem::temp_directory_path() / "experts-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr)
    throw std::runtime_error{"cannot create " + folder};
  std::ofstream{folder + "/config.json"}
      << R"({"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 4,
             "hidden_size": 8, "moe_intermediate_size": 8})";
  const std::array<std::string, 3> names{"gate_proj", "up_proj", "down_proj"};
  std::string header;
  for (std::size_t at = 0; at < experts * 3; ++at)
    header += (at == 0 ? "{" : ",") + ("\"model.layers.0.mlp.experts." + std::to_string(at / 3)) +
              "." + names[at % 3] + R"(.weight": {"dtype": "F32", "shape": [8, 8], )" +
              R"("data_offsets": [)" + std::to_string(at * sizeof(matrix)) + "," +
              std::to_string((at + 1) * sizeof(matrix)) + "]}";
  header += "}";
  const std::uint64_t length = header.size();
  std::ofstream file{folder + "/model.safetensors", std::ios::binary};
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  file.write(reinterpret_cast<const char*>(&weights), sizeof weights);
  return folder;
}

row times(const matrix& weights, const row& in) {
  row out{};
  for (std::size_t at = 0; at < width * width; ++at)
    out[at / width] += weights[at / width][at % width] * in[at % width];
  return out;
}

/// How far `out` is from the plain computation, at most.
float largest_error(const model& weights, const batch& done) {
  auto left = done.out;
  for (std::size_t choice = 0; choice < tokens * top_k; ++choice) {
    const auto& [gate, up, down] = weights.at(done.ids[choice]);
    const auto token = choice / top_k;
    const auto gated = times(gate, done.x[token]);
    auto middle = times(up, done.x[token]);
    for (std::size_t at = 0; at < width; ++at)
      middle[at] *= gated[at] / (1 + std::exp(-gated[at]));
    const auto result = times(down, middle);
    for (std::size_t at = 0; at < width; ++at)
      left[token][at] -= done.weights[choice] * result[at];
  }
  float largest = 0;
  for (const auto& each : left)
    for (const auto value : each)
      largest = std::max(largest, std::isnan(value) ? INFINITY : std::abs(value));
  return largest;
}

void run_layer(caf::event_based_actor* self, const towpath::expert_router_actor& router,
               const std::shared_ptr<batch>& work) {
  const towpath::msg::expert_request request{
      .layer = 0,
      .x = tensor_view::contiguous(&work->x, dtype::f32, {tokens, width}),
      .expert_ids = tensor_view::contiguous(&work->ids, dtype::i32, {tokens, top_k}),
      .weights = tensor_view::contiguous(&work->weights, dtype::f32, {tokens, top_k}),
      .out = tensor_view::contiguous(&work->out, dtype::f32, {tokens, width}),
      .keep_alive = work};
  self->request(router, caf::infinite, request).then([](const towpath::msg::expert_reply& reply) {
    if (!reply.outcome)
      std::cerr << "error: " << reply.outcome.error().message << '\n';
  });
}

int run(const std::string& folder, const model& weights) {
  caf::actor_system_config config;
  caf::actor_system system{config};

  // Declared after the system, which waits for all actors when it is destroyed.
  const auto node =
      towpath::local_node::spawn(system, {.memory = 16 << 20, .experts = {.checkpoint = folder}});
  const auto router = node ? towpath::spawn_expert_router(*node) : node.error();
  if (!router) {
    std::cerr << "error: " << router.error().message << '\n';
    return 1;
  }

  const auto work = std::make_shared<batch>();
  make_up(work->x);
  const caf::scoped_actor self{system};
  self->wait_for(system.spawn(run_layer, *router, work));

  self->request(node->experts(), caf::infinite, towpath::msg::get_expert_stats{})
      .receive(
          [](const towpath::expert_stats& stats) {
            std::cout << stats.experts << " experts computed " << stats.counters.rows << " rows\n";
          },
          [&system](const caf::error& failure) { std::cerr << system.render(failure) << '\n'; });
  const auto error = largest_error(weights, *work);
  std::cout << "the largest error is " << error << '\n';
  return error < 1e-3F ? 0 : 1;
}

} // namespace

int main() try {
  model weights;
  for (auto& expert : weights)
    for (auto& projection : expert)
      make_up(projection);
  const auto folder = save(weights);
  const auto outcome = run(folder, weights);
  std::filesystem::remove_all(folder);
  return outcome;
} catch (const std::exception& failure) {
  std::cerr << "error: " << failure.what() << '\n';
  return 1;
}
