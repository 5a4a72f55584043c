"""In bf16 on a CPU, a step is no further from float64 than transformers' own bf16."""

import pytest
import torch
import torch.nn.functional as F

from pulse_train import UserError
from pulse_train.data.batching.micro_batcher import MicroBatcher
from pulse_train.hub import open_folder
from pulse_train.model.inputs import ModelInputs
from tests.model.test_transformer import load, packed_step
from tests.support.cpu_kernels import cpu_kernels
from tests.support.models import (
    as_examples,
    as_in_files,
    make_model,
    random_samples,
    reference_model,
)
from tests.support.runs import planned_steps
from tests.test_real_model import MODEL, SAMPLES


def transformers_step(folder, samples, dtype):
    """Each label's loss, and the gradients of their mean."""
    model, losses = reference_model(folder, dtype), []
    for sample in samples:
        ids, trained = torch.from_numpy(sample.ids), torch.from_numpy(sample.trained)[1:]
        # As in transformers' own loss, the softmax is never in bf16.
        logits = model(ids[None]).logits[0, :-1].double()
        losses.append(F.cross_entropy(logits[trained], ids[1:][trained], reduction="none"))
    losses = torch.cat(losses)
    losses.mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return losses.detach(), as_in_files(gradients, model.config.model_type)


def our_step(folder, samples):
    model, losses = load(folder, dtype=torch.bfloat16), []
    for example in as_examples(samples):
        (batch,) = MicroBatcher(128).arrange([example]).micro_batches
        inputs = ModelInputs.of(batch, model.config.device, None, "seed", "", model.config.cp)
        with torch.no_grad():
            losses.append(model(None, inputs).result.double())
    return torch.cat(losses), packed_step(model, samples)[1]


def relative_errors(folder, samples):
    """Our distance from float64 over transformers': for the losses, and for the gradients."""
    losses, gradients = transformers_step(folder, samples, torch.float64)

    def distances(own_losses, own):
        squares = sum(torch.dist(own[name].double(), gradients[name]) ** 2 for name in gradients)
        return torch.stack([torch.dist(own_losses, losses), squares.sqrt()])

    theirs = distances(*transformers_step(folder, samples, torch.bfloat16))
    return (distances(*our_step(folder, samples)) / theirs).tolist()


@pytest.mark.parametrize("instructions", ["AVX512-BF16", "AVX2"])
@pytest.mark.parametrize("variant", ["llama3", "llama-biases", "mistral", "qwen3", "mixtral"])
def test_losses_and_gradients_are_no_further_from_float64(tmp_path, variant, instructions):
    # With all experts chosen, no near tie sends a token elsewhere than in float64.
    changes = {"num_experts_per_tok": 4} if variant == "mixtral" else {}
    folder = make_model(tmp_path, variant, dtype=torch.bfloat16, **changes)
    with cpu_kernels(instructions):
        errors = relative_errors(folder, random_samples(5, count=40))
    assert max(errors) <= 1


def test_the_real_model_is_no_further_from_float64():
    try:
        open_folder(MODEL, "--model", ["*.safetensors"])
    except UserError as error:
        pytest.skip(str(error))
    settings = {"model": MODEL, "data_path": [str(SAMPLES)], "seq_length": 128, "train_iters": 1}
    (samples,), _ = planned_steps(settings | {"global_batch_size": 3})
    with cpu_kernels("AVX512-BF16"):
        errors = relative_errors(MODEL, samples)
    assert max(errors) <= 1
