// What a launch computes, and which tiles each cluster takes. Must not know how they are multiplied.

constexpr int STRIPS = 4, TILE = STRIPS * BOX;
// Tiles are taken column by column in bands of this many rows, so that the L2 cache serves most loads.
constexpr int BAND = 8;

// The clusters that compute one kind of tile. They take the first `whole` tiles in turn, and then the
// `parts` of each remaining one.
struct Team {
    int clusters, tiles, whole, parts;

    INLINE int split() const { return tiles - whole; }
};

struct Problem {
    TensorMap a, b, c, out;
    // The sums of the parts of split tiles.
    float4* workspace;
    float alpha, beta;
    // `steps` counts the boxes along the summed dimension.
    int side, steps;
    // Whether B is the transpose of A, so that a tile on the diagonal needs only one of them.
    int is_gram;
    Team below, diagonal;
};

// A tile, or one part of its sum: every `parts`-th step, so that all parts sweep through memory together.
struct Work {
    Corner corner;
    int part, parts;
    // Which of the workspace's tiles receives this part.
    int slot;

    INLINE bool is_diagonal() const { return corner.row == corner.column; }
    INLINE Corner box(int strip, int nth) const { return {corner.matrix, corner.row + strip * BOX, corner.column + nth * BOX}; }
    // How many boxes of a strip are needed.
    INLINE int boxes(const Problem& p, int strip) const {
        return box(strip, 0).row >= p.side ? 0 : is_diagonal() ? strip + 1 : STRIPS;
    }
    // This thread's first four sums of a box. The threads' sums are interleaved, so that accesses coalesce.
    INLINE float4* saved(const Problem& p, int strip, int nth) const {
        return p.workspace + ((slot * STRIPS + strip) * STRIPS + nth) * (BOX * BOX / 4) + threadIdx.x % WARPGROUP;
    }
};

INLINE Corner tile_below_diagonal(int index, int rows) {
    const auto above = [](int row) { return row * (row - 1) / 2; };
    const int matrix = index / above(rows);
    index %= above(rows);
    int top = 1;
    while (above(top + BAND) <= index) top += BAND;
    index -= above(top);
    const int bottom = min(top + BAND, rows), height = bottom - top;
    if (index < top * height) return {matrix, (top + index % height) * TILE, index / height * TILE};
    index -= top * height;
    int column = top;
    for (; index >= bottom - column - 1; column++) index -= bottom - column - 1;
    return {matrix, (column + 1 + index) * TILE, column * TILE};
}

INLINE Work nth_work(const Problem& p, bool is_diagonal, int nth) {
    const Team& team = is_diagonal ? p.diagonal : p.below;
    const int rows = (p.side + TILE - 1) / TILE, extra = nth - team.whole;
    const int tile = extra < 0 ? nth : team.whole + extra / team.parts;
    const Corner corner = is_diagonal ? Corner{tile / rows, tile % rows * TILE, tile % rows * TILE} : tile_below_diagonal(tile, rows);
    if (extra < 0) return {corner, 0, 1, 0};
    return {corner, extra % team.parts, team.parts, extra + (is_diagonal ? p.below.split() * p.below.parts : 0)};
}

template <class Visit> INLINE void for_each_work(const Problem& p, Visit visit) {
    const int cluster = blockIdx.x / 2;
    const bool is_diagonal = cluster >= p.below.clusters;
    const Team& team = is_diagonal ? p.diagonal : p.below;
    const int first = is_diagonal ? cluster - p.below.clusters : cluster, end = team.whole + team.split() * team.parts;
    for (int nth = first; nth < end; nth += team.clusters) visit(nth_work(p, is_diagonal, nth));
}
