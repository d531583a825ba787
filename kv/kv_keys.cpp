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
enum class domain : std::uint8_t { shape = 1, root = 2, tokens = 3, engine = 4 };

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
    std::ranges::copy(payload, input_.begin() + 1 + sizeof before);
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
  if (blocks > kv::max_blocks_a_call)
    return fail(errc::invalid_argument, "the request has {} blocks; the limit is {}", blocks,
                kv::max_blocks_a_call);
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
  return digest(write.take());
}

result<kv_keys> kv_keys::from_tokens(const kv_model& model, std::span<const token_id> tokens,
                                     const kv_scope& scope) {
  const auto blocks = tokens.size() / std::max(model.block_tokens, 1U);
  TOWPATH_TRY(start, start_keys(model, scope, blocks));
  linker link;
  auto key = start.root;
  for (std::size_t block = 0; block < blocks; ++block) {
    key = link(domain::tokens, key,
               std::as_bytes(tokens.subspan(block * model.block_tokens, model.block_tokens)));
    start.contents->blocks.push_back(key);
  }
  kv_keys made;
  made.contents_ = std::move(start.contents);
  return made;
}

result<kv_keys> kv_keys::from_engine(const kv_model& model, std::span<const std::string> keys,
                                     const kv_scope& scope, const key_relation& relation) {
  TOWPATH_TRY(start, start_keys(model, scope, keys.size()));
  linker link;
  const auto key_for = [&](const std::string& name) {
    return link(domain::engine, start.root, std::as_bytes(std::span{name}));
  };
  for (const auto& name : keys)
    start.contents->blocks.push_back(key_for(name));
  start.contents->chained = relation.chained;
  if (relation.parent)
    start.contents->parent = key_for(*relation.parent);
  kv_keys made;
  made.contents_ = std::move(start.contents);
  return made;
}

std::span<const block_key> kv_keys::blocks() const {
  return internals().blocks;
}

const kv_keys::contents& kv_keys::internals() const {
  static const contents none;
  return contents_ ? *contents_ : none;
}

} // namespace towpath
