// c = alpha * a @ b + beta * bias, for batches of strided matrices. REAL is float or double, and b is stored as B_DTYPE.
// Without a bias, beta is not read.
#include "common.cl"
#include "dtypes.cl"

typedef struct { long size, a, b, c, bias; } Batch;
typedef struct {
    long m, n, k, a_row, a_k, b_k, b_column, c_row, c_column, bias_row, bias_column;
    // A tile of c is one work-group's at a time.
    long tile_rows, tile_columns, row_tiles, column_tiles, tiles, batch_rank;
    Batch batches[64];
} Plan;
typedef struct { long offsets[4]; REAL alpha, beta; } Call;
typedef struct { global const REAL *a, *bias; global const BITS(B_DTYPE) *b; global REAL *c; long rows, columns; } Tile;

#define REAL16 JOIN(REAL, 16)
#define COLUMNS (16 * VECTORS)

INLINE Tile tile_at(global const Plan *plan, Tile tile, long number) {
    long row = peel(&number, plan->row_tiles) * plan->tile_rows, column = peel(&number, plan->column_tiles) * plan->tile_columns;
    long bias = row * plan->bias_row + column * plan->bias_column;
    tile.a += row * plan->a_row, tile.b += column * plan->b_column, tile.c += row * plan->c_row + column * plan->c_column;
    for (int d = 0; d < plan->batch_rank; d++) {
        Batch batch = plan->batches[d];
        long i = peel(&number, batch.size);
        tile.a += i * batch.a, tile.b += i * batch.b, tile.c += i * batch.c, bias += i * batch.bias;
    }
    if (tile.bias) tile.bias += bias;
    tile.rows = min(plan->tile_rows, plan->m - row), tile.columns = min(plan->tile_columns, plan->n - column);
    return tile;
}

#if LANES == 1
// A tile's panels of b, each DEPTH by COLUMNS, are copied to where they stay in the cache. ROWS by COLUMNS of c at a time
// are kept in registers. With A_ALONG_K, a's rows are contiguous and are read where they are.
// With one vector of columns, as on AVX2, a step along k is short. Longer runs of steps then pay for what lies between them.
#define DEPTH (VECTORS == 1 && A_ALONG_K ? 512 : 256)
#define UNROLLED (VECTORS == 1 ? 16 : 8)
#define STRIP 48

// Four rounds of parting the even elements from the odd ones transpose 16 by 16.
INLINE void transpose(REAL16 *block) {
#pragma unroll
    for (int round = 0; round < 4; round++) {
        REAL16 parted[16];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            parted[i] = (REAL16)(block[2 * i].even, block[2 * i + 1].even);
            parted[i + 8] = (REAL16)(block[2 * i].odd, block[2 * i + 1].odd);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) block[i] = parted[i];
    }
}

INLINE void pack(REAL16 *panel, global const BITS(B_DTYPE) *b, long k_step, long column_step, int depth, int columns) {
    int done = 0;
    if (column_step == 1 && columns == COLUMNS) {
        for (; done < depth; done++)
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                FETCH(b + (done + 12) * k_step + 16 * v);
                panel[done * VECTORS + v] = LOAD16(B_DTYPE)(b + done * k_step + 16 * v);
            }
    } else if (k_step == 1) {
        done = depth & ~15;
#pragma nounroll
        for (int v = 0; v < VECTORS; v++)
#pragma nounroll
            for (int k = 0; k < done; k += 16) {
                REAL16 block[16];
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    global const BITS(B_DTYPE) *from = b + min(16 * v + i, columns - 1) * column_step + k;
                    FETCH(from + 16 * column_step);
                    block[i] = LOAD16(B_DTYPE)(from);
                }
                transpose(block);
#pragma unroll
                for (int i = 0; i < 16; i++) panel[(k + i) * VECTORS + v] = block[i];
            }
    }
#pragma nounroll
    for (int k = done; k < depth; k++) {
        REAL *row = (REAL *)(panel + k * VECTORS);
#pragma unroll
        for (int v = 0; v < VECTORS; v++) panel[k * VECTORS + v] = 0;
#pragma nounroll
        for (int j = 0; j < columns; j++) row[j] = LOAD(B_DTYPE)(b[k * k_step + j * column_step]);
    }
}

// Copies up to STRIP rows of a, column by column.
INLINE void pack_strip(REAL *strip, global const REAL *a, long row_step, long k_step, int rows, int depth) {
#pragma nounroll
    for (int k = 0; k < depth; k++, a += k_step, strip += STRIP) {
        FETCH(a + 16 * k_step), FETCH(a + 16 * k_step + 16), FETCH(a + 16 * k_step + 32);
#pragma unroll
        for (int v = 0; v < STRIP / 16; v++) vstore16(row_step == 1 && 16 * v + 16 <= rows ? vload16(v, a) : 0, v, strip);
#pragma nounroll
        for (int r = row_step == 1 ? rows & ~15 : 0; r < rows; r++) strip[r] = a[r * row_step];
    }
}

#define EACH_SUM(r, v) _Pragma("unroll") for (int r = 0; r < ROWS; r++) _Pragma("unroll") for (int v = 0; v < VECTORS; v++)

// Where the products go: to `out`, after `factor` times `base` is added, if there is one.
typedef struct { global REAL *out; global const REAL *base; long row, column, base_row, base_column; REAL alpha, factor; } Place;

INLINE void store_sums(REAL16 sums[ROWS][VECTORS], Place to, int rows, int columns) {
    const bool has_vectors = to.column == 1 && (!to.base || to.base_column == 1);
    if (has_vectors && rows == ROWS && columns == COLUMNS) {
        EACH_SUM(r, v) {
            REAL16 result = to.alpha * sums[r][v];
            if (to.base) result += to.factor * vload16(v, to.base + r * to.base_row);
            vstore16(result, v, to.out + r * to.row);
        }
        return;
    }
    REAL results[ROWS][COLUMNS] __attribute__((aligned(128)));
    EACH_SUM(r, v) vstore16(to.alpha * sums[r][v], v, results[r]);
#pragma nounroll
    for (int r = 0; r < rows; r++) {
        global REAL *out = to.out + r * to.row;
        global const REAL *base = to.base + r * to.base_row;
        int j = 0;
#pragma nounroll
        for (; has_vectors && j + 16 <= columns; j += 16) {
            REAL16 result = vload16(0, results[r] + j);
            vstore16(to.base ? result + to.factor * vload16(0, base + j) : result, 0, out + j);
        }
#pragma nounroll
        for (; j < columns; j++)
            out[j * to.column] = to.base ? results[r][j] + to.factor * base[j * to.base_column] : results[r][j];
    }
}

// Goes through `runs` of `length` bytes each, `step` bytes apart, a cache line at a time. What is needed next is
// prefetched bit by bit among the multiplications, since a burst would stall them.
typedef struct { global const char *run; long at, length, step, runs; } Cursor;

#define CURSOR(start, elements, stride, count) \
    ((Cursor){(global const char *)(start), 0, (elements) * sizeof(*(start)), (stride) * sizeof(*(start)), count})

INLINE void fetch_next(Cursor *cursor, const int lines) {
    if (cursor->runs <= 0) return;
#pragma unroll
    for (int line = 0; line < lines; line++) FETCH_FAR(cursor->run + cursor->at + 64 * line);
    if ((cursor->at += 64 * lines) >= cursor->length) cursor->at = 0, cursor->run += cursor->step, cursor->runs--;
}

INLINE void multiply_tile(global const Plan *plan, Call call, Tile tile) {
    REAL16 panels[MOST_PANELS][DEPTH * VECTORS];
    REAL strip[A_ALONG_K ? 1 : DEPTH * STRIP] __attribute__((aligned(128)));
    const long a_row = plan->a_row, a_k = plan->a_k;
    for (long start = 0; start == 0 || start < plan->k; start += DEPTH) {
        const int depth = min((long)DEPTH, plan->k - start);
#pragma nounroll
        for (long column = 0; column < tile.columns; column += COLUMNS)
            pack(panels[column / COLUMNS], tile.b + start * plan->b_k + column * plan->b_column, plan->b_k,
                 plan->b_column, depth, min(tile.columns - column, (long)COLUMNS));
        const long next_depth = min((long)DEPTH, plan->k - start - DEPTH);
        global const BITS(B_DTYPE) *next = tile.b + (start + DEPTH) * plan->b_k;
        Cursor next_a, next_b = plan->b_k == 1 ? CURSOR(next, next_depth, plan->b_column, next_depth > 0 ? tile.columns : 0)
                                               : CURSOR(next, tile.columns, plan->b_k, next_depth);
        // The products are added to the bias at first, and then to the sums so far.
        const Place whole = start ? (Place){tile.c, tile.c, plan->c_row, plan->c_column, plan->c_row, plan->c_column, call.alpha, 1}
            : (Place){tile.c, tile.bias, plan->c_row, plan->c_column, plan->bias_row, plan->bias_column, call.alpha, call.beta};
        for (long row = 0; row < tile.rows; row += ROWS) {
            const int rows = min((long)ROWS, tile.rows - row);
            global const REAL *first = tile.a + row * a_row + start * a_k;
#if A_ALONG_K
            global const REAL *a[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) a[r] = first + min(r, rows - 1) * a_row;
            next_a = CURSOR(first + ROWS * a_row, depth, a_row, ROWS);
// With wide registers, a compiler that knows a_k to be 1 loads vectors and shuffles them, on the ports that should multiply.
#define A_AT(r, k) a[r][VECTORS == 1 ? (k) : (k) * a_k]
#else
            if (row % STRIP == 0) {
                pack_strip(strip, first, a_row, a_k, min((long)STRIP, tile.rows - row), depth);
                next_a = row + STRIP < tile.rows ? CURSOR(first + STRIP * a_row, STRIP, a_k, depth)
                                                 : CURSOR(tile.a + (start + DEPTH) * a_k, STRIP, a_k, next_depth);
            }
            const REAL *a = strip + row % STRIP;
#define A_AT(r, k) a[(k) * STRIP + r]
#endif
#pragma nounroll
            for (long column = 0; column < tile.columns; column += COLUMNS) {
                Place to = whole;
                to.out += row * to.row + column * to.column;
                if (to.base) to.base += row * to.base_row + column * to.base_column;
                REAL16 sums[ROWS][VECTORS];
                EACH_SUM(r, v) sums[r][v] = 0, FETCH(to.out + r * to.row + 16 * v);
                const REAL16 *b = panels[column / COLUMNS];
                long k = 0;
#pragma nounroll
                for (; k + UNROLLED <= depth; k += UNROLLED, b += UNROLLED * VECTORS) {
                    fetch_next(&next_a, 4), fetch_next(&next_b, 2);
#pragma unroll
                    for (long i = 0; i < UNROLLED; i++) {
                        EACH_SUM(r, v) sums[r][v] = fma((REAL16)A_AT(r, k + i), b[i * VECTORS + v], sums[r][v]);
                    }
                }
#pragma nounroll
                for (; k < depth; k++, b += VECTORS) {
                    EACH_SUM(r, v) sums[r][v] = fma((REAL16)A_AT(r, k), b[v], sums[r][v]);
                }
                store_sums(sums, to, rows, min(tile.columns - column, (long)COLUMNS));
            }
        }
    }
}
#endif

KERNEL product(global const Plan *plan, Call call, global long *status, global REAL *c, global const REAL *a,
               global const BITS(B_DTYPE) *b, global const REAL *bias) {
    Tile whole = {a + call.offsets[1], bias ? bias + call.offsets[3] : bias, b + call.offsets[2], c + call.offsets[0]};
#if LANES == 1
    long share = (plan->tiles + get_num_groups(0) - 1) / get_num_groups(0), first = get_group_id(0) * share;
    for (long number = first; number < min(first + share, plan->tiles); number++)
        multiply_tile(plan, call, tile_at(plan, whole, number));
#else
    // The 64 work-items have 8 by 8 elements each of a tile of 64 by 64, and load slabs of a and b together.
    local REAL a_slab[16][65], b_slab[16][65];
    int lane = get_local_id(0), down = lane / 8, across = lane % 8;
    for (long number = get_group_id(0); number < plan->tiles; number += get_num_groups(0)) {
        Tile tile = tile_at(plan, whole, number);
        REAL sums[8][8] = {{0}};
        for (long start = 0; start < plan->k; start += 16) {
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int at = lane; at < 16 * 64; at += 64) {
                // Neighbouring work-items read neighbouring elements, whichever way a matrix is stored.
                int k = plan->a_k == 1 ? at % 16 : at / 64, i = plan->a_k == 1 ? at / 16 : at % 64;
                a_slab[k][i] = i < tile.rows && start + k < plan->k ? tile.a[i * plan->a_row + (start + k) * plan->a_k] : 0;
                k = plan->b_k == 1 ? at % 16 : at / 64, i = plan->b_k == 1 ? at / 16 : at % 64;
                bool is_inside = i < tile.columns && start + k < plan->k;
                b_slab[k][i] = is_inside ? LOAD(B_DTYPE)(tile.b[i * plan->b_column + (start + k) * plan->b_k]) : 0;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int k = 0; k < 16; k++)
                for (int i = 0; i < 8; i++)
                    for (int j = 0; j < 8; j++) sums[i][j] += a_slab[k][down + 8 * i] * b_slab[k][across + 8 * j];
        }
        for (int i = 0; i < 8; i++)
            for (int j = 0; j < 8; j++) {
                long row = down + 8 * i, column = across + 8 * j;
                if (row >= tile.rows || column >= tile.columns) continue;
                REAL result = call.alpha * sums[i][j];
                if (tile.bias) result += call.beta * tile.bias[row * plan->bias_row + column * plan->bias_column];
                tile.c[row * plan->c_row + column * plan->c_column] = result;
            }
    }
#endif
}
