"""Time the sampler on Llama 3 8B with random weights: `python gpu_sampling.py RESULT.json`.

`gpu.sh` runs this as its case `sample`. Without a GPU, it takes a miniature. The limit is the time
that the GPU's memory needs to deliver, for each step, the weights and each cached token once.
"""

import random
import sys
import time
from pathlib import Path

import torch
from gpu_cases import config_of
from gpu_sides import DEVICE, GPU, Result, kernel_times
from torch.profiler import ProfilerActivity, profile

from pulse_train.generation.cache import CacheCost
from pulse_train.generation.requests import Request, SamplingParams
from pulse_train.generation.sampler import Sampler
from pulse_train.kernels.choice import choose_decoding, choose_kernels
from pulse_train.model.config import ModelConfig
from pulse_train.model.registry import spec_of
from pulse_train.model.transformer import Transformer

PROMPTS, REPLIES = 8, 8
SHAPE, PROMPT_TOKENS, NEW_TOKENS = ("Llama 3 8B", 256, 512) if GPU else ("tiny", 16, 8)


@torch.no_grad()
def random_model() -> Transformer:
    dtype = torch.bfloat16 if GPU else torch.float32
    model = Transformer(ModelConfig(spec_of(config_of(SHAPE), SHAPE), dtype=dtype, device=DEVICE))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.fill_(1)
        else:
            parameter.normal_(std=0.02)
    return model


def sample(model: Transformer, new_tokens: int) -> int:
    """Return the number of new tokens. They are on the host by then, so the GPU has finished."""
    draw, vocabulary = random.Random(0), range(model.config.spec.vocab_size)
    requests = [Request(draw.choices(vocabulary, k=PROMPT_TOKENS), key) for key in range(PROMPTS)]
    params = SamplingParams(num_generations=REPLIES, max_completion_length=new_tokens)
    results = Sampler(model).sample(requests, params)
    return sum(len(reply.ids) for _, replies in results for reply in replies)


def bytes_to_read(model: Transformer) -> int:
    """Of the embedding, a step reads next to nothing. The replies to a prompt share its keys."""
    weights = sum(parameter.nbytes for parameter in model.layers[1:].parameters())
    mean_tokens = PROMPTS * (PROMPT_TOKENS + REPLIES * NEW_TOKENS // 2)
    return NEW_TOKENS * (weights + mean_tokens * CacheCost.of(model).token)


def peak_bandwidth() -> float:
    """In bytes a second. The clock is in kHz, and the bus carries two words in each cycle."""
    gpu = torch.cuda.get_device_properties(DEVICE)
    return 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8


def main() -> None:
    result, model = Result(Path(sys.argv[1])), random_model()
    choices = (choose(DEVICE, model.config.dtype) for choose in (choose_kernels, choose_decoding))
    result.add(replaced=[sentence for kernels in choices for sentence in kernels.replaced])
    # The kernels compile here.
    sample(model, 4)

    started = time.perf_counter()
    tokens = sample(model, NEW_TOKENS)
    seconds = time.perf_counter() - started
    workload = f"{PROMPTS} prompts of {PROMPT_TOKENS} tokens, {REPLIES} replies of {NEW_TOKENS}"
    read = bytes_to_read(model)
    result.add(shape=SHAPE, workload=workload, tokens=tokens, seconds=seconds, bytes=read)
    print(f"{tokens / seconds:,.0f} new tokens/s, {1e3 * seconds / NEW_TOKENS:.2f} ms a step")
    if GPU:
        bandwidth = peak_bandwidth()
        result.add(bandwidth=bandwidth, share_of_limit=read / bandwidth / seconds)
        print(f"{result['share_of_limit']:.1%} of the limit")

    # The profile has the timed round's mean length, and leaves out the prompts and the capture.
    requests = [Request([key] * (PROMPT_TOKENS + NEW_TOKENS // 2), key) for key in range(PROMPTS)]
    sampler, looks = Sampler(model), []
    steps = sampler.limits.steps
    params = SamplingParams(num_generations=REPLIES, max_completion_length=2 * steps)
    profiler = profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU])

    def start_after_the_first_look() -> bool:
        if not looks:
            profiler.start()
        looks.append(True)
        return False

    list(sampler.sample(requests, params, interrupted=start_after_the_first_look))
    profiler.stop()
    kernels = kernel_times(profiler)
    result.add(kernels=[(name, calls / steps, spent / steps) for name, calls, spent in kernels])


if __name__ == "__main__":
    main()
