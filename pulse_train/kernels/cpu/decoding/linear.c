/* A linear layer and its LoRA adapters for a few rows, at the speed that the weights arrive. */

#include <stdlib.h>

#include "dots.h"

/* One adapter: its first row of `b`, and its columns of the outputs, which are whole vectors. */
typedef struct {
    int64_t row, first, last;
} Part;

/* Write `sums` [rows] to LANES columns of `output`, which has floats if it is `wide`. */
INLINE void store_columns(void *output, int wide, const Floats *sums, int64_t rows, int64_t width,
                          int64_t column) {
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row * width + column;
        if (wide)
            store_floats((float *)output + at, sums[row], width - column);
        else
            store_some((Value *)output + at, sums[row], width - column);
    }
}

static void add_columns(Floats *sums, const float *lines, int64_t rows, const Value *matrix,
                        int64_t width, int64_t depth, int64_t column) {
    add_dots(sums, lines, rows, matrix + column * depth, least(width - column, LANES), depth);
}

/* output [rows][width] = inputs [rows][depth] @ weight [width][depth].T, plus for each of `count`
 * adapters: scale * inputs @ a [rank][depth].T @ b [columns][rank].T.
 *
 * Returns 0, or 1 if there is no memory for the copies of the inputs. */
int decode_linear(const Value *inputs, const Value *weight, void *output, int64_t wide,
                  int64_t rows, int64_t width, int64_t depth, const Value *a, const Value *b,
                  const Part *parts, int64_t count, int64_t rank, float scale, int64_t threads) {
    int64_t of_inputs = rows * lines_size(depth), of_narrow = rows * lines_size(rank);
    float *lines = aligned_alloc(4 * LANES, sizeof(float) * (of_inputs + count * of_narrow));
    if (!lines) return 1;
    float *narrow_lines = lines + of_inputs;
    to_lines(lines, inputs, depth, rows, depth);
#pragma omp parallel num_threads(threads) if (width * depth > FEW)
    {
        Floats sums[rows];
        if (count) {
            /* Each task computes one line of an adapter's narrow product. */
#pragma omp for collapse(2)
            for (int64_t part = 0; part < count; part++)
                for (int64_t first = 0; first < rank; first += LINE) {
                    Value narrow[rows][LINE];
                    int64_t ranks = least(rank - first, LINE);
                    const Value *factor = a + (part * rank + first) * depth;
                    for (int64_t column = 0; column < ranks; column += LANES) {
                        memset(sums, 0, sizeof sums);
                        add_columns(sums, lines, rows, factor, ranks, depth, column);
                        for (int64_t row = 0; row < rows; row++)
                            store(narrow[row] + column, sums[row] * scale);
                    }
                    float *to = narrow_lines + part * of_narrow + first / LINE * rows * LANES;
                    to_lines(to, narrow[0], LINE, rows, ranks);
                }
        }
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < width; column += LANES) {
            memset(sums, 0, sizeof sums);
            add_columns(sums, lines, rows, weight, width, depth, column);
            for (int64_t n = 0; n < count; n++) {
                Part part = parts[n];
                if (column >= part.first && column < part.last)
                    add_columns(sums, narrow_lines + n * of_narrow, rows, b + part.row * rank,
                                part.last - part.first, rank, column - part.first);
            }
            store_columns(output, wide, sums, rows, width, column);
        }
    }
    free(lines);
    return 0;
}
