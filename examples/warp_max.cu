// Cooperative groups: the largest of every 32 values.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

extern "C" __global__ void warp_max(const int* in, int* out) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    int largest = cg::reduce(warp, in[i], cg::greater<int>());
    if (warp.thread_rank() == 0) out[i / 32] = largest;
}
