// Defines helpers for the kernels that read peer memory. It is compiled after `prelude.cu`.

template <class T, class... Rest> T pick(int index, T first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return first;
    else return index == 0 ? first : pick(index - 1, rest...);
}

u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Spins until `late()` is negative. Until then it gives the position of a rank that is waited for.
// After one time-out nothing waits, so that the rest of the plan soon ends.
template <class Late> void await(Late late, Fault fault, u64 timeout) {
    if (late() < 0) return;
    volatile u64* gave_up = fault.record + GAVE_UP;
    const u64 start = nanoseconds();
    for (u32 spins = 1;; ++spins) {
        const int peer = late();
        if (peer < 0) return;
        if (spins % 64) continue;
        if (*gave_up) return;
        if (i64(nanoseconds() - start) > i64(timeout)) {
            fault.report(STALLED, peer);
#ifndef ABORTING_RANKS
            *gave_up = 1;
#endif
        }
    }
}

// Synchronizes the blocks of the same index on all ranks, which must all be resident at once.
//
// Each peer writes its barrier count to a flag of this block, which compares it with its own. The
// counts only grow and live in memory, so a replayed CUDA graph needs no reset.
template <int RANKS> struct PeerBarrier {
    u64 *own, *theirs;
    Fault fault;
    u64 timeout;

    // `mailbox` gives the flags of the rank at each position.
    template <class F> PeerBarrier(F mailbox, int position, Fault fault, u64 timeout) : fault(fault), timeout(timeout) {
        own = mailbox(position) + blockIdx.x * 2 * RANKS + threadIdx.x;
        theirs = mailbox(threadIdx.x) + blockIdx.x * 2 * RANKS + position;
    }

    // Writes made by any of the blocks before the barrier are visible to all of them after it.
    void operator()() const {
        __syncthreads();
        if (threadIdx.x < RANKS) {
            const u64 round = ++own[RANKS];
            asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(theirs), "l"(round) : "memory");
            await([&] { return has_reached(round) ? -1 : int(threadIdx.x); }, fault, timeout);
        }
        __syncthreads();
    }

    bool has_reached(u64 round) const {
        u64 flag;
        asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(flag) : "l"(own) : "memory");
        return flag >= round;
    }
};

// Reads a pack that will not be read again, and so should push nothing else out of the cache.
template <int LANES, class S> Pack<S, LANES> load_once(const S* from) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(S) * LANES == sizeof(uint4)) {
        union { uint4 words; Pack<S, LANES> pack; } got;
        asm volatile("ld.global.cs.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got.words.x), "=r"(got.words.y), "=r"(got.words.z), "=r"(got.words.w) : "l"(from));
        return got.pack;
    } else
#endif
    return load<LANES, true>(from, 1);
}

// Adds up one pack of each rank in f32 and in the order of the ranks, so that all get the same bits.
template <class T, int LANES, int RANKS> Pack<typename T::Stored, LANES> added(const Pack<typename T::Stored, LANES> (&packs)[RANKS]) {
    Pack<typename T::Stored, LANES> sum;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        float total = T::decode(packs[0].at[lane]);
#pragma unroll
        for (int rank = 1; rank < RANKS; ++rank) total += T::decode(packs[rank].at[lane]);
        sum.at[lane] = T::encode(total);
    }
    return sum;
}

template <class T, int LANES, class... S> Pack<typename T::Stored, LANES> summed(i64 at, S*... parts) {
    const Pack<typename T::Stored, LANES> packs[] = {load_once<LANES>(parts + at)...};
    return added<T, LANES>(packs);
}

// A one-shot sum with no barrier. Each rank writes its packs into every rank's inbox, and polls its own.
//
// Words travel inverted, so zero means that one has not arrived, and the reader clears each again. The
// word of all ones travels as another NaN. Calls take turns between two inboxes: a rank can begin call
// n + 2 only after each peer has begun call n + 1, and so has cleared what it received in call n.
template <class T, int LANES, int RANKS> struct Inboxes {
    typedef Pack<typename T::Stored, LANES> Values;
    static constexpr int WORDS = sizeof(Values) / 4;
    typedef Pack<u32, WORDS> Words;
    union Either { Values values; Words words; };

    // In packs: where this call's inbox starts in each rank's memory, and the length of one rank's part.
    i64 start, packs;
    Fault fault;
    u64 timeout;

    // The blocks of a call add 2^32 to `calls` between them, so all read the same upper half.
    Inboxes(u64* calls, i64 inbox_bytes, i64 packs, Fault fault, u64 timeout) : packs(packs), fault(fault), timeout(timeout) {
        __shared__ u32 call;
        if (threadIdx.x == 0) call = atomicAdd(calls, blockIdx.x == 0 ? (1ull << 32) - (gridDim.x - 1) : 1) >> 32;
        __syncthreads();
        start = call % 2 * (inbox_bytes / sizeof(Words));
    }

    template <class... Inbox> void send(const typename T::Stored* input, i64 pack, int position, Inbox*... inboxes) const {
        Either sent = {load_once<LANES>(input + pack * LANES)};
#pragma unroll
        for (u32& word : sent.words.at) word = ~(word == ~0u ? 0x7fff7fffu : word);
        (write((Words*)inboxes + start + position * packs + pack, sent.words), ...);
    }

    Values sum(void* inbox, i64 pack) const {
        Words* first = (Words*)inbox + start + pack;
        Either arrived[RANKS];
        await([&] {
            int late = -1;
#pragma unroll
            for (int rank = 0; rank < RANKS; ++rank) arrived[rank].words = read(first + rank * packs);
#pragma unroll
            for (int rank = RANKS - 1; rank >= 0; --rank) {
#pragma unroll
                for (u32 word : arrived[rank].words.at) late = word == 0 ? rank : late;
            }
            return late;
        }, fault, timeout);
        Values parts[RANKS];
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) {
            write(first + rank * packs, Words{});
#pragma unroll
            for (u32& word : arrived[rank].words.at) word = ~word;
            parts[rank] = arrived[rank].values;
        }
        return added<T, LANES>(parts);
    }

    static Words read(const Words* from) {
        Words got;
        u32* at = got.at;
        if constexpr (WORDS == 4) asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]) : "l"(from) : "memory");
        else for (int i = 0; i < WORDS; ++i) at[i] = ((const volatile u32*)from)[i];
        return got;
    }

    static void write(Words* to, Words words) {
        const u32* at = words.at;
        if constexpr (WORDS == 4) asm volatile("st.volatile.v4.u32 [%0], {%1, %2, %3, %4};" : : "l"(to), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) : "memory");
        else for (int i = 0; i < WORDS; ++i) ((volatile u32*)to)[i] = at[i];
    }
};

template <int LANES, class V, V combine(V, V)> V across_warp(V total) {
#pragma unroll
    for (int apart = LANES / 2; apart > 0; apart /= 2) total = combine(total, __shfl_xor_sync(~0u, total, apart));
    return __shfl_sync(~0u, total, 0);
}

// Combines the totals of a block's warps, which are a power of two. Every thread gets the result.
template <int WARPS, class V, V combine(V, V)> V across_block(V total) {
    __shared__ V slots[WARPS];
    total = across_warp<32, V, combine>(total);
    if (WARPS == 1) return total;
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = total;
    __syncthreads();
    total = slots[threadIdx.x % WARPS];
    __syncthreads();
    return across_warp<WARPS, V, combine>(total);
}

// x / y, with no branch and one reciprocal for all x that share a y. Correcting the product by its
// remainder gives the rounded quotient, unless a step leaves the normal range: that clears `is_exact`.
float quick_div(float x, float y, bool& is_exact) {
    const float reciprocal = 1 / y, guess = x * reciprocal;
    const auto is_moderate = [](float size) { return (0x1p-60f <= size) & (size <= 0x1p60f); };
    is_exact &= is_moderate(y) & (is_moderate(fabsf(x)) | (x == 0));
    return fmaf(-fmaf(y, guess, -x), reciprocal, guess);
}

// Calls `write(i, read(i))` for each i below `len`, over the whole grid and with several reads in flight.
template <class Read, class Write> void stream(i64 len, Read read, Write write) {
    constexpr int DEPTH = 4;
    const i64 tile = DEPTH * blockDim.x;
    for (i64 first = blockIdx.x * tile + threadIdx.x; first < len; first += gridDim.x * tile) {
        decltype(read(0)) units[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
            if (first + i * blockDim.x < len) units[i] = read(first + i * blockDim.x);
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
            if (first + i * blockDim.x < len) write(first + i * blockDim.x, units[i]);
    }
}

// The rows of one rank's tensor that another fetches.
struct Rows {
    i64 first, count;
};

// Each rank starts with its own rows and wraps around, to spread the load over the peers.
template <int RANKS, class Unit, class Tensors, class Parts>
void fetch(Unit* out, i64 capacity, i64 width, int position, Tensors tensor, Parts part) {
    i64 arrived = 0;
    for (int peer = 0; peer < position; ++peer) arrived += part(peer).count;
    i64 end = arrived;
    for (int turn = 0; turn < RANKS; ++turn) {
        const int peer = (position + turn) % RANKS;
        if (peer == 0) arrived = 0;
        const Unit* from = tensor(peer) + part(peer).first * width;
        Unit* to = out + arrived * width;
        stream(part(peer).count * width, [&](i64 i) { return from[i]; }, [&](i64 i, Unit x) { to[i] = x; });
        arrived += part(peer).count;
        end = max(end, arrived);
    }
    Unit* rest = out + end * width;
    stream((capacity - end) * width, [](i64) { return Unit{}; }, [&](i64 i, Unit x) { rest[i] = x; });
}

// What to fetch from each rank, by its table of what it sends. Whatever the tables hold, the rows
// lie within the tensors and fit in `capacity`.
template <int RANKS, class Tables>
const Rows* read_splits(Tables send, const i64* receive, i64 rows, bool padded, i64 capacity, int position, Fault fault) {
    __shared__ Rows parts[RANKS];
    for (int peer = threadIdx.x; peer < RANKS; peer += blockDim.x) {
        const i64* table = send(peer);
        i64 left = rows;
        bool fits = true;
        Rows part = {};
        for (int to = 0; to < RANKS; ++to) {
            const i64 count = table[to];
            if (to == position) part = {rows - left, count};
            fits &= 0 <= count && count <= left;
            if (fits) left -= count;
        }
        fits &= padded || left == 0;
        if (!fits) fault.report(UNFIT, peer, rows);
        else if (part.count != receive[peer]) fault.report(DISAGREE, peer, part.count, receive[peer]);
        parts[peer] = fits ? part : Rows{};
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        i64 total = 0;
        for (const Rows& part : parts) total += part.count;
        if (total > capacity) {
            fault.report(OVERFLOW, total, capacity);
            for (Rows& part : parts) part = {};
        }
    }
    __syncthreads();
    return parts;
}
