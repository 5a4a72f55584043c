/* The dot products of a few short-lived rows with LANES rows of a large matrix: the weights of a
 * layer, or the keys in the cache.
 *
 * The matrix is read once, where it lies. Each square of its words is transposed in registers, so
 * that a lane belongs to one of its rows, and no sum is ever taken across lanes.
 */

#pragma once

#include "../words.h"

#define LINE (LANES * PER_WORD)

/* A vector of words from a row in which only `left` values remain. Zeros follow them. */
INLINE Floats load_some_words(const Value *from, int64_t left) {
    if (__builtin_expect(left >= LINE, 1)) return load_words(from);
    Value copy[LINE] = {0};
    memcpy(copy, from, left * sizeof(Value));
    return load_words(copy);
}

/* `multiply_add` with one word in every lane. */
INLINE Floats multiply_word(Floats sum, Floats words, const float *word) {
#ifdef __AVX512BF16__
    /* gcc would spread the word with an instruction of its own, which costs a fifth more time. */
    __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(words), "m"(*word));
    return sum;
#else
    return multiply_add(sum, words, spread_word(word));
#endif
}

/* Add to `sums` [count] the products of a transposed `square` with `count` rows of words. */
INLINE void add_square(Floats *sums, const Floats *square, const float *rows, int count) {
    Floats own[count];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) own[i] = sums[i];
#pragma GCC unroll 16
    for (int word = 0; word < LANES; word++)
#pragma GCC unroll 16
        for (int i = 0; i < count; i++)
            own[i] = multiply_word(own[i], square[word], rows + i * LANES + word);
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) sums[i] = own[i];
}

/* Add to `sums` [count] the products of `count` rows with the `height` <= LANES rows of `matrix`,
 * which are `depth` long. Further lanes repeat the last row.
 *
 * `lines` has the rows as `to_lines` arranges them. */
INLINE void add_dots(Floats *sums, const float *lines, int64_t count, const Value *matrix,
                     int64_t height, int64_t depth) {
    /* The next LANES rows of the matrix arrive while these are multiplied. */
    const Value *ahead = matrix + LANES * depth;
    for (int64_t at = 0; at < depth; at += LINE, lines += count * LANES) {
        Floats square[LANES];
        if (__builtin_expect(height == LANES && at + LINE <= depth, 1)) {
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++) {
                square[n] = load_words(matrix + n * depth + at);
                __builtin_prefetch(ahead + at * LANES + n * LINE, 0, 2);
            }
        } else {
            Floats edge[LANES];
#pragma GCC unroll 1
            for (int n = 0; n < LANES; n++)
                edge[n] = load_some_words(matrix + least(n, height - 1) * depth + at, depth - at);
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++) square[n] = edge[n];
        }
        transpose_square(square);
        int64_t row = 0;
        /* Each sum waits for its last product, so the more rows go together, the better. */
        for (; row + LANES <= count; row += LANES)
            add_square(sums + row, square, lines + row * LANES, LANES);
        if (row + LANES / 2 <= count) {
            add_square(sums + row, square, lines + row * LANES, LANES / 2);
            row += LANES / 2;
        }
#pragma GCC unroll 1
        for (; row < count; row++) add_square(sums + row, square, lines + row * LANES, 1);
    }
}

/* The floats that `to_lines` needs for each row. */
INLINE int64_t lines_size(int64_t depth) { return (depth + LINE - 1) / LINE * LANES; }

/* Copy `count` rows of `depth` values to words [depth / LINE][count][LANES], padded with zeros. */
INLINE void to_lines(float *lines, const Value *rows, int64_t stride, int64_t count,
                     int64_t depth) {
    for (int64_t row = 0; row < count; row++)
        for (int64_t at = 0; at < depth; at += LINE)
            AT(lines + (at / LINE * count + row) * LANES) =
                load_some_words(rows + row * stride + at, depth - at);
}
