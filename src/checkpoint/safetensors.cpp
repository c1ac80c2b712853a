#include "checkpoint/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <array>
#include <bit>

#include "checkpoint/json.h"
#include "checkpoint/wording.h"

namespace polytrace::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMostAxes = 16;

constexpr auto kTypes = std::to_array<std::pair<std::string_view, c10::ScalarType>>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
});

bool is_list_of_sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  return list != entry.end() && list->is_array() && list->size() <= kMostAxes &&
         std::ranges::all_of(*list, [](const Json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() <= INT64_MAX;
         });
}

StoredTensor describe_tensor(const std::string& name, const Json& entry) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() ||
      !is_list_of_sizes(entry, "shape") || !is_list_of_sizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2 || entry["data_offsets"][0] > entry["data_offsets"][1]) {
    throw Damaged("the entry for " + in_quotes(name) + " is malformed");
  }
  StoredTensor stored{.name = name,
                      .type_name = entry["dtype"].get<std::string>(),
                      .sizes = entry["shape"].get<std::vector<int64_t>>(),
                      .begin = entry["data_offsets"][0].get<uint64_t>(),
                      .end = entry["data_offsets"][1].get<uint64_t>()};
  for (const auto& [type_name, type] : kTypes) {
    if (type_name != stored.type_name) continue;
    stored.type = type;
    uint64_t bytes = 0;
    if (c10::safe_multiplies_u64(stored.sizes, &bytes) ||
        c10::mul_overflows(bytes, uint64_t{c10::elementSize(type)}, &bytes) ||
        bytes != stored.end - stored.begin) {
      throw Damaged("the shape of " + in_quotes(name) + " does not match its bytes");
    }
  }
  return stored;
}

// What people have in place of the file, by its first bytes.
const char* other_format(std::string_view start) {
  if (start.starts_with("version ")) return "it is a Git LFS pointer, so fetch the real file";
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2\x8a")) {
    return "it was written by torch.save";
  }
  if (start.starts_with('{')) return "it looks like JSON, and an index's name must end in .json";
  return nullptr;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path) {
  try {
    read_header();
  } catch (const Damaged& damage) {
    throw std::invalid_argument(in_quotes(path.string()) +
                                " is not a sound safetensors file: " + damage.what());
  }
}

void SafetensorsFile::read_header() {
  const uint64_t file_bytes = file_.size();
  std::array<char, 8> start{};
  if (file_bytes < start.size()) throw Damaged(c10::str("it has only ", file_bytes, " bytes"));
  file_.read(0, start.size(), start.data());
  const auto length = std::bit_cast<uint64_t>(start);
  if (length > std::min(kLargestJson, file_bytes - start.size())) {
    if (const char* format = other_format({start.data(), start.size()})) throw Damaged(format);
    throw Damaged(c10::str("it claims a header of ", length, " bytes, more than ",
                           length > kLargestJson ? "the limit of 16 MiB" : "the file has"));
  }
  std::string text(length, '\0');
  file_.read(start.size(), length, text.data());
  data_start_ = start.size() + length;

  Json header = parse_object(text, "its header");
  header.erase("__metadata__");
  for (const auto& entry : header.items()) {
    tensors_.push_back(describe_tensor(entry.key(), entry.value()));
  }
  std::ranges::stable_sort(tensors_, {},
                           [](const StoredTensor& one) { return std::pair(one.begin, one.end); });
  uint64_t end = 0;
  for (const StoredTensor& stored : tensors_) {
    if (stored.begin != end)
      throw Damaged("a gap or an overlap precedes " + in_quotes(stored.name));
    end = stored.end;
  }
  if (const uint64_t present = file_bytes - data_start_; end != present) {
    throw Damaged(c10::str(end > present ? "it is cut short: " : "", "its tensors take ", end,
                           " bytes, and it has ", present));
  }
}

at::Tensor SafetensorsFile::read(const StoredTensor& stored) {
  at::Tensor tensor = at::empty(stored.sizes, at::device(at::kCPU).dtype(stored.type));
  file_.read(data_start_ + stored.begin, tensor.nbytes(), tensor.mutable_data_ptr());
  return tensor;
}

}  // namespace polytrace::checkpoint
