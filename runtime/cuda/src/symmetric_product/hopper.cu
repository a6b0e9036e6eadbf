// Hopper's instructions for barriers, tensor copies (TMA) and matrix products (wgmma).
//
// The host defines ELEMENT as bf16 or f16, and A_TRANSPOSED and B_TRANSPOSED as 1 for a factor whose
// contiguous dimension is not the summed one. Shared memory is addressed by 32-bit offsets.

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __forceinline__
#define QUOTED(text) #text
#define TEXT(macro) QUOTED(macro)

// Every copy moves a box of 64 × 64 elements, whose rows are swizzled in units of 16 bytes.
constexpr int BOX = 64, ROW_BYTES = 2 * BOX, BOX_BYTES = BOX * ROW_BYTES;
constexpr int WARPGROUP = 128;

struct alignas(128) TensorMap {
    u64 opaque[16];
};

// Pairs of elements.

struct bf16 {
    static float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
};

struct f16 {
    static float2 unpack(u32 pair) {
        float2 x;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(x.x), "=f"(x.y) : "r"(pair));
        return x;
    }
};

INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." TEXT(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Barriers.

struct Barrier {
    u32 address;

    INLINE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    // Arrives, and holds the phase open until copies have delivered this many bytes.
    INLINE void expect(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives at the same barrier of a block of this cluster.
    INLINE void arrive_in(int block) const {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(block) : "memory");
    }
    INLINE void wait(u32 parity) const {
        u32 done;
        do {
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                         : "=r"(done) : "r"(address), "r"(parity) : "memory");
        } while (!done);
    }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Orders nothing but what `publish_barriers` has released, which spares a fence over the whole GPU.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
INLINE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / WARPGROUP) : "memory"); }

// Orders this thread's accesses to shared memory before later tensor copies.
INLINE void fence_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// TMA copies. A load reads zeros outside the matrix. A store may overrun a row up to the next 16 bytes.

struct Corner {
    int matrix, row, column;

    INLINE Corner transposed() const { return {matrix, column, row}; }
};

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void load_box(u32 to, const TensorMap& map, Corner at, Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(done.address) : "memory");
}

// Both blocks of the cluster receive the box at the same offset, each on its own barrier.
INLINE void multicast_box(u32 to, const TensorMap& map, Corner at, Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(done.address),
                 "h"((unsigned short)0b11) : "memory");
}

INLINE void store_box(u32 from, const TensorMap& map, Corner at) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
                 "cp.async.bulk.commit_group;"
                 ::"r"(from), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix) : "memory");
}

// Waits until this thread's stores have read their shared memory.
INLINE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A box in the registers of a warpgroup, laid out as wgmma leaves its sums.
struct Fragment {
    static constexpr int PAIRS = BOX * BOX / WARPGROUP / 2;
    u32 pairs[PAIRS];

    // Where in the box the first element of one of this thread's pairs is.
    static INLINE int row(int pair) { return threadIdx.x % WARPGROUP / 32 * 16 + pair % 2 * 8 + threadIdx.x % 32 / 4; }
    static INLINE int column(int pair) { return pair / 2 * 8 + threadIdx.x % 4 * 2; }

    // One instruction moves four 8 × 8 blocks, and each lane gives it the address of one row.
    template <bool TRANSPOSED> static INLINE u32 offset(int first_pair) {
        const int pair = first_pair + threadIdx.x % 32 / 8, line = threadIdx.x % 8;
        const int down = threadIdx.x % WARPGROUP / 32 * 2 + pair % 2, across = pair / 2;
        return ((TRANSPOSED ? across : down) * 8 + line) * ROW_BYTES + ((TRANSPOSED ? down : across) ^ line) * 16;
    }

    static INLINE Fragment read(u32 box) {
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < PAIRS; i += 4) {
            u32* p = fragment.pairs + i;
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3]) : "r"(box + offset<false>(i)) : "memory");
        }
        return fragment;
    }

    template <bool TRANSPOSED> INLINE void write(u32 box) const {
#define STMATRIX(suffix)                                                                  \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%4], {%0, %1, %2, %3};" \
                 ::"r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3]),    \
                 "r"(box + offset<TRANSPOSED>(i)) : "memory")
#pragma unroll
        for (int i = 0; i < PAIRS; i += 4) {
            if constexpr (TRANSPOSED) STMATRIX(".trans");
            else STMATRIX("");
        }
    }
};

// Matrix products.

// One thread's share of the f32 sums of a box.
typedef float Sums[2 * Fragment::PAIRS];

// Describes 16 steps of the summed dimension, in boxes that follow each other in shared memory.
template <bool TRANSPOSED> INLINE u64 descriptor(u32 box, int k) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * ROW_BYTES / 16) << 32, NEXT_BOX = BOX_BYTES / 16 << 16;
    return SWIZZLE_128 | EIGHT_ROWS | u32(NEXT_BOX + box % (1 << 18) / 16 + k * (TRANSPOSED ? ROW_BYTES : 2) / 16);
}

#define EIGHT(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), \
                    "+f"(x[i + 4]), "+f"(x[i + 5]), "+f"(x[i + 6]), "+f"(x[i + 7])
#define SUMS(box) EIGHT(sums[box], 0), EIGHT(sums[box], 8), EIGHT(sums[box], 16), EIGHT(sums[box], 24)
#define TEN(tens) ", %" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4" \
                  ", %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9"
#define NAMES_64 "%2, %3, %4, %5, %6, %7, %8, %9" TEN(1) TEN(2) ", %30, %31, %32, %33"
#define NAMES_128 NAMES_64 ", %34, %35, %36, %37, %38, %39" TEN(4) TEN(5) ", %60, %61, %62, %63, %64, %65"
#define NAMES_192 NAMES_128 ", %66, %67, %68, %69" TEN(7) TEN(8) ", %90, %91, %92, %93, %94, %95, %96, %97"
#define NAMES_256 NAMES_192 ", %98, %99" TEN(10) TEN(11) TEN(12)
// The descriptors are listed as outputs, so that their numbers are the same at every width.
#define WGMMA(width, ...)                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." TEXT(ELEMENT) "." TEXT(ELEMENT) \
                 " {" NAMES_##width "}, %0, %1, 1, 1, 1, " TEXT(A_TRANSPOSED) ", " TEXT(B_TRANSPOSED) ";" \
                 : "+l"(a), "+l"(b), __VA_ARGS__::"memory")

// Starts to add the products of one box of A with several boxes of B.
template <int BOXES> INLINE void start_products(Sums* sums, u32 a_box, u32 b_boxes) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < BOX; k += 16) {
        u64 a = descriptor<A_TRANSPOSED>(a_box, k), b = descriptor<B_TRANSPOSED>(b_boxes, k);
        if constexpr (BOXES == 1) WGMMA(64, SUMS(0));
        if constexpr (BOXES == 2) WGMMA(128, SUMS(0), SUMS(1));
        if constexpr (BOXES == 3) WGMMA(192, SUMS(0), SUMS(1), SUMS(2));
        if constexpr (BOXES == 4) WGMMA(256, SUMS(0), SUMS(1), SUMS(2), SUMS(3));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int LEFT_RUNNING> INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Keeps the compiler from moving a use of the sums across the products that change them.
template <int BOXES> INLINE void pin(Sums* sums) {
#pragma unroll
    for (int box = 0; box < BOXES; box++) asm volatile("" : SUMS(box)::"memory");
}
