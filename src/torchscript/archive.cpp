// The manifest is the archive's record `extra/polytrace`, in the terms of store/wire.h:
//
//   manifest := format:natural count:natural listing*
//   listing  := method:text entry:text count:natural (size:natural for each symbol)*
//
// where `entry` is a specialization in the disk cache's format 1, which every release reads.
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

constexpr uint64_t kManifestFormat = 1;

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

Listing read_listing(store::Reader& reader) {
  Listing listing{reader.text()};
  listing.specialization = store::decode(reader.text()).specialization;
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
    writer.text(store::encode(listing.specialization, /*format=*/1));
    writer.natural(listing.only_at.size());
    for (const auto& sizes : listing.only_at) {
      for (const int64_t size : sizes) writer.natural(size);
    }
  }
  return std::move(writer.bytes);
}

std::vector<Listing> read_manifest(const std::filesystem::path& path) {
  const auto archive = open_archive(path);
  const std::string record = std::string("extra/") + kManifestName;
  if (!archive->hasRecord(record)) reject(path, "is TorchScript, but polytrace did not export it");
  const auto [data, size] = archive->getRecord(record);
  std::vector<Listing> listings;
  try {
    store::Reader reader({static_cast<const char*>(data.get()), size});
    if (const uint64_t format = reader.natural(); format != kManifestFormat) {
      reject(path, c10::str("has export format ", format, ", which needs a later polytrace"));
    }
    for (uint64_t left = reader.natural(); left > 0; --left) {
      listings.push_back(read_listing(reader));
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
