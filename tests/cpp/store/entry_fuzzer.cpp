// libFuzzer's target for the entry parser. tools/sanitize builds and runs it.
#include "reseal.h"
#include "samples.h"

namespace store = polytrace::store;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// Most mutants get right checksums, or none would reach the parser.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  char* const bytes = reinterpret_cast<char*>(data);
  if (size < store::kPreambleBytes) {
    size = store::encode(store::testing::sample()).copy(bytes, max_size);
  }
  size = LLVMFuzzerMutate(data, size, max_size);
  if (size < store::kPreambleBytes || seed % 16 == 0) return size;
  return store::testing::resealed({bytes, size}).copy(bytes, size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  try {
    store::testing::use(store::decode_head(file, size).specialization);
    store::testing::use(store::decode(file).specialization);
  } catch (const store::Damaged&) {
    return 0;  // Any other exception is a finding.
  }
  return 0;
}
