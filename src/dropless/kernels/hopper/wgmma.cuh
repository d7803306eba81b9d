// The warpgroup's matrix product: 64 x 16 times 16 x 256 or LAST_COLUMNS, from shared memory, summed in fp32.
#pragma once
#include "ptx.cuh"

// Operands are made of boxes: 64 lines of 128 bytes, in the 128-byte swizzle.
constexpr int BOX = 64;
constexpr int BOX_BYTES = BOX * 128;

// A box's lines run along the depth of the product, or ACROSS it.
template <bool ACROSS>
INLINE u64 describe(u32 address, int slice) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, NEXT_8_LINES = u64(1024 >> 4) << 32;
  constexpr u32 NEXT_BOX = (ACROSS ? BOX_BYTES >> 4 : 1) << 16;
  return SWIZZLE_128 | NEXT_8_LINES | (((address & 0x3ffff) >> 4 | NEXT_BOX) + slice * (ACROSS ? 128 : 2));
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving reads of the sums above a wait.
INLINE void pin(float (&sums)[128]) {
  UNROLL for (int i = 0; i < 128; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
// The registers that hold so many columns' sums.
#define SUMS_OF_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_OF_32 SUMS_OF_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_OF_48 SUMS_OF_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_OF_64 SUMS_OF_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_OF_80 SUMS_OF_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_OF_96 SUMS_OF_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_OF_112 SUMS_OF_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_OF_128 SUMS_OF_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_OF_144 SUMS_OF_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_OF_160 SUMS_OF_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_OF_176 SUMS_OF_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_OF_192 SUMS_OF_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_OF_208 SUMS_OF_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_OF_224 SUMS_OF_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_OF_240 SUMS_OF_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_OF_256 SUMS_OF_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#if FLOAT8
#define OPERANDS "k32.f32." LEFT_ELEMENT ".e4m3"
#define TRANSPOSES(operands) ""
#else
#define OPERANDS "k16.f32." ELEMENT "." ELEMENT
#define TRANSPOSES(operands) operands
#endif

#define WGMMA_OF(COLUMNS) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %130, 0;" \
               "wgmma.mma_async.sync.aligned.m64n" #COLUMNS OPERANDS \
               " {" SUMS_OF_##COLUMNS "}, %128, %129, p, 1, 1" TRANSPOSES(", %131, %132") "; }" \
               : SUMS_64(0), SUMS_64(64) \
               : "l"(a), "l"(b), "r"(u32(keep)), "n"(int(LEFT_ACROSS)), "n"(int(RIGHT_ACROSS)))
#define WGMMA(COLUMNS) WGMMA_OF(COLUMNS)  // expands its argument

// Multiplies one of a box's four slices, each 32 bytes deep. Unless `keep`, the sums start from zero.
template <bool FULL, bool LEFT_ACROSS, bool RIGHT_ACROSS>
INLINE void wgmma(float (&sums)[128], u32 left, u32 right, int slice, bool keep) {
  const u64 a = describe<LEFT_ACROSS>(left, slice), b = describe<RIGHT_ACROSS>(right, slice);
  if constexpr (FULL) {
    WGMMA(256);
  } else {
    WGMMA(LAST_COLUMNS);
  }
}
