// The table of names, and load_weights on a C++ module. The Python tests compare whole checkpoints
// with diffusers.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <polytrace/weights.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "checkpoint/names.h"
#include "examples/autoencoder.h"

namespace polytrace::checkpoint {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string model_name_for(std::string_view name) {
  static const std::vector<std::string> names = example::Autoencoder()->named_parameters().keys();
  const auto match = NameIndex(names).find(name);
  return match ? names[match->index] : "nothing";
}

TEST(Names, EveryLayoutFindsTheSameWeight) {
  for (const char* name :
       {"decoder.up_blocks.0.resnets.2.conv1.weight", "decoder.up.3.block.2.conv1.weight",
        "decoder.up_blocks_0.resnets_2.conv1.kernel"}) {
    EXPECT_EQ(model_name_for(name), "decoder.up_blocks.0.resnets.2.conv1.weight") << name;
  }
  EXPECT_EQ(model_name_for("encoder.down.1.block.0.nin_shortcut.bias"),
            "encoder.down_blocks.1.resnets.0.conv_shortcut.bias");
  EXPECT_EQ(model_name_for("encoder.mid.attn_1.proj_out.weight"),
            "encoder.mid_block.attentions.0.to_out.0.weight");
  EXPECT_EQ(model_name_for("decoder.mid_block.attentions_0.group_norm.scale"),
            "decoder.mid_block.attentions.0.group_norm.weight");
}

TEST(Names, NearMissesFindNothing) {
  for (const char* name :
       {"", ".", "decoder.up.4.block.0.conv1.weight", "decoder.up.-1.block.0.conv1.weight",
        "decoder.up.99999999999999999999.block.0.conv1.weight", "decoder.conv_in.kernel.",
        "decoder.mid.block_10.conv1.weight", "decoder.mid.block_1.q.weight"}) {
    EXPECT_EQ(model_name_for(name), "nothing") << name;
  }
}

TEST(Names, LevelsAreReversedForAnyDepth) {
  const NameIndex index({"up_blocks.0.resnets.0.conv1.bias", "up_blocks.10.resnets.0.conv1.bias"});
  EXPECT_EQ(index.find("up.10.block.0.conv1.bias").value_or(Match{9}).index, 0);
  EXPECT_EQ(index.find("up.0.block.0.conv1.bias").value_or(Match{9}).index, 1);
}

class LoadWeights : public ::testing::Test {
 protected:
  ~LoadWeights() override { std::filesystem::remove(path); }

  void save(const std::map<std::string, at::Tensor>& tensors) const {
    std::string header = R"({"__metadata__": {})";
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      header +=
          c10::str(",\"", name, R"(": {"dtype": "F32", "shape": )", tensor.sizes(),
                   R"(, "data_offsets": [)", data.size(), ",", data.size() + tensor.nbytes(), "]}");
      data.append(static_cast<const char*>(tensor.contiguous().const_data_ptr()), tensor.nbytes());
    }
    header += "}";
    const uint64_t length = header.size();
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(&length), 8)
        << header << data;
  }

  std::filesystem::path path = c10::str(::testing::TempDir(), "weights-", getpid());
  torch::nn::Conv2d conv{torch::nn::Conv2dOptions(2, 3, {4, 5})};
  at::Tensor kernel = at::randn({4, 5, 2, 3});
  at::Tensor bias = at::randn({3});
};

TEST_F(LoadWeights, TransposesAFlaxKernel) {
  save({{"kernel", kernel}, {"bias", bias}});
  load_weights(*conv, path);
  EXPECT_TRUE(conv->weight.equal(kernel.permute({3, 2, 0, 1})));
  EXPECT_TRUE(conv->bias.equal(bias));
  EXPECT_TRUE(conv->weight.requires_grad());
}

TEST_F(LoadWeights, SkipsABiasThatTheLayerDoesNotHave) {
  conv = torch::nn::Conv2d(torch::nn::Conv2dOptions(2, 3, {4, 5}).bias(false));
  save({{"kernel", kernel}});
  load_weights(*conv, path);
  EXPECT_TRUE(conv->weight.equal(kernel.permute({3, 2, 0, 1})));
}

TEST_F(LoadWeights, LeavesTheModuleUntouchedIfAKeyDoesNotFit) {
  const at::Tensor before = conv->bias.clone();
  save({{"bias", bias}, {"weight", kernel}, {"gain", bias}});
  EXPECT_THAT([&] { load_weights(*conv, path); },
              ThrowsMessage<std::invalid_argument>(
                  AllOf(HasSubstr(R"(1 unexpected: "gain")"), HasSubstr("1 misshapen"))));
  EXPECT_TRUE(conv->bias.equal(before));
}

TEST_F(LoadWeights, RefusesAValueThatTheModulesTypeCannotHold) {
  conv->to(at::kHalf);
  const at::Tensor before = conv->weight.clone();
  save({{"module.kernel", kernel}, {"module.bias", at::full({3}, 1e5)}});
  EXPECT_THAT([&] { load_weights(*conv, path); },
              ThrowsMessage<std::invalid_argument>(HasSubstr(R"("module.bias" holds 100000)")));
  EXPECT_TRUE(conv->weight.equal(before));
}

TEST_F(LoadWeights, RefusesAnAbsentOrTruncatedFile) {
  EXPECT_THROW(load_weights(*conv, path), std::system_error);
  save({{"kernel", kernel}, {"bias", bias}});
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_THAT([&] { load_weights(*conv, path); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("cut short")));
}

}  // namespace
}  // namespace polytrace::checkpoint
