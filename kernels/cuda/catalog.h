// Every attention kernel. Supports, selection, launch, Describe and docs/support.md read this list,
// and name no kernel themselves.

#pragma once

#include <array>

#include "kernels/cuda/decode/spec.h"
#include "kernels/cuda/indexer/spec.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/prefill/spec.h"
#include "kernels/cuda/sparse/spec.h"
#include "kernels/cuda/spec.h"
#include "kernels/cuda/stream/spec.h"

namespace quire::cuda {

// For each role, a plan gets the first that takes its shape and fits its card.
inline constexpr std::array kCatalog = {
    &kGqaStream,              //
    &kLatentStream,           //
    &kGqaDecode,              //
    &kLatentDecode,           //
    &kSmallLatentDecode,      //
    &kLargeGqaDecode,         //
    &kSm90Prefill,            //
    &kSm90Latent,             //
    &kSm90SmallLatent,        //
    &kSm90LargeGqa,           //
    &kSm80Prefill,            //
    &kSm90Sparse,             //
    &kSm80SparseLatent,       //
    &kSm80SparseSmallLatent,  //
    &kSm80SparseGqa,          //
    &kSm90Indexer,            //
    &kSm80Indexer,
};

}  // namespace quire::cuda
