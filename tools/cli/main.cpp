// The command line of `polytrace`.
#include <CLI/CLI.hpp>
#include <iostream>

#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

constexpr int kFoundDamage = 1;
constexpr int kError = 2;

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", POLYTRACE_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "An ID may be any unique prefix. A MODEL may be its class or any unique prefix.\n\n"
        "Examples:\n"
        "  polytrace why\n"
        "  polytrace ls\n"
        "  polytrace diff 3fa9 c07e\n"
        "  polytrace match unet --shape sample=2x4x150x157\n"
        "  polytrace map unet --svg map.svg");
    add_shared_options(app_);
    add_why();
    add_inspection();
    add_size_queries();
    add_check();
    add_maintenance();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      throw std::runtime_error(std::string(error.what()) + " (see --help)");
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << "polytrace: a verb is required\n\n" << app_.help();
      return kError;
    }
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
    return status_;
  }

 private:
  Catalog catalog() const { return Catalog(cache_folder(folder_)); }
  Output output() const { return json_ ? Output::Json : Output::Text; }

  void add_shared_options(CLI::App& app) {
    app.add_option("--cache-dir", folder_, "The cache, instead of POLYTRACE_CACHE_DIR")
        ->type_name("FOLDER")
        ->check([](const std::string& text) { return text.empty() ? "the folder is empty" : ""; });
    app.add_flag_callback("--json", [this] { json_ = true; }, "Print JSON");
  }

  CLI::App& verb(const std::string& name, const std::string& description,
                 const std::string& example, std::function<void()> action) {
    CLI::App& command = *app_.add_subcommand(name, description);
    command.footer("Example:\n  polytrace " + name + " " + example)->callback(std::move(action));
    add_shared_options(command);
    return command;
  }

  void add_why() {
    CLI::App& command =
        verb("why", "Say how much of each model's time was replayed, and why not all", "unet --all",
             [this] { why(catalog(), why_, output()); });
    CLI::Option* model = command.add_option("MODEL", why_.model, "Only this model");
    CLI::Option* all =
        command.add_flag("--all", why_.all, "Every cause, and earlier processes too");
    command.add_flag("--zero", why_.zero, "Remove the counters of the processes that have ended")
        ->excludes(model, all);
  }

  void add_inspection() {
    verb("ls", "List the entries, the most recently used first", "unet --json", [this] {
      list(catalog(), only_model_, output());
    }).add_option("MODEL", only_model_, "Only this model's");
    verb("show", "Print an entry's guards, inputs and operations, or an export's guards", "3fa9",
         [this] {
           const bool is_file = id_.find_first_of("./") != std::string::npos ||
                                std::filesystem::is_regular_file(id_);
           is_file ? show_file(id_, output()) : show(catalog(), id_, output());
         })
        .add_option("ID", id_, "The entry, or an exported file")
        ->required();
    verb("diff", "Print the guards and operations in which two entries differ", "3fa9 c07e",
         [this] { diff(catalog(), ids_[0], ids_[1], output()); })
        .add_option("ID", ids_, "Two entries")
        ->required()
        ->expected(2);
    verb("stats", "Count entries, graphs and bytes", "--json",
         [this] { stats(catalog(), output()); });
    verb("dir", "Print the cache's folder", "--json",
         [this] { print_folder(cache_folder(folder_), output()); });
  }

  // Each --shape is taken whole: CLI11 would split one in square brackets.
  CLI::Option* add_model_and_shapes(CLI::App& command) {
    command.add_option("MODEL", model_, "The model")->required();
    return command.add_option("--shape", "An input's sizes; repeat it for other inputs")
        ->type_name("NAME=SIZES")
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
        ->each([this](const std::string& shape) { map_.shapes.push_back(shape); });
  }

  void add_size_queries() {
    add_model_and_shapes(verb("match", "Say which entry serves a shape, or what each one needs",
                              "unet --shape sample=2x4x150x157",
                              [this] { match(catalog(), model_, map_.shapes, output()); }))
        ->required();

    CLI::App& command =
        verb("map", "Draw which graph serves each height and width, or two other sizes",
             "unet --heights 8-23 --widths 8-39 --svg map.svg",
             [this] { map(catalog(), model_, map_, output()); });
    add_model_and_shapes(command);
    command.add_option("--input", map_.input, "The input whose last two sizes vary")
        ->type_name("NAME");
    command.add_option("--down", map_.down, "Another size to vary down the map")
        ->type_name("NAME:DIM");
    command.add_option("--across", map_.across, "Another size to vary across it")
        ->type_name("NAME:DIM");
    command.add_option("--heights", map_.heights, "The sizes down the map")
        ->type_name("FIRST-LAST");
    command.add_option("--widths", map_.widths, "The sizes across it")->type_name("FIRST-LAST");
    command.add_option("--step", map_.step, "The distance between sizes (1)")
        ->check(CLI::Range(1, 1 << 20));
    command.add_option("--svg", map_.svg, "Also draw it into this file")->type_name("FILE");
  }

  void add_check() {
    CLI::App& command =
        verb("check", "Run a TorchScript file over many sizes; the status is 1 if one fails",
             "unet.pt --shape x=2x4xHxW --shape t= --dtype t=int64",
             [this] { check(check_, output()); });
    command.add_option("FILE", check_.file, "A trace or an export")->required();
    command.add_option("--shape", check_.shapes, "An argument's sizes, with H, W or as in 8H")
        ->type_name("NAME=SIZES")
        ->allow_extra_args(false);
    command.add_option("--dtype", check_.dtypes, "An argument's dtype (float32)")
        ->type_name("NAME=TYPE")
        ->allow_extra_args(false);
    command.add_option("--range", check_.range, "Of H and W (8-23)")->type_name("FIRST-LAST");
    command.add_option("--method", check_.method, "The method (forward)")->type_name("NAME");
  }

  void add_maintenance() {
    verb("verify", "Check every entry; the status is 1 if one is damaged", "|| polytrace prune",
         [this] { status_ = verify(catalog(), output()) ? 0 : kFoundDamage; });

    CLI::App& removal = verb("rm", "Remove entries", "3fa9 c07e",
                             [this] { remove(catalog(), ids_, only_model_, output()); });
    removal.add_option("ID", ids_, "The entries");
    removal.add_option("--model", only_model_, "All entries of this model")->type_name("MODEL");

    CLI::App& pruning =
        verb("prune", "Remove damaged entries, then the least recently used past the size limit",
             "--max-size 100M --older-than 30d",
             [this] { prune(catalog(), max_size_, older_than_, output()); });
    pruning.add_option("--max-size", max_size_, "Instead of POLYTRACE_CACHE_MAX_SIZE")
        ->type_name("SIZE");
    pruning.add_option("--older-than", older_than_, "Also those unused for so long")
        ->type_name("AGE");

    verb("clear", "Remove every entry", "--cache-dir ./cache",
         [this] { clear(catalog(), output()); });
  }

  CLI::App app_{
      "Say why a model is slow, inspect and maintain the disk cache, and check TorchScript.",
      "polytrace"};
  std::string folder_;
  bool json_ = false;
  std::string id_;
  std::vector<std::string> ids_;
  std::string model_;
  std::optional<std::string> only_model_;
  std::optional<std::string> max_size_;
  std::optional<std::string> older_than_;
  WhyOptions why_;
  MapOptions map_;
  CheckOptions check_;
  int status_ = 0;
};

}  // namespace
}  // namespace polytrace::cli

int main(int argc, char** argv) {
  namespace cli = polytrace::cli;
  try {
    return cli::CommandLine().run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "polytrace: " << cli::printable(error.what()) << '\n';
    return cli::kError;
  }
}
