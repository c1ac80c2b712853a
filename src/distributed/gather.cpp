// How a sharded model joins its shares, as an operator that is taped like any other:
//
//   polytrace::all_gather(Tensor share, int dim, str group, int rank, int ranks, str layer)
//
// joins every rank's `share` along `dim`. It has finished when it returns, and what it sends has
// `dim` innermost whatever the strides of `share`, so a replaying rank and a watched one agree.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <algorithm>

#include "backends/cpu/arena.h"
#include "distributed/ranks.h"

namespace polytrace::distributed {
namespace {

int64_t rows_in(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

at::DimVector whole_sizes(const at::Tensor& share, int64_t dim, int64_t ranks) {
  TORCH_CHECK(ranks > 0, "polytrace: a group needs at least one rank, not ", ranks);
  at::DimVector sizes(share.sizes());
  sizes[at::maybe_wrap_dim(dim, share.dim(), /*wrap_scalar=*/false)] *= ranks;
  return sizes;
}

at::Tensor as_rows(const at::Tensor& tensor, int64_t dim) {
  const at::Tensor moved = tensor.movedim(dim, -1);
  return moved.contiguous().view({rows_in(moved), moved.size(-1)});
}

// The whole has `dim` innermost in `rows`, a contiguous matrix.
at::Tensor gather_into(const at::Tensor& rows, const at::Tensor& share, int64_t dim,
                       const Seat& seat, const at::Tensor& residual) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const int64_t width = share.size(dim);
  const at::Tensor added = residual.defined() ? as_rows(residual, dim) : residual;
  exchange(seat, as_rows(share, dim), share.sizes(),
           [&](int64_t first_row, std::span<const at::Tensor> by_rank) {
             const int64_t count = by_rank[0].size(0);
             for (int64_t rank = 0; rank < seat.ranks; ++rank) {
               const auto place_in = [&](const at::Tensor& matrix) {
                 return matrix.narrow(0, first_row, count).narrow(1, rank * width, width);
               };
               at::Tensor place = place_in(rows);
               added.defined() ? at::add_out(place, by_rank[rank], place_in(added))
                               : place.copy_(by_rank[rank]);
             }
           });
  return rows.view(whole_sizes(share.movedim(dim, -1), -1, seat.ranks)).movedim(-1, dim);
}

// The result is laid out as the unsharded layer's would be, since the model may go on to `view` it.
at::Tensor all_gather(const at::Tensor& share, int64_t dim, std::string group, int64_t rank,
                      int64_t ranks, std::string layer) {
  const at::DimVector sizes = whole_sizes(share, dim, ranks);
  const at::Tensor rows =
      at::empty({rows_in(share.movedim(dim, -1)), ranks * share.size(dim)}, share.options());
  const at::Tensor whole =
      gather_into(rows, share, dim, {std::move(group), rank, ranks, std::move(layer)}, {});
  const at::MemoryFormat format = share.suggest_memory_format();
  const at::Tensor like_eager = at::empty(sizes, share.options(), format);
  return whole.strides() == like_eager.strides() ? whole : like_eager.copy_(whole);
}

at::Tensor all_gather_and_add(const at::Tensor& share, int64_t dim, std::string group, int64_t rank,
                              int64_t ranks, std::string layer,
                              const std::optional<at::Tensor>& residual) {
  const at::DimVector sizes = whole_sizes(share, dim, ranks);
  TORCH_CHECK(share.scalar_type() == at::kFloat && (!residual || residual->sizes() == sizes),
              "polytrace: the share must be float32, and a residual must have sizes ", sizes);
  const int64_t width = ranks * share.size(dim);
  const at::Tensor rows = cpu::arena_empty({rows_in(share.movedim(dim, -1)), width}, {width, 1});
  return gather_into(rows, share, dim, {std::move(group), rank, ranks, std::move(layer)},
                     residual.value_or(at::Tensor()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "all_gather(Tensor share, int dim, str group, int rank, int ranks, str layer) -> Tensor",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &all_gather));
  library.impl("all_gather", torch::dispatch(c10::DispatchKey::Autograd,
                                             torch::autograd::autogradNotImplementedFallback()));
  library.def(
      "all_gather_and_add(Tensor share, int dim, str group, int rank, int ranks, str layer, "
      "Tensor? residual) -> Tensor",
      torch::dispatch(c10::DispatchKey::CPU, &all_gather_and_add));
}

}  // namespace polytrace::distributed
