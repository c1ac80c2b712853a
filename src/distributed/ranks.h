// One exchange of shares among the ranks of a torch.distributed group.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <string>

namespace polytrace::distributed {

// Where a layer stood when it was sharded.
struct Seat {
  std::string group;  // its name in c10d's registry
  int64_t rank, ranks;
  std::string layer;
};

// Is given the same rows of every rank's share, from `first_row` on. They last until it returns.
using Receive = c10::function_ref<void(int64_t first_row, std::span<const at::Tensor> by_rank)>;

// Hands every rank's `share`, a contiguous matrix, to `receive`, in one or more pieces. `sizes` are
// those of the tensor that it stands for. A failure ends all further exchanges on the group.
void exchange(const Seat& seat, const at::Tensor& share, at::IntArrayRef sizes, Receive receive);

// Every rank's `own`, stacked. For tensors that are small beside a share.
at::Tensor collect(const Seat& seat, const at::Tensor& own, at::IntArrayRef sizes);

}  // namespace polytrace::distributed
