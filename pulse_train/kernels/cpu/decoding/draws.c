/* The draw that kernels/decoding/draws.py defines, without a sort and with few logarithms.
 *
 * Every token's hash is computed, but its noise only if that could beat the best sum so far. For
 * top-p, a winner outside the kept tokens is ruled out with all below it, and the search repeats.
 */

#include "../values.h"

/* As in draws.py. */
#define MIX_FIRST 0x85EBCA6Bu
#define MIX_SECOND 0xC2B2AE35u
#define GOLDEN 0x9E3779B9u

typedef struct {
    const float *logits;
    int64_t width;
    float peak, scale;
} Row;

INLINE Bits mix(Bits bits) {
    bits = (bits ^ bits >> 16) * MIX_FIRST;
    bits = (bits ^ bits >> 13) * MIX_SECOND;
    return bits ^ bits >> 16;
}

INLINE int any(Ints mask) {
#if LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#else
    return _mm256_movemask_ps((__m256)mask);
#endif
}

/* The logits from `first` on. Those beyond the vocabulary are -inf. */
INLINE Floats logits_at(Row row, int64_t first) {
    if (__builtin_expect(first + LANES <= row.width, 1)) return AT(row.logits + first);
    Floats logits = spread(-INFINITY);
    for (int lane = 0; first + lane < row.width; lane++) logits[lane] = row.logits[first + lane];
    return logits;
}

/* The probabilities, as shares of the highest. */
INLINE Floats weights_of(Row row, Floats logits) {
    return power_of_two((logits - row.peak) * row.scale * LOG2_E);
}

/* The lowest id with the highest logit. */
static int64_t likeliest(Row row) {
    Floats peaks = spread(-INFINITY);
    Ints firsts = {0};
    for (int32_t first = 0; first < row.width; first += LANES) {
        Floats logits = logits_at(row, first);
        firsts = (Ints)where(logits > peaks, (Floats)(first + (Ints){0}), (Floats)firsts);
        peaks = larger(logits, peaks);
    }
    int best = 0;
    for (int lane = 1; lane < LANES; lane++)
        if (peaks[lane] > peaks[best] ||
            (peaks[lane] == peaks[best] && firsts[lane] < firsts[best]))
            best = lane;
    return firsts[best] + best;
}

/* The summed weights of the tokens whose logit is not below `floor`. */
static double weight_from(Row row, float floor) {
    double total = 0;
    /* Short sums in fp32 lose next to nothing. */
    for (int64_t block = 0; block < row.width; block += 64 * LANES) {
        Floats sums = spread(0);
        for (int64_t first = block; first < least(block + 64 * LANES, row.width); first += LANES) {
            Floats logits = logits_at(row, first);
            sums += where(logits < floor, spread(0), weights_of(row, logits));
        }
        total += sum_of(sums);
    }
    return total;
}

/* Among the tokens that `floor` and `log_min_p` keep, the one with the best sum, or -1 if none. */
static int64_t winner(Row row, uint64_t key, uint32_t position, float floor, float log_min_p) {
    Bits first_seed = mix((uint32_t)key ^ mix(position + GOLDEN + (Bits){0}));
    Bits second_seed = mix((uint32_t)(key >> 32) + first_seed), ids;
    for (int lane = 0; lane < LANES; lane++) ids[lane] = lane;
    /* A sum is log(weight / waiting), where waiting = -log(1 - uniform) is at least `uniform`. */
    float best = 0;
    int64_t token = -1;
    for (int64_t first = 0; first < row.width; first += LANES, ids += LANES) {
        Floats logits = logits_at(row, first), weights = weights_of(row, logits);
        Bits bits = mix(mix(ids ^ first_seed) + second_seed);
        Floats uniform = (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f;
        Ints hopeful = (weights > uniform * best) & (logits >= floor) &
                       ((logits - row.peak) * row.scale >= log_min_p);
        if (!any(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!hopeful[lane]) continue;
            float ratio = weights[lane] / -log1pf(-fminf(uniform[lane], 1 - 0x1p-24f));
            if (ratio > best) best = ratio, token = first + lane;
        }
    }
    return token;
}

/* `floors` may be NULL. kernels/decode.py describes the rest. */
void choose_tokens(const float *logits, const int64_t *keys, const int64_t *positions,
                   const float *floors, int64_t *tokens, float *log_probs, int64_t rows,
                   int64_t width, int64_t greedy, float scale, float top_p, float log_min_p,
                   int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows > 1)
    for (int64_t n = 0; n < rows; n++) {
        Row row = {logits + n * width, width, .scale = scale};
        int64_t token = likeliest(row);
        row.peak = row.logits[token];
        double total = weight_from(row, -INFINITY);
        float floor = floors ? floors[n] : -INFINITY;
        double limit = top_p * (floors && top_p < 1 ? weight_from(row, floor) : total);
        while (!greedy) {
            int64_t drawn = winner(row, keys[n], positions[n], floor, log_min_p);
            /* Only logits that are not finite leave no winner. */
            if (drawn < 0) break;
            floor = nextafterf(row.logits[drawn], INFINITY);
            if (top_p >= 1 || row.logits[drawn] == row.peak || weight_from(row, floor) < limit) {
                token = drawn;
                break;
            }
        }
        tokens[n] = token;
        log_probs[n] = (row.logits[token] - row.peak) * scale - log(total);
    }
}
