// Scales the sums of a box, and stores them on both sides of the diagonal by way of shared memory.

// A box on its way out, and its mirror image.
constexpr int OUTBOX_BYTES = 2 * BOX_BYTES;

INLINE Fragment scaled(const Problem& p, const Sums& sums) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < Fragment::PAIRS; i++) out.pairs[i] = pack(p.alpha * sums[2 * i], p.alpha * sums[2 * i + 1]);
    return out;
}

INLINE Fragment scaled(const Problem& p, const Sums& sums, const Fragment& addend) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < Fragment::PAIRS; i++) {
        const float2 c = ELEMENT::unpack(addend.pairs[i]);
        out.pairs[i] = pack(fmaf(p.alpha, sums[2 * i], p.beta * c.x), fmaf(p.alpha, sums[2 * i + 1], p.beta * c.y));
    }
    return out;
}

INLINE bool is_leader() { return threadIdx.x % WARPGROUP == 0; }

// Waits until the warpgroup may write to its outbox again.
INLINE void reclaim_outbox() {
    if (is_leader()) wait_for_stores();
    sync_warpgroup();
}

// A warpgroup stores a box and its mirror image. On the diagonal, the box's lower half stands for both halves.
INLINE void store_mirrored(const Problem& p, Fragment box, Corner at, u32 outbox) {
    const u32 mirror = outbox + BOX_BYTES;
    reclaim_outbox();
    box.write<true>(mirror);
    if (at.row == at.column) {
        sync_warpgroup();
        const Fragment image = Fragment::read(mirror);
#pragma unroll
        for (int i = 0; i < Fragment::PAIRS; i++) {
            // An element on the diagonal is its own image, so a pair never needs half of each.
            if (Fragment::column(i) >= Fragment::row(i)) box.pairs[i] = image.pairs[i];
        }
    }
    box.write<false>(outbox);
    fence_copies();
    sync_warpgroup();
    if (is_leader()) {
        store_box(outbox, p.out, at);
        if (at.row != at.column) store_box(mirror, p.out, at.transposed());
    }
}

// The copy engine sees an f32 as two elements, so a box of them is two boxes side by side.
INLINE void write_f32(u32 outbox, u32 row, u32 column, float value) {
    const u32 byte = 4 * column, offset = byte / ROW_BYTES * BOX_BYTES + row * ROW_BYTES + (byte % ROW_BYTES ^ row % 8 * 16);
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(outbox + offset), "f"(value) : "memory");
}

INLINE void send_f32(const Problem& p, Corner at, u32 outbox) {
    fence_copies();
    sync_warpgroup();
    if (!is_leader()) return;
    store_box(outbox, p.out, {at.matrix, at.row, 2 * at.column});
    store_box(outbox + BOX_BYTES, p.out, {at.matrix, at.row, 2 * at.column + BOX});
}

// A box in f32 fills the outbox, so its image goes after it. On the diagonal, the image replaces its upper half.
INLINE void store_mirrored_f32(const Problem& p, const Sums& sums, Corner at, u32 outbox) {
    const bool is_diagonal = at.row == at.column;
    reclaim_outbox();
#pragma unroll
    for (int i = 0; i < 2 * Fragment::PAIRS; i++) {
        write_f32(outbox, Fragment::row(i / 2), Fragment::column(i / 2) + i % 2, p.alpha * sums[i]);
    }
    if (!is_diagonal) send_f32(p, at, outbox);
    reclaim_outbox();
#pragma unroll
    for (int i = 0; i < 2 * Fragment::PAIRS; i++) {
        const int row = Fragment::row(i / 2), column = Fragment::column(i / 2) + i % 2;
        if (!is_diagonal || column < row) write_f32(outbox, column, row, p.alpha * sums[i]);
    }
    send_f32(p, at.transposed(), outbox);
}
