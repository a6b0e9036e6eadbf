// Defines helpers for generated kernels. It includes no header, so NVRTC alone can compile it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Each dtype says how its bits in memory become the value that arithmetic uses, and back.

template <class Bits, class Exact, class Wide> struct Integer {
    typedef Bits Stored;
    typedef Wide Value;
    static Value decode(Stored bits) { return (Exact)bits; }
    static Stored encode(Value x) { return (Stored)x; }
};
typedef Integer<u64, i64, i64> I64;
typedef Integer<u32, int, i64> I32;
typedef Integer<u16, short, i64> I16;
typedef Integer<u8, signed char, i64> I8;
typedef Integer<u64, u64, u64> U64;
typedef Integer<u32, u32, i64> U32;
typedef Integer<u16, u16, i64> U16;
typedef Integer<u8, u8, i64> U8;

struct Bool : Integer<u8, bool, i64> {
    static Stored encode(Value x) { return x != 0; }
};

struct F64 {
    typedef u64 Stored;
    typedef double Value;
    static Value decode(Stored bits) { return __longlong_as_double(bits); }
    static Stored encode(Value x) { return __double_as_longlong(x); }
};

struct F32 {
    typedef u32 Stored;
    typedef float Value;
    static Value decode(Stored bits) { return __uint_as_float(bits); }
    static Stored encode(Value x) { return __float_as_uint(x); }
};

struct F16 {
    typedef u16 Stored;
    typedef float Value;
    static Value decode(Stored bits) {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
    static Stored encode(Value x) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
    }
};

struct BF16 {
    typedef u16 Stored;
    typedef float Value;
    static Value decode(Stored bits) { return __uint_as_float((u32)bits << 16); }
    static Stored encode(Value x) {
        u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(bits) : "f"(x));
#else
        bits = x != x ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
#endif
        return bits >> 16;
    }
};

// Codes above LARGEST are NaN, except that BEYOND, the result of overflow, may be infinity.
template <int FRACTION_BITS, int MIN_EXPONENT, int LARGEST, int BEYOND> struct Float8 {
    typedef u8 Stored;
    typedef float Value;
    static float two_to(int exponent) { return __uint_as_float((exponent + 127) << 23); }
    static Value decode(Stored bits) {
        int code = bits & 0x7f, binade = max(code >> FRACTION_BITS, 1) - 1;
        float x = (code - (binade << FRACTION_BITS)) * two_to(binade + MIN_EXPONENT - FRACTION_BITS);
        if (code > LARGEST) x = __uint_as_float(code == BEYOND ? 0x7f800000 : 0x7fc00000);
        return bits & 0x80 ? -x : x;
    }
    static Stored encode(Value x) {
        float magnitude = fminf(fabsf(x), 1e6f);
        int exponent = max((int)(__float_as_uint(magnitude) >> 23) - 127, MIN_EXPONENT);
        int steps = __float2int_rn(magnitude * two_to(FRACTION_BITS - exponent));
        int code = min(((exponent - MIN_EXPONENT) << FRACTION_BITS) + steps, BEYOND);
        return (__float_as_uint(x) >> 24 & 0x80) | (x != x ? 0x7f : code);
    }
};
typedef Float8<3, -6, 0x7e, 0x7e> F8E4M3;
typedef Float8<2, -14, 0x7b, 0x7c> F8E5M2;

template <class T> typename T::Value rounded(typename T::Value x) { return T::decode(T::encode(x)); }

#if __CUDA_ARCH__ >= 800
template <> float rounded<BF16>(float x) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
}
#endif

// Elementwise functions, named as in the plan.

template <class V> constexpr bool is_float = V(0.5) != V(0);
template <class V> constexpr bool is_signed = V(-1) < V(0);

i64 truncated(float x) { return __float2ll_rz(x); }
i64 truncated(double x) { return __double2ll_rz(x); }

template <class T, class From, class To = typename T::Value> To Cast(From x) {
    if constexpr (is_float<From> && !is_float<To>) {
        // The GPU converts a NaN to 0 or 2^63, and both truncate to 0 in narrower types.
        if (sizeof(typename T::Stored) == 8 && x != x) return 0;
        return !is_signed<To> && x > 0 ? (u64)x : (u64)truncated(x);
    } else return (To)x;
}

// Signed overflow is undefined in C++, so integers wrap as unsigned.
#define WRAPPING(name, operator)                            \
    template <class V> V name(V x, V y) {                   \
        if constexpr (is_float<V>) return x operator y;     \
        else return (u64)x operator (u64)y;                 \
    }
WRAPPING(Add, +) WRAPPING(Sub, -) WRAPPING(Mul, *)

#define INFIX(name, operator) template <class V> auto name(V x, V y) { return x operator y; }
INFIX(Eq, ==) INFIX(Ne, !=) INFIX(Lt, <) INFIX(Le, <=) INFIX(Gt, >) INFIX(Ge, >=)
INFIX(And, &) INFIX(Or, |) INFIX(Xor, ^)

// A function that leaves integers as they are, or is never given one.
#define OF_FLOAT(name, formula)                             \
    template <class V> V name(V x) {                        \
        if constexpr (is_float<V>) return formula;          \
        else return x;                                      \
    }
OF_FLOAT(Round, rint(x)) OF_FLOAT(Floor, floor(x)) OF_FLOAT(Ceil, ceil(x)) OF_FLOAT(Trunc, trunc(x))
OF_FLOAT(Sqrt, sqrt(x)) OF_FLOAT(Rsqrt, 1 / sqrt(x)) OF_FLOAT(Reciprocal, 1 / x)
OF_FLOAT(Exp, exp(x)) OF_FLOAT(Exp2, exp2(x)) OF_FLOAT(Expm1, expm1(x))
OF_FLOAT(Log, log(x)) OF_FLOAT(Log2, log2(x)) OF_FLOAT(Log10, log10(x)) OF_FLOAT(Log1p, log1p(x))
OF_FLOAT(Erf, erf(x)) OF_FLOAT(Sin, sin(x)) OF_FLOAT(Cos, cos(x)) OF_FLOAT(Tanh, tanh(x))
OF_FLOAT(Sigmoid, 1 / (1 + exp(-x)))

template <class V> V Not(V x) { return ~x; }
template <class V> V Sign(V x) { return (x > V(0)) - (x < V(0)); }
template <class V> V Relu(V x) { return x < V(0) ? V(0) : x; }
template <class V> V Maximum(V x, V y) { return x >= y || x != x ? x : y; }
template <class V> V Minimum(V x, V y) { return x <= y || x != x ? x : y; }

template <class V> V Neg(V x) {
    if constexpr (is_float<V>) return -x;
    else return Sub(V(0), x);
}

template <class V> V Abs(V x) {
    if constexpr (is_float<V>) return fabs(x);
    else return x < V(0) ? Neg(x) : x;
}

template <class V> V Div(V x, V y) {
    if constexpr (is_float<V>) return x / y;
    else return y == 0 ? 0 : is_signed<V> && y == V(-1) ? Neg(x) : x / y;
}

template <class V> V Fmod(V x, V y) {
    if constexpr (is_float<V>) return fmod(x, y);
    else return y == 0 || (is_signed<V> && y == V(-1)) ? 0 : x % y;
}

template <class V> V TruncDiv(V x, V y) { return Trunc(Div(x, y)); }
template <class V> bool wraps(V rest, V y) { return rest != V(0) && (rest < V(0)) != (y < V(0)); }

template <class V> V Remainder(V x, V y) {
    V rest = Fmod(x, y);
    return wraps(rest, y) ? rest + y : rest;
}

template <class V> V FloorDiv(V x, V y) {
    V rest = Fmod(x, y);
    if constexpr (is_float<V>) {
        V quotient = (x - rest) / y - wraps(rest, y);
        if (y == 0) return x / y;
        if (quotient == 0) return copysign(V(0), x / y);
        return floor(quotient) + (quotient - floor(quotient) > V(0.5));
    } else return Div(x, y) - wraps(rest, y);
}

template <class V> V Pow(V x, V y) {
    if constexpr (is_float<V>) return y == 2 ? x * x : y == 3 ? x * x * x : pow(x, y);
    else {
        if (y < V(0) && Abs(x) != 1) return 0;
        V result = 1;
        for (u64 bits = Abs(y); bits; bits >>= 1, x = Mul(x, x))
            if (bits & 1) result = Mul(result, x);
        return result;
    }
}

// Memory. A thread handles a pack of neighbouring elements, in one access where they are aligned.

template <class S, int LANES> struct alignas(sizeof(S) * LANES) Pack {
    S at[LANES];
};

template <int LANES, bool ALIGNED, class S> Pack<S, LANES> load(const S* from, i64 stride) {
    if (ALIGNED) return *(const Pack<S, LANES>*)from;
    Pack<S, LANES> pack;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) pack.at[lane] = from[lane * stride];
    return pack;
}

template <int LANES, bool ALIGNED, class S> void store(S* to, i64 stride, Pack<S, LANES> pack) {
    if (ALIGNED) *(Pack<S, LANES>*)to = pack;
    else
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) to[lane * stride] = pack.at[lane];
}

template <int ROWS, int COLUMNS> struct Table {
    u64 at[ROWS][COLUMNS];
};

// The first fault of a run is recorded for the host, which reads it in `fault.rs`.
enum FaultKind { BAD_INDEX, STALLED, UNFIT, DISAGREE, OVERFLOW };
constexpr int GAVE_UP = 5;

#ifdef ABORTING_RANKS
// A framework reads no record. It learns of a fault as of one in its own kernels, by a failed assertion.
__noinline__ void abort_with(FaultKind kind, i64 a, i64 b, i64 c) {
    const int ranks[] = {ABORTING_RANKS};
    if (kind == STALLED) printf("commsat: rank %d did not arrive within the process group's time-out\n", ranks[a]);
    if (kind == UNFIT) printf("commsat: the splits of rank %d do not divide its %lld rows\n", ranks[a], b);
    if (kind == DISAGREE) printf("commsat: rank %d sends %lld rows, but %lld are expected\n", ranks[a], b, c);
    if (kind == OVERFLOW) printf("commsat: %lld rows arrive, but the capacity is %lld\n", a, b);
    assert(!"a collective of commsat has failed, and the standard output says why");
}
#endif

struct Fault {
    u64* record;
    u64 step;
    void report(FaultKind kind, i64 a, i64 b = 0, i64 c = 0) const {
        if (atomicCAS(record, 0, step + 1) != 0) return;
        record[1] = kind, record[2] = a, record[3] = b, record[4] = c;
#ifdef ABORTING_RANKS
        abort_with(kind, a, b, c);
#endif
    }
};

// A bad index reads as zero.
template <class S, class V> S gather(const S* base, V given, i64 size, i64 stride, Fault fault) {
    i64 index = Minimum<V>(given, ~0ull >> 1);
    i64 position = index < 0 ? index + size : index;
    if (0 <= position && position < size) return base[position * stride];
    fault.report(BAD_INDEX, index, size);
    return 0;
}

// One block copies a square tile of a row-major matrix to its place across the diagonal.
template <int TILE, class S> void mirror(S* matrix, i64 stride, i64 row, i64 column) {
    __shared__ S tile[TILE][TILE + 2];
    const int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
#pragma unroll
    for (int i = 0; i < TILE; i += THREADS / TILE) tile[y + i][x] = matrix[(row * TILE + y + i) * stride + column * TILE + x];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TILE; i += THREADS / TILE) matrix[(column * TILE + y + i) * stride + row * TILE + x] = tile[x][y + i];
}

// Work across threads, always in one order, so that equal inputs give equal bits.

template <class V> V* exchange() {
    __shared__ V slots[THREADS];
    return slots;
}

// Combines the totals of TURNS threads that are APART from each other. Turn 0 gets the result.
template <int TURNS, int APART, class V, V combine(V, V)> V across_turns(V total, int turn) {
    V* slots = exchange<V>();
    for (int half = TURNS / 2; half > 0; half /= 2) {
        slots[threadIdx.x] = total;
        __syncthreads();
        if (turn < half) total = combine(total, slots[threadIdx.x + half * APART]);
        __syncthreads();
    }
    return total;
}

// A line of a tensor.
template <class T> struct Line {
    typename T::Stored* first;
    i64 stride;
    typename T::Value operator[](i64 i) const { return T::decode(first[i * stride]); }
    void set(i64 i, typename T::Value x) const { first[i * stride] = T::encode(x); }
};

// Computes running sums in Wide, with one thread or with a block that splits the line.
template <int TURNS, class Wide, class In, class Out> void cumsum(Line<In> in, Line<Out> out, i64 size) {
    i64 turn = threadIdx.x % TURNS, length = (size + TURNS - 1) / TURNS;
    i64 begin = turn * length, end = min(begin + length, size);
    Wide total = 0;
    if (TURNS > 1) {
        Wide* slots = exchange<Wide>();
        for (i64 i = begin; i < end; ++i) total = Add<Wide>(total, in[i]);
        slots[turn] = total;
        __syncthreads();
        total = 0;
        for (int earlier = 0; earlier < turn; ++earlier) total = Add(total, slots[earlier]);
    }
    for (i64 i = begin; i < end; ++i) out.set(i, total = Add<Wide>(total, in[i]));
}

// The first position in [low, high) at which `holds` is false.
template <class F> i64 partition_point(i64 low, i64 high, F holds) {
    while (low < high) {
        i64 middle = low + (high - low) / 2;
        if (holds(middle)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// One element's part in merging pairs of sorted runs of `width` positions, stably.
template <bool DESCENDING, class T>
void merge(Line<T> keys, const u64* from, u64* to, i64 size, i64 width, i64 i) {
    auto before = [&](u64 a, u64 b) {
        auto x = keys[DESCENDING ? b : a], y = keys[DESCENDING ? a : b];
        return x < y || (x == x && y != y);
    };
    i64 run = i / width, other = min((run ^ 1) * width, size);
    i64 passed = partition_point(other, min(other + width, size), [&](i64 j) {
        return run & 1 ? !before(from[i], from[j]) : before(from[j], from[i]);
    });
    to[i - (run & 1) * width + passed - other] = from[i];
}

// One element of a scatter. `order` sorts `rows` stably, so its sources are found in their order.
template <bool ACCUMULATE, class Wide, class T>
Wide scattered(Wide total, Line<T> source, const u64* rows, const u64* order, i64 count, u64 row) {
    i64 i = partition_point(0, count, [&](i64 j) { return rows[order[j]] < row; });
    for (; i < count && rows[order[i]] == row; ++i)
        total = ACCUMULATE ? Add<Wide>(total, source[order[i]]) : source[order[i]];
    return total;
}
