// out = alpha · A · B + beta · C, for a batch of products that are known to be symmetric.
//
// Only the boxes on and below the diagonal are computed, and each is stored on both sides of it. A
// cluster of two blocks computes a tile of 4 × 4 boxes. In each block one thread loads the factors,
// and two warpgroups each multiply one strip of the tile. No cluster ever waits for another.
//
// The host defines F32_RESULT as 1 if `out` is f32, and then beta is 0. Otherwise `out` and C are like
// the factors.

// A stage holds the block's two boxes of A, and then the cluster's four boxes of B.
constexpr int STAGES = 4, STAGE_BYTES = (2 + STRIPS) * BOX_BYTES;
// A thread saves its sums of a box four at a time, and loads those of several parts before it adds any.
constexpr int FOURS = Fragment::PAIRS / 2, PARTS_AT_ONCE = 4;

// One block has strips 0 and 3, and the other 1 and 2, so both have five boxes of a diagonal tile.
INLINE int strip_of(int warpgroup) { return warpgroup == 0 ? blockIdx.x % 2 : STRIPS - 1 - blockIdx.x % 2; }

// A position in the ring of stages. The outboxes and then the barriers follow the stages in shared memory.
struct Ring {
    u32 base, turn;

    INLINE u32 stage() const { return base + turn % STAGES * STAGE_BYTES; }
    INLINE u32 outbox(int warpgroup) const { return base + STAGES * STAGE_BYTES + warpgroup * OUTBOX_BYTES; }
    INLINE Barrier full() const { return {outbox(2) + turn % STAGES * 16}; }
    INLINE Barrier empty() const { return {full().address + 8}; }
    INLINE u32 lap() const { return turn / STAGES % 2; }
    INLINE Ring previous() const { return {base, turn - 1}; }

    INLINE void begin_loading(int boxes) const {
        empty().wait(lap() ^ 1);
        full().expect(boxes * BOX_BYTES);
    }
    // Both blocks write to a stage, so each warp tells both that it has read it.
    INLINE void release() const {
        if (threadIdx.x % 32 < 2) empty().arrive_in(threadIdx.x % 32);
    }
};

// A finished strip. It waits in registers, and is stored while the tensor cores work on the next tile.
struct Finished {
    Fragment boxes[STRIPS];
    Corner next;
    int left;

    INLINE void store_next(const Problem& p, u32 outbox) {
        store_mirrored(p, boxes[0], next, outbox);
        // Registers cannot be indexed at run time, so the queue moves up instead.
#pragma unroll
        for (int i = 1; i < STRIPS; i++) boxes[i - 1] = boxes[i];
        next.column += BOX;
        left--;
    }
};

INLINE void produce(const Problem& p, Ring ring) {
    for_each_work(p, [&](const Work work) {
        const bool needs_a = !(p.is_gram && work.is_diagonal());
        for (int step = work.part; step < p.steps; step += work.parts, ring.turn++) {
            ring.begin_loading(needs_a ? 2 + STRIPS : STRIPS);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int strip = strip_of(i);
                const Corner a = {work.corner.matrix, work.corner.row + strip * BOX, step * BOX};
                const Corner b = {work.corner.matrix, work.corner.column + strip * BOX, step * BOX};
                multicast_box(ring.stage() + (2 + strip) * BOX_BYTES, p.b, B_TRANSPOSED ? b.transposed() : b, ring.full());
                if (needs_a) load_box(ring.stage() + i * BOX_BYTES, p.a, A_TRANSPOSED ? a.transposed() : a, ring.full());
            }
        }
        if (F32_RESULT || p.beta == 0 || work.parts > 1) return;
        // The addend follows through the same stages, with two boxes for each warpgroup in each.
        for (int first = 0; first < STRIPS; first += 2, ring.turn++) {
            ring.begin_loading(4);
            for (int i = 0; i < 4; i++) load_box(ring.stage() + i * BOX_BYTES, p.c, work.box(strip_of(i / 2), first + i % 2), ring.full());
        }
    });
    // A block must not exit while the other block can still arrive at its barriers.
    for (int i = 0; i < STAGES; i++, ring.turn++) ring.empty().wait(ring.lap() ^ 1);
}

// Adds up the products of the next stages, and calls `meanwhile` while those of each step run.
template <int BOXES, class Task> INLINE void multiply(Sums* sums, Ring& ring, int a_box, int steps, Task meanwhile) {
    pin<BOXES>(sums);
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.turn++) {
        ring.full().wait(ring.lap());
        start_products<BOXES>(sums, ring.stage() + a_box * BOX_BYTES, ring.stage() + 2 * BOX_BYTES);
        wait_for_products<1>();
        if (step > 0) ring.previous().release();
        meanwhile(step);
    }
    wait_for_products<0>();
    pin<BOXES>(sums);
    ring.previous().release();
}

INLINE void consume(const Problem& p, Ring ring, int warpgroup) {
    const int strip = strip_of(warpgroup);
    const u32 outbox = ring.outbox(warpgroup);
    Finished finished = {};
    for_each_work(p, [&](const Work work) {
        Sums sums[STRIPS] = {};
        const int boxes = work.boxes(p, strip), steps = (p.steps - work.part + work.parts - 1) / work.parts;
        const int a_box = p.is_gram && work.is_diagonal() ? 2 + strip : warpgroup;
        // The previous tile's stores are spread over this one's steps, so that they do not hold up its loads.
        const auto meanwhile = [&](int step) {
            if (finished.left * steps > STRIPS * (steps - 1 - step)) finished.store_next(p, outbox);
        };
        if (boxes == 4) multiply<4>(sums, ring, a_box, steps, meanwhile);
        else if (boxes == 3) multiply<3>(sums, ring, a_box, steps, meanwhile);
        else if (boxes == 2) multiply<2>(sums, ring, a_box, steps, meanwhile);
        else multiply<1>(sums, ring, a_box, steps, meanwhile);
        while (finished.left > 0) finished.store_next(p, outbox);

        if (work.parts > 1) {
#pragma unroll
            for (int box = 0; box < STRIPS; box++) {
                if (box >= boxes) break;
#pragma unroll
                for (int i = 0; i < FOURS; i++) {
                    const float* four = sums[box] + 4 * i;
                    work.saved(p, strip, box)[i * WARPGROUP] = {four[0], four[1], four[2], four[3]};
                }
            }
            return;
        }
        if (F32_RESULT) {
#pragma unroll
            for (int box = 0; box < STRIPS; box++) {
                if (box < boxes) store_mirrored_f32(p, sums[box], work.box(strip, box), outbox);
            }
            return;
        }
        finished.next = work.box(strip, 0);
        finished.left = boxes;
        if (p.beta == 0) {
#pragma unroll
            for (int box = 0; box < STRIPS; box++) finished.boxes[box] = scaled(p, sums[box]);
            return;
        }
#pragma unroll
        for (int first = 0; first < STRIPS; first += 2, ring.turn++) {
            ring.full().wait(ring.lap());
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const Fragment addend = Fragment::read(ring.stage() + (2 * warpgroup + i) * BOX_BYTES);
                finished.boxes[first + i] = scaled(p, sums[first + i], addend);
            }
            fence_copies();
            __syncwarp();
            ring.release();
        }
    });
    while (finished.left > 0) finished.store_next(p, outbox);
    wait_for_stores();
}

extern "C" __global__ __cluster_dims__(2) __launch_bounds__(3 * WARPGROUP, 1)
void symmetric_product(const __grid_constant__ Problem p) {
    extern __shared__ __align__(1024) char shared[];
    const Ring ring = {(u32)__cvta_generic_to_shared(shared), 0};
    // The shuffle tells the compiler that a warp's threads agree, so descriptors stay in uniform registers.
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
    if (threadIdx.x == 0) {
        prefetch(p.a), prefetch(p.b), prefetch(p.out);
        for (Ring each = ring; each.turn < STAGES; each.turn++) each.full().init(1), each.empty().init(16);
        publish_barriers();
    }
    __syncthreads();
    sync_cluster();
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    if (warpgroup == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x % WARPGROUP == 0) produce(p, ring);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(p, ring, warpgroup);
    }
}

// Each block adds up the parts of one box of a split tile, always in the same order.
extern "C" __global__ __launch_bounds__(WARPGROUP, 2)
void symmetric_product_sum(const __grid_constant__ Problem p) {
    __shared__ __align__(1024) char shared[OUTBOX_BYTES + 8];
    const u32 outbox = __cvta_generic_to_shared(shared);
    const int tile = blockIdx.x / (STRIPS * STRIPS), strip = blockIdx.x / STRIPS % STRIPS, box = blockIdx.x % STRIPS;
    const bool is_diagonal = tile >= p.below.split();
    const Team& team = is_diagonal ? p.diagonal : p.below;
    Work work = nth_work(p, is_diagonal, team.whole + (is_diagonal ? tile - p.below.split() : tile) * team.parts);
    if (box >= work.boxes(p, strip)) return;

    const Barrier loaded = {outbox + OUTBOX_BYTES};
    if (threadIdx.x == 0) prefetch(p.out), loaded.init(1), publish_barriers();
    __syncthreads();
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    if (p.beta != 0 && threadIdx.x == 0) loaded.expect(BOX_BYTES), load_box(outbox, p.c, work.box(strip, box), loaded);
    Sums sums = {};
    for (int first = 0; first < work.parts; first += PARTS_AT_ONCE) {
        float4 parts[PARTS_AT_ONCE][FOURS] = {};
#pragma unroll
        for (int part = 0; part < PARTS_AT_ONCE; part++, work.slot++) {
#pragma unroll
            for (int i = 0; i < FOURS; i++) {
                if (first + part < work.parts) parts[part][i] = work.saved(p, strip, box)[i * WARPGROUP];
            }
        }
#pragma unroll
        for (const auto& part : parts) {
#pragma unroll
            for (int i = 0; i < FOURS; i++) {
                float* four = sums + 4 * i;
                four[0] += part[i].x, four[1] += part[i].y, four[2] += part[i].z, four[3] += part[i].w;
            }
        }
    }
    const Corner at = work.box(strip, box);
    if (p.beta != 0) loaded.wait(0);
    if (F32_RESULT) store_mirrored_f32(p, sums, at, outbox);
    else store_mirrored(p, p.beta != 0 ? scaled(p, sums, Fragment::read(outbox)) : scaled(p, sums), at, outbox);
    wait_for_stores();
}
