/* One step of the gated delta rule. Each state is updated where it lies. */

#include "../values.h"

static void to_unit_length(float *to, const Value *from, int64_t size, float epsilon, float scale) {
    Floats squares = spread(0);
    for (int64_t at = 0; at < size; at += LANES) {
        Floats values = load_some(from + at, size - at);
        squares += values * values;
    }
    scale /= sqrtf(sum_of(squares) + epsilon);
    for (int64_t at = 0; at < size; at += LANES)
        store_floats(to + at, load_some(from + at, size - at) * scale, size - at);
}

/* All tensors are contiguous. A state is [height][width]. kernels/decode.py describes the rest. */
void decode_delta_rule(const Value *q, const Value *k, const Value *v, const float *g,
                       const float *beta, float *states, const int64_t *slots, Value *output,
                       int64_t rows, int64_t key_heads, int64_t heads, int64_t height,
                       int64_t width, float epsilon, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0; head < heads; head++) {
            float query[height], key[height];
            int64_t own = row * heads + head;
            int64_t of_key = (row * key_heads + head / (heads / key_heads)) * height;
            to_unit_length(query, q + of_key, height, epsilon, 1 / sqrtf(height));
            to_unit_length(key, k + of_key, height, epsilon, 1);
            float decay = expf(g[own]);
            float *state = states + (slots[row] * heads + head) * height * width;
            for (int64_t column = 0; column < width; column += LANES) {
                int64_t left = width - column;
                Floats held = spread(0), result = spread(0);
                for (int64_t n = 0; n < height; n++)
                    held += load_floats(state + n * width + column, left) * key[n];
                Floats value = load_some(v + own * width + column, left);
                Floats residual = (value - held * decay) * beta[own];
                for (int64_t n = 0; n < height; n++) {
                    float *line = state + n * width + column;
                    Floats updated = load_floats(line, left) * decay + residual * key[n];
                    store_floats(line, updated, left);
                    result += updated * query[n];
                }
                store_some(output + own * width + column, result, left);
            }
        }
}
