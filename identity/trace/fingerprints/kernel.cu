// The fingerprints of a table of tensors, in one launch. __init__.py has the definition, and
// device.py packs the table.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int THREADS = 256, RANK = 6, ENTRIES = 46;
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;

struct Scratch {
  u64 sum, blocks_done;
};

struct Entry {
  const char* address;
  u64 size;            // in bytes
  Scratch* scratch;    // It is zero before the launch, and after it.
  ulonglong2* result;  // The sum and its complement, by which the host knows that it has arrived.
  u32 end_block;       // This entry has the blocks from the previous entry's end to here.
  unsigned short unit;  // how many bytes are read at once: 1, 2, 4, 8 or 16
  unsigned short rank;  // 0 if the tensor is contiguous
  u32 sizes[RANK], strides[RANK];  // in units, innermost first
};

struct Table {
  Entry entries[ENTRIES];
};

__device__ u64 mix(u64 word, u64 index) {
  u64 z = word + (index + 1) * GOLDEN;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// Where a unit is. A strided tensor has fewer than 2**32 units, so the division takes 32 bits.
template <typename Unit>
__device__ const Unit* locate(const Entry& entry, u64 index) {
  const Unit* found = reinterpret_cast<const Unit*>(entry.address);
  if (!entry.rank) return found + index;
  u32 rest = index;
  for (int d = 0; d < entry.rank - 1; ++d) {
    found += u64(rest % entry.sizes[d]) * entry.strides[d];
    rest /= entry.sizes[d];
  }
  return found + u64(rest) * entry.strides[entry.rank - 1];
}

template <typename Unit>
__device__ u64 sum_words(const Entry& entry, u64 first, u64 step) {
  constexpr int PER_WORD = 8 / sizeof(Unit);
  const u64 units = entry.size / sizeof(Unit);
  u64 sum = 0;
  for (u64 index = first; index * PER_WORD < units; index += step) {
    u64 word = 0;
#pragma unroll
    for (int i = 0; i < PER_WORD; ++i)
      if (index * PER_WORD + i < units)
        word |= u64(*locate<Unit>(entry, index * PER_WORD + i)) << 8 * sizeof(Unit) * i;
    sum += mix(word, index);
  }
  return sum;
}

// A contiguous tensor may end in part of a pair. Its first thread reads that byte by byte.
__device__ u64 sum_pairs(const Entry& entry, u64 first, u64 step) {
  constexpr int IN_FLIGHT = 4;  // One load at a time would leave the memory idle.
  const u64 pairs = entry.size / 16;
  u64 sum = 0;
  for (u64 index = first; index < pairs; index += IN_FLIGHT * step) {
    ulonglong2 loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (u64 at = index + i * step; at < pairs) loaded[i] = *locate<ulonglong2>(entry, at);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (u64 at = index + i * step; at < pairs)
        sum += mix(loaded[i].x, 2 * at) + mix(loaded[i].y, 2 * at + 1);
  }
  return first ? sum : sum + sum_words<unsigned char>(entry, 2 * pairs, 1);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    identity_fingerprint(const __grid_constant__ Table table) {
  int at = 0;
  while (blockIdx.x >= table.entries[at].end_block) ++at;
  const Entry& entry = table.entries[at];
  const u32 first_block = at ? table.entries[at - 1].end_block : 0;
  const u64 blocks = entry.end_block - first_block;
  const u64 first = u64(blockIdx.x - first_block) * THREADS + threadIdx.x, step = blocks * THREADS;

  u64 sum;
  switch (entry.unit) {
    case 16: sum = sum_pairs(entry, first, step); break;
    case 8: sum = sum_words<u64>(entry, first, step); break;
    case 4: sum = sum_words<u32>(entry, first, step); break;
    case 2: sum = sum_words<unsigned short>(entry, first, step); break;
    default: sum = sum_words<unsigned char>(entry, first, step);
  }

  __shared__ u64 of_warps[THREADS / 32];
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warps[warp];

  if (blocks > 1) {
    atomicAdd(&entry.scratch->sum, sum);
    __threadfence();
    if (atomicAdd(&entry.scratch->blocks_done, 1) != blocks - 1) return;
    __threadfence();
    sum = atomicExch(&entry.scratch->sum, 0);
    entry.scratch->blocks_done = 0;
  }
  *entry.result = {sum, ~sum};
}
