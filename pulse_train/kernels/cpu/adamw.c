/* A whole update in one pass over memory: clipping, AdamW, the model's copy, a fresh gradient. */

#include "values.h"

#ifdef BF16
/* The bf16 values that the weights round to, as floats. kernels/rounding.py explains how. */
INLINE Floats dithered(Floats weights) {
    Bits bits = (Bits)weights;
    Bits dither = (bits >> 16) * 40503 & 0xffff;
    return where(weights == weights, (Floats)((bits + dither) & 0xffff0000), weights);
}
#else
INLINE Floats dithered(Floats weights) { return weights; }
#endif

void round_weights(const float *master, Value *weights, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (size > FEW)
    for (int64_t at = 0; at < size; at += LANES)
        store_some(weights + at, dithered(load_floats(master + at, size - at)), size - at);
}

/* All tensors have `size` elements. `decay` is 1 - rate * weight decay. `step_size` and
 * `correction` hold Adam's two bias corrections. */
void adamw(float *master, float *gradient, float *average, float *square_average, Value *weights,
           int64_t size, float clipping, float decay, float step_size, float correction,
           float rest1, float beta2, float rest2, float eps, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (size > FEW)
    for (int64_t at = 0; at < size; at += LANES) {
        int64_t left = size - at;
        Floats slope = load_floats(gradient + at, left) * clipping;
        Floats mean = load_floats(average + at, left);
        mean += (slope - mean) * rest1;
        Floats square = load_floats(square_average + at, left) * beta2 + slope * slope * rest2;
        Floats root;
        for (int lane = 0; lane < LANES; lane++) root[lane] = sqrtf(square[lane]);
        Floats weight = load_floats(master + at, left) * decay;
        weight -= step_size * mean / (root / correction + eps);
        store_floats(average + at, mean, left);
        store_floats(square_average + at, square, left);
        store_floats(master + at, weight, left);
        store_some(weights + at, dithered(weight), left);
        store_floats(gradient + at, spread(0), left);
    }
}
