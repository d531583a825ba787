#include <towpath/experts/checkpoint/checkpoint.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/checkpoint/gguf_model.hpp>
#include <towpath/experts/checkpoint/stored_formats.hpp>
#include <towpath/experts/weights/expert_rows.hpp>
#include <towpath/experts/weights/packing.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t sampled_values = 32;

template <class T, std::size_t Size>
void mix(std::uint64_t& digest, std::span<T, Size> values) {
  digest = checksum_of(std::as_bytes(values), digest);
}

/// Returns an expert's fingerprint, and packs its weights if `into` is not null.
result<std::uint64_t> read_expert(const expert_source& source, std::uint32_t index,
                                  const expert* into) {
  std::uint64_t digest = 0;
  std::vector<float> values;
  for (const auto& matrix : source) {
    const auto& layout = matrix.layout;
    const auto kind = &matrix == &source.back()       ? projection::down
                      : &matrix == &source.back() - 1 ? projection::up
                                                      : projection::gate;
    values.resize(layout.inputs);
    const auto take = [&](std::size_t at, const source_row& row, float bias) {
      row.widen(values);
      mix(digest, std::span{values});
      mix(digest, std::span{&bias, 1});
      if (into == nullptr)
        return;
      const auto& [packed, output] = place_of(*into, kind, at);
      const source_row widened{weight_format::f32, row.inputs,
                               std::as_bytes(std::span{values}).data()};
      pack_row(packed, output, packed.format == row.format ? row : widened);
      if (packed.bias != nullptr)
        packed.bias[output] = bias;
    };
    TOWPATH_CHECK(matrix.read(index, layout.outputs, layout.inputs, take));
  }
  return digest;
}

/// transformers applies an adapter that lies beside the weights, and a host does not.
status check_adapter(const file_opener& open_file) {
  if (!open_file("adapter_config.json"))
    return {};
  const auto tensors = tensor_directory::open(open_file, "adapter_model.safetensors");
  const auto changed = tensors ? tensors->first_under("") : "";
  if (tensors && changed.empty())
    return {};
  return fail(
      errc::invalid_argument,
      "adapter_config.json adds a PEFT adapter that {}, and a host applies no adapter; merge it "
      "with merge_and_unload and save_pretrained, or remove adapter_config.json",
      tensors ? "changes experts, with " + printable(changed) : "may change experts");
}

/// Names the quantisation in an error about the tensors.
error with_quantisation(const quantisation_config& quantisation, const error& problem) {
  if (quantisation.name.empty() || problem.code == errc::not_found)
    return problem;
  const auto subject = "the checkpoint is quantised with " + quote(quantisation.name);
  if (quantisation.method != quantisation_method::other)
    return about(subject, problem);
  return fail(
      errc::invalid_argument,
      "{}, and a host takes experts only as floats, FP8, MXFP4, NVFP4, compressed-tensors, GPTQ, "
      "AWQ or GGUF; serve one of those, or the original weights with experts_quantize ({})",
      subject, problem.message);
}

} // namespace

result<described_checkpoint> checkpoint::describe(const file_opener& open_file,
                                                  std::string_view changes) {
  if (const auto first = open_file(gguf_part(1)); first || first.error().code != errc::not_found) {
    TOWPATH_TRY(model, gguf_model::open(open_file));
    const auto config = model.config();
    return described_checkpoint{config, expert_locator{[model = std::move(model)](expert_id id) {
                                  return model.locate(id);
                                }}};
  }
  TOWPATH_TRY(text, read_whole(open_file, config_file));
  TOWPATH_TRY(config, model_config::parse(text, changes));
  TOWPATH_CHECK(check_adapter(open_file));
  auto tensors = tensor_directory::open(open_file, config.weights_file);
  if (!tensors)
    return described_checkpoint{config, tensors.error()};
  return described_checkpoint{
      config, expert_locator{[config = config, tensors = std::move(*tensors)](expert_id id) {
        return locate(tensors, config, id);
      }}};
}

result<std::shared_ptr<checkpoint>> checkpoint::open(const file_opener& open_file,
                                                     std::optional<weight_format> quantised) {
  TOWPATH_TRY(described, describe(open_file));
  return open(std::move(described), quantised);
}

result<std::shared_ptr<checkpoint>> checkpoint::open(described_checkpoint described,
                                                     std::optional<weight_format> quantised) {
  TOWPATH_CHECK(described.locator);
  auto made = std::make_shared<checkpoint>();
  made->config_ = std::move(described.config);
  made->locate_ = std::move(*described.locator);
  made->quantised_ = quantised;
  if (const auto surveyed = made->survey(); !surveyed)
    return with_quantisation(made->config_.quantisation, surveyed.error());
  return made;
}

expert_shape checkpoint::shape_in(const expert_source& source, std::uint32_t layer) const {
  const auto kept = [this](const matrix_source& matrix) {
    return quantised_ ? matrix_format{*quantised_} : matrix.format;
  };
  return {config_.hidden,
          config_.intermediate,
          config_.activation_of(layer),
          {kept(source.front()), kept(source[source.size() - 2]), kept(source.back())},
          source.back().read_biases != nullptr};
}

status checkpoint::survey() {
  const std::array sizes{config_.hidden, config_.intermediate, config_.experts_per_layer};
  mix(fingerprint_, std::span{sizes});
  mix(fingerprint_, std::span{config_.layers});
  const auto terms = config_.activation_terms();
  mix(fingerprint_, std::span{terms});
  outline_ = outline_of(fingerprint_);
  for (const auto layer : config_.layers)
    for (std::uint32_t index = 0; index < config_.experts_per_layer; ++index) {
      auto found = locate_({layer, index});
      if (!found && found.error().code == errc::not_found) {
        whole_ = whole_ ? found.error() : whole_;
        continue;
      }
      TOWPATH_TRY(source, std::move(found));
      const auto shape = shape_in(source, layer);
      for (const auto& each : shape.formats)
        formats_.insert(each.format);
      shapes_[{layer, index}] = shape;
      shape_ = shape.bytes() > shape_.bytes() ? shape : shape_;
      std::vector<float> sample(std::min(sampled_values, source.back().layout.inputs));
      TOWPATH_CHECK(source.back().read(
          index, 1, sample.size(), [&](auto, const source_row& row, float) { row.widen(sample); }));
      mix(fingerprint_, std::span{sample});
    }
  shape_.mixed = formats_.size() > 1;
  return shapes_.empty() ? whole_ : status{};
}

result<expert_shape> checkpoint::shape_of(expert_id id) const {
  if (const auto found = shapes_.find(id); found != shapes_.end())
    return found->second;
  if (id.index < config_.experts_per_layer && std::ranges::binary_search(config_.layers, id.layer))
    TOWPATH_CHECK(locate_(id));
  return fail(errc::invalid_argument, "the model has no expert {} of layer {}", id.index, id.layer);
}

result<std::uint64_t> checkpoint::fingerprint_of(expert_id id) const {
  TOWPATH_TRY(source, locate_(id));
  return read_expert(source, id.index, nullptr);
}

result<expert_ptr> checkpoint::load(expert_id id, std::shared_ptr<expert> blank) const {
  TOWPATH_TRY(shape, shape_of(id));
  TOWPATH_TRY(source, locate_(id));
  // An order of the inputs is read anew, and decides what the memory must hold.
  if (shape_in(source, id.layer).formats != shape.formats)
    return fail(errc::invalid_argument,
                "the checkpoint has been written to since it was opened; restart the host");
  TOWPATH_TRY(made,
              blank ? result<std::shared_ptr<expert>>{std::move(blank)} : expert::create(shape));
  TOWPATH_TRY(digest, read_expert(source, id.index, made.get()));
  made->fingerprint = digest;
  return expert_ptr{made};
}

} // namespace towpath::detail::experts
