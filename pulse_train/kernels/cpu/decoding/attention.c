/* Attention of one new token for each row, over the key-value cache.
 *
 * A task takes one key head, and the queries that some neighbouring rows have for it. Those with
 * the same prompt go through it together. Then each row goes through its own reply.
 */

#include "dots.h"

/* The most queries in a task, and the tokens between two updates of their softmax. */
#define QUERIES 32
#define BLOCK 256
/* TALL queries x WIDE vectors of results fill half of the registers. */
#define TALL 4
#define WIDE (LANES / 4)

typedef struct {
    int32_t prompt_start, prompt_length, reply_start, reply_length;
} Spans;

/* Some neighbouring tokens in the cache. */
typedef struct {
    int64_t start, stop;
} Span;

/* A query's running softmax. Logits are in units of log 2. */
typedef struct {
    Floats weights[BLOCK / LANES]; /* of the current block */
    float *result;                 /* whole vectors, not yet divided by `total` */
    float peak, total;
    float fading; /* what the current block multiplies the earlier `result` by */
} Softmax;

/* Swap each lane with the one whose number differs in the bit `distance`. */
INLINE Floats swapped(Floats values, int distance) {
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane ^ distance;
    return __builtin_shuffle(values, lanes);
}

/* Turn the logits of a block of `count` tokens into weights. */
static void weigh_block(Softmax *softmax, int64_t count) {
    Floats peaks = spread(softmax->peak), total = spread(0), *weights = softmax->weights;
    for (int64_t n = 0; n * LANES < count; n++) peaks = larger(weights[n], peaks);
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2)
        peaks = larger(peaks, swapped(peaks, distance));
    for (int64_t n = 0; n * LANES < count; n++) {
        weights[n] = power_of_two(weights[n] - peaks);
        total += weights[n];
    }
#pragma GCC unroll 4
    for (int distance = 1; distance < LANES; distance *= 2) total += swapped(total, distance);
    softmax->fading = power_of_two(softmax->peak - peaks)[0];
    softmax->total = softmax->total * softmax->fading + total[0];
    softmax->peak = peaks[0];
}

/* Add the weighted values to `wide` vectors of `tall` queries' results, from `column` on. */
INLINE void add_tile(Softmax *softmax, const Value *values, int64_t count, int64_t size,
                     int64_t column, int tall, int wide) {
    Floats sums[TALL][WIDE];
#pragma GCC unroll 4
    for (int i = 0; i < tall; i++)
#pragma GCC unroll 4
        for (int j = 0; j < wide; j++)
            sums[i][j] = AT(softmax[i].result + column + j * LANES) * softmax[i].fading;
    for (int64_t token = 0; token < count; token++) {
        const Value *from = values + token * size + column;
#pragma GCC unroll 4
        for (int j = 0; j < wide; j++) {
            Floats value = wide > 1 ? load(from + j * LANES) : load_some(from, size - column);
#pragma GCC unroll 4
            for (int i = 0; i < tall; i++)
                sums[i][j] += value * ((const float *)softmax[i].weights)[token];
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < tall; i++)
#pragma GCC unroll 4
        for (int j = 0; j < wide; j++) AT(softmax[i].result + column + j * LANES) = sums[i][j];
}

INLINE void add_values(Softmax *softmax, const Value *values, int64_t count, int64_t size,
                       int tall) {
    int64_t column = 0;
    for (; column + WIDE * LANES <= size; column += WIDE * LANES)
        add_tile(softmax, values, count, size, column, tall, WIDE);
    for (; column < size; column += LANES) add_tile(softmax, values, count, size, column, tall, 1);
}

INLINE void prefetch_tokens(const Value *pool, int64_t first, int64_t count, int64_t size) {
    for (int64_t at = first * size; at < (first + count) * size; at += 64 / sizeof(Value))
        __builtin_prefetch(pool + at, 0, 2);
}

/* Take `queries` rows of `q` [queries][size] through a span of the cache. */
static void add_span(Softmax *softmax, const Value *q, int64_t queries, const Value *keys,
                     const Value *values, Span span, int64_t size) {
    float lines[queries * lines_size(size)], scale = LOG2_E / sqrt(size);
    to_lines(lines, q, size, queries, size);
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int64_t block = span.start; block < span.stop; block += BLOCK) {
        int64_t count = least(span.stop - block, BLOCK);
        for (int64_t first = 0; first < count; first += LANES) {
            Floats dots[QUERIES];
            for (int64_t i = 0; i < queries; i++) dots[i] = spread(0);
            int32_t height = least(count - first, LANES);
            prefetch_tokens(values, block + first, height, size);
            add_dots(dots, lines, queries, keys + (block + first) * size, height, size);
            for (int64_t i = 0; i < queries; i++)
                softmax[i].weights[first / LANES] =
                    where(lanes < height, dots[i] * scale, spread(-INFINITY));
        }
        for (int64_t i = 0; i < queries; i++) weigh_block(softmax + i, count);
        const Value *from = values + block * size;
        for (int64_t i = 0; i < queries; i += TALL) switch (queries - i) {
                case 1: add_values(softmax + i, from, count, size, 1); break;
                case 2: add_values(softmax + i, from, count, size, 2); break;
                case 3: add_values(softmax + i, from, count, size, 3); break;
                default: add_values(softmax + i, from, count, size, TALL);
            }
    }
}

/* What a row sees of its prompt, or else of its reply. */
INLINE Span visible(Spans spans, int64_t window, int of_prompt) {
    int64_t in_reply = least(spans.reply_length, window);
    int64_t stop = of_prompt ? spans.prompt_start + spans.prompt_length
                             : spans.reply_start + spans.reply_length;
    int64_t count = of_prompt ? least(spans.prompt_length, window - in_reply) : in_reply;
    return (Span){stop - count, stop};
}

/* Take each query through its span. Neighbours with the same span go together. */
static void add_spans(Softmax *softmax, const Value *q, const Span *spans, int64_t queries,
                      const Value *keys, const Value *values, int64_t size) {
    for (int64_t first = 0, next; first < queries; first = next) {
        Span span = spans[first];
        next = first + 1;
        while (next < queries && spans[next].start == span.start && spans[next].stop == span.stop)
            next++;
        if (next < queries) {
            int64_t count = least(spans[next].stop - spans[next].start, LANES);
            prefetch_tokens(keys, spans[next].start, count, size);
        }
        add_span(softmax + first, q + first * size, next - first, keys, values, span, size);
    }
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
    int64_t group = heads / kv_heads, padded = (size + LANES - 1) / LANES * LANES, task_rows = 8;
    while (task_rows > 1 && (task_rows * group > QUERIES || rows * kv_heads < task_rows * threads))
        task_rows /= 2;
    int64_t task_size = least(task_rows * group, QUERIES);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int64_t first = 0; first < rows * group; first += task_size) {
            int64_t queries = least(rows * group - first, task_size), places[QUERIES];
            Softmax softmax[QUERIES];
            Span prompts[QUERIES], replies[QUERIES];
            Value own[queries * size];
            float results[queries * padded];
            memset(results, 0, sizeof results);
            for (int64_t i = 0; i < queries; i++) {
                int64_t row = (first + i) / group, head = kv_head * group + (first + i) % group;
                memcpy(own + i * size, q + row * q_stride + head * size, size * sizeof(Value));
                places[i] = (row * heads + head) * size;
                prompts[i] = visible(spans[row], window, 1);
                replies[i] = visible(spans[row], window, 0);
                softmax[i].result = results + i * padded;
                softmax[i].peak = sinks ? sinks[head] * LOG2_E : -INFINITY;
                softmax[i].total = sinks ? 1 : 0;
            }
            int64_t pool = kv_head * capacity * size;
            add_spans(softmax, own, prompts, queries, keys + pool, values + pool, size);
            add_spans(softmax, own, replies, queries, keys + pool, values + pool, size);
            for (int64_t i = 0; i < queries; i++)
                for (int64_t at = 0; at < size; at += LANES)
                    store_some(output + places[i] + at,
                               AT(softmax[i].result + at) / softmax[i].total, size - at);
        }
}
