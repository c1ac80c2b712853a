// Each guarded method has a string in its code: kMarker, and then this in hexadecimal digits. The
// terms are those of store/wire.h.
//
//   manifest := format:natural count:natural listing*
//   listing  := method:text length:natural head:text count:natural (size:natural for each symbol)*
//
// `head` is the start of a specialization in the disk cache's format 1, which every release reads,
// and `length` is that of the whole. A manifest in format 1 is the archive's record
// `extra/polytrace` instead, and has `entry:text`, the whole specialization, in place of those two.
#include "torchscript/archive.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "store/entry.h"

namespace polytrace::torchscript {
namespace {

using caffe2::serialize::PyTorchStreamReader;

constexpr uint64_t kManifestFormat = 2;
constexpr std::string_view kMarker = "polytrace-guards:";
constexpr std::string_view kDigits = "0123456789abcdef";

[[noreturn]] void reject(const std::filesystem::path& path, const std::string& cause) {
  throw std::runtime_error(path.string() + " " + cause);
}

std::unique_ptr<PyTorchStreamReader> open_archive(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) reject(path, "is a folder, not a TorchScript file");
  if (!std::ifstream(path)) reject(path, c10::str("cannot be read: ", std::strerror(errno)));
  std::unique_ptr<PyTorchStreamReader> archive;
  try {
    archive = std::make_unique<PyTorchStreamReader>(path.string());
  } catch (const c10::Error&) {
    reject(path, "is not a TorchScript file: it is not a whole PyTorch archive");
  }
  if (!archive->hasRecord("constants.pkl")) {
    reject(path, "is not a TorchScript file: it holds no code, like what torch.save writes");
  }
  return archive;
}

std::string record_of(PyTorchStreamReader& archive, const std::string& name) {
  const auto [data, size] = archive.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

// Each once, in their order.
std::vector<std::string> manifests_in(PyTorchStreamReader& archive) {
  if (const char* name = "extra/polytrace"; archive.hasRecord(name))
    return {record_of(archive, name)};
  std::vector<std::string> manifests;
  for (const std::string& name : archive.getAllRecords()) {
    if (!name.starts_with("code/") || !name.ends_with(".py")) continue;
    const std::string code = record_of(archive, name);
    for (size_t at = code.find(kMarker); at != std::string::npos; at = code.find(kMarker, at)) {
      std::string bytes;
      at += kMarker.size();
      for (const size_t end = code.find_first_not_of(kDigits, at);
           at + 1 < std::min(end, code.size()); at += 2) {
        bytes += static_cast<char>(16 * kDigits.find(code[at]) + kDigits.find(code[at + 1]));
      }
      if (std::ranges::count(manifests, bytes) == 0) manifests.push_back(std::move(bytes));
    }
  }
  return manifests;
}

Listing read_listing(store::Reader& reader, uint64_t format) {
  Listing listing{reader.text()};
  const uint64_t length = format == 1 ? 0 : reader.natural();
  const std::string entry = reader.text();
  listing.specialization =
      (format == 1 ? store::decode(entry) : store::decode_head(entry, length)).specialization;
  listing.only_at.resize(reader.below(reader.remaining() + 1, "a count"));
  for (auto& sizes : listing.only_at) {
    for (size_t i = 0; i < listing.specialization.example_sizes.size(); ++i) {
      sizes.push_back(static_cast<int64_t>(reader.natural()));
    }
  }
  return listing;
}

}  // namespace

std::string encode_manifest(const std::vector<Listing>& listings) {
  store::Writer writer;
  writer.natural(kManifestFormat);
  writer.natural(listings.size());
  for (const Listing& listing : listings) {
    writer.text(listing.method);
    const std::string entry = store::encode(listing.specialization, /*format=*/1);
    writer.natural(entry.size());
    writer.text(entry.substr(0, store::head_end(entry, entry.size())));
    writer.natural(listing.only_at.size());
    for (const auto& sizes : listing.only_at) {
      for (const int64_t size : sizes) writer.natural(size);
    }
  }
  std::string text(kMarker);
  for (const unsigned char byte : writer.bytes) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

std::vector<Listing> read_manifest(const std::filesystem::path& path) {
  const std::vector<std::string> manifests = manifests_in(*open_archive(path));
  if (manifests.empty()) {
    reject(path, "is TorchScript, but polytrace did not export it, and it holds no guarded trace");
  }
  std::vector<Listing> listings;
  try {
    for (const std::string& manifest : manifests) {
      store::Reader reader(manifest);
      const uint64_t format = reader.natural();
      if (format < 1 || format > kManifestFormat) {
        reject(path, c10::str("has export format ", format, ", which needs a later polytrace"));
      }
      for (uint64_t left = reader.natural(); left > 0; --left) {
        listings.push_back(read_listing(reader, format));
      }
    }
  } catch (const store::Damaged& error) {
    reject(path, c10::str("has a list of guards that cannot be read: ", error.what()));
  }
  return listings;
}

torch::jit::Module open_module(const std::filesystem::path& path,
                               std::optional<c10::Device> device) {
  open_archive(path);
  try {
    return torch::jit::load(path.string(), device);
  } catch (const c10::Error& error) {
    reject(path, c10::str("cannot be loaded: ", error.what_without_backtrace()));
  }
}

}  // namespace polytrace::torchscript
