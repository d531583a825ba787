#include <towpath/cli/commands.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/core/text.hpp>
#include <towpath/node/config/settings.hpp>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <iostream>

namespace towpath::cli {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_bad_input = 2;

using action = std::function<status()>;

CLI::Option* add_optional(CLI::App& command, const std::string& name,
                          std::optional<std::string>& value, const std::string& help) {
  return command.add_option_function<std::string>(
      name, [&value](const std::string& given) { value = given; }, help);
}

void add_json(CLI::App& command, bool& json) {
  command.add_flag("--json", json, "Print one JSON document");
}

void add_credentials(CLI::App& command, std::string& folder) {
  command.add_option("--credentials", folder, "The cluster's credentials (TOWPATH_CREDENTIALS)")
      ->type_name("DIR");
}

action add_serve(CLI::App& command) {
  auto options = std::make_shared<serve_options>();
  for (const auto& each : all_settings()) {
    const auto keep = [options, key = std::string{each.key}](const CLI::results_t& given) {
      options->flags[key] = given;
      return true;
    };
    command.add_option(flag_of(each), keep, std::string{each.help})
        ->type_name(std::string{each.value_name})
        ->multi_option_policy(each.parse_list != nullptr ? CLI::MultiOptionPolicy::TakeAll
                                                         : CLI::MultiOptionPolicy::Throw);
  }
  add_optional(command, "--config", options->config_file, "A TOML file of settings; flags beat it")
      ->type_name("FILE");
  return [options] { return serve(*options); };
}

action add_replay(CLI::App& command) {
  auto options = std::make_shared<replay_options>();
  add_optional(command, "trace", options->trace,
               "JSON lines with hash_ids; without one, a generated chat workload");
  add_optional(command, "--node", options->node, "Use these nodes in turn, instead of starting one")
      ->type_name("HOST:PORT,...");
  add_optional(command, "--capacity-tokens", options->capacity_tokens,
               "The size of the node to start (1000000)")
      ->type_name("N");
  command.add_option("--bytes-per-token", options->bytes_per_token, "KV bytes for each token (64)")
      ->type_name("N");
  add_optional(command, "--policy", options->policy, "The eviction policy of the node to start")
      ->type_name("NAME");
  command.add_option("--seed", options->seed, "For the generated workload (1)")->type_name("N");
  command.add_flag("--sizing", options->sizing,
                   "Also estimate the hit rates of a quarter to eight times the capacity");
  add_credentials(command, options->credentials);
  add_json(command, options->json);
  return [options] { return replay(*options); };
}

void add_node(CLI::App& command, status_options& options) {
  options.node = node_config{}.listen;
  command.add_option("--node", options.node, "The node to ask (" + options.node + ")")
      ->type_name("HOST:PORT");
  add_credentials(command, options.credentials);
  add_json(command, options.json);
}

action add_status(CLI::App& command) {
  auto options = std::make_shared<show_options>();
  add_node(command, *options);
  command.add_flag("--watch", options->watch, "Show it again each second; as JSON, a line each");
  return [options] { return show_status(*options); };
}

action add_purge(CLI::App& command) {
  auto options = std::make_shared<purge_options>();
  add_node(command, *options);
  add_optional(command, "--model", options->model,
               "Only this model; NAME@REVISION for one revision")
      ->type_name("NAME");
  add_optional(command, "--salt", options->salt, "Only this tenant")->type_name("TENANT");
  return [options] { return purge(*options); };
}

action add_experts(CLI::App& command) {
  auto options = std::make_shared<change_options>();
  auto* load = command.require_subcommand(1)->add_subcommand(
      "load", "Take on more of the node's checkpoint");
  const auto listed = [](const std::string& given) {
    return given.empty() ? "the list is empty" : "";
  };
  for (auto* each : {load, command.add_subcommand("unload", "Give some up")}) {
    add_node(*each, *options);
    each->add_option("--layers", options->layers, "Of these layers, like 0-11,20 (all)")
        ->check(listed)
        ->type_name("LIST");
    each->add_option("--ids", options->ids, "With these ids, like 0-63 (all)")
        ->check(listed)
        ->type_name("LIST");
  }
  return [options, load] {
    options->load = load->parsed();
    return change_experts(*options);
  };
}

action add_credential_commands(CLI::App& command) {
  auto folder = std::make_shared<std::string>();
  auto* create =
      command.require_subcommand(1)->add_subcommand("create", "Make a cluster's credentials");
  for (auto* each : {create, command.add_subcommand("rotate", "Take the next step to new ones")})
    each->add_option("folder", *folder, "Where they are (TOWPATH_CREDENTIALS)");
  return [folder, create] {
    return create->parsed() ? create_credentials(*folder) : rotate_credentials(*folder);
  };
}

action add_backends(CLI::App& command) {
  auto options = std::make_shared<backends_options>();
  command.add_option("--plugin", options->plugins, "A shared library whose backends to list too")
      ->type_name("FILE");
  add_json(command, options->json);
  return [options] { return list_backends(*options); };
}

action add_bench(CLI::App& command) {
  auto options = std::make_shared<bench_options>();
  command
      .add_option("suite", options->suite,
                  "What to measure: kv, cluster, relay, disk, experts or gpu")
      ->required();
  command.add_option("--disk", options->disk, "Where disk and experts put their files (/var/tmp)")
      ->type_name("DIR");
  command.add_option("--kernel", options->kernel, "For experts: the kernel to measure (the best)")
      ->type_name("NAME");
  command.add_option("--s3", options->s3, "For disk: a bucket to measure too")->type_name("URL");
  add_json(command, options->json);
  return [options] { return bench(*options); };
}

action add_config(CLI::App& command) {
  auto path = std::make_shared<std::string>();
  command.require_subcommand(1)
      ->add_subcommand("check", "Check a configuration file")
      ->add_option("file", *path, "The TOML file")
      ->required();
  return [path] { return check_config(*path); };
}

int report(const std::string& message, int code) {
  std::cerr << "error: " << printable(message) << '\n';
  return code;
}

int run(int argc, char** argv) {
  CLI::App app{"Towpath, the data plane for LLM inference across processes and machines",
               "towpath"};
  app.set_version_flag("--version", "towpath " TOWPATH_VERSION);
  app.require_subcommand(0, 1);
  std::map<std::string, action> actions;
  const auto add = [&](const std::string& name, const std::string& help,
                       action (*declare)(CLI::App&)) {
    actions[name] = declare(*app.add_subcommand(name, help));
  };
  add("serve", "Run a node", add_serve);
  add("replay", "Run a request trace against a node, and verify every byte", add_replay);
  add("status", "Show a node and its cluster", add_status);
  add("purge", "Remove a model's or a tenant's blocks, or all, from every node", add_purge);
  add("experts", "Load or unload a node's experts while it serves", add_experts);
  add("credentials", "Make or rotate a cluster's credentials", add_credential_commands);
  add("backends", "List the backends, and why any cannot be used", add_backends);
  add("bench", "Measure Towpath against this machine's limits", add_bench);
  add("config", "Work with configuration files", add_config);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& asked) {
    return app.exit(asked);
  } catch (const CLI::ParseError& problem) {
    return report(std::string{problem.what()} + "; see --help", exit_bad_input);
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return exit_bad_input;
  }
  const auto outcome = actions.at(app.get_subcommands().front()->get_name())();
  if (outcome)
    return 0;
  const auto code = outcome.error().code;
  return report(outcome.error().message, code == errc::invalid_argument || code == errc::not_found
                                             ? exit_bad_input
                                             : exit_failure);
}

} // namespace
} // namespace towpath::cli

int main(int argc, char** argv) {
  using namespace towpath;
  const auto code = guarded_open([&]() -> result<int> { return cli::run(argc, argv); });
  return code ? *code : cli::report(code.error().message, cli::exit_failure);
}
