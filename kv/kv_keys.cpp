#include <towpath/kv/kv_keys.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/kv/key_contents.hpp>
#include <towpath/kv/limits.hpp>

#include <sodium.h>

#include <algorithm>

// docs/formats.md specifies these keys. Changing one byte of the input orphans all stored blocks.
namespace towpath {
namespace {

constexpr std::uint32_t key_format = 1;

/// Keeps the hashes' inputs apart.
enum class domain : std::uint8_t { shape = 1, root = 2, tokens = 3, engine = 4, group = 5 };

/// Ends the keys of a model with several groups. Another key has it by a chance of one in 2^32,
/// which only changes when its block is evicted.
constexpr std::array<std::uint8_t, 4> group_mark{'t', 'o', 'w', 'g'};

block_key marked(block_key key) {
  std::ranges::copy(group_mark, key.bytes.end() - group_mark.size());
  return key;
}

bool has_groups(const kv_model& model) {
  return std::ranges::any_of(model.layers, &layer_shape::group_number);
}

block_key digest(std::span<const std::byte> input) {
  block_key key;
  ::crypto_generichash_blake2b(key.bytes.data(), key.bytes.size(),
                               reinterpret_cast<const unsigned char*>(input.data()), input.size(),
                               nullptr, 0);
  return key;
}

/// Hashes `domain`, a key and a payload, reusing one buffer.
class linker {
public:
  block_key operator()(domain tag, const block_key& before, std::span<const std::byte> payload) {
    input_.resize(1 + sizeof before + payload.size());
    input_[0] = static_cast<std::byte>(tag);
    std::memcpy(&input_[1], &before, sizeof before);
    std::copy_n(payload.data(), payload.size(), input_.data() + 1 + sizeof before);
    return digest(input_);
  }

private:
  byte_buffer input_;
};

struct seed {
  std::shared_ptr<kv_keys::contents> contents;
  block_key root;
};

result<seed> start_keys(const kv_model& model, const kv_scope& scope, std::size_t blocks) {
  TOWPATH_CHECK(model.validate());
  if (scope.salt.size() > kv::max_name_bytes)
    return fail(errc::invalid_argument, "the salt has {} bytes; the limit is {}", scope.salt.size(),
                kv::max_name_bytes);
  if (blocks > kv::max_blocks_per_call)
    return fail(errc::invalid_argument, "the request has {} blocks; the limit is {}", blocks,
                kv::max_blocks_per_call);
  auto contents =
      std::make_shared<kv_keys::contents>(kv_keys::contents{.model = model.name,
                                                            .revision = model.revision,
                                                            .tenant = scope.salt,
                                                            .shape = kv::shape_digest(model)});
  contents->blocks.reserve(blocks);
  wire_writer write;
  write(domain::root, key_format, contents->shape, model.name, model.revision, scope.salt,
        scope.extra);
  return seed{std::move(contents), digest(write.take())};
}

} // namespace

block_key kv::shape_digest(const kv_model& model) {
  ensure_sodium();
  wire_writer write;
  write(domain::shape, model.type, model.block_tokens,
        static_cast<std::uint32_t>(model.layers.size()));
  for (const auto& layer : model.layers)
    write(layer.kv_heads, layer.key_size, layer.value_size, layer.kind, layer.window);
  if (has_groups(model) || std::ranges::any_of(model.layers, &layer_shape::stage))
    for (const auto& layer : model.layers)
      write(layer.group_number(), layer.stage);
  return digest(write.take());
}

bool kv::needs_descendants(const block_key& key) {
  return std::ranges::equal(std::span{key.bytes}.last(group_mark.size()), group_mark);
}

result<kv_keys> kv_keys::from_tokens(const kv_model& model, std::span<const token_id> tokens,
                                     const kv_scope& scope) {
  const auto blocks = tokens.size() / std::max(model.block_tokens, 1U);
  TOWPATH_TRY(start, start_keys(model, scope, blocks));
  linker link;
  auto key = start.root;
  const bool grouped = has_groups(model);
  for (std::size_t block = 0; block < blocks; ++block) {
    key = link(domain::tokens, key,
               std::as_bytes(tokens.subspan(block * model.block_tokens, model.block_tokens)));
    start.contents->blocks.push_back(grouped ? marked(key) : key);
  }
  return kv_keys{std::move(start.contents)};
}

result<kv_keys> kv_keys::from_engine(const kv_model& model, std::span<const std::string> keys,
                                     const kv_scope& scope, const key_relation& relation) {
  TOWPATH_TRY(start, start_keys(model, scope, keys.size()));
  linker link;
  const auto key_for = [&, grouped = has_groups(model)](const std::string& name) {
    const auto key = link(domain::engine, start.root, std::as_bytes(std::span{name}));
    return grouped ? marked(key) : key;
  };
  for (const auto& name : keys)
    start.contents->blocks.push_back(key_for(name));
  start.contents->chained = relation.chained;
  if (relation.parent)
    start.contents->parent = key_for(*relation.parent);
  return kv_keys{std::move(start.contents)};
}

result<kv_keys> kv_keys::of_group(std::uint32_t group, std::size_t first, std::size_t end) const {
  const auto& own = internals();
  if (group == 0 || own.group != 0)
    return fail(errc::invalid_argument,
                "the keys of group {} cannot be made from those of group {}", group, own.group);
  if (first > end || end > size())
    return fail(errc::invalid_argument, "{} keys have no positions from {} up to {}", size(), first,
                end);
  auto contents = std::make_shared<kv_keys::contents>(kv_keys::contents{.model = own.model,
                                                                        .revision = own.revision,
                                                                        .tenant = own.tenant,
                                                                        .shape = own.shape,
                                                                        .group = group});
  linker link;
  for (const auto& key : blocks().subspan(first, end - first))
    contents->blocks.push_back(
        marked(link(domain::group, key, std::as_bytes(std::span{&group, 1}))));
  if (end != 0)
    contents->parent = own.blocks[end - 1];
  return kv_keys{std::move(contents)};
}

kv_keys kv_keys::after(const kv_keys& earlier) const {
  auto contents = std::make_shared<kv_keys::contents>(internals());
  if (earlier.size() != 0)
    contents->parent = earlier.blocks().back();
  return kv_keys{std::move(contents)};
}

kv_keys kv_keys::unchained() const {
  auto contents = std::make_shared<kv_keys::contents>(internals());
  contents->chained = false;
  return kv_keys{std::move(contents)};
}

std::span<const block_key> kv_keys::blocks() const {
  return internals().blocks;
}

const kv_keys::contents& kv_keys::internals() const {
  static const contents none;
  return contents_ ? *contents_ : none;
}

} // namespace towpath
