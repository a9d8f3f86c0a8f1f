// The forms that rows are multiplied in. Each says how many blocks convert a batch to it, and what one of them does.
// A converted row is filled up with zeros to whole groups.
#pragma once

#include "numbers.cuh"

namespace moe {

constexpr int kInputThreads = 256;

struct Conversion {
  const void* from;
  int rows, width;
  uint8_t* to;
  float* scales;  // [rows, scales of a row]
  View static_scale;

  CUTE_HOST_DEVICE int groups() const { return cdiv(width, kGroupSize); }
};

// Returns four stored values in fp32.
CUTE_DEVICE float4 widened(float4 four) { return four; }
CUTE_DEVICE float4 widened(uint2 pairs) {
  const float2 first = unpack(kType, pairs.x), second = unpack(kType, pairs.y);
  return {first.x, first.y, second.x, second.y};
}

enum class Scaling { none, by_group, by_row };

// 16-bit floats, read where they are.
struct PlainInputs {
  static constexpr int kValueBytes = 2;
  static constexpr Scaling kScaling = Scaling::none;
  static constexpr bool kConverted = false;

  static int parts(const Conversion&) { return 0; }
  static CUTE_DEVICE void convert(const Conversion&, int) {}
};

// 16-bit floats in the order that weights are decoded, so that those can stay as stored. Lane c of four reads the c'th
// run of kLaneValues. Of bytes it takes neighbours, and of nibbles pair p of a word is nibbles p and p + 4.
// So for 4 bits a group's inputs go 0 4 32 36 64 68 96 100, 1 5 33 37 65 69 97 101, and from the 33rd on, 8 12 40 44.
struct ReorderedInputs {
  static constexpr int kValueBytes = 2, kLanes = kGroupSize / 8, kIters = 4;
  static constexpr Scaling kScaling = Scaling::none;
  static constexpr bool kConverted = true;

  // Returns the input that goes into an element of the group's pair 4 n + c, which is lane c's n'th.
  static CUTE_DEVICE int source(int pair, int element) {
    const int step = kLaneValues < 32 ? pair / (2 * kLaneValues) : 0, n = pair / 4 - step * kLaneValues / 2;
    return (4 * step + pair % 4) * kLaneValues + (kReadsNibbles ? n / 4 * 8 + n % 4 + 4 * element : 2 * n + element);
  }

  static int parts(const Conversion& job) { return cdiv(job.rows * job.groups(), kIters * kInputThreads / kLanes); }

  static CUTE_DEVICE void convert(const Conversion& job, int part) {
    const int lane = threadIdx.x % kLanes, first = (part * kInputThreads + threadIdx.x) / kLanes * kIters;
    struct alignas(16) Eight {
      uint16_t values[4][2];
    } eights[kIters] = {};
    CUTE_UNROLL
    for (int iter = 0; iter < kIters; ++iter) {
      const int row = (first + iter) / job.groups(), start = (first + iter) % job.groups() * kGroupSize;
      const uint16_t* group = static_cast<const uint16_t*>(job.from) + int64_t(row) * job.width + start;
      CUTE_UNROLL
      for (int c = 0; c < 4; ++c) {
        const int run = source(4 * lane, 0) / kLaneValues + c;
        if (row >= job.rows || start + kLaneValues * run >= job.width) continue;
        for (int element : {0, 1}) eights[iter].values[c][element] = group[source(4 * lane, element) + kLaneValues * c];
      }
    }
    CUTE_UNROLL
    for (int iter = 0; iter < kIters; ++iter) {
      if (first + iter >= job.rows * job.groups()) break;
      reinterpret_cast<Eight*>(job.to)[int64_t(first + iter) * kLanes + lane] = eights[iter];
    }
  }
};

// e4m3 or int8, with a scale for each group.
struct GroupScaledInputs {
  static constexpr int kValueBytes = 1, kLanes = 8;
  static constexpr Scaling kScaling = Scaling::by_group;
  static constexpr bool kConverted = true;

  static int parts(const Conversion& job) { return cdiv(job.rows * job.groups(), kInputThreads / kLanes); }

  static CUTE_DEVICE void convert(const Conversion& job, int part) {
    const int lane = threadIdx.x % kLanes, group = (part * kInputThreads + threadIdx.x) / kLanes;
    const int row = group / job.groups(), column = group % job.groups() * kGroupSize + 16 * lane;
    uint4 halves[2] = {};
    if (row < job.rows && column < job.width) {
      const uint4* from = static_cast<const uint4*>(job.from) + (int64_t(row) * job.width + column) / 8;
      halves[0] = from[0], halves[1] = from[1];
    }
    float4 fours[4];
    float largest = 0.f;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint4 half = halves[i / 2];
      fours[i] = widened(i % 2 ? uint2{half.z, half.w} : uint2{half.x, half.y});
      largest = larger(largest, largest_of(fours[i]));
    }
    const auto quantize = Quantizer::fitting<kLanes>(largest);
    if (row >= job.rows) return;
    if (lane == 0) job.scales[group] = quantize.scale;
    reinterpret_cast<uint4*>(job.to)[int64_t(group) * kLanes + lane] = {quantize(fours[0]), quantize(fours[1]),
                                                                        quantize(fours[2]), quantize(fours[3])};
  }
};

// e4m3 with one scale for a row, in the order that 4-bit weights are decoded: lane c of four reads the c'th 32
// weights of a group, and gives wgmma four of them for every 16 inputs.
struct RowScaledInputs {
  static constexpr int kValueBytes = 1;
  static constexpr Scaling kScaling = Scaling::by_row;
  static constexpr bool kConverted = true;

  static int parts(const Conversion& job) { return job.rows; }

  // A block takes a row of `hidden`.
  static CUTE_DEVICE void convert(const Conversion& job, int row) {
    constexpr int kWarps = kInputThreads / 32;
    __shared__ float of_warps[kWarps];
    convert_together<uint2, kInputThreads>(job, row, [](float largest) {
      of_warps[threadIdx.x / 32] = as<float>(__reduce_max_sync(kWholeWarp, as<unsigned>(largest)));
      __syncthreads();
      return Quantizer::fitting<kWarps>(of_warps[threadIdx.x % kWarps]);
    });
  }

  // A warp takes an activated row, which is fp32.
  static CUTE_DEVICE void convert_activated(const Conversion& job, int row) {
    convert_together<float4, 32>(job, row, [](float largest) { return Quantizer::fitting<32>(largest); });
  }

 private:
  // A thread keeps its first kHeld fours of the row in registers, and reads any others twice.
  template <class Four, int kThreads, class Function>
  static CUTE_DEVICE void convert_together(const Conversion& job, int row, Function fitting) {
    constexpr int kHeld = 8;
    const int words = job.groups() * kGroupSize / 4, thread = opaque(threadIdx.x % kThreads), lane = threadIdx.x % 32;
    const Four* from = static_cast<const Four*>(job.from) + int64_t(row) * (job.width / 4);
    auto load = [&](int first, Four(&fours)[kHeld]) {
      CUTE_UNROLL
      for (int i = 0, word = first + thread; i < kHeld; ++i, word += kThreads) {
        fours[i] = word < job.width / 4 ? from[word] : Four{};
      }
    };
    Four held[kHeld];
    load(0, held);
    auto for_each = [&](auto use) {
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) use(thread + i * kThreads, widened(held[i]));
      for (int first = kHeld * kThreads; first < words; first += kHeld * kThreads) {
        Four others[kHeld];
        load(first, others);
        CUTE_UNROLL
        for (int i = 0; i < kHeld; ++i) use(first + thread + i * kThreads, widened(others[i]));
        __syncwarp();
      }
    };

    float largest = 0.f;
    for_each([&](int, float4 four) { largest = larger(largest, largest_of(four)); });
    const View& given = job.static_scale;
    const Quantizer quantize = given.data ? Quantizer::at(load_float(given.type, given.data)) : fitting(largest);
    if (thread == 0) job.scales[row] = quantize.scale;

    uint32_t* to = reinterpret_cast<uint32_t*>(job.to) + int64_t(row) * words + lane % 8 * 4 + lane / 8 - lane;
    for_each([&](int word, float4 four) {
      if (word < words) to[word] = quantize(four);
    });
    __syncwarp();
  }
};

}  // namespace moe
