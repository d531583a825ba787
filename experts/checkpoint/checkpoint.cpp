#include <towpath/experts/checkpoint/checkpoint.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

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
    const bool down = &matrix == &source.back();
    values.resize(matrix.inputs);
    const auto take = [&](std::size_t at, const source_row& row, float bias) {
      row.widen(values);
      mix(digest, std::span{values});
      mix(digest, std::span{&bias, 1});
      if (into == nullptr)
        return;
      const auto& packed = down ? into->down : into->gate_up;
      const auto output =
          down || !into->gate.gated ? at : expert::output_of(at, &matrix == &source[1]);
      const source_row widened{weight_format::f32, row.inputs,
                               std::as_bytes(std::span{values}).data()};
      pack_row(packed, output, packed.format == row.format ? row : widened);
      if (packed.bias != nullptr)
        packed.bias[output] = bias;
    };
    TOWPATH_CHECK(matrix.read(index, matrix.outputs, matrix.inputs, take));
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

} // namespace

result<model_config> checkpoint::read_config(const file_opener& open_file,
                                             std::string_view changes) {
  TOWPATH_TRY(text, read_whole(open_file, config_file));
  TOWPATH_TRY(config, model_config::parse(text, changes));
  TOWPATH_CHECK(check_adapter(open_file));
  return std::move(config);
}

result<std::shared_ptr<checkpoint>> checkpoint::open(const file_opener& open_file,
                                                     std::optional<weight_format> quantised) {
  TOWPATH_TRY(config, read_config(open_file));
  return open(open_file, std::move(config), quantised);
}

result<std::shared_ptr<checkpoint>> checkpoint::open(const file_opener& open_file,
                                                     model_config config,
                                                     std::optional<weight_format> quantised) {
  TOWPATH_TRY(tensors, tensor_directory::open(open_file, config.weights_file));
  auto made = std::make_shared<checkpoint>();
  made->config_ = std::move(config);
  made->quantised_ = quantised;
  made->tensors_ = std::move(tensors);
  const auto surveyed = made->survey();
  if (surveyed)
    return made;
  // Another method is no fault in itself, since many leave the experts as they were.
  const auto& method = made->config_.quantisation.name;
  if (method.empty() || method == "fp8" || method == "mxfp8" || method == "mxfp4")
    return surveyed.error();
  return fail(
      errc::invalid_argument,
      "the checkpoint is quantised with {}, and a host takes experts only as F32, F16, BF16, "
      "fp8 or mxfp4; serve the original weights, with experts_quantize to make them smaller ({})",
      quote(method), surveyed.error().message);
}

expert_shape checkpoint::shape_of(const expert_source& source, std::uint32_t layer) const {
  // The gate and up matrices are packed as one. FP32 holds the values of any two formats exactly.
  const auto gate = source[0].in_memory();
  const auto first = quantised_                                      ? matrix_format{*quantised_}
                     : gate == source[source.size() - 2].in_memory() ? gate
                                                                     : matrix_format{};
  return {config_.hidden,
          config_.intermediate,
          config_.activation_of(layer),
          first.format,
          first.groups_per_scale,
          source.back().bias.has_value(),
          quantised_ ? first : source.back().in_memory()};
}

status checkpoint::survey() {
  const std::array sizes{config_.hidden, config_.intermediate, config_.experts_per_layer};
  mix(fingerprint_, std::span{sizes});
  mix(fingerprint_, std::span{config_.layers});
  const auto terms = config_.activation_terms();
  mix(fingerprint_, std::span{terms});
  for (const auto layer : config_.layers)
    for (std::uint32_t index = 0; index < config_.experts_per_layer; ++index) {
      TOWPATH_TRY(source, locate(tensors_, config_, {layer, index}));
      const auto shape = shape_of(source, layer);
      formats_.insert({shape.format, shape.down.value_or(matrix_format{}).format});
      bytes_[{layer, index}] = shape.bytes();
      shape_ = shape.bytes() > shape_.bytes() ? shape : shape_;
      std::vector<float> sample(std::min(sampled_values, source.back().inputs));
      TOWPATH_CHECK(source.back().read(
          index, 1, sample.size(), [&](auto, const source_row& row, float) { row.widen(sample); }));
      mix(fingerprint_, std::span{sample});
    }
  shape_.mixed = formats_.size() > 1;
  return {};
}

std::size_t checkpoint::bytes_of(expert_id id) const {
  const auto found = bytes_.find(id);
  return found == bytes_.end() ? 0 : found->second;
}

result<std::uint64_t> checkpoint::fingerprint_of(expert_id id) const {
  TOWPATH_TRY(source, locate(tensors_, config_, id));
  return read_expert(source, id.index, nullptr);
}

result<expert_ptr> checkpoint::load(expert_id id) const {
  if (bytes_of(id) == 0)
    return fail(errc::invalid_argument, "the model has no expert {} of layer {}", id.index,
                id.layer);
  TOWPATH_TRY(source, locate(tensors_, config_, id));
  TOWPATH_TRY(made, expert::create(shape_of(source, id.layer)));
  TOWPATH_TRY(digest, read_expert(source, id.index, made.get()));
  made->fingerprint = digest;
  return expert_ptr{made};
}

} // namespace towpath::detail::experts
