/* A linear layer and its LoRA adapters for a few rows, at the speed that the weights arrive. */

#include "dots.h"

/* One adapter: its first row of `b`, and its columns of the outputs, which are whole vectors. */
typedef struct {
    int64_t row, first, last;
} Part;

/* A band of this many rows has a faster way, with one lane for each row. */
#define BAND (2 * LANES)

/* Copy the first BAND of `count` rows to words [depth / PER_WORD][BAND], padded with zeros. */
static void to_band(float *band, const Value *inputs, int64_t count, int64_t depth) {
    for (int64_t at = 0; at < depth; at += LINE)
        for (int64_t first = 0; first < BAND; first += LANES) {
            Floats square[LANES] = {0};
            for (int64_t n = 0; n < least(count - first, LANES); n++)
                square[n] = load_some_words(inputs + (first + n) * depth + at, depth - at);
            transpose_square(square);
            for (int n = 0; n < LANES; n++)
                AT(band + (at / PER_WORD + n) * BAND + first) = square[n];
        }
}

/* One word of a matrix in every lane. Without bf16 instructions, a value is widened to a word. */
INLINE Floats spread_weight(const Value *weight) {
#if defined(BF16) && PER_WORD == 1
    return (Floats)((uint32_t)*weight << 16 | (Bits){0});
#else
    return spread_word(weight);
#endif
}

/* Write to `sums` [BAND] what `add_dots` would add for LANES whole rows of `matrix`, bit for bit.
 * Here the matrix needs no transposing, since its words are spread one by one. */
static void band_dots(Floats *sums, const float *band, const Value *matrix, int64_t depth) {
    for (int first = 0; first < LANES; first += LANES / 2) {
        Floats upper[LANES / 2] = {0}, lower[LANES / 2] = {0};
        const Value *rows = matrix + first * depth, *ahead = rows + LANES * depth;
        for (int64_t word = 0; word < depth / PER_WORD; word++) {
            __builtin_prefetch(ahead + word * PER_WORD * (LANES / 2), 0, 2);
            Floats upper_inputs = AT(band + word * BAND);
            Floats lower_inputs = AT(band + word * BAND + LANES);
#pragma GCC unroll 8
            for (int n = 0; n < LANES / 2; n++) {
                Floats weight = spread_weight(rows + n * depth + word * PER_WORD);
                upper[n] = multiply_add(upper[n], weight, upper_inputs);
                lower[n] = multiply_add(lower[n], weight, lower_inputs);
            }
        }
#pragma GCC unroll 8
        for (int n = 0; n < LANES / 2; n++) {
            sums[first + n] = upper[n];
            sums[LANES + first + n] = lower[n];
        }
    }
    transpose_square(sums);
    transpose_square(sums + LANES);
}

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
 * adapters: scale * inputs @ a [rank][depth].T @ b [columns][rank].T. `lines` is scratch space. */
void decode_linear(const Value *inputs, const Value *weight, void *output, float *lines,
                   int64_t wide, int64_t rows, int64_t width, int64_t depth, const Value *a,
                   const Value *b, const Part *parts, int64_t count, int64_t rank, float scale,
                   int64_t threads) {
    int64_t of_inputs = rows * lines_size(depth), of_narrow = rows * lines_size(rank);
    /* Bands take all rows if the last band is more than half full. Else they are not worth it. */
    int64_t bands = (rows + LANES - 1) / BAND, band_size = BAND * lines_size(depth);
    if (bands * BAND < rows || depth % PER_WORD) bands = 0;
    float *narrow_lines = lines + of_inputs, *banded = narrow_lines + count * of_narrow;
    if (!bands || count || width % LANES) to_lines(lines, inputs, depth, rows, depth);
    for (int64_t n = 0; n < bands; n++)
        to_band(banded + n * band_size, inputs + n * BAND * depth, rows - n * BAND, depth);
#pragma omp parallel num_threads(threads) if (width * depth > FEW)
    {
        Floats sums[rows + LANES];
        if (count) {
            /* Each task computes one line of an adapter's narrow product. */
#pragma omp for collapse(2)
            for (int64_t part = 0; part < count; part++)
                for (int64_t first = 0; first < rank; first += LINE) {
                    Value narrow[rows][LINE];
                    int64_t ranks = least(rank - first, LINE);
                    const Value *factor = a + (part * rank + first) * depth;
                    for (int64_t column = 0; column < ranks; column += LANES) {
                        memset(sums, 0, rows * sizeof *sums);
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
            if (bands && column + LANES <= width) {
                for (int64_t n = 0; n < bands; n++)
                    band_dots(sums + n * BAND, banded + n * band_size, weight + column * depth,
                              depth);
            } else {
                memset(sums, 0, rows * sizeof *sums);
                add_columns(sums, lines, rows, weight, width, depth, column);
            }
            for (int64_t n = 0; n < count; n++) {
                Part part = parts[n];
                if (column >= part.first && column < part.last)
                    add_columns(sums, narrow_lines + n * of_narrow, rows, b + part.row * rank,
                                part.last - part.first, rank, column - part.first);
            }
            store_columns(output, wide, sums, rows, width, column);
        }
    }
}
