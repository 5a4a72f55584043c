/* Attention of one new token for each row, over the key-value cache. */

#include "dots.h"

/* The query heads that read a key together, and the tokens between two updates of the softmax. */
#define HEADS 4
#define BLOCK 256
/* HEADS x WIDE vectors of sums fill half of the registers. */
#define WIDE (LANES / 4)

typedef struct {
    int32_t prompt_start, prompt_length, reply_start, reply_length;
} Spans;

/* The running softmax of up to HEADS queries. Logits are in units of log 2. */
typedef struct {
    const float *lines;
    float *results; /* [heads][padded] */
    float peaks[HEADS], totals[HEADS], scale;
    int64_t size, padded;
} Softmax;

INLINE float largest_of(Floats values) {
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

/* Add the weighted values to `wide` vectors of each result, from `column` on. */
INLINE void add_values(Softmax *softmax, Floats weights[][BLOCK / LANES], const float *fading,
                       const Value *values, int64_t count, int64_t column, int heads, int wide) {
    Floats sums[HEADS][WIDE];
    float *results = softmax->results + column;
    int64_t size = softmax->size, padded = softmax->padded;
    for (int i = 0; i < heads; i++)
        for (int j = 0; j < wide; j++) sums[i][j] = AT(results + i * padded + j * LANES) * fading[i];
    for (int64_t token = 0; token < count; token++) {
        const Value *from = values + token * size + column;
#pragma GCC unroll 4
        for (int j = 0; j < wide; j++) {
            Floats value = wide > 1 ? load(from + j * LANES) : load_some(from, size - column);
#pragma GCC unroll 4
            for (int i = 0; i < heads; i++) sums[i][j] += value * ((float *)weights[i])[token];
        }
    }
    for (int i = 0; i < heads; i++)
        for (int j = 0; j < wide; j++) AT(results + i * padded + j * LANES) = sums[i][j];
}

/* Take in `count` <= BLOCK neighbouring tokens. */
INLINE void add_block(Softmax *softmax, const Value *keys, const Value *values, int64_t count,
                      int heads) {
    Floats weights[HEADS][BLOCK / LANES], peaks[HEADS];
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    int64_t size = softmax->size;
    for (int i = 0; i < heads; i++) peaks[i] = spread(softmax->peaks[i]);
    for (int64_t first = 0; first < count; first += LANES) {
        Floats dots[HEADS] = {0};
        int32_t height = least(count - first, LANES);
        for (int64_t at = 0; at < height * size; at += 64 / sizeof(Value))
            __builtin_prefetch(values + first * size + at, 0, 2);
        add_dots(dots, softmax->lines, heads, keys + first * size, height, size);
        for (int i = 0; i < heads; i++) {
            Floats scores = where(lanes < height, dots[i] * softmax->scale, spread(-INFINITY));
            weights[i][first / LANES] = scores;
            peaks[i] = larger(scores, peaks[i]);
        }
    }
    float fading[HEADS];
    for (int i = 0; i < heads; i++) {
        float peak = largest_of(peaks[i]);
        Floats total = spread(0);
        for (int64_t n = 0; n * LANES < count; n++)
            total += weights[i][n] = power_of_two(weights[i][n] - peak);
        fading[i] = power_of_two(spread(softmax->peaks[i] - peak))[0];
        softmax->totals[i] = softmax->totals[i] * fading[i] + sum_of(total);
        softmax->peaks[i] = peak;
    }
    int64_t column = 0;
    for (; column + WIDE * LANES <= size; column += WIDE * LANES)
        add_values(softmax, weights, fading, values, count, column, heads, WIDE);
    for (; column < size; column += LANES)
        add_values(softmax, weights, fading, values, count, column, heads, 1);
}

/* Take in the last `count` tokens before `stop`. */
static void add_span(Softmax *softmax, const Value *keys, const Value *values, int64_t stop,
                     int64_t count, int64_t heads) {
    for (int64_t first = stop - count; first < stop; first += BLOCK) {
        int64_t at = first * softmax->size, tokens = least(stop - first, BLOCK);
        switch (heads) {
            case 1: add_block(softmax, keys + at, values + at, tokens, 1); break;
            case 2: add_block(softmax, keys + at, values + at, tokens, 2); break;
            case 3: add_block(softmax, keys + at, values + at, tokens, 3); break;
            default: add_block(softmax, keys + at, values + at, tokens, HEADS);
        }
    }
}

/* Attend `heads` <= HEADS neighbouring queries of one row to one key head. */
static void attend_heads(const Value *q, const Value *keys, const Value *values, Spans spans,
                         const float *sinks, Value *output, int64_t heads, int64_t size,
                         int64_t window) {
    int64_t padded = (size + LANES - 1) / LANES * LANES;
    float lines[heads * lines_size(size)], results[heads * padded];
    to_lines(lines, q, size, heads, size);
    memset(results, 0, sizeof results);
    Softmax softmax = {lines, results, .scale = LOG2_E / sqrt(size), size, padded};
    for (int i = 0; i < heads; i++) {
        softmax.peaks[i] = sinks ? sinks[i] * LOG2_E : -INFINITY;
        softmax.totals[i] = sinks ? 1 : 0;
    }
    int64_t of_reply = least(spans.reply_length, window);
    int64_t of_prompt = least(spans.prompt_length, window - of_reply);
    add_span(&softmax, keys, values, spans.prompt_start + spans.prompt_length, of_prompt, heads);
    add_span(&softmax, keys, values, spans.reply_start + spans.reply_length, of_reply, heads);
    for (int i = 0; i < heads; i++)
        for (int64_t at = 0; at < size; at += LANES)
            store_some(output + i * size + at, AT(results + i * padded + at) / softmax.totals[i],
                       size - at);
}

/* `q`, `k` and `v` have contiguous tokens, which are their strides apart. `k`, `v` and `sinks` may
 * be NULL. kernels/decode.py describes the rest. */
void decode_attend(const Value *q, const Value *k, const Value *v, Value *keys, Value *values,
                   const Spans *spans, const float *sinks, Value *output, int64_t q_stride,
                   int64_t k_stride, int64_t v_stride, int64_t rows, int64_t heads,
                   int64_t kv_heads, int64_t size, int64_t capacity, int64_t window,
                   int64_t threads) {
    for (int64_t row = 0; k && row < rows; row++)
        for (int64_t head = 0; head < kv_heads; head++) {
            int64_t newest = head * capacity + spans[row].reply_start + spans[row].reply_length - 1;
            memcpy(keys + newest * size, k + row * k_stride + head * size, size * sizeof(Value));
            memcpy(values + newest * size, v + row * v_stride + head * size, size * sizeof(Value));
        }
    int64_t group = heads / kv_heads;
    /* A thread takes neighbouring rows, whose shared prompt then stays in its cache. */
#pragma omp parallel for collapse(3) schedule(guided) num_threads(threads)
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t first = 0; first < group; first += HEADS) {
                int64_t head = kv_head * group + first, pool = kv_head * capacity * size;
                attend_heads(q + row * q_stride + head * size, keys + pool, values + pool,
                             spans[row], sinks ? sinks + head : NULL,
                             output + (row * heads + head) * size, least(group - first, HEADS),
                             size, window);
            }
}
