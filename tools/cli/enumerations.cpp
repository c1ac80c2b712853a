#include "enumerations.h"

#include <algorithm>
#include <string>

#include "schemas.h"

namespace polytrace::cli {
namespace {

// In PyTorch's order, which saved models depend on.
constexpr std::string_view kDtypes =
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 "
    "float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64";
constexpr std::string_view kLayouts = "strided sparse_coo sparse_csr";
constexpr std::string_view kMemoryFormats =
    "contiguous_format preserve_format channels_last channels_last_3d";

// Empty past the last one.
std::string_view item_at(std::string_view list, std::string_view separator, uint64_t index) {
  for (; index > 0; --index) {
    const size_t end = list.find(separator);
    if (end == std::string_view::npos) return {};
    list.remove_prefix(end + separator.size());
  }
  return list.substr(0, list.find(separator));
}

}  // namespace

std::string_view enumerator_name(std::string_view operator_name, size_t argument, int64_t number) {
  const std::string start = '\n' + std::string(operator_name) + '(';
  const size_t found = kSchemas.find(start);
  if (found == std::string_view::npos) return {};
  const std::string_view formals = item_at(kSchemas.substr(found + start.size()), "\n", 0);
  const std::string_view formal = item_at(formals, ", ", argument);
  if (formal.starts_with("ScalarType")) return item_at(kDtypes, " ", number);
  if (formal.starts_with("Layout")) return item_at(kLayouts, " ", number);
  if (formal.starts_with("MemoryFormat")) return item_at(kMemoryFormats, " ", number);
  return {};
}

}  // namespace polytrace::cli
