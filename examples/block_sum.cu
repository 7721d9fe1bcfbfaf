// CUB: each block sums a tile of the input.
#include <cub/block/block_reduce.cuh>

#include "include/tile.h"

extern "C" __global__ void block_sum(const float* in, float* out, int n) {
    using Reduce = cub::BlockReduce<float, TILE>;
    __shared__ Reduce::TempStorage scratch;
    int i = blockIdx.x * TILE + threadIdx.x;
    float sum = Reduce(scratch).Sum(i < n ? in[i] : 0.0f);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
