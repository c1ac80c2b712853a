#include <map>

#include "support.h"

namespace polytrace::store::testing {
namespace {

class Settings : public InFolder {
 protected:
  ~Settings() override {
    fs::current_path(working_folder_);
    for (const auto& [name, value] : earlier_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
  }

  void set(const char* name, const char* value) {
    const char* now = std::getenv(name);
    earlier_.emplace(name, now != nullptr ? std::optional<std::string>(now) : std::nullopt);
    setenv(name, value, 1);
  }

 private:
  fs::path working_folder_ = fs::current_path();
  std::map<std::string, std::optional<std::string>> earlier_;
};

TEST_F(Settings, ChooseTheFolder) {
  set("HOME", "/home/me");
  set("POLYTRACE_CACHE_DIR", "");
  set("XDG_CACHE_HOME", "relative");
  EXPECT_EQ(default_folder(), "/home/me/.cache/polytrace");
  set("XDG_CACHE_HOME", "/xdg");
  EXPECT_EQ(default_folder(), "/xdg/polytrace");
  set("POLYTRACE_CACHE_DIR", "~/graphs/");
  EXPECT_EQ(default_folder(), "/home/me/graphs");
  set("POLYTRACE_CACHE_DIR", "OFF");
  EXPECT_EQ(default_folder(), std::nullopt);
}

TEST_F(Settings, ARelativeFolderIsResolvedAtOnce) {
  fs::current_path(root);
  Store relative("cache");
  fs::create_directory("elsewhere");
  fs::current_path("elsewhere");
  relative.save(sample());
  EXPECT_TRUE(finds(store, 4));
}

TEST_F(Settings, ReadSizes) {
  EXPECT_EQ(parse_size("4096"), 4096);
  EXPECT_EQ(parse_size("12 B"), 12);
  EXPECT_EQ(parse_size("500M"), 500 << 20);
  EXPECT_EQ(parse_size(" 2 GiB "), uint64_t{2} << 30);
  EXPECT_EQ(parse_size("1.5kb"), 1536);
  for (const char* bad : {"", "M", "-1", "1 2", "5 parsecs", "1,5G", "nan", "inf", "1e30"}) {
    EXPECT_EQ(parse_size(bad), std::nullopt) << bad;
  }
}

TEST_F(Settings, ABadSizeIsOneWarningAndTheDefault) {
  set("POLYTRACE_CACHE_MAX_SIZE", "1K");
  EXPECT_EQ(size_limit(), 1024);
  set("POLYTRACE_CACHE_MAX_SIZE", "plenty");
  EXPECT_THAT(warnings_of([] { EXPECT_EQ(size_limit() + size_limit(), 2 * kDefaultSizeLimit); }),
              IsOneWarning("POLYTRACE_CACHE_MAX_SIZE=plenty"));
}

}  // namespace
}  // namespace polytrace::store::testing
