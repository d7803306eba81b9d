// The PTX instructions that the kernels use. NVRTC has no headers. Shared memory is addressed by 32-bit offsets.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#if FLOAT16
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// ---- Threads

// Read afresh each time: values derived from it would otherwise be kept in registers, which consumers lack.
INLINE int lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

// Through a shuffle, so that the compiler knows that all lanes agree.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE int cluster_rank() { return blockIdx.x & 1; }

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void warpgroup_sync(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Barriers

INLINE u32 in_block(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A debug build traps after about two seconds, so that a deadlock does not hang the GPU.
INLINE void barrier_wait(u32 barrier, int parity) {
#if DEBUG
  for (const i64 start = clock64();;) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
    if (passed) return;
    if (clock64() - start > 4000000000ll) asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull));
  }
#else
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(barrier), "r"(parity) : "memory");
#endif
}

INLINE void barrier_arrive_if(u32 barrier, int rank, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
               ::"r"(in_block(barrier, rank)), "r"(u32(wanted)) : "memory");
}

INLINE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Writes 16 bytes into a block of the cluster, and arrives at a barrier there when they have landed.
INLINE void send(u32 address, int4 value, u32 barrier, int rank) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 16;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
      ::"r"(in_block(address, rank)), "r"(in_block(barrier, rank)), "r"(value.x), "r"(value.y), "r"(value.z),
      "r"(value.w) : "memory");
}

// ---- Copies into shared memory

INLINE void load_box(u32 to, const TensorMap& map, int4 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier) : "memory");
}

INLINE void load_box_for_both(u32 to, const TensorMap& map, int4 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(u16(3)) : "memory");
}

INLINE void copy_16_bytes_or_zero(u32 to, const void* from, bool real) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(u32(real)) : "memory");
}

INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- Loads and stores

// `base + index`. The compiler would use a multiplication to 64 bits (IMAD.WIDE), which stops the tensor cores for
// several cycles; spelled so, it shifts and adds.
// Matrices are indexed in pieces of 16 bytes, so 32 bits reach over 64 GiB.
template <class T>
INLINE T* element(T* base, u32 index) {
  T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(sizeof(T)), "l"(base));
  return address;
}

// The number of the piece at a row and a column of 16-bit elements.
template <int PITCH>
INLINE u32 piece_at(u32 row, u32 column = 0) { return row * (PITCH / 8) + column / 8; }

INLINE uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address) : "memory");
  return v;
}

INLINE uint4 load_shared_8_bytes(u32 address) {
  uint4 v = {};
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

template <bool TRANSPOSE>
INLINE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  }
}

// Leaves `v` as it is unless `wanted`.
INLINE void load_once_if(uint4& v, const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(address), "r"(u32(wanted)));
}

INLINE float load_if(const float* address, bool wanted) {
  float value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
               : "+f"(value) : "l"(address), "r"(u32(wanted)));
  return value;
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE void prefetch_line_if(const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address), "r"(u32(wanted)));
}

// A predicate, where an `if` would often become a branch.
INLINE void store_global_if(void* address, uint4 v, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
               ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(u32(wanted)));
}

INLINE void store_global_if(float* address, float value, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }"
               ::"l"(address), "f"(value), "r"(u32(wanted)));
}

INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// One thread of a launch adds to each element, so the order of additions is fixed, and L2 need not keep it.
INLINE void add_global_if(float* address, float2 a, float2 b, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
               "@p red.relaxed.gpu.global.add.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %6; }"
               ::"l"(address), "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y), "r"(u32(wanted)), "l"(evict_first()));
}

INLINE void add_global_if(u16* address, uint4 v, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
               "@p red.relaxed.gpu.global.add.noftz.L2::cache_hint.v4." ELEMENT "x2 [%0], {%1, %2, %3, %4}, %6; }"
               ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(u32(wanted)), "l"(evict_first()));
}

// ---- Pairs of 16-bit elements

INLINE u32& word(uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack(u32 pair) {
#if FLOAT16
  float2 v;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
#else
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
#endif
}
