// CUTLASS's block-scaled grouped GEMM for Blackwell. Compiled, not run on hardware.

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// These rely on the ones above.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "host.cuh"
#include "sm100/arguments.cuh"

namespace moe {

using namespace cute;
using E4m3 = cutlass::float_e4m3_t;
constexpr int kBlock = 128;

// Swapped, the weights are the left operand and the result is written transposed, so a tile can have few rows.
template <class Result, int kTileM, int kTileN, bool swapped>
struct Kernel {
  using Out = Result;
  static constexpr bool kSwapped = swapped, kTwoSms = kTileM == 256;
  using Tile = Shape<Int<kTileM>, Int<kTileN>, Int<kBlock>>;
  using Cluster = Shape<Int<kTwoSms ? 2 : 1>, _1, _1>;
  using Problems = cutlass::gemm::GroupProblemShape<Shape<int, int, int>>;
  using Scaling = cutlass::detail::Sm100BlockwiseScaleConfig<kSwapped ? kBlock : 1, kSwapped ? 1 : kBlock, kBlock,
                                                             UMMA::Major::K, UMMA::Major::K>;
  using LeftScales = decltype(Scaling::deduce_layoutSFA());
  using RightScales = decltype(Scaling::deduce_layoutSFB());
  using OutLayout = conditional_t<kSwapped, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;
  static constexpr int kOutAlignment = 16 / sizeof(Out);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, OutLayout*, kOutAlignment, Out, OutLayout*,
      kOutAlignment,
      conditional_t<kTwoSms, cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm,
                    cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, E4m3, tuple<cutlass::layout::RowMajor*, LeftScales*>, 16,
      E4m3, tuple<cutlass::layout::ColumnMajor*, RightScales*>, 16, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      conditional_t<kTwoSms, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100,
                    cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100>>::CollectiveOp;
  using Device = cutlass::gemm::kernel::GemmUniversal<Problems, Mainloop, Epilogue, void>;
};

// What CUTLASS wants for each expert, as arrays on the device.
template <class K>
struct Groups {
  Shape<int, int, int>* sizes;
  const E4m3 **left, **right;
  const float **left_scales, **right_scales;
  typename K::Out** out;
  typename K::Device::InternalStrideA* left_strides;
  typename K::Device::InternalStrideB* right_strides;
  typename K::Device::InternalStrideD* out_strides;
  typename K::LeftScales* left_layouts;
  typename K::RightScales* right_layouts;

  Groups(Arena& arena, int experts) {
    const auto place = [&](auto*&... arrays) {
      ((arrays = arena.take<std::remove_reference_t<decltype(*arrays)>>(experts)), ...);
    };
    place(sizes, left, right, left_scales, right_scales, out, left_strides, right_strides, out_strides, left_layouts,
          right_layouts);
  }

  CUTE_HOST_DEVICE void describe(const GroupedGemm& gemm, int expert) const {
    const int64_t first_row = gemm.expert_offsets[expert], steps = gemm.width / kBlock, width = gemm.width;
    const int rows = gemm.expert_offsets[expert + 1] - first_row;
    const int m = K::kSwapped ? gemm.outputs : rows, n = K::kSwapped ? rows : gemm.outputs;
    sizes[expert] = {m, n, gemm.width};
    (K::kSwapped ? right : left)[expert] = static_cast<const E4m3*>(gemm.inputs) + first_row * width;
    (K::kSwapped ? right_scales : left_scales)[expert] = gemm.input_scales + first_row * steps;
    (K::kSwapped ? left : right)[expert] = static_cast<const E4m3*>(gemm.weights) + width * gemm.outputs * expert;
    (K::kSwapped ? left_scales : right_scales)[expert] = gemm.weight_scales + steps * (gemm.outputs / kBlock) * expert;
    out[expert] = static_cast<typename K::Out*>(gemm.out) + first_row * gemm.outputs;
    get<0>(left_strides[expert]) = get<0>(right_strides[expert]) = width;
    get<K::kSwapped ? 1 : 0>(out_strides[expert]) = gemm.outputs;
    left_layouts[expert] = K::Scaling::tile_atom_to_shape_SFA(make_shape(m, n, gemm.width, 1));
    right_layouts[expert] = K::Scaling::tile_atom_to_shape_SFB(make_shape(m, n, gemm.width, 1));
  }
};

template <class K>
__global__ void describe_groups(const GroupedGemm gemm, const Groups<K> groups) {
  for (int expert = threadIdx.x; expert < gemm.experts; expert += blockDim.x) groups.describe(gemm, expert);
}

// Drivers up to CUDA 13.1 may wrongly set a bit in the descriptor of a tensor under 128 KiB, and TMA then faults. These
// are such placeholders, which the kernel patches. CUTLASS 4.2 lacks this workaround of its later releases.
template <class... Copies>
void mend_descriptors(Copies&... copies) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver <= 13010) ((((uint64_t*)copies.get_tma_descriptor())[1] &= ~(uint64_t(1) << 21)), ...);
}

template <class K>
const char* launch_tile(const GroupedGemm& gemm, cudaStream_t stream) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename K::Device>;
  Arena arena{gemm.workspace};
  const Groups<K> groups(arena, gemm.experts);
  cutlass::KernelHardwareInfo hardware;
  if (const char* error = failure(cudaGetDevice(&hardware.device_id))) return error;
  hardware.sm_count = gemm.num_sms;
  const typename Adapter::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGrouped,
      {gemm.experts, groups.sizes, nullptr},
      {groups.left, groups.left_strides, groups.right, groups.right_strides, groups.left_scales, groups.left_layouts,
       groups.right_scales, groups.right_layouts},
      {{}, nullptr, groups.out_strides, groups.out, groups.out_strides},
      hardware};
  uint8_t* workspace = arena.take<uint8_t>(Adapter::get_workspace_size(arguments));
  if (arena.used > gemm.workspace_bytes) return "the workspace is too small";

  describe_groups<<<1, 256, 0, stream>>>(gemm, groups);
  if (const char* error = failure(cudaGetLastError())) return error;
  cutlass::Status status = Adapter::can_implement(arguments);
  Adapter adapter;
  if (status == cutlass::Status::kSuccess) status = adapter.initialize(arguments, workspace, stream);
  if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);
  auto params = adapter.params();
  mend_descriptors(params.mainloop.tma_load_a, params.mainloop.tma_load_b, params.epilogue.tma_store_d);
  status = Adapter::run(params, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

template <class Out>
const char* launch(const GroupedGemm& gemm, cudaStream_t stream) {
  if (gemm.tile == TileShape::swapped) return launch_tile<Kernel<Out, 128, 32, true>>(gemm, stream);
  if (gemm.tile == TileShape::one_sm) return launch_tile<Kernel<Out, 128, 128, false>>(gemm, stream);
  return launch_tile<Kernel<Out, 256, 128, false>>(gemm, stream);
}

}  // namespace moe

MOE_EXPORT check() { return moe::check_kernel(moe::describe_groups<moe::Kernel<float, 128, 32, true>>); }

MOE_EXPORT gate_up(const moe::GroupedGemm* gemm, cudaStream_t stream) { return moe::launch<float>(*gemm, stream); }

MOE_EXPORT down(const moe::GroupedGemm* gemm, cudaStream_t stream) {
  return moe::launch<cutlass::bfloat16_t>(*gemm, stream);
}
