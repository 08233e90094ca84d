// a = b on a CPU, where b's rows are a's columns. Element by element, each cache line would be fetched many times.
// The walk is over tiles, and c is the corner of one: its column in a, plus its row times 2^32.
// values: a's columns and rows; b's stride between columns; a's between rows; where b starts.
#include "walk.cl"
#include "elements.cl"

INLINE void copy_tile(global Element *out, long row_step, global const Element *in, long column_step, int columns, int rows) {
    Element tile[TILE][TILE];
    for (int column = 0; column < columns; column++) {
        FETCH(in + (column + TILE) * column_step);
        for (int row = 0; row < rows; row++) tile[column][row] = in[column * column_step + row];
    }
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) out[row * row_step + column] = tile[column][row];
}

KERNEL transpose(COMMON_PARAMETERS, global Element *out, global const Element *in) {
    out += call.s0, in += call.s1 + plan->values[4];
    long column_step = plan->values[2], row_step = plan->values[3];
    FOR_EACH_RUN(run) for (long i = 0; i < run.length; i++) {
        long corner = run.c + i * run.inner.c;
        int columns = min(plan->values[0] - (uint)corner, (long)TILE), rows = min(plan->values[1] - (corner >> 32), (long)TILE);
        global Element *to = out + run.a + i * run.inner.a;
        global const Element *from = in + run.b + i * run.inner.b;
        // With constant bounds the compiler makes vectors of the loops.
        if (columns == TILE && rows == TILE) copy_tile(to, row_step, from, column_step, TILE, TILE);
        else copy_tile(to, row_step, from, column_step, columns, rows);
    }
}
