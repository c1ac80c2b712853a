// What each verb does. They print to standard output and throw what the user should read.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog.h"

namespace polytrace::cli {

enum class Output : uint8_t { Text, Json };

struct WhyOptions {
  std::optional<std::string> model;
  bool all = false;
  bool zero = false;
};
void why(const Catalog& catalog, const WhyOptions& options, Output output);

void list(const Catalog& catalog, const std::optional<std::string>& model, Output output);
void show(const Catalog& catalog, const std::string& id, Output output);
void stats(const Catalog& catalog, Output output);
void print_folder(const std::filesystem::path& folder, Output output);

void diff(const Catalog& catalog, const std::string& first, const std::string& second,
          Output output);

void match(const Catalog& catalog, const std::string& model, const std::vector<std::string>& shapes,
           Output output);

// An empty string asks for the default.
struct MapOptions {
  std::vector<std::string> shapes;
  std::string input;
  std::string down;
  std::string across;
  std::string heights;
  std::string widths;
  int64_t step = 1;
  std::string svg;
};
void map(const Catalog& catalog, const std::string& model, const MapOptions& options,
         Output output);

// These two replace this process.
void show_file(const std::string& file, Output output);
struct CheckOptions {
  std::string file;
  std::string method = "forward";
  std::string range = "8-23";
  std::vector<std::string> shapes;
  std::vector<std::string> dtypes;
};
void check(const CheckOptions& options, Output output);

// Whether nothing is damaged.
bool verify(const Catalog& catalog, Output output);
void remove(const Catalog& catalog, const std::vector<std::string>& ids,
            const std::optional<std::string>& model, Output output);
void prune(const Catalog& catalog, const std::optional<std::string>& max_size,
           const std::optional<std::string>& older_than, Output output);
void clear(const Catalog& catalog, Output output);

}  // namespace polytrace::cli
